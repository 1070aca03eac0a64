"""The built-in agent: the prompt, sent to the model, with a tool loop if there are tools."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from promptvet.agents.protocol import combined
from promptvet.agents.tools import Toolbox
from promptvet.cases.shapes import Conversation
from promptvet.models.gateway import Gateway
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import fill, render, text_of
from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.records import Case, Message, Transcript
from promptvet_metrics.tools.calls import calls_in
from promptvet_metrics.values import from_cell


@dataclass(frozen=True)
class BuiltinAgent:
    gateway: Gateway
    toolbox: Toolbox
    max_steps: int

    def run(self, candidate: Candidate, case: Case, attempt: int) -> Transcript:
        """At the step limit, the answer is whatever the model last said, flagged as cut short."""
        assert candidate.model
        tools = self._declared(candidate, case)
        (prompt,) = [content for part, content in candidate.prompts.items() if part not in tools]
        opening = to_openai_where_known(render(prompt, case))
        params = candidate.params | ({"tools": list(tools.values())} if tools else {})
        added: list[Message] = []
        replies, calls = [], []
        used = Counter(call.name for call in (calls_in(case.messages) if isinstance(case, Conversation) else []))
        for _ in range(self.max_steps):
            messages = [_sendable(each) for each in opening + added]
            replies.append(reply := self.gateway.chat(candidate.model, messages, params, role="agent", attempt=attempt))
            said = {"role": "assistant", "content": reply.output}
            added.append({**reply.messages[0], "content": reply.output or None} if reply.messages else said)
            if not (calls := calls_in(added[-1:]) if tools else []):
                break
            for call in calls:
                content = self.toolbox.answer(call, case, used[call.name])
                added.append({"role": "tool", "tool_call_id": call.id, "content": content})
                used[call.name] += self.toolbox.is_valid(call)
        data = {"called": [call.name for call in calls_in(added)]} if tools else {}
        transcript = combined(replies)
        return replace(transcript, messages=added, data=data, truncated=transcript.truncated or bool(calls))

    def _declared(self, candidate: Candidate, case: Case) -> dict[str, Any]:
        """A prompt part with a tool's name is that tool's description."""
        parts = {name: fill(text_of(content), case).strip() for name, content in candidate.prompts.items()}
        return {tool.name: tool.declared(parts.get(tool.name)) for tool in self.toolbox.tools}

    def close(self) -> None:
        pass


def _sendable(message: Message) -> Message:
    """Servers refuse a history with malformed arguments in it, so those go back as an empty object."""
    if not message.get("tool_calls"):
        return message
    calls = [
        each
        if isinstance(from_cell(each.get("function", {}).get("arguments", "{}")), dict)
        else {**each, "function": {**each["function"], "arguments": "{}"}}
        for each in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}

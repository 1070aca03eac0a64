"""The built-in agents: the prompt sent to the model, with a tool loop or as a judge's rubric."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from promptvet.cases.fields import Conversation
from promptvet.config.prompts import Candidate, render, text_of
from promptvet.config.templates import PLAIN, Syntax
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import State, combined
from promptvet.evaluation.agents.tools import Toolbox
from promptvet.hashing import digest
from promptvet.models.backend import OWN
from promptvet.models.gateway import Gateway
from promptvet_metrics import Case, Judges, Question, Transcript, build_metric
from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.records import Message
from promptvet_metrics.tools.calls import calls_in
from promptvet_metrics.values import as_text, from_cell


@dataclass(frozen=True)
class BuiltinAgent:
    gateway: Gateway
    toolbox: Toolbox
    max_steps: int
    syntax: Syntax = PLAIN
    # What a provider needs back holds its thinking, so it stays out of transcripts. A later turn finds it here.
    _own_messages: dict[str, Any] = field(default_factory=dict)

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """At the step limit, the answer is whatever the model last said, flagged as cut short."""
        assert candidate.model
        tools = self._declared(candidate, case)
        (prompt,) = [content for part, content in candidate.prompts.items() if part not in tools]
        opening = to_openai_where_known(render(prompt, case, self.syntax))
        params = candidate.params | ({"tools": list(tools.values())} if tools else {})
        owner = [candidate.id, case.id, attempt]
        history = self._with_own(opening, owner)
        added: list[Message] = []
        replies, calls = [], []
        used = Counter(call.name for call in (calls_in(case.messages) if isinstance(case, Conversation) else []))
        for _ in range(self.max_steps):
            messages = [_sendable(each) for each in history + added]
            replies.append(reply := self.gateway.chat(candidate.model, messages, params, role="agent", attempt=attempt))
            said = {"role": "assistant", "content": reply.output}
            added.append({**reply.messages[0], "content": reply.output or None} if reply.messages else said)
            if not (calls := calls_in(added[-1:]) if tools else []):
                break
            for call in calls:
                content = self.toolbox.answer(call, case, used[call.name], state)
                added.append({"role": "tool", "tool_call_id": call.id, "content": content})
                used[call.name] += self.toolbox.is_valid(call)
            params = unforced(params)
        if isinstance(case, Conversation):
            self._keep_own(opening, added, owner)
        data = {"called": [call.name for call in calls_in(added)]} if tools else {}
        transcript = combined(replies)
        return replace(transcript, messages=_plain(added), data=data, truncated=transcript.truncated or bool(calls))

    def _keep_own(self, opening: list[Message], added: list[Message], owner: list[Any]) -> None:
        for count, message in enumerate(added, 1):
            if OWN in message:
                self._own_messages[digest([owner, opening + _plain(added[:count])])] = message[OWN]

    def _with_own(self, opening: list[Message], owner: list[Any]) -> list[Message]:
        return [
            {**message, OWN: own}
            if message.get("tool_calls") and (own := self._own_messages.get(digest([owner, opening[:count]])))
            else message
            for count, message in enumerate(opening, 1)
        ]

    def _declared(self, candidate: Candidate, case: Case) -> dict[str, Any]:
        """A prompt part with a tool's name is that tool's description."""
        names = candidate.prompts.keys() & {tool.name for tool in self.toolbox.tools}
        parts = {name: self.syntax.fill(text_of(candidate.prompts[name]), case).strip() for name in names}
        return {tool.name: tool.declared(parts.get(tool.name)) for tool in self.toolbox.tools}

    def close(self) -> None:
        pass


def _plain(messages: list[Message]) -> list[Message]:
    return [{name: value for name, value in each.items() if name != OWN} for each in messages]


def unforced(params: dict[str, Any]) -> dict[str, Any]:
    """A model that must call a tool at every step could never answer."""
    match params:
        case {"tool_choice": "required" | "any" | {"type": "function" | "tool" | "any"}}:
            return params | {"tool_choice": "auto"}
        case {"tool_choice": {"allowed_tools": dict(allowed)} as choice}:
            return params | {"tool_choice": choice | {"allowed_tools": allowed | {"mode": "auto"}}}
        case {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}} | {
            "tool_config": {"function_calling_config": {"mode": "ANY"}}
        }:
            return {name: value for name, value in params.items() if name not in ("toolConfig", "tool_config")}
    return params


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


@dataclass(frozen=True)
class JudgeAgent:
    """It sends exactly what `llm-rubric` will send with the exported rubric."""

    gateway: Gateway
    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        assert candidate.model
        (rubric,) = candidate.prompts.values()
        params, replies = self.gateway.own_params(candidate.model) | candidate.params, []

        def ask(question: Question) -> Transcript:
            replies.append(self.gateway.ask_judge(question, params, role="agent"))
            return replies[-1]

        metric = build_metric({"type": "llm-rubric", "value": text_of(rubric)})
        answer = Transcript(as_text(case.get(self.field)))
        if not (score := metric.score(case, answer, Judges(ask, [candidate.model]), attempt)):
            raise CaseError("the case leaves empty a field that the rubric names")
        verdict = "pass" if score.value else "fail"
        return replace(combined(replies), output=verdict, data={"reason": score.reason})

    def close(self) -> None:
        pass

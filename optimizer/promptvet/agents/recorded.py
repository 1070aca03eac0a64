"""The `recorded` agent: a field of the case holds the reply."""

import re
from dataclasses import dataclass, replace
from typing import Any

from promptvet.agents.protocol import read_reply
from promptvet.agents.state import State
from promptvet.cases.inputs import as_messages
from promptvet.cases.reading import root
from promptvet.errors import CaseError
from promptvet.models.backend import without_thinking
from promptvet.prompts.candidate import Candidate
from promptvet_metrics import Case, Transcript
from promptvet_metrics.conversations import (
    conversation_in,
    hides_call,
    is_broken_log,
    text_of,
    to_openai_where_known,
    with_spelt_calls,
)
from promptvet_metrics.records import Message
from promptvet_metrics.tools.calls import calls_in
from promptvet_metrics.values import as_text, from_cell


@dataclass(frozen=True)
class RecordedAgent:
    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Unless the reply has `data` of its own, that is the rest of the row, so `of` can reach it."""
        if (value := case.get(self.field)) is None:
            raise CaseError(f'it has no recorded reply in "{self.field}"')
        transcript = without_thinking(read_reply(_as_reply(value), None, None))
        rest = {key: each for key, each in case.fields.items() if key != root(self.field)}
        messages = _with_spelt_calls(transcript)
        # DeepEval's name. A field called `tool_calls` may as well hold what is expected.
        if (called := rest.get("tools_called")) and not calls_in(messages):
            messages = [{"role": "assistant", "tool_calls": _listed(called)}, *messages]
        return replace(transcript, messages=messages, data=transcript.data or rest)

    def close(self) -> None:
        pass


def _with_spelt_calls(transcript: Transcript) -> list[Message]:
    """Messages that spell out no call stay as they were written."""
    messages = to_openai_where_known(transcript.messages) or [{"role": "assistant", "content": transcript.output}]
    read = [with_spelt_calls(each) for each in messages]
    return transcript.messages if read == messages else read


def _listed(calls: Any) -> list[Any]:
    calls = from_cell(calls)
    if isinstance(calls, str):
        return re.findall(r"[^;,，；、\s]+", calls)
    return calls if isinstance(calls, list) else [calls]


def _as_reply(value: Any) -> Any:
    parsed = from_cell(value)
    if isinstance(parsed, dict) and "output" in parsed and not _holds_conversation(parsed["output"]):
        return parsed
    if items := conversation_in(parsed):
        known = [each for each in to_openai_where_known(items) if isinstance(each, dict)]
        said = [text for each in known if each.get("role") == "assistant" and (text := text_of(each))]
        return {"output": said[-1] if said else "", "messages": as_messages(items) or items}
    if isinstance(parsed, str) and is_broken_log(parsed):
        raise CaseError("its recorded messages are not JSON. Write them with `json.dumps`, and do not cut them short")
    # It may be a structured answer, so it is scored as one. A metric that needs its calls fails on it.
    unread = [{"role": "assistant", "content": {"recorded": parsed}}] if hides_call(parsed) else []
    return {"output": as_text(value), "messages": unread}


def _holds_conversation(output: Any) -> bool:
    """As the `output` of OpenAI's Responses and of Bedrock's Converse does."""
    return not isinstance(output, str) and bool(conversation_in(output))

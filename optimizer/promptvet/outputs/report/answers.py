"""What the report shows of an attempt, which is one answer of the agent to a case: its chat, its files and its data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from promptvet.evaluation.objectives import SAVED_LABEL
from promptvet.outputs.report.code_change import FileDiff, file_diffs
from promptvet.records import Attempt, CaseResult
from promptvet_metrics.conversations import UnknownShape, call_in_full, text_of
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import as_text, from_json, is_attachment, wrap_in_list

SPEAKERS_BY_ROLE = {
    "user": "user",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
    "tool": "result",
}


class ChatLine(NamedTuple):
    """One message as the page shows it.

    `speaker` is "user", "assistant", "system", "call", "result" or "other". A call and its result name their `tool`.
    """

    speaker: str
    text: str
    tool: str = ""


def worst_first(attempt: Attempt) -> tuple[float, ...]:
    """The sort key for attempts: errors, then violations, then failures, and within each the lowest score first."""
    return not attempt.error, not attempt.vetoes, bool(attempt.passed), attempt.score or 0


def distinct_attempts(result: CaseResult) -> list[Attempt]:
    """Returns a case's attempts, worst first. Attempts with the same answer and the same failures appear once."""
    distinct: dict[object, Attempt] = {}
    for attempt in sorted(result.attempts, key=worst_first):
        distinct.setdefault((attempt.output, str(attempt.messages), attempt.why, *attempt.vetoes), attempt)
    return list(distinct.values())


def input_lines(attempt: Attempt) -> list[ChatLine]:
    """Returns what the agent was given."""
    if isinstance(attempt.input, str):
        return [ChatLine("user", attempt.input)]
    return list(_chat_lines(attempt.input))


def answer_lines(attempt: Attempt) -> list[ChatLine]:
    """Returns the agent's messages and tool calls. For a conversation, the user's turns are included."""
    lines = list(_chat_lines(attempt.messages))
    if not lines:
        for turn in attempt.turns:
            lines += [ChatLine("user", as_text(turn.input)), ChatLine("assistant", turn.output)]
    if attempt.output and ChatLine("assistant", attempt.output) not in lines[-1:]:
        lines.append(ChatLine("assistant", attempt.output))
    return lines


def opening_message(attempt: Attempt) -> str:
    """Returns the user message that sums up a case: the first of a multi-turn case, and otherwise the last."""
    lines = input_lines(attempt) + answer_lines(attempt)
    messages = [line.text for line in lines if line.speaker == "user" and line.text]
    if not messages:
        return ""
    return messages[0] if attempt.turns else messages[-1]


def simulated_goal(attempt: Attempt) -> str:
    """Returns a simulated user's goal, or "". The attempt's input is the goal if the case gave no first message."""
    if attempt.turns and isinstance(attempt.input, str) and attempt.input != attempt.turns[0].input:
        return attempt.input
    return ""


def quoted_text(reason: object) -> str:
    """Returns what a reason or an error quotes, without promptvet's own words. The page's search matches only that."""
    if isinstance(reason, Reason):
        return quoted_text(list(reason.arguments.values()))
    return "\n".join(map(quoted_text, reason)) if isinstance(reason, list | tuple) else str(reason)


def workspace_changes(attempt: Attempt) -> list[FileDiff]:
    """Returns what the agent did to the files of its workspace."""
    diff = attempt.data.get("diff")
    return file_diffs(diff) if isinstance(diff, str) else []


def data_sections(attempt: Attempt) -> dict[str, str]:
    """Returns the final "state" and the rest of the "data" as indented JSON, each only if there is any."""
    shown_elsewhere = ["state", SAVED_LABEL, *(["diff"] if workspace_changes(attempt) else [])]
    other_data = {name: value for name, value in attempt.data.items() if name not in shown_elsewhere}
    sections = {"state": attempt.data.get("state"), "data": other_data or None}
    return {
        name: json.dumps(value, ensure_ascii=False, indent=2) for name, value in sections.items() if value is not None
    }


def _chat_lines(messages: Sequence[Mapping[str, Any]]) -> Iterator[ChatLine]:
    """Yields a line for each message and each tool call. A message with an unknown role is shown as its JSON."""
    tools_by_call_id: dict[str, str] = {}
    for message in messages:
        speaker = SPEAKERS_BY_ROLE.get(as_text(message.get("role")))
        if not speaker:
            yield ChatLine("other", as_text(message))
            continue
        text = _message_text(message)
        calls = message.get("tool_calls") or []
        if speaker == "result":
            tool = tools_by_call_id.get(as_text(message.get("tool_call_id")), "")
            yield ChatLine(speaker, _without_escapes(text), tool)
        elif text or not calls:
            yield ChatLine(speaker, text)
        for call in wrap_in_list(calls):
            line = _call_line(call)
            yield line
            if isinstance(call, Mapping):
                tools_by_call_id[as_text(call.get("id"))] = line.tool


def _message_text(message: Mapping[str, Any]) -> str:
    """Returns a message's text, followed by a placeholder such as "[image_url]" for each attachment."""
    content = message.get("content")
    text = as_text(content) if isinstance(content, dict) else text_of(dict(message))
    parts = content if isinstance(content, list) else []
    media = [part for part in parts if isinstance(part, dict) and "text" not in part]
    attachments = [f"[{Path(part['path']).name if is_attachment(part) else part.get('type', '…')}]" for part in media]
    return " ".join(filter(None, [text, *attachments]))


def _call_line(call: Any) -> ChatLine:
    try:
        function = call_in_full(call)["function"]
    except (UnknownShape, ValueError):
        return ChatLine("call", as_text(call))
    return ChatLine("call", _without_escapes(function.get("arguments") or ""), as_text(function.get("name") or ""))


def _without_escapes(value: Any) -> str:
    """Returns a value as text. JSON is parsed and written again, since its Chinese often comes as escape codes."""
    return as_text(from_json(value))

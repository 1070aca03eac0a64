"""Shows failures to the proposer model, and checks the text that it sends back."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from promptvet.evaluation.outcome import Outcome
from promptvet.prompts.syntax import Syntax
from promptvet.search.language import change_of_script
from promptvet.search.proposers.context import Context
from promptvet.search.proposers.passages import DELETE
from promptvet_metrics.records import Transcript
from promptvet_metrics.tools.calls import calls_in
from promptvet_metrics.values import as_text, is_empty, quote

CASES_SHOWN = 4
CALLS_SHOWN = 8
SHOWN_CHARS = 1000

_ESCAPE_CODE = re.compile(r"\\u[0-9a-f]{4}|\\U[0-9a-f]{8}|\\x[89a-f][0-9a-f]|&#x?[0-9a-f]{3,6};", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    """`signature` names one in `signatures`, which is imported late as DSPy is slow to load."""

    signature: str
    inputs: dict[str, str]


@dataclass(frozen=True)
class Answer:
    """`text` is the signature's last output field, and `fields` holds any others."""

    text: str = ""
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None


def feedback(context: Context, failures: Sequence[Outcome]) -> str:
    blocks = []
    for outcome in context.random.sample(failures, min(CASES_SHOWN, len(failures))):
        lines = [f"Input: {quote(outcome.case.text, SHOWN_CHARS)}"]
        shown, transcript = context.task.shown(outcome.case), outcome.worst.transcript
        assert transcript
        lines += [f"Input's {name}: {quote(each, SHOWN_CHARS)}" for name, each in shown.items() if not is_empty(each)]
        lines.append(f"Output: {quote(transcript.output, SHOWN_CHARS)}")
        lines += [f"Output's {name}: {quote(each, SHOWN_CHARS)}" for name, each in transcript.data.items()]
        lines += [
            f"Called: {call} → {quote(call.content, 200)}" for call in calls_in(transcript.messages)[:CALLS_SHOWN]
        ]
        if outcome.case.expected is not None:
            lines.append(f"Expected: {quote(outcome.case.expected, SHOWN_CHARS)}")
        for name, reason in outcome.reasons.items():
            lines.append(f"Failed {name}{' (a veto)' * outcome.vetoes.get(name, False)}: {reason[:SHOWN_CHARS]}")
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def ask(context: Context, requests: Sequence[Request], instructions: Sequence[str]) -> list[Answer]:
    """Each request is about one of the `instructions`, whose language its answer must keep."""
    if not requests:
        return []
    from promptvet.search.proposers import signatures
    from promptvet_metrics.signatures import messages_for

    assert context.task.ask_proposer
    forms = [_told_of(context.task.syntax, getattr(signatures, each.signature)) for each in requests]
    replies = context.task.ask_proposer([messages_for(f, each.inputs) for f, each in zip(forms, requests, strict=True)])
    names = " ".join([DELETE, *(as_text(case.expected) for case in context.task.train if case.expected is not None)])
    return [_read(*each, names) for each in zip(forms, replies, instructions, strict=True)]


def _told_of(syntax: Syntax, signature: Any) -> Any:
    """A rule is escaped here afterwards. A rewrite is taken as a template."""
    if not syntax.name:
        return signature
    is_rule = "rule" in signature.output_fields
    task = "Write the sentence as plain text, with no slots or escapes" if is_rule else "It must stay a valid one"
    return signature.with_instructions(f"{signature.instructions}\nThe instruction is {syntax.description}. {task}.")


def _read(signature: Any, reply: Transcript | str, instruction: str, names: str) -> Answer:
    from promptvet_metrics.signatures import parse_reply

    if isinstance(reply, str):
        return Answer(problem=f"the proposer failed: {reply}")
    if reply.truncated:
        return Answer(problem="the proposer's reply was cut short")
    *_, last = signature.output_fields
    # Small models often answer without the tags.
    fields = parse_reply(signature, reply.output) or {last: reply.output}
    text = re.sub(r"\r\n?", "\n", fields.pop(last)).strip()
    wrapping = rf'</?(?:{"|".join(signature.fields)})>|\[\[ ## |\A```.*```\Z|\A\{{\s*"'
    if not text:
        return Answer(problem="the proposer's reply is empty")
    if any(each not in instruction for each in re.findall(wrapping, text, re.DOTALL)):
        return Answer(problem=f"the proposer's reply is still wrapped in its formatting: {quote(text, 60)}")
    if any(each not in instruction for each in _ESCAPE_CODE.findall(text)):
        return Answer(problem=f"the proposer wrote escape codes in place of text: {quote(text, 60)}")
    if change := change_of_script(instruction, text, names):
        return Answer(problem=f"changes the language, from {change} script: {quote(text, 60)}")
    return Answer(text, fields)

"""Metrics that hold the output to what the agent was given."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, ClassVar

from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.metric import Metric, TranscriptPath, read
from promptvet_metrics.numerals import numbers_either_way, numbers_in, written
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import as_text, from_cell, is_empty, listed

# A list's numbering and a footnote's mark claim nothing.
_MARKS = re.compile(
    r"^[ \t#*]*(?:\d{1,2}(?:\.(?!\d)|[)）、])|[(（]\d{1,2}[)）])(?=.*\w)|(?<=.)[\[【]\^?\d{1,2}[\]】]", re.M
)


class Grounded(Metric, frozen=True):
    needs_context: ClassVar[bool] = False

    context: TranscriptPath | None = None

    def passages(self, case: Case, transcript: Transcript) -> list[Any]:
        """What `context` points to; by default, the case's `context` and the tool results."""
        if self.context:
            found = [read(transcript, self.context)]
        else:
            messages = to_openai_where_known(transcript.messages)
            results = [each.get("content") for each in messages if each.get("role") in ("tool", "function")]
            found = [case.get("context"), *results]
        groups = [each if isinstance(each, list) else [each] for each in map(from_cell, found)]
        return [passage for group in groups for passage in group if not is_empty(passage)]


class GroundedNumbers(Grounded, frozen=True):
    yes_or_no: ClassVar[bool] = True
    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        sources = [case.text, *(text for passage in self.passages(case, transcript) for text in _texts(passage))]
        known = {number for text in sources for number in numbers_either_way(text)}
        unknown = [number for text in _texts(target) for number in _unknown(_MARKS.sub(" ", text), known)]
        if invented := list(dict.fromkeys(map(written, unknown))):
            return Score(0, f"numbers that are in neither the input nor the context: {listed(invented)}")
        return Score(1, "every number is in the input or the context")


def _unknown(text: str, known: set[Decimal]) -> list[Decimal]:
    """None if either reading is grounded: 42，399元 may be a size and a price."""
    joined, apart = (
        [each.copy_abs() for each in numbers_in(text, apart=apart) if each.copy_abs() not in known]
        for apart in (False, True)
    )
    return joined if apart else []


def _texts(value: Any) -> Iterator[str]:
    """Piece by piece, since JSON would write a line break as \\n and a small number as 1e-05."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    else:
        yield f"{value:.12f}" if isinstance(value, float) and "e" in repr(value) else as_text(value)

"""Metrics that hold the output to what the agent was given: its numbers and its citations."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, ClassVar

from pydantic import field_validator

from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.metric import Metric, TranscriptPath, ValueMetric, read
from promptvet_metrics.numerals import numbers_either_way, numbers_in, written
from promptvet_metrics.patterns import compile_pattern
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.values import as_phrases, as_text, from_cell, is_empty, listed, normal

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


SOURCE_KEYS = ("id", "source", "title", "url", "name", "doc_id", "source_id")

_URL = re.compile(r"https?://(?:[\w./?=&%#~+:@-]|\(\w+\))*(?:[\w/]|\(\w+\))")
# Chinese puts no space after a URL, so one may run on into the sentence.
_RUN_ON = re.compile(r"(?<=[A-Za-z\d])[^\x00-\x7f].*")
_LINK = re.compile(r"""\[[^\[\]\n]*\]\(((?:[^()\s]|\(\w+\))+)(?: +"[^"]*")?\)""")
_BRACKETS = re.compile(r"[\[【]\^?(?:(?:sources?|来源) ?[:：])?([^\[\]【】\n]+)[\]】]", re.IGNORECASE)
_LABEL = re.compile(r"^([^\s:：]+)[:：]", re.MULTILINE)


class Citations(Grounded, ValueMetric, frozen=True):
    yes_or_no: ClassVar[bool] = True

    needs_context: ClassVar[bool] = True

    value: Any = None
    pattern: str | None = None
    ignore_case: bool = False

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        if compile_pattern(pattern).groups > 1:
            raise ValueError("has several groups. Keep one, round the source's name, and write the rest as (?:…)")
        return pattern

    def prepare(self, value: Any) -> list[str] | None:
        return None if value is None else as_phrases(value)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        if (sources := self.wanted(case)) is None:
            sources = [
                name
                for position, passage in enumerate(self.passages(case, transcript), 1)
                for name in self._names(passage, position)
            ]
        known = {normal(each, self.ignore_case) for each in sources}
        choices = f"the sources are: {listed(dict.fromkeys(sources)) or 'none'}"
        cited = [
            piece
            for each in self._cited(target)
            for piece in ([normal(each)] if normal(each, self.ignore_case) in known else _pieces(each))
        ]
        if not cited:
            return Score(0, f"cites no source; {choices}")
        if unknown := [each for each in cited if normal(each, self.ignore_case) not in known]:
            return Score(0, f"cites what it was not given: {listed(dict.fromkeys(unknown))}; {choices}")
        return Score(1, f"cites: {listed(dict.fromkeys(cited))}")

    def _cited(self, target: Any) -> list[str]:
        if isinstance(target, list):
            return [normal(each) for each in target]
        text = normal(target)
        if self.pattern:
            return list(compile_pattern(self.pattern).findall(text))
        rest = _LINK.sub(" ", text)
        return [*_LINK.findall(text), *_BRACKETS.findall(rest), *_URL.findall(_BRACKETS.sub(" ", rest))]

    def _names(self, passage: Any, position: int) -> list[str]:
        """What a passage can be cited as. One that has no name of its own goes by its position."""
        if isinstance(passage, Mapping):
            return [*_record_names(passage), *_urls(as_text(passage))] or [*passage, str(position)]
        text = normal(passage)
        if marked := [found[1].strip() for line in text.splitlines() if (found := _BRACKETS.match(line.lstrip("-* ")))]:
            return [*marked, *_urls(text)]
        bare = [text] if text.isascii() and len(text.split()) == 1 else []
        return [str(position), *bare, *_LABEL.findall(_URL.sub(" ", text)), *_urls(text)]


def _record_names(value: Any) -> Iterator[str]:
    """At any depth, since a tool wraps its results and a retriever its metadata."""
    if isinstance(value, Mapping):
        yield from (normal(value[key]) for key in SOURCE_KEYS if isinstance(value.get(key), (str, int)))
        value = list(value.values())
    for item in value if isinstance(value, list) else []:
        yield from _record_names(item)


def _urls(text: str) -> list[str]:
    return list(dict.fromkeys(form for url in _URL.findall(text) for form in (url, _RUN_ON.sub("", url))))


def _pieces(citation: str) -> list[str]:
    """One bracket may hold several sources, or a range of them."""
    if _URL.fullmatch(citation):
        return [_RUN_ON.sub("", citation)]
    pieces = [normal(each) for each in re.split("[,，、;；]", citation) if each.strip()]
    ranges = {each: re.fullmatch(r"(\d\d?)[-–](\d\d?)", each) for each in pieces}
    spans = {each: range(int(found[1]), int(found[2]) + 1) for each, found in ranges.items() if found}
    return [str(name) for each in pieces for name in spans.get(each) or [each]]

"""Metrics that compare text, by its words, its Markdown, its numbers or its meaning."""

import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from itertools import pairwise
from typing import Any, ClassVar, Self

from markdown_it import MarkdownIt
from pydantic import Field, NonNegativeInt, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, Share, ValueMetric
from promptvet_metrics.numerals import Lone, last_box, numbers_in, written
from promptvet_metrics.patterns import Pattern, compile_pattern
from promptvet_metrics.records import Case, MetricError, Score, Transcript
from promptvet_metrics.values import (
    SHEET_TRUTHS,
    as_phrases,
    as_text,
    fill,
    from_cell,
    listed,
    normal,
    parse_json,
    quote,
    same_json,
    truth,
)

# Scripts that put no spaces between words count by character: kana, Chinese and Thai.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff\u0e00-\u0e7f"
# Vowel signs and accents, which `\w` leaves out.
_MARKS = r"\u0300-\u036f\u0900-\u0963\u0981-\u0df3"
_TOKEN = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}])+")
TOKENS_SHOWN = 12


class TextComparison(ValueMetric, frozen=True):
    ignore_case: bool = False

    def normal(self, value: Any) -> str:
        return normal(value, self.ignore_case)


class OneText(TextComparison, frozen=True):
    """The value is a single text."""

    def prepare(self, value: Any) -> Any:
        if isinstance(value, (list, Mapping)):
            raise ValueError(f"{self.type} takes one text. Quote it, or for a list use a type such as contains-any")
        return normal(value)


class Phrases(TextComparison, frozen=True):
    """The value is a list of texts."""

    def prepare(self, value: Any) -> list[str]:
        return as_phrases(value)

    def found(self, target: Any, phrases: list[str]) -> list[str]:
        text = self.normal(target)
        return [phrase for phrase in phrases if self.normal(phrase) in text]


class Equals(TextComparison, frozen=True):
    yes_or_no: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        wanted = self.wanted(case)
        parsed = from_cell(wanted)
        any_of = parsed if isinstance(parsed, list) and all(isinstance(each, str) for each in parsed) else []
        if any(self._same(target, option) for option in (wanted, *any_of)):
            return Score(1, f"is {quote(target)}")
        return Score(0, f"expected {' or '.join(map(quote, any_of or [wanted]))}, got {quote(target)}")

    def _same(self, target: Any, wanted: Any) -> bool:
        if self.normal(target) == self.normal(wanted):
            return True
        if isinstance(target, bool) and isinstance(wanted, str):
            return target is truth(wanted)
        if normal(wanted) in SHEET_TRUTHS:
            return normal(target).upper() == normal(wanted)
        both_text = isinstance(target, str) and isinstance(wanted, str)
        return not both_text and same_json(_as_json(target), _as_json(wanted), self.ignore_case)


def _as_json(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


class OneOf(Phrases, frozen=True):
    yes_or_no: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        options = self.wanted(case)
        found = self.normal(target) in map(self.normal, options)
        return Score(found, f"{quote(target)} is {'' if found else 'not '}one of: {listed(options)}")


class StartsWith(OneText, frozen=True):
    yes_or_no: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        start = self.wanted(case)
        found = self.normal(target).startswith(self.normal(start))
        return Score(found, f"{quote(target, 60)} {'starts' if found else 'does not start'} with {quote(start)}")


class Contains(OneText, frozen=True):
    yes_or_no: ClassVar[bool] = True
    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        phrase = self.wanted(case)
        found = self.normal(phrase) in self.normal(target)
        return Score(found, f"{'contains' if found else 'missing'}: {phrase}")


class ContainsAny(Phrases, frozen=True):
    yes_or_no: ClassVar[bool] = True
    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        phrases = self.wanted(case)
        if found := self.found(target, phrases):
            return Score(1, f"contains: {listed(found)}")
        return Score(0, f"contains none of: {listed(phrases)}")


class ContainsAll(Phrases, frozen=True):
    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        phrases = self.wanted(case)
        found = self.found(target, phrases)
        if missing := [phrase for phrase in phrases if phrase not in found]:
            return Score(len(found) / len(phrases), f"missing: {listed(missing)}")
        return Score(1, "nothing is missing")


class TokenF1(OneText, frozen=True):
    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        given, wanted = (self._tokens(each) for each in (target, self.wanted(case)))
        differences = [
            f"{kind}: {listed(list(tokens)[:TOKENS_SHOWN])}"
            for kind, tokens in (("missing", wanted - given), ("extra", given - wanted))
            if tokens
        ]
        f1 = 2 * (given & wanted).total() / (given.total() + wanted.total())
        return Score(f1, "; ".join(differences) or "has the same words")

    def _tokens(self, value: Any) -> Counter[str]:
        """Punctuation counts only in a text that has nothing else."""
        text = self.normal(value)
        return Counter(_TOKEN.findall(text) or [text])


class Regex(TextComparison, frozen=True):
    yes_or_no: ClassVar[bool] = True

    def wanted(self, case: Case) -> Any:
        return self.prepare(fill(self.value, case, escape=re.escape))

    def prepare(self, value: Any) -> Pattern:
        if isinstance(value, (list, Mapping)):
            raise ValueError("regex takes one pattern. Put it in single quotes")
        return compile_pattern(as_text(value), self.ignore_case)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        pattern = self.wanted(case)
        if found := pattern.search(normal(target)):
            return Score(1, f"{quote(found[0])} matches the pattern {pattern.text}")
        return Score(0, f"nothing in {quote(target)} matches the pattern {pattern.text}")


class Length(Metric, frozen=True):
    yes_or_no: ClassVar[bool] = True

    min: NonNegativeInt = 0
    max: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.max is None and "min" not in self.model_fields_set:
            raise ValueError("length has no limit. Give min, max or both")
        if self.max is not None and self.min > self.max:
            raise ValueError("min is above max. Swap them")
        return self

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        length = len(normal(target))
        if length < self.min:
            return Score(0, f"too short: {length} characters, and the least is {self.min}")
        if self.max is not None and length > self.max:
            return Score(0, f"too long: {length} characters, and the most is {self.max}")
        return Score(1, f"{length} characters long")


_PARSER = MarkdownIt()
_NUMBERING = re.compile(
    r"^[(（]?(?:\d\d?(?:\.\d\d?)*|[IVX]+(?=[.)])|[一二三四五六七八九十]+(?=[、）)]))[.．)）、\s]\s*"
)


def headings(text: str) -> list[str]:
    return [
        "".join(child.content for child in inline.children or [])
        for opening, inline in pairwise(_PARSER.parse(text))
        if opening.type == "heading_open"
    ]


def code_blocks(text: str) -> list[tuple[str, str]]:
    """Each fenced block's language and code."""
    return [
        (each.info.strip().lower().partition(" ")[0], each.content)
        for each in _PARSER.parse(text)
        if each.type == "fence"
    ]


class Sections(Phrases, frozen=True):
    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        wanted, found = self.wanted(case), headings(normal(target))
        present = {self._title(form) for each in found for form in (each, _NUMBERING.sub("", each))}
        if missing := [each for each in wanted if self._title(each) not in present]:
            return Score(1 - len(missing) / len(wanted), f"missing Markdown headings: {listed(missing)}")
        return Score(1, "no heading is missing")

    def _title(self, heading: str) -> str:
        return self.normal(heading.lstrip("#").rstrip(":："))


class Similar(ValueMetric, frozen=True):
    """With a list of texts as `value`, the closest counts."""

    threshold: Share = 0.8

    def prepare(self, value: Any) -> list[str]:
        if isinstance(value, Mapping) or from_cell(value) == []:
            raise ValueError("similar takes a text, or a list of texts. Give one")
        return as_phrases(value) if isinstance(from_cell(value), list) else [normal(value)]

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        if not judges or not judges.cosines:
            raise MetricError("similar needs an embedder. Give the judges their `cosines`")
        wanted = self.wanted(case)
        cosine, closest = max(zip(judges.cosines(normal(target), wanted), wanted, strict=True))
        return Score(min(1, max(0, cosine)), f"has a similarity of {cosine:.2f} to {quote(closest)}")


def embedding_calls(metric: Metric, case: Case) -> int:
    """One for each `similar` that applies: the metric itself, or its checkpoints."""
    if not metric.applies(case):
        return 0
    return isinstance(metric, Similar) + sum(embedding_calls(each, case) for each in metric.inner(case).values())


def _numbers(value: Any) -> list[Decimal]:
    if type(value) in (int, float):
        return [Decimal(str(value))]
    text = normal(value)
    without_footnotes = re.sub(r"\[\^?\d{1,2}\]", " ", text)
    return numbers_in(without_footnotes, Lone.ABOVE_ONE) or numbers_in(text, Lone.ALL)


class Number(ValueMetric, frozen=True):
    yes_or_no: ClassVar[bool] = True

    tolerance: float = Field(default=0, ge=0, allow_inf_nan=False)

    def prepare(self, value: Any) -> Decimal:
        if len(numbers := _numbers(value)) != 1 or not numbers[0].is_finite():
            raise ValueError(f"{quote(value)} is not one number. Write it as 1280.5")
        return numbers[0]

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        wanted, tolerance = self.wanted(case), Decimal(str(self.tolerance))
        goal = written(wanted) + f" ± {written(tolerance)}" * bool(tolerance)
        boxed = _numbers(last_box(normal(target)))
        if not (numbers := boxed or _numbers(target)):
            return Score(0, f"expected {goal}, and there is no number in {quote(target)}")
        found = f"the {'boxed' if boxed else 'last'} number is {written(numbers[-1])}"
        if numbers[-1].is_finite() and abs(numbers[-1] - wanted) <= tolerance:
            return Score(1, found)
        return Score(0, f"expected {goal}, and {found}")

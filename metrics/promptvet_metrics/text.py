"""Metrics that compare the output as text: by its characters, words, headings, final number or meaning.

Texts are trimmed and put in Unicode's NFC form before they are compared.

    >>> metric = ContainsAll(type="contains-all", value=["refund", "14 days"])
    >>> score = metric.score(Case("1", "Can I return it?"), Transcript("Yes, for a full refund."))
    >>> score.value, score.reason
    (0.5, 'missing: 14 days')
"""

import re
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from functools import cache
from itertools import pairwise
from typing import Any, ClassVar, Self

from pydantic import Field, NonNegativeInt, model_validator

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, Share, ValueMetric
from promptvet_metrics.numerals import Lone, readings_in, written
from promptvet_metrics.numerals.formulas import last_box
from promptvet_metrics.patterns import Pattern, compile_pattern
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import (
    SHEET_TRUTHS,
    Case,
    MetricError,
    Score,
    Transcript,
    as_phrases,
    as_text,
    excerpt,
    fields_in,
    fill,
    from_cell,
    is_empty,
    join_reasons,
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
_COMBINING_MARKS = r"\u0300-\u036f\u0900-\u0963\u0981-\u0df3"
# A token for `token-f1`: one character of an unspaced script, or a word of any other.
_TOKEN = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_COMBINING_MARKS}])+")
# The number before a heading: "1.2", "IV." or "三、".
_NUMBERING = re.compile(
    r"^[(（]?(?:\d\d?(?:\.\d\d?)*|[IVX]+(?=[.)])|[一二三四五六七八九十]+(?=[、）)]))[.．)）、\s]\s*"
)
_FOOTNOTE = re.compile(r"\[\^?\d{1,2}\]")

MAX_TOKENS_SHOWN = 12


class TextComparison(ValueMetric, frozen=True):
    """A metric that compares text.

    Attributes:
        ignore_case: Ignore upper and lower case. Text is always trimmed, and put in Unicode's NFC form.
    """

    ignore_case: bool = False

    def normal(self, value: Any) -> str:
        return normal(value, self.ignore_case)


class OneText(TextComparison, frozen=True):
    """A metric whose `value` is a single text."""

    def prepare(self, value: Any) -> Any:
        if isinstance(value, (list, Mapping)):
            raise ValueError(Reason("metric_option.one_text", type=self.type))
        return normal(value)


class Phrases(TextComparison, frozen=True):
    """A metric whose `value` is a list of texts."""

    def prepare(self, value: Any) -> list[str]:
        return as_phrases(value)

    def phrases_in(self, target: Any, phrases: list[str]) -> list[str]:
        text = self.normal(target)
        return [phrase for phrase in phrases if self.normal(phrase) in text]


class Equals(TextComparison, frozen=True):
    """`equals`: whether the output equals `value`, or any text in a list. What is not text is compared as JSON."""

    yes_or_no: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        wanted = self.wanted(case)
        parsed = from_cell(wanted)
        is_list_of_texts = isinstance(parsed, list) and all(isinstance(item, str) for item in parsed)
        alternatives = parsed if is_list_of_texts else []
        if any(self._same(target, option) for option in (wanted, *alternatives)):
            return Score(1, Reason("metric.is", given=excerpt(target)))
        options = [quote(option) for option in alternatives or [wanted]]
        return Score(0, Reason("metric.expected", wanted=options, given=excerpt(target)))

    def _same(self, target: Any, wanted: Any) -> bool:
        """Returns whether two values are equal as text, as booleans or as JSON.

        The expected value often comes from a spreadsheet, where a boolean is "yes" or "TRUE" and a number is text.
        """
        if self.normal(target) == self.normal(wanted):
            return True
        if isinstance(target, bool) and isinstance(wanted, str):
            return target is truth(wanted)
        if normal(wanted) in SHEET_TRUTHS:
            return normal(target).upper() == normal(wanted)
        both_text = isinstance(target, str) and isinstance(wanted, str)
        return not both_text and same_json(_as_json(target), _as_json(from_cell(wanted)), self.ignore_case)


class OneOf(Phrases, frozen=True):
    """`one-of`: whether the output is one of a list of texts."""

    yes_or_no: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        options = self.wanted(case)
        is_option = self.normal(target) in map(self.normal, options)
        kind = "metric.one_of" if is_option else "metric.not_one_of"
        return Score(is_option, Reason(kind, given=excerpt(target), options=listed(options)))


class StartsWith(OneText, frozen=True):
    """`starts-with`: whether the output starts with `value`."""

    yes_or_no: ClassVar[bool] = True
    checks_form: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        start = self.wanted(case)
        starts = self.normal(target).startswith(self.normal(start))
        kind = "metric.starts" if starts else "metric.does_not_start"
        return Score(starts, Reason(kind, given=excerpt(target, 60), start=excerpt(start)))


class Contains(OneText, frozen=True):
    """`contains`: whether the output contains `value`."""

    yes_or_no: ClassVar[bool] = True
    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        phrase = self.wanted(case)
        if self.normal(phrase) in self.normal(target):
            return Score(1, Reason("metric.contains", items=phrase))
        return Score(0, Reason("metric.missing", items=phrase))


class ContainsAny(Phrases, frozen=True):
    """`contains-any`: whether the output contains any of a list of texts."""

    yes_or_no: ClassVar[bool] = True
    searches_text: ClassVar[bool] = True

    def applies(self, case: Case) -> bool:
        """Returns whether the case has the fields of any forbidden text, or else of every text."""
        return bool(self._forbidden(case)) or super().applies(case)

    def wanted(self, case: Case) -> Any:
        """Returns the texts for a case. One that is forbidden stays so, even if the case lacks another's field."""
        forbidden = self._forbidden(case)
        return self.prepare(fill(forbidden, case)) if forbidden else super().wanted(case)

    def _forbidden(self, case: Case) -> list[Any]:
        """Returns the items of a `not-contains-any` list whose fields the case has."""
        if not self.inverted or not isinstance(self.value, list):
            return []
        return [item for item in self.value if not any(is_empty(case.get(name)) for name in fields_in(item))]

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        phrases = self.wanted(case)
        if present := self.phrases_in(target, phrases):
            return Score(1, Reason("metric.contains", items=listed(present)))
        return Score(0, Reason("metric.contains_none", items=listed(phrases)))


class ContainsAll(Phrases, frozen=True):
    """`contains-all`: the share of a list of texts that the output contains."""

    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        phrases = self.wanted(case)
        present = self.phrases_in(target, phrases)
        if missing := [phrase for phrase in phrases if phrase not in present]:
            return Score(len(present) / len(phrases), Reason("metric.missing", items=listed(missing)))
        return Score(1, Reason("metric.nothing_missing"))


class TokenF1(OneText, frozen=True):
    """`token-f1`: the F1 of the words shared with `value`, or of the characters in Chinese, Japanese and Thai."""

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        given = self._tokens(target)
        wanted = self._tokens(self.wanted(case))
        f1 = 2 * (given & wanted).total() / (given.total() + wanted.total())
        differences = []
        if missing := list(wanted - given):
            differences.append(Reason("metric.missing", items=listed(missing[:MAX_TOKENS_SHOWN])))
        if extra := list(given - wanted):
            differences.append(Reason("metric.extra", items=listed(extra[:MAX_TOKENS_SHOWN])))
        return Score(f1, join_reasons(differences) if differences else Reason("metric.same_words"))

    def _tokens(self, value: Any) -> Counter[str]:
        """Returns the count of each word. Punctuation counts only in a text that has nothing else."""
        text = self.normal(value)
        return Counter(_TOKEN.findall(text) or [text])


class Regex(TextComparison, frozen=True):
    """`regex`: whether Python's `re.search` finds `value`. A `{{field}}` within a pattern is matched literally."""

    yes_or_no: ClassVar[bool] = True

    def wanted(self, case: Case) -> Any:
        return self.prepare(fill(self.value, case, escape=re.escape))

    def prepare(self, value: Any) -> Pattern:
        if isinstance(value, (list, Mapping)):
            raise ValueError(Reason("metric_option.one_pattern"))
        return compile_pattern(as_text(value), self.ignore_case)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        pattern = self.wanted(case)
        if match := pattern.search(normal(target)):
            return Score(1, Reason("metric.matches", found=excerpt(match[0]), pattern=pattern.text))
        return Score(0, Reason("metric.no_match", given=excerpt(target), pattern=pattern.text))


class Length(Metric, frozen=True):
    """`length`: whether the output's length is within limits.

    Attributes:
        min: The fewest characters.
        max: The most characters.
    """

    yes_or_no: ClassVar[bool] = True

    min: NonNegativeInt = 0
    max: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.max is None and "min" not in self.model_fields_set:
            raise ValueError(Reason("metric_option.no_length"))
        if self.max is not None and self.min > self.max:
            raise ValueError(Reason("metric_option.min_above_max"))
        return self

    def targets(self, transcript: Transcript) -> list[Any]:
        """Returns the longest of the targets, so that a short goodbye cannot stand in for a long answer."""
        targets = super().targets(transcript)
        return targets if self.inverted else [max(targets, key=lambda target: len(normal(target)))]

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        length = len(normal(target))
        if length < self.min:
            return Score(0, Reason("metric.too_short", length=length, least=self.min))
        if self.max is not None and length > self.max:
            return Score(0, Reason("metric.too_long", length=length, most=self.max))
        return Score(1, Reason("metric.length", length=length))


class Sections(Phrases, frozen=True):
    """`sections`: the share of the listed Markdown headings that are present, at any level and with any numbering."""

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        wanted = self.wanted(case)
        present = set()
        for heading in _headings(normal(target)):
            present |= {self._title(heading), self._title(_NUMBERING.sub("", heading))}
        if missing := [heading for heading in wanted if self._title(heading) not in present]:
            return Score(1 - len(missing) / len(wanted), Reason("metric.headings_missing", headings=listed(missing)))
        return Score(1, Reason("metric.all_headings"))

    def _title(self, heading: str) -> str:
        return self.normal(heading.lstrip("#").rstrip(":："))


class Number(ValueMetric, frozen=True):
    """`number`: whether the number in the last `\\boxed{}`, or else the last in the output, is `value`.

    Attributes:
        tolerance: The difference allowed.
    """

    yes_or_no: ClassVar[bool] = True
    joins_answers: ClassVar[bool] = True

    tolerance: float = Field(default=0, ge=0, allow_inf_nan=False)

    def prepare(self, value: Any) -> list[Decimal]:
        """Returns the readings of the expected number. Raises ValueError unless the value holds exactly one."""
        numbers = _numbers(value)
        if len(numbers) != 1 or not numbers[0][0].is_finite():
            raise ValueError(Reason("metric_option.one_number", value=quote(value)))
        return numbers[0]

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        wanted = self.wanted(case)
        tolerance = Decimal(str(self.tolerance))
        goal = f"{written(wanted[0])} ± {written(tolerance)}" if tolerance else written(wanted[0])
        boxed = _numbers(last_box(normal(target)))
        numbers = boxed or _numbers(target)
        if not numbers:
            return Score(0, Reason("metric.no_number", wanted=goal, given=excerpt(target)))
        answers = numbers[-1]
        right = [
            answer for answer in answers for value in wanted if answer.is_finite() and abs(answer - value) <= tolerance
        ]
        given = right[0] if right else answers[0]
        reading = Reason("metric.number_boxed" if boxed else "metric.number_last", number=written(given))
        if right:
            return Score(1, reading)
        return Score(0, Reason("metric.wrong_number", wanted=goal, found=reading))


class Similar(ValueMetric, frozen=True):
    """`similar`: the cosine similarity of the output's embedding to that of `value`, or of the closest in a list.

    Attributes:
        threshold: The lowest similarity that passes.
    """

    threshold: Share = 0.8

    def prepare(self, value: Any) -> list[str]:
        if isinstance(value, Mapping) or from_cell(value) == []:
            raise ValueError(Reason("metric_option.texts"))
        return as_phrases(value) if isinstance(from_cell(value), list) else [normal(value)]

    def assess(self, target: Any, case: Case, transcript: Transcript, judges: Judges | None, attempt: int) -> Score:
        if not judges or not judges.cosines:
            raise MetricError(Reason("metric_error.needs_embedder"))
        wanted = self.wanted(case)
        cosine, closest = max(zip(judges.cosines(normal(target), wanted), wanted, strict=True))
        return Score(min(1, max(0, cosine)), Reason("metric.similarity", cosine=float(cosine), wanted=excerpt(closest)))


def embedding_calls(metric: Metric, case: Case) -> int:
    """Returns how many embedding calls a metric needs for a case: one for each `similar`, nested ones included."""
    if not metric.applies(case):
        return 0
    if isinstance(metric, Similar):
        return 1
    return sum(embedding_calls(checkpoint, case) for checkpoint in metric.inner(case).values())


@cache
def _markdown() -> Any:
    # Imported late: every command loads this file, and few metrics read Markdown.
    from markdown_it import MarkdownIt

    return MarkdownIt()


def code_blocks(text: str) -> list[tuple[str, str]]:
    """Returns the language and the code of each fenced block in a Markdown text."""
    return [
        (token.info.strip().lower().partition(" ")[0], token.content)
        for token in _markdown().parse(text)
        if token.type == "fence"
    ]


def _headings(text: str) -> list[str]:
    """Returns the text of each Markdown heading. The parser puts it in the token after `heading_open`."""
    return [
        "".join(child.content for child in inline.children or [])
        for opening, inline in pairwise(_markdown().parse(text))
        if opening.type == "heading_open"
    ]


def _as_json(value: Any) -> Any:
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _numbers(value: Any) -> list[list[Decimal]]:
    """Returns each number in a value, as its readings. Footnote marks and a lone "one" are the last resort."""
    if type(value) in (int, float):
        return [[Decimal(str(value))]]
    text = normal(value)
    without_footnotes = _FOOTNOTE.sub(" ", text)
    return readings_in(without_footnotes, Lone.ABOVE_ONE) or readings_in(text, Lone.ALL)

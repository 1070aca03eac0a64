"""Metrics that catch made-up numbers and sources: `grounded-numbers` and `citations`.

Both check the output against the "passages": the retrieved documents and tool results that the agent had. The base
class `Grounded` finds the passages, and the LLM-judged metrics inherit it too.

    >>> case = Case("1", "How much is the lamp?", fields={"context": "The lamp costs $1,280."})
    >>> GroundedNumbers(type="grounded-numbers").score(case, Transcript("It is $1280, plus $15 postage.")).reason
    'numbers that are in neither the input nor the context: 15'
"""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, ClassVar

from pydantic import field_validator

from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.metric import Metric, TranscriptPath, ValueMetric, read
from promptvet_metrics.numerals import (
    in_smaller_units,
    numbers_either_way,
    numbers_quoted,
    positions_in,
    readings_in,
    written,
)
from promptvet_metrics.patterns import compile_pattern
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import (
    Case,
    Score,
    Transcript,
    as_phrases,
    as_text,
    from_cell,
    is_empty,
    listed,
    normal,
    wrap_in_list,
)

# List numbering such as "1." and footnote marks such as "[2]" are not claims, so their numbers are not checked.
_NUMBERING_OR_FOOTNOTE = re.compile(
    r"^[ \t#*]*(?:\d{1,2}(?:\.(?!\d)|[)）、])|[(（]\d{1,2}[)）])(?=.*\w)|(?<=.)[\[【]\^?\d{1,2}[\]】]", re.M
)
_SENTENCE_END = re.compile(r"(?<=[.;]) (?=\D)|[\n。；]")

# When a passage is an object, it can be cited by the value of any of these keys.
SOURCE_KEYS = ("id", "source", "title", "url", "name", "doc_id", "source_id")

_URL = re.compile(r"https?://(?:[\w./?=&%#~+:@-]|\(\w+\))*(?:[\w/]|\(\w+\))")
# Chinese puts no space after a URL, so one may run on into the sentence.
_TEXT_AFTER_URL = re.compile(r"(?<=[A-Za-z\d])[^\x00-\x7f].*")
# A Markdown link, [text](target). The group is the target.
_LINK = re.compile(r"""\[[^\[\]\n]*\]\(((?:[^()\s]|\(\w+\))+)(?: +"[^"]*")?\)""")
# A citation in brackets, such as [1], [^faq] or [source: faq]. The group is the name.
_BRACKETS = re.compile(r"[\[【]\^?(?:(?:sources?|来源) ?[:：])?([^\[\]【】\n]+)[\]】]", re.IGNORECASE)
# A name that starts a line of a passage, as in "faq: Returns are free."
_LABEL = re.compile(r"^([^\s:：]+)[:：]", re.MULTILINE)


class Grounded(Metric, frozen=True):
    """A metric that reads the passages that the agent had.

    Attributes:
        context: A JMESPath to the retrieved passages. The default is the case's `context`, and the tool results.
    """

    needs_context: ClassVar[bool] = False
    """Whether the type is meaningless for a case that has no passages."""

    context: TranscriptPath | None = None

    def passages(self, case: Case, transcript: Transcript) -> list[Any]:
        """Returns the passages that `context` points to: by default, the case's `context` and the tool results."""
        if self.context:
            sources = [read(transcript, self.context)]
        else:
            sources = [case.get("context")]
            for message in to_openai_where_known(transcript.messages):
                if message.get("role") in ("tool", "function"):
                    sources.append(message.get("content"))
        passages = []
        for source in map(from_cell, sources):
            passages += wrap_in_list(source)
        return [passage for passage in passages if not is_empty(passage)]


class GroundedNumbers(Grounded, frozen=True):
    """`grounded-numbers`: whether every number in the output is in the input or the context."""

    yes_or_no: ClassVar[bool] = True
    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        sources = [case.text, *(text for passage in self.passages(case, transcript) for text in _texts(passage))]
        texts = [_NUMBERING_OR_FOOTNOTE.sub(" ", text) for text in _texts(target)]
        # How the reply uses a number shows what a slash in a source means.
        reply = "\n".join(texts) if "/" in "".join(sources) else ""
        quoted, positions = numbers_quoted(reply), positions_in(reply)
        known = {number for text in sources for number in numbers_either_way(text, quoted, positions)}
        unknown = [number for text in texts for number in _unknown_numbers(text, known)]
        if invented := list(dict.fromkeys(map(written, unknown))):
            return Score(0, Reason("metric.invented_numbers", numbers=listed(invented)))
        return Score(1, Reason("metric.grounded_numbers"))


class Citations(Grounded, ValueMetric, frozen=True):
    """`citations`: whether the output cites at least one source, and only sources that the agent was given.

    Attributes:
        value: The sources. The default is the passages in the context.
        pattern: A regular expression for another style of citation. It can have one group, for the name.
        ignore_case: Ignore upper and lower case. Text is always trimmed, and put in Unicode's NFC form.
    """

    yes_or_no: ClassVar[bool] = True
    needs_context: ClassVar[bool] = True
    joins_answers: ClassVar[bool] = True

    value: Any = None
    pattern: str | None = None
    ignore_case: bool = False

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        if compile_pattern(pattern).groups > 1:
            raise ValueError(Reason("metric_option.several_groups"))
        return pattern

    def prepare(self, value: Any) -> list[str] | None:
        """Returns the names of the sources, or None if the passages supply them."""
        return None if value is None else as_phrases(value)

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        sources = self._sources(case, transcript)
        known = {normal(source, self.ignore_case) for source in sources}
        cited = []
        for citation in self._citations(target):
            is_known = normal(citation, self.ignore_case) in known
            cited += [normal(citation)] if is_known else _split_citation(citation)
        cited = list(dict.fromkeys(cited))

        choices = listed(dict.fromkeys(sources)) or Reason("metric_phrase.none")
        if not cited:
            return Score(0, Reason("metric.cites_nothing", known=choices))
        if unknown := [name for name in cited if normal(name, self.ignore_case) not in known]:
            return Score(0, Reason("metric.cites_unknown", sources=listed(unknown), known=choices))
        return Score(1, Reason("metric.cites", sources=listed(cited)))

    def _sources(self, case: Case, transcript: Transcript) -> list[str]:
        sources: list[str] | None = self.wanted(case)
        if sources is None:
            sources = []
            for position, passage in enumerate(self.passages(case, transcript), 1):
                sources += self._citable_names(passage, position)
        return sources

    def _citations(self, target: Any) -> list[str]:
        """Returns the citations in the output: the matches of `pattern`, or else links, bracketed names and URLs."""
        if isinstance(target, list):
            return [normal(item) for item in target]
        text = normal(target)
        if self.pattern:
            return list(compile_pattern(self.pattern).findall(text))
        rest = _LINK.sub(" ", text)
        return [*_LINK.findall(text), *_BRACKETS.findall(rest), *_URL.findall(_BRACKETS.sub(" ", rest))]

    def _citable_names(self, passage: Any, position: int) -> list[str]:
        """Returns the names by which a passage can be cited. Its URLs always count.

        An object goes by its `SOURCE_KEYS` or, if it has no name or URL, by its keys and its position. A text goes by
        the [names] that start its lines. Without those, it goes by its position and any "name:" labels, and by itself
        if it is a single word such as a file name.
        """
        if isinstance(passage, Mapping):
            return [*_record_names(passage), *_urls(as_text(passage))] or [*passage, str(position)]
        text = normal(passage)
        line_starts = [_BRACKETS.match(line.lstrip("-* ")) for line in text.splitlines()]
        if marked := [match[1].strip() for match in line_starts if match]:
            return [*marked, *_urls(text)]
        bare = [text] if text.isascii() and len(text.split()) == 1 else []
        return [str(position), *bare, *_LABEL.findall(_URL.sub(" ", text)), *_urls(text)]


def _unknown_numbers(text: str, known: set[Decimal]) -> list[Decimal]:
    """Returns the numbers in the text that are not `known`, without signs.

    An ambiguous sentence passes if either reading is known: 42，399元 may be one price, or a size and a price.
    "Half an hour" passes if 30 is known.
    """

    def unknown_in(part: str, apart: bool) -> list[Decimal]:
        readings = [[number.copy_abs() for number in values] for values in readings_in(part, apart=apart)]
        return [values[0] for values in readings if known.isdisjoint(values)]

    def unconverted_in(sentence: str, apart: bool) -> list[Decimal]:
        return [
            number for number in unknown_in(sentence, apart) if known.isdisjoint(in_smaller_units(number, sentence))
        ]

    if not unknown_in(text, apart=True):
        return []
    sentences = [sentence for sentence in _SENTENCE_END.split(text) if unconverted_in(sentence, apart=True)]
    return [number for sentence in sentences for number in unconverted_in(sentence, apart=False)]


def _texts(value: Any) -> Iterator[str]:
    """Yields each key and value as a separate text. Dumping them as JSON would escape line breaks and write 1e-05."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, float):
        # Padded with zeros, since the text 1.234 could also be read as 1234.
        yield f"{Decimal(str(value)):.20f}"
    else:
        yield as_text(value)


def _record_names(value: Any) -> Iterator[str]:
    """Yields the values of `SOURCE_KEYS` at any depth, since tools and retrievers often nest their results."""
    if isinstance(value, Mapping):
        yield from (normal(value[key]) for key in SOURCE_KEYS if isinstance(value.get(key), (str, int)))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _record_names(item)


def _urls(text: str) -> list[str]:
    """Returns the URLs in a text, each both with and without any Chinese text that follows it directly."""
    return list(dict.fromkeys(form for url in _URL.findall(text) for form in (url, _TEXT_AFTER_URL.sub("", url))))


def _split_citation(citation: str) -> list[str]:
    """Returns the sources in one citation. A bracket may hold several, or a range such as 1-3."""
    if _URL.fullmatch(citation):
        return [_TEXT_AFTER_URL.sub("", citation)]
    names = []
    for piece in re.split("[,，、;；]", citation):
        name = normal(piece)
        bounds = re.fullmatch(r"(\d\d?)[-–](\d\d?)", name)
        if bounds and int(bounds[1]) <= int(bounds[2]):
            names += [str(number) for number in range(int(bounds[1]), int(bounds[2]) + 1)]
        elif name:
            names.append(name)
    return names

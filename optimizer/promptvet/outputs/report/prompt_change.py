"""Computes the word-by-word diff of two prompts that the report shows.

A prompt has one or more named parts, each a text or a list of chat messages. A part's few-shot examples are diffed
separately from its "wording", which is everything else, so that added examples do not bury a change to the
instructions.

    >>> [(span.kind, span.text) for span in word_diff("Answer in French.", "Answer in German.")]
    [('same', 'Answer in '), ('removed', 'French'), ('added', 'German'), ('same', '.')]
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby, pairwise
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel

from promptvet.config.prompts import Content, readable, text_of
from promptvet.records import ExampleBlock
from promptvet.results import Prompts

# A passage that keeps less than this share of its text is shown as replaced, since scattered matches only distract.
MIN_KEPT_SHARE = 0.4
# A long span is folded: its middle is hidden until the reader opens it. This many tokens stay visible at each end.
CONTEXT_TOKENS = 30
MIN_FOLDED_SPAN_TOKENS = 4 * CONTEXT_TOKENS

# A token is a word, a run of whitespace, or any other character. Chinese and Japanese (U+2E80 to U+9FFF) have no
# spaces, so each of their characters is a token.
_TOKEN = re.compile(r"[^\W\u2e80-\u9fff]+|\s+|.")


class DiffSpan(NamedTuple):
    """A stretch of text in a diff. A folded one is hidden until the reader opens it."""

    kind: Literal["same", "removed", "added"]
    text: str
    is_folded: bool = False


@dataclass(frozen=True)
class PartChange:
    """The change in one part of a prompt.

    `wording` and `examples` are diffs, and are empty if nothing changed. `counts` is the number of examples before and
    after. `whole` is set if only one version has the part, and `chars` is then its length.
    """

    name: str
    wording: list[DiffSpan]
    examples: list[DiffSpan]
    counts: tuple[int, int]
    whole: Literal["added", "removed"] | None = None
    chars: int = 0


class _PartText(NamedTuple):
    """A prompt part as text, with its examples taken out of its wording."""

    wording: str
    examples: str
    example_count: int


def prompt_changes(before: Prompts, after: Prompts, blocks: Mapping[str, ExampleBlock]) -> list[PartChange]:
    """Returns the change in each part that differs. A blank part counts as one that is not there.

    `blocks` are the examples that a search wrote into the text of `after`, by part.
    """
    changes = []
    for name in before | after:
        old_text, new_text = (text_of(prompts.get(name, "")).strip() for prompts in (before, after))
        if bool(old_text) != bool(new_text):
            kind: Literal["added", "removed"] = "added" if new_text else "removed"
            spans = [DiffSpan(kind, _as_text((after if new_text else before)[name]))]
            changes.append(PartChange(name, spans, [], (0, 0), kind, len(old_text + new_text)))
            continue
        old = _separate_examples(before.get(name, ""), block=None)
        new = _separate_examples(after.get(name, ""), blocks.get(name))
        # Making room for examples may move a blank line.
        is_only_spacing = name in blocks and old.wording.split() == new.wording.split()
        wording = [] if is_only_spacing else word_diff(old.wording, new.wording)
        examples = word_diff(old.examples, new.examples)
        if wording or examples:
            changes.append(PartChange(name, list(_folded(wording)), examples, (old.example_count, new.example_count)))
    return changes


def word_diff(old: str, new: str) -> list[DiffSpan]:
    """Returns a diff that includes the unchanged text, or [] for equal texts. Lines are matched first, then words."""
    if old == new:
        return []
    old_lines = old.splitlines(keepends=True)
    new_lines = new.splitlines(keepends=True)
    spans = []
    for tag, old_start, old_end, new_start, new_end in SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        before = "".join(old_lines[old_start:old_end])
        after = "".join(new_lines[new_start:new_end])
        if tag == "equal":
            spans.append(DiffSpan("same", before))
        else:
            spans += _diff_within_lines(before, after)
    return _merged(spans)


def _separate_examples(content: Content, block: ExampleBlock | None) -> _PartText:
    """Splits a part into its wording and its few-shot examples.

    The examples are the `block` and, in a chat, each user message that an assistant message follows. Any other text is
    wording, however much it looks like examples.
    """
    start, end, count = block or (0, 0, 0)
    if isinstance(content, str):
        return _PartText(_as_text(content[:start] + content[end:]), content[start:end].strip("\n"), count)

    written = ""
    if block:
        first = content[0]["content"]
        written = first[start:end].strip("\n")
        content = [content[0] | {"content": first[:start] + first[end:]}, *content[1:]]
    in_examples = set()
    for index, (question, answer) in enumerate(pairwise(content)):
        if question["role"] == "user" and answer["role"] == "assistant":
            in_examples |= {index, index + 1}
    turns = [content[index] for index in sorted(in_examples)]
    return _PartText(
        wording=_as_text([message for index, message in enumerate(content) if index not in in_examples]),
        examples="\n".join(filter(None, [written, _as_text(turns)])),
        example_count=count + len(turns) // 2,
    )


def _as_text(content: Content) -> str:
    return readable({"": content}).removesuffix("\n")


def _diff_within_lines(before: str, after: str) -> list[DiffSpan]:
    """Returns the words that changed in a passage, or the whole passage as replaced if little of it is kept."""
    old_tokens = _TOKEN.findall(before)
    new_tokens = _TOKEN.findall(after)
    steps = list(Indel.opcodes(old_tokens, new_tokens))
    spans = []
    for index, step in enumerate(steps):
        removed = "".join(old_tokens[step.src_start : step.src_end])
        added = "".join(new_tokens[step.dest_start : step.dest_end])
        # A space or a single character that matches between two changes would only break them up.
        is_chance_match = 0 < index < len(steps) - 1 and len(removed.strip()) < 2
        if step.tag == "equal" and not is_chance_match:
            spans.append(DiffSpan("same", removed))
        else:
            spans += [DiffSpan("removed", removed), DiffSpan("added", added)]

    kept_chars = sum(len(span.text) for span in spans if span.kind == "same")
    if kept_chars < MIN_KEPT_SHARE * min(len(before), len(after)):
        return [DiffSpan("removed", before), DiffSpan("added", after)]
    return spans


def _merged(spans: Sequence[DiffSpan]) -> list[DiffSpan]:
    """Merges adjacent spans, so that each run of changes becomes one removed span followed by one added span."""
    merged = []
    for _, group in groupby(spans, key=lambda span: span.kind == "same"):
        neighbours = list(group)
        for kind in ("same", "removed", "added"):
            if text := "".join(span.text for span in neighbours if span.kind == kind):
                merged.append(DiffSpan(kind, text))
    return merged


def _folded(spans: Sequence[DiffSpan]) -> Iterator[DiffSpan]:
    """Folds the middle of each long unchanged or removed span, so that the first change is in view."""
    for index, span in enumerate(spans):
        tokens = _TOKEN.findall(span.text)
        if span.kind == "added" or len(tokens) < MIN_FOLDED_SPAN_TOKENS:
            yield span
            continue
        # An unchanged start or end of the prompt needs context only on the side of the change.
        is_unchanged_start = span.kind == "same" and index == 0
        is_unchanged_end = span.kind == "same" and index == len(spans) - 1
        start = 0 if is_unchanged_start else CONTEXT_TOKENS
        end = len(tokens) if is_unchanged_end else len(tokens) - CONTEXT_TOKENS
        for stretch, is_folded in ((tokens[:start], False), (tokens[start:end], True), (tokens[end:], False)):
            if stretch:
                yield DiffSpan(span.kind, "".join(stretch), is_folded)

"""What changed in a prompt, word by word, with its examples apart."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import groupby
from typing import Literal, NamedTuple

from rapidfuzz.distance import Indel

from promptvet.config.prompts import Content, readable
from promptvet.results import Prompts

Kind = Literal["same", "removed", "added"]

# Chinese and Japanese have no spaces, so each character is a word.
_TOKEN = re.compile(r"[^\W\u2e80-\u9fff]+|\s+|.")
_EXAMPLES = re.compile(r"\n*^(?:Examples:|示例：)\n\n.*^(?:Output: |输出：)[^\n]+(?:\n[^\n]+)*", re.M | re.S)
_ANSWER = re.compile(r"^(?:Output: |输出：)", re.M)
# A passage that keeps less than this share of its text is shown as replaced, since scattered matches only distract.
LEAST_KEPT = 0.4
CONTEXT_TOKENS = 30


class DiffSpan(NamedTuple):
    kind: Kind
    text: str
    is_folded: bool = False


@dataclass(frozen=True)
class PartChange:
    """`wording` and `examples` are each empty if that did not change. `counts` are the examples before and after."""

    name: str
    wording: list[DiffSpan]
    examples: list[DiffSpan]
    counts: tuple[int, int]


def prompt_changes(before: Prompts, after: Prompts) -> list[PartChange]:
    changes = []
    for name in before | after:
        old, new = _apart(before.get(name, "")), _apart(after.get(name, ""))
        wording, examples = word_diff(old.wording, new.wording), word_diff(old.examples, new.examples)
        if wording or examples:
            changes.append(PartChange(name, list(_folded(wording)), examples, (old.example_count, new.example_count)))
    return changes


class _Apart(NamedTuple):
    wording: str
    examples: str
    example_count: int


def _apart(content: Content) -> _Apart:
    """Examples are a chat's answered turns, or the block that the search writes into a text."""
    messages = [] if isinstance(content, str) else content
    answers = [
        n for n in range(1, len(messages)) if [m["role"] for m in messages[n - 1 : n + 1]] == ["user", "assistant"]
    ]
    turns = {each for number in answers for each in (number - 1, number)}
    text = _as_text([each for n, each in enumerate(messages) if n not in turns] if messages else content)
    block = found[0] if (found := _EXAMPLES.search(text)) else ""
    examples = "\n".join(filter(None, [block.strip("\n"), _as_text([messages[n] for n in sorted(turns)])]))
    return _Apart(text.replace(block, "", 1), examples, len(answers) + len(_ANSWER.findall(block)))


def _as_text(content: Content) -> str:
    return readable({"": content}).removesuffix("\n")


def word_diff(old: str, new: str) -> list[DiffSpan]:
    """Empty if the texts are equal."""
    if old == new:
        return []
    old_lines, new_lines = old.splitlines(keepends=True), new.splitlines(keepends=True)
    pieces: list[DiffSpan] = []
    for tag, *ends in SequenceMatcher(None, old_lines, new_lines).get_opcodes():
        before, after = "".join(old_lines[ends[0] : ends[1]]), "".join(new_lines[ends[2] : ends[3]])
        pieces += [DiffSpan("same", before)] if tag == "equal" else _within_lines(before, after)
    return _joined(pieces)


def _within_lines(before: str, after: str) -> list[DiffSpan]:
    old, new = _TOKEN.findall(before), _TOKEN.findall(after)
    steps, pieces = list(Indel.opcodes(old, new)), []
    for number, step in enumerate(steps):
        removed, added = "".join(old[step.src_start : step.src_end]), "".join(new[step.dest_start : step.dest_end])
        is_stray = 0 < number < len(steps) - 1 and len(removed.strip()) < 2
        if step.tag == "equal" and not is_stray:
            pieces.append(DiffSpan("same", removed))
        else:
            pieces += [DiffSpan("removed", removed), DiffSpan("added", added)]
    kept = sum(len(each.text) for each in pieces if each.kind == "same")
    is_edit = kept >= LEAST_KEPT * min(len(before), len(after))
    return pieces if is_edit else [DiffSpan("removed", before), DiffSpan("added", after)]


def _joined(pieces: Sequence[DiffSpan]) -> list[DiffSpan]:
    """Between two unchanged stretches comes all that was removed, and then all that was added."""
    joined = []
    for _, group in groupby(pieces, key=lambda each: each.kind == "same"):
        stretch = list(group)
        for kind in ("same", "removed", "added"):
            joined.append(DiffSpan(kind, "".join(each.text for each in stretch if each.kind == kind)))
    return [each for each in joined if each.text]


def _folded(pieces: Sequence[DiffSpan]) -> Iterator[DiffSpan]:
    """The middle of a long stretch is folded, unless it is new, so that the first change is in view."""
    for number, piece in enumerate(pieces):
        tokens = _TOKEN.findall(piece.text)
        if piece.kind == "added" or len(tokens) < 4 * CONTEXT_TOKENS:
            yield piece
            continue
        start = 0 if piece.kind == "same" and number == 0 else CONTEXT_TOKENS
        end = len(tokens) - (0 if piece.kind == "same" and number == len(pieces) - 1 else CONTEXT_TOKENS)
        for part, is_folded in ((tokens[:start], False), (tokens[start:end], True), (tokens[end:], False)):
            if part:
                yield DiffSpan(piece.kind, "".join(part), is_folded)

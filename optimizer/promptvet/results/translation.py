"""Says in another language what promptvet has stored as English text.

JSON, the journal and the proposer's requests hold English, and the metrics package has no catalogue. So a text is
matched against the catalogue's English messages, and its figures go unchanged into the other language's message.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from typing import NamedTuple

from promptvet.results.wording import CATALOGUE, Language, Piece, fill, pieces, words

Among = tuple[str, ...]

# These are looked for by default too, since some end in a quotation and not in a full stop.
NOTICES = ("warning.", "calibration.", "gate.errors")
# These are only ever said directly, and some are so short that they would fit any sentence.
NEVER_STORED = ("terminal.", "adding.", "importing.")
SEMICOLON: dict[Language, str] = {"zh": "；"}
# A text is cut at each of these to see what fits. One with very many is mostly a user's own, and stays as it is.
JOINTS = ("; ", ": ", ". ", " | ", " (", " or ", " and ", ", not ")
MOST_JOINTS = 100
# The first message of a list may hold a short list of its own, so its first gap is not always its end.
MOST_LISTS = 3
_NUMBER = re.compile(r"[-+]?(?:\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?|inf|nan)%?")


class _Reading(NamedTuple):
    """Of several ways to read a text, the best is the one in which the catalogue explains the most `letters`."""

    letters: int
    text: str


def translated(text: str, language: Language, *among: str) -> str:
    """A text that is no message of the catalogue comes back as it is.

    `among` gives the start of each kind to look for, such as "trial.why". By default that is every whole sentence.
    """
    if language == "en" or max(map(text.count, JOINTS)) > MOST_JOINTS:
        return text
    reading = _read(text, language, among)
    return reading.text if reading and reading.letters else text


def is_one_of(text: str, *among: str) -> bool:
    """Whether an English text is a message whose kind starts in one of these ways."""
    return translated(text, "zh", *among) != text


@cache
def _kinds(among: Among) -> list[tuple[str, str, str]]:
    """Each with the words that it starts and ends with, which rule most of them out quickly."""
    sections = {each.split(".")[0] for each in among} or {each.stem for each in (CATALOGUE / "en").iterdir()}
    texts = {f"{section}.{key}": text for section in sorted(sections) for key, text in words(section).items()}
    return [
        (kind, pieces(kind)[0].text, "" if pieces(kind)[-1].figure else pieces(kind)[-1].text)
        for kind, text in texts.items()
        if isinstance(text, str) and text and (kind.startswith(among) if among else _is_sentence(kind, text))
    ]


def _is_sentence(kind: str, text: str) -> bool:
    return kind.startswith(NOTICES) or (text.endswith(".") and not kind.startswith(NEVER_STORED))


@lru_cache(maxsize=4096)
def _read(text: str, language: Language, among: Among) -> _Reading | None:
    readings = *islice(_as_lists(text, language, among), MOST_LISTS), _as_one(text, language, among)
    return max(filter(None, readings), key=lambda each: each.letters, default=None)


def _as_lists(text: str, language: Language, among: Among) -> Iterator[_Reading]:
    """The ways to read it as several messages in a row."""
    for gap in re.finditer(r"; | \| " if among else r"(?<=\.) ", text):
        first = _as_one(text[: gap.start()], language, among)
        if first and (rest := _read(text[gap.end() :], language, among)):
            between = SEMICOLON[language] if gap[0] == "; " else gap[0] * bool(among)
            yield _Reading(first.letters + rest.letters, first.text + between + rest.text)


@lru_cache(maxsize=4096)
def _as_one(text: str, language: Language, among: Among) -> _Reading | None:
    # A message that starts with free text can also be found inside what another one quotes, so it comes last.
    readings = [
        (bool(start or pieces(kind)[0].form), reading)
        for kind, start, end in _kinds(among)
        if text.startswith(start) and text.endswith(end) and all(each.text in text for each in pieces(kind))
        for figures in _cuts(text, pieces(kind))
        if (reading := _as_kind(kind, figures, language, among))
    ]
    return max(readings, key=lambda each: (each[0], each[1].letters))[1] if readings else None


def _cuts(text: str, left: tuple[Piece, ...]) -> Iterator[dict[str, str]]:
    """The ways to cut a text into these pieces, as its figures by name."""
    if not left:
        yield from [{}] * (not text)
        return
    piece, later = left[0], left[1:]
    if not text.startswith(piece.text):
        return
    text = text.removeprefix(piece.text)
    if not piece.figure:
        yield from _cuts(text, later)
        return
    ends = [each.start() for each in re.finditer(f"(?={re.escape(later[0].text)})", text)] if later else [len(text)]
    for end in ends:
        if piece.form and not piece.is_message and not _NUMBER.fullmatch(text[:end]):
            continue
        for rest in _cuts(text[end:], later):
            yield {piece.figure: text[:end], **rest}
            # With no inner message to tell them apart, one way is as good as another.
            if not any(each.is_message for each in left):
                return


def _as_kind(kind: str, figures: dict[str, str], language: Language, among: Among) -> _Reading | None:
    letters = sum(map(str.isalpha, "".join(each.text for each in pieces(kind))))
    for piece in [each for each in pieces(kind) if each.is_message]:
        assert piece.figure
        if inner := _read(figures[piece.figure], language, piece.among or among):
            letters += inner.letters
            figures = figures | {piece.figure: inner.text}
        elif piece.form.startswith("@"):
            return None
    return _Reading(letters, fill(kind, language, lambda name, _: figures[name]))

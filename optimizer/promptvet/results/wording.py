"""The catalogue, which has one file for each section and language, and how its messages are filled in.

A message is a `str.format` template. A figure that is itself a message says so in place of a format:
`{why:@trial}` is one of the section `trial`, and `{why:?trial}` may be one, or may be someone else's words.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any, Literal, NamedTuple

import yaml

Language = Literal["en", "zh"]
LANGUAGES: tuple[Language, ...] = ("en", "zh")
CATALOGUE = Path(__file__).parent / "catalogue"


class Piece(NamedTuple):
    """Some words of a message, and the figure after them. The last piece may have no figure."""

    text: str
    figure: str | None
    form: str

    @property
    def is_message(self) -> bool:
        return self.form.startswith(("@", "?"))

    @property
    def among(self) -> tuple[str, ...]:
        """How the kinds of the inner message may start. Empty means wherever the outer one was looked for."""
        return tuple(filter(None, self.form[1:].split(",")))


@cache
def words(section: str, language: Language = "en") -> dict[str, Any]:
    return dict(yaml.safe_load((CATALOGUE / language / f"{section}.yaml").read_text("utf-8")))


@cache
def pieces(kind: str, language: Language = "en") -> tuple[Piece, ...]:
    section, key = kind.split(".")
    parsed = Formatter().parse(words(section, language)[key])
    return tuple(Piece(text, figure, form or "") for text, figure, form, _ in parsed)


def fill(kind: str, language: Language, written: Callable[[str, Piece], str]) -> str:
    """`written` gives a figure's text, from its name and its piece."""
    return "".join(each.text + (written(each.figure, each) if each.figure else "") for each in pieces(kind, language))

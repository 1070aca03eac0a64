"""A reason as data, and the catalogue that words it in each language."""

from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from promptvet.results import Record

Language = Literal["en", "zh"]
LANGUAGES: tuple[Language, ...] = ("en", "zh")
CATALOGUE = Path(__file__).parent / "catalogue"
PLAIN_TEXT = "text"


class Reason(Record, frozen=True):
    """`kind` is a file of the catalogue and a key in it, such as "verdict.better".

    The journal stores reasons, so a released key stays in the catalogue, and never asks for a new figure.
    """

    kind: str
    figures: "dict[str, Reason | int | float | str]"

    def __str__(self) -> str:
        """So that `log.warning(reason(...))` is English in a log, and can still be said in another language."""
        return self.say()

    def say(self, language: Language = "en") -> str:
        figures = {
            name: each.say(language) if isinstance(each, Reason) else each for name, each in self.figures.items()
        }
        if self.kind == PLAIN_TEXT:
            return str(figures["text"])
        section, key = self.kind.split(".")
        return str(words(section, language)[key].format(**figures))


def reason(kind: str, /, **figures: Reason | float | str) -> Reason:
    return Reason(kind=kind, figures=figures)


def as_written(text: str) -> Reason:
    """For a reason that was stored only as English text."""
    return reason(PLAIN_TEXT, text=text)


def in_english(reasons: list[Reason]) -> list[str]:
    return [each.say() for each in reasons]


@cache
def words(section: str, language: Language = "en") -> dict[str, Any]:
    return dict(yaml.safe_load((CATALOGUE / language / f"{section}.yaml").read_text("utf-8")))

"""Notices: the translatable reasons and warnings that promptvet gives.

A notice is a `str` that holds its English text. It also carries its `kind`, which is a key in the message catalogue
(`catalogue/en` and `catalogue/zh`), and its `arguments`. Code decides by the kind, never by the words, and the terminal
and the report translate a notice with `say`.

>>> notice = Notice("list.named", name="tone", reason="too curt")
>>> print(notice)
tone: too curt
>>> notice.kind, notice.arguments
('list.named', {'name': 'tone', 'reason': 'too curt'})

This file has three parts: notices and their weights, the collection of a command's warnings, and serialisation.
"""

import logging
import math
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import PlainSerializer, PlainValidator, SerializationInfo

from promptvet_metrics.reasons import LANGUAGES as LANGUAGES
from promptvet_metrics.reasons import Argument, Reason, read_section, recognised
from promptvet_metrics.reasons import Language as Language
from promptvet_metrics.reasons import say as say

log = logging.getLogger("promptvet")

Weight = Literal["caveat", "outlook", "aside"]
"""How much a warning matters to a verdict.

- `caveat`: the reader of the verdict should know of it. This is the weight of every kind not listed below.
- `outlook`: the warning says what the current held-out cases can prove, so it does not carry over to fresh cases.
- `aside`: the warning is about running the command, and not about the result.
"""

WEIGHTS: dict[str, Weight] = {
    "warning.looks": "outlook",
    "warning.too_few": "outlook",
    "warning.too_few_for_margin": "outlook",
    "warning.only_large_gain": "outlook",
    "warning.small_slices": "outlook",
    "vet.outlook": "outlook",
    "advice.noisy": "outlook",
    "warning.text_prompt": "aside",
    "warning.cannot_register": "aside",
    "warning.mlflow": "aside",
    "warning.nothing_to_resume": "aside",
    "warning.inherited_sides": "aside",
    "warning.locked_share": "aside",
    "warning.stay_in_train": "aside",
    "warning.shows_held_out": "aside",
    "warning.baseline_not_written": "aside",
}


class Notice(Reason):
    """A message from promptvet's own catalogue, as in `Notice("verdict.better", cases=40, low=0.2)`."""

    catalogues = (Path(__file__).parent / "catalogue", *Reason.catalogues)

    def __new__(cls, kind: str, /, **arguments: Argument | PurePath | BaseException) -> Self:
        """Keeps a path or an exception as its text, which can be stored and masked.

        A `cause` is often a library's or the system's words, so it is translated if the catalogue has them.
        """
        kept = {name: str(it) if isinstance(it, PurePath | BaseException) else it for name, it in arguments.items()}
        if isinstance(cause := kept.get("cause"), str):
            kept["cause"] = recognised(cause)
        return super().__new__(cls, kind, **kept)

    @property
    def weight(self) -> Weight:
        """How much the notice matters to a verdict, when it is given as a warning."""
        return WEIGHTS.get(self.kind, "caveat")


def words(section: str, language: Language = "en") -> dict[str, Any]:
    """Returns a whole section of the catalogue, for a page that fills in its messages itself."""
    return read_section(Notice.catalogues, section, language)


def kind_of(text: str) -> str | None:
    """Returns a notice's kind, or None for plain text."""
    return text.kind if isinstance(text, Reason) else None


def weight_of(warning: str) -> Weight:
    """Returns a warning's weight. A warning in plain text is a caveat."""
    return warning.weight if isinstance(warning, Notice) else "caveat"


Warn = Callable[[str], None]
"""Takes a warning. It is `Warnings.add` where a result keeps its warnings, and `log_warning` where none does."""


def log_warning(warning: str) -> None:
    """Sends a warning to the `promptvet` logger, from which the command line shows it at once."""
    log.warning(warning)


class Warnings:
    """The warnings of one command, in order. Each is logged as it comes, and kept for the result."""

    def __init__(self) -> None:
        self._kept: dict[str, None] = {}  # An ordered set.

    def add(self, warning: str) -> None:
        """Keeps a warning and logs it, unless it has been given already."""
        if warning not in self._kept:
            self._kept[warning] = None
            log_warning(warning)

    def so_far(self) -> list[str]:
        """Returns the warnings that have been added, in order."""
        return list(self._kept)


AS_DATA = "notices as data"
"""The context in which pydantic dumps a `Text` with its kind and arguments, as the journal stores it."""


def to_data(value: Any) -> Any:
    """Converts a notice, or any argument of a notice, to JSON values.

    >>> to_data(Notice("list.named", name="tone", reason="too curt"))
    {'kind': 'list.named', 'arguments': {'name': 'tone', 'reason': 'too curt'}, 'english': 'tone: too curt'}
    """
    if isinstance(value, Reason):
        arguments = {name: to_data(argument) for name, argument in value.arguments.items()}
        return {"kind": value.kind, "arguments": arguments, "english": value.english}
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    # Neither infinity nor NumPy's numbers are JSON.
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value.item() if hasattr(value, "item") else value


def from_data(value: Any) -> Any:
    """Restores a value that `to_data` converted."""
    if isinstance(value, dict) and "float" in value:
        return float(value["float"])
    if isinstance(value, dict):
        arguments = {name: from_data(argument) for name, argument in value["arguments"].items()}
        return Notice.restore(value["kind"], arguments, value["english"])
    return [from_data(item) for item in value] if isinstance(value, list) else value


def _validate_text(value: Any) -> str:
    text = from_data(value)
    if not isinstance(text, str):
        raise ValueError("must be text")
    return text


def _dump_text(text: str, info: SerializationInfo) -> Any:
    if info.context == AS_DATA:
        return to_data(text)
    return text.english if isinstance(text, Reason) else text


Text = Annotated[str, PlainValidator(_validate_text, json_schema_input_type=str), PlainSerializer(_dump_text)]
"""A field that holds a notice or plain text. Pydantic's own `str` would drop a notice's kind and arguments."""

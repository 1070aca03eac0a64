"""What every syntax of a prompt can do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from promptvet.errors import CaseError
from promptvet.files.limits import MOST_FILLED_CHARS
from promptvet_metrics.records import Case

TOO_LONG = f"it fills to over {MOST_FILLED_CHARS:,} characters. Shorten it"


class TemplateFault(CaseError):
    """A text that does not parse, or that a case cannot fill.

    `line` counts from the start of that text. `missing` is the field that the case lacks, if that is the cause.
    """

    def __init__(self, line: int, cause: str, missing: str | None = None) -> None:
        super().__init__(f"the prompt cannot be filled: {cause}")
        self.line = line
        self.cause = cause
        self.missing = missing


@dataclass(frozen=True)
class Syntax(ABC):
    """A method that reads a text raises TemplateFault if it does not parse."""

    input_column: str = "input"

    name: ClassVar[str | None]
    description: ClassVar[str]
    """For a model that rewrites such a text."""

    @abstractmethod
    def names(self, text: str) -> dict[str, int]:
        """The variables that the text reads, each with its first line."""

    @abstractmethod
    def slots(self, text: str) -> dict[str, str]:
        """What a rewrite must keep, as it is written, keyed by a spelling that ignores harmless differences."""

    @abstractmethod
    def fill(self, text: str, case: Case) -> str:
        """In one pass, so that braces inside a case stay text."""

    @abstractmethod
    def escape(self, text: str) -> str:
        """A template that fills to exactly `text`."""

    @abstractmethod
    def literal(self, text: str) -> str:
        """The text between the slots, as the model reads it."""

    def fields(self, text: str) -> list[str]:
        """The case's fields that filling reads. The input is `input`, under whichever name."""
        return list(dict.fromkeys("input" if self.is_input(name) else name for name in self.names(text)))

    def is_input(self, name: str) -> bool:
        """The user's own code knows the input by its column's name, and must be able to fill the export."""
        return name in ("input", self.input_column, self.input_column.split(".")[0])

    def parses(self, text: str) -> bool:
        try:
            self.names(text)
        except TemplateFault:
            return False
        return True

    def _values(self, names: Iterable[str], case: Case) -> dict[str, Any]:
        """Only the named fields, since the checks before a run have seen no others."""
        first, *inner = self.input_column.split(".")
        nested: Any = case.text
        for key in reversed(inner):
            nested = {key: nested}
        known = {**case.fields, first: nested, "input": case.text, "id": case.id}
        return {name: known[name] for name in names if name in known}

"""The interface that all the importers of `cases import` share.

A `Format` unwraps a file into rows, and converts each `ImportedRow` to cases:

>>> row = ImportedRow({"Question": "2 + 2?", "target": "4", "topic": "sums"}, input=None, expected=None)
>>> row.case(input=row.take_input("question"), expected=row.take_expected("target"))
{'input': '2 + 2?', 'expected': '4', 'topic': 'sums'}
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from promptvet.cases.files import CaseFile, Row, header_key
from promptvet.errors import InputError, suggest
from promptvet.notices import Notice
from promptvet_metrics.records import from_cell, is_empty

Fields = dict[str, Any]

# These fields have a special meaning in a case, so another tool's field of the same name is renamed.
RESERVED_FIELDS = ("input", "metrics", "turns", "pass_threshold")


@dataclass
class ImportedRow:
    """A row that is being imported. An importer takes the fields that it knows, and the case keeps the rest.

    Attributes:
        values: The fields that have not been taken yet.
        input: The name of the input's field, if the user gave `--input`.
        expected: The name of the expected answer's field, if the user gave `--expected`.
        folder: The folder of the imported file, from which the row may name other files.
        lost: A description of each thing that the import leaves out, for the report.
    """

    values: Fields
    input: str | None
    expected: str | None
    folder: Path = Path()
    lost: list[str] = field(default_factory=list)

    def take(self, *names: str | None) -> Any:
        """Removes and returns the first of these fields that is filled in, under any spelling. None if none is."""
        spellings = {header_key(key): key for key in self.values}
        for name in filter(None, names):
            key = spellings.get(header_key(name))
            if key is not None and not is_empty(self.values[key]):
                return self.values.pop(key)
        return None

    def take_input(self, *defaults: str) -> Any:
        """Takes the field that `--input` names, or else one of `defaults`. Raises InputError if there is none."""
        names = [self.input] if self.input else defaults
        value = self.take(*names)
        if value is None:
            advice = suggest(names[0], self.values, "fields")
            raise InputError(Notice("importing.row_no_input", name=names[0], advice=advice))
        return value

    def take_expected(self, *defaults: str) -> Any:
        """Takes the field that `--expected` names, or else one of `defaults`. None if there is none."""
        return self.take(self.expected) if self.expected else self.take(*defaults)

    def case(self, **fields: Any) -> Fields:
        """Returns a case with these fields, then the row's other fields and its metadata. Empty ones are left out.

        A field of the row whose name is taken or reserved gets the suffix `_original`.
        """
        metadata = from_cell(self.take("metadata", "additional_metadata"))
        if not isinstance(metadata, dict):
            metadata = {"metadata": metadata}
        others = metadata | self.values
        case = {"id": others.pop("id", None), **fields}
        for name, value in others.items():
            is_taken = name in RESERVED_FIELDS or not is_empty(case.get(name))
            case[f"{name}_original" if is_taken else name] = value
        return {name: value for name, value in case.items() if not is_empty(value)}


@dataclass(frozen=True)
class Format:
    """A format that cases can be imported from."""

    convert: Callable[[ImportedRow], Iterable[Fields]]
    """Turns one row into cases. Raises InputError for a row that makes none."""
    columns: Sequence[str]
    """The column names by which a table's header row is recognised."""
    read: Callable[[CaseFile], Iterable[Row]] = CaseFile.read
    """Reads a file's rows. In place of its values, a row may have the InputError that kept them from being read."""
    unwrap: Callable[[list[Row]], Iterable[Row]] = iter
    """Finds the rows to convert inside the objects that a file holds."""
    production: bool = False
    """Whether it holds production data, which is masked, deduplicated and marked as imported."""


def container_place(row: Row) -> str:
    """Returns the location, for messages, of a row that holds many cases. For a JSON file's first it is the path."""
    place = row.place
    if isinstance(place, Notice) and place.kind == "phrase.place_case" and place.arguments["number"] == 1:
        return str(place.arguments["file"])
    return place

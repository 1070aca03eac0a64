"""What all the importers of `cases import` share. The file has two subjects.

The first is the importers' interface. A `Format` unwraps a file into rows, and converts each `ImportedRow` to cases:

>>> row = ImportedRow({"Question": "2 + 2?", "target": "4", "topic": "sums"}, input=None, expected=None)
>>> row.case(input=row.take_input("question"), expected=row.take_expected("target"))
{'input': '2 + 2?', 'expected': '4', 'topic': 'sums'}

The second is `Masker`, which removes personal data from production logs:

>>> Masker().mask({"input": "I am ann@example.com, on 138 0013 8000"})
{'input': 'I am [EMAIL], on [PHONE]'}
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from promptvet.cases.files import Row, header_key
from promptvet.errors import InputError, suggest
from promptvet.notices import Notice
from promptvet_metrics.records import as_text, from_cell, is_empty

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
        lost: A description of each thing that the import leaves out, for the report.
    """

    values: Fields
    input: str | None
    expected: str | None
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
            raise InputError(f'has no "{names[0]}". Name its input in `--input`. {advice}')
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
    unwrap: Callable[[list[Row]], Iterable[Row]] = iter
    """Finds the rows to convert inside the objects that a file holds."""
    production: bool = False
    """Whether it holds production data, which is masked and deduplicated."""


def listed_under(key: str, rows: Iterable[Row], noun: str) -> Iterator[Row]:
    """Yields the items that a row lists under `key`, or the row itself if it has no such list.

    An item's place ends with `noun` and its number, as in "tests.yaml: test 2".
    """
    for row in rows:
        items = row.values.get(key) if isinstance(row.values, Mapping) else None
        if not isinstance(items, list):
            yield row
            continue
        for number, values in enumerate(items, 1):
            yield Row(f"{container_place(row)}: {noun} {number}", values)


def container_place(row: Row) -> str:
    """Returns the location, for messages, of a row that holds many cases. For a JSON file's first it is the path."""
    place = row.place
    if isinstance(place, Notice) and place.kind == "phrase.place_case" and place.arguments["number"] == 1:
        return str(place.arguments["file"])
    return place


_LATIN = "a-z0-9à-öø-ž"
_BIRTHDAY = r"[0-9]{2}[ -]?(?:0[1-9]|1[0-2])(?:0[1-9]|[12][0-9]|3[01])"
# The patterns for each kind of personal data, in the order that they are applied.
PERSONAL_DATA = {
    "email": [
        rf"(?<![{_LATIN}._%+-])[{_LATIN}._%+-]{{1,64}}@(?![0-9]x\.)(?:[{_LATIN}-]{{1,63}}\.){{1,8}}[a-z]{{2,24}}"
    ],
    "id": [
        rf"[1-9][0-9]{{5}}[ -]?(?:19|20){_BIRTHDAY}[ -]?[0-9]{{3}}[0-9x]",  # China, 18 digits
        rf"[1-8][0-9]{{5}}{_BIRTHDAY}[0-9]{{3}}",  # China, 15 digits
        r"[0-9]{3}-[0-9]{2}-[0-9]{4}",  # US Social Security
    ],
    "card": [
        r"[2-6][0-9]{12,18}",
        r"62[0-9]{4} [0-9]{13}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}[ -][0-9]{3}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}",
        r"3[0-9]{3}[ -][0-9]{6}[ -][0-9]{4,5}",
    ],
    "phone": [
        r"(?:\(?(?:\+|00)?86\)?[ -]?)?1[3-9][0-9][ .-]?[0-9]{4}[ .-]?[0-9]{4}",  # China, mobile
        r"[48]00[ -]?[0-9]{3}[ -]?[0-9]{4}",  # Service numbers
        r"\+1[ .-]?\(?[2-9][0-9]{2}\)?[ .-]?[0-9]{3}[ .-]?[0-9]{4}",  # North America, with +1
        r"\+(?![0-9]+\.[0-9]{1,2}(?![0-9.]))[1-9](?:[ .()-]{0,2}[0-9]){7,13}",  # International, but not an amount
        r"(?:\(0[0-9]{2,3}\) ?|0[1-9][0-9]{1,2}[ -]?)[2-9][0-9]{2,3}[ -]?[0-9]{4}",  # China, landline
        r"(?:1[ .-])?(?:\([2-9][0-9]{2}\) ?|[2-9][0-9]{2}[ .-])[0-9]{3}[ .-][0-9]{4}",  # North America
    ],
}
# Maps the full-width forms that Chinese keyboards type to ASCII. One character becomes one character, so a match in
# the mapped text has the same position in the original.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: 0x20, 0xA0: 0x20, 0x2013: 0x2D}


class Masker:
    """Replaces personal data with markers such as `[EMAIL]`. `counts` has the number replaced, by kind."""

    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(PERSONAL_DATA, 0))

    def mask(self, value: Any) -> Any:
        """Returns the value masked at any depth. Text that holds JSON, such as a tool call's arguments, stays JSON."""
        if isinstance(value, dict):
            return {self._mask_text(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if not isinstance(value, (str, int, float)):
            return value
        parsed = from_cell(value)
        if parsed is not value:
            masked = self.mask(parsed)
            return value if masked == parsed else as_text(masked)
        masked = self._mask_text(str(value))
        return value if masked == str(value) else masked

    def _mask_text(self, text: str) -> str:
        """Masks one string. The patterns search an ASCII copy, and their matches are replaced in the original."""
        ascii_copy = text.translate(_TO_ASCII)
        for kind, pattern in _patterns():
            pieces = []
            start = 0
            for match in pattern.finditer(ascii_copy):
                if kind != "card" or _is_card_number(match[0]):
                    pieces.append(f"{text[start : match.start()]}[{kind.upper()}]")
                    start = match.end()
            if pieces:
                self.counts[kind] += len(pieces)
                text = "".join(pieces) + text[start:]
                ascii_copy = text.translate(_TO_ASCII)
        return text


@cache
def _patterns() -> list[tuple[str, re.Pattern[str]]]:
    """Returns the compiled patterns with their kinds. A number must not be part of a longer one, or of a decimal."""
    compiled = []
    for kind, patterns in PERSONAL_DATA.items():
        for pattern in patterns:
            bounded = pattern if kind == "email" else rf"(?<![0-9])(?<!0\.)(?:{pattern})(?![0-9])"
            compiled.append((kind, re.compile(bounded, re.IGNORECASE)))
    return compiled


def _is_card_number(number: str) -> bool:
    """Returns whether the number passes the Luhn check, or is UnionPay's (62…), whose numbers do not all pass it."""
    digits = re.sub("[ -]", "", number)
    if digits.startswith("62") and len(digits) in (16, 19):
        return True
    total = 0
    for position, digit in enumerate(reversed(digits)):
        weighted = 2 * int(digit) if position % 2 else int(digit)
        total += weighted // 10 + weighted % 10
    return total % 10 == 0

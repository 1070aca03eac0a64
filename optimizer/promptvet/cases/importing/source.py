"""What every importer is given and gives back, and how personal data is masked."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from promptvet.cases.tables import Row, header_key
from promptvet.errors import InputError, suggest
from promptvet_metrics.values import as_text, from_cell, is_empty

Fields = dict[str, Any]


@dataclass
class Item:
    """One row. `input` and `expected` are the user's names for those fields. `lost` lists what is left out."""

    values: Fields
    input: str | None
    expected: str | None
    lost: list[str] = field(default_factory=list)

    def take(self, *names: str | None) -> Any:
        """Removes and returns the first of these fields that is filled in, under any spelling."""
        keys = {header_key(key): key for key in self.values}
        found = [keys[key] for name in names if name and (key := header_key(name)) in keys]
        return next((self.values.pop(key) for key in found if not is_empty(self.values[key])), None)

    def take_input(self, *usual: str) -> Any:
        """Raises InputError if there is none."""
        if (value := self.take(*([self.input] if self.input else usual))) is None:
            name = self.input or usual[0]
            raise InputError(f'has no "{name}". Name its input in `--input`. {suggest(name, self.values, "fields")}')
        return value

    def take_expected(self, *usual: str) -> Any:
        return self.take(*([self.expected] if self.expected else usual))

    def case(self, **own: Any) -> Fields:
        """These fields, then the row's others, with those under `metadata` brought up beside them."""
        nested = from_cell(self.take("metadata", "additional_metadata"))
        rest = {**(nested if isinstance(nested, dict) else {"metadata": nested}), **self.values}
        case = {"id": rest.pop("id", None), **own}
        for name, value in rest.items():
            # These names mean something in a case, which the source did not mean by them.
            taken = not is_empty(case.get(name)) or name in ("input", "metrics", "turns", "pass_threshold")
            case[f"{name}_original" if taken else name] = value
        return {name: value for name, value in case.items() if not is_empty(value)}


@dataclass(frozen=True)
class Format:
    """`convert` raises InputError for a row that makes no case. `unwrap` finds the rows inside a file's objects.

    `columns` tell a table's header. What comes from `production` is masked, and loses its duplicates.
    """

    convert: Callable[[Item], Iterable[Fields]]
    columns: Sequence[str]
    unwrap: Callable[[list[Row]], Iterable[Row]] = iter
    production: bool = False


def listed_under(key: str, rows: Iterable[Row], noun: str) -> Iterator[Row]:
    """Each row, or else the items that it lists under `key`."""
    for row in rows:
        if isinstance(row.values, Mapping) and isinstance(items := row.values.get(key), list):
            place = row.place.removesuffix(": case 1")
            yield from (Row(f"{place}: {noun} {number}", each) for number, each in enumerate(items, 1))
        else:
            yield row


_LATIN = "a-z0-9à-öø-ž"
_BIRTHDAY = r"[0-9]{2}[ -]?(?:0[1-9]|1[0-2])(?:0[1-9]|[12][0-9]|3[01])"
PATTERNS = {
    "email": [
        rf"(?<![{_LATIN}._%+-])[{_LATIN}._%+-]{{1,64}}@(?![0-9]x\.)(?:[{_LATIN}-]{{1,63}}\.){{1,8}}[a-z]{{2,24}}"
    ],
    "id": [
        rf"[1-9][0-9]{{5}}[ -]?(?:19|20){_BIRTHDAY}[ -]?[0-9]{{3}}[0-9x]",
        rf"[1-8][0-9]{{5}}{_BIRTHDAY}[0-9]{{3}}",
        r"[0-9]{3}-[0-9]{2}-[0-9]{4}",
    ],
    "card": [
        r"[2-6][0-9]{12,18}",
        r"62[0-9]{4} [0-9]{13}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}[ -][0-9]{3}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}",
        r"3[0-9]{3}[ -][0-9]{6}[ -][0-9]{4,5}",
    ],
    "phone": [
        r"(?:\(?(?:\+|00)?86\)?[ -]?)?1[3-9][0-9][ .-]?[0-9]{4}[ .-]?[0-9]{4}",
        r"[48]00[ -]?[0-9]{3}[ -]?[0-9]{4}",
        r"\+1[ .-]?\(?[2-9][0-9]{2}\)?[ .-]?[0-9]{3}[ .-]?[0-9]{4}",
        r"\+(?![0-9]+\.[0-9]{1,2}(?![0-9.]))[1-9](?:[ .()-]{0,2}[0-9]){7,13}",
        r"(?:\(0[0-9]{2,3}\) ?|0[1-9][0-9]{1,2}[ -]?)[2-9][0-9]{2,3}[ -]?[0-9]{4}",
        r"(?:1[ .-])?(?:\([2-9][0-9]{2}\) ?|[2-9][0-9]{2}[ .-])[0-9]{3}[ .-][0-9]{4}",
    ],
}
_COMPILED = [
    (kind, re.compile(each if kind == "email" else rf"(?<![0-9])(?<!0\.)(?:{each})(?![0-9])", re.IGNORECASE))
    for kind, patterns in PATTERNS.items()
    for each in patterns
]
# Full-width forms, as Chinese keyboards type them. Each keeps its place, so a match is a span of the original too.
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: 0x20, 0xA0: 0x20, 0x2013: 0x2D}


class Masker:
    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(PATTERNS, 0))

    def mask(self, value: Any) -> Any:
        """At any depth. Text that spells JSON, such as a tool call's arguments, stays JSON."""
        if isinstance(value, dict):
            return {self._mask_text(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if isinstance(value, str) and (parsed := from_cell(value)) is not value:
            return value if (masked := self.mask(parsed)) == parsed else as_text(masked)
        if isinstance(value, (str, int, float)) and (masked := self._mask_text(str(value))) != str(value):
            return masked
        return value

    def _mask_text(self, text: str) -> str:
        for kind, pattern in _COMPILED:
            pieces, start = [], 0
            for found in pattern.finditer(text.translate(_NARROW)):
                if kind != "card" or _is_card(re.sub("[ -]", "", found[0])):
                    pieces.append(f"{text[start : found.start()]}[{kind.upper()}]")
                    start = found.end()
            self.counts[kind] += len(pieces)
            text = "".join(pieces) + text[start:]
        return text


def _is_card(digits: str) -> bool:
    """By Luhn's check digit, which some UnionPay cards (62…) lack."""
    total = sum(sum(divmod(int(digit) * (1 + index % 2), 10)) for index, digit in enumerate(reversed(digits)))
    return total % 10 == 0 or (digits.startswith("62") and len(digits) in (16, 19))

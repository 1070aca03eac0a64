"""What every importer is given, and gives back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from promptvet.cases.tables import Row, header_key
from promptvet.errors import InputError, suggest
from promptvet_metrics.values import from_cell, is_empty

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

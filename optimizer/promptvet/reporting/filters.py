"""What the list of cases can be filtered by. A tag, such as `veto=no_leak`, marks a row, an option and a link."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from promptvet.reporting.case_list import DIRECTIONS, Row

# Each control, with the facets that it offers.
CONTROLS = {
    "direction": ["direction"],
    "split": ["split"],
    "metric": ["fails", "moved"],
    "veto": ["veto"],
    "slice": ["slice"],
    "flag": ["flag"],
}


class Tag(NamedTuple):
    facet: str
    value: str

    def __str__(self) -> str:
        return f"{self.facet}={quote(self.value, safe='')}"


def slice_name(field: str, value: str) -> str:
    return f"{field} = {value}"


def tags_of(row: Row) -> Iterator[Tag]:
    values = {
        "direction": [row.direction],
        "split": [row.split],
        "fails": row.after.failed,
        "moved": list(row.moves),
        "veto": row.vetoes,
        "slice": [slice_name(*each) for each in row.after.worst.slices.items()],
        "flag": row.flags + ["generated"] * row.is_generated,
    }
    return (Tag(facet, each) for facet, found in values.items() for each in found)


class Filters:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = [(row, frozenset(tags_of(row))) for row in rows]
        self.counts = Counter(tag for _, tags in self._rows for tag in tags)

    def controls(self) -> dict[str, list[Tag]]:
        """Those that have anything to offer."""
        found = {
            control: [tag for facet in facets for tag in self.offered(facet)] for control, facets in CONTROLS.items()
        }
        return {control: tags for control, tags in found.items() if tags}

    def offered(self, facet: str) -> list[Tag]:
        tags = [each for each in self.counts if each.facet == facet]
        return sorted(tags, key=lambda tag: DIRECTIONS.index(tag.value)) if facet == "direction" else sorted(tags)

    def ids(self, **wanted: str) -> list[str]:
        tags = {Tag(*each) for each in wanted.items()}
        return [row.id for row, own in self._rows if tags <= own]

    def link(self, **wanted: str) -> str | None:
        """None if no case has all of these tags."""
        tags = [Tag(*each) for each in wanted.items()]
        # A table may link thousands of slices, and one tag needs no pass over the rows.
        is_found = tags[0] in self.counts if len(tags) == 1 else self.ids(**wanted)
        return "#" + "&".join(map(str, tags)) if is_found else None

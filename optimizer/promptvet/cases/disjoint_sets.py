"""Merges related items into sets. SciPy has the same structure, but loading it would slow every command's start."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class DisjointSets(Generic[Item]):
    """Items in sets that do not overlap. Each starts in a set of its own.

    >>> partition = DisjointSets("abc")
    >>> partition.merge("c", "a")
    >>> partition.sets()
    [['a', 'c'], ['b']]
    """

    def __init__(self, items: Iterable[Item]) -> None:
        self._set_of = {item: [item] for item in items}

    def merge(self, one: Item, other: Item) -> None:
        """Joins the sets of two items."""
        if not self.connected(one, other):
            smaller, larger = sorted((self._set_of[one], self._set_of[other]), key=len)
            larger += smaller
            self._set_of |= dict.fromkeys(smaller, larger)

    def connected(self, one: Item, other: Item) -> bool:
        """Returns whether two items are in one set."""
        return self._set_of[one] is self._set_of[other]

    def subset(self, item: Item) -> set[Item]:
        """Returns the set that an item is in."""
        return set(self._set_of[item])

    def sets(self) -> list[list[Item]]:
        """Returns the sets and their items in the order in which the items were given, whatever the order of merges."""
        by_leader: dict[Item, list[Item]] = {}
        for item, members in self._set_of.items():
            by_leader.setdefault(members[0], []).append(item)
        return list(by_leader.values())


def linked_sets(links: Sequence[tuple[Item, Item]], items: Iterable[Item] = ()) -> list[list[Item]]:
    """Returns the sets that the links join. Any `items` come first, in their order, and need not be linked."""
    partition = DisjointSets([*items, *(item for link in links for item in link)])
    for link in links:
        partition.merge(*link)
    return partition.sets()

"""Finds near duplicates without comparing every pair."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rapidfuzz.distance import Levenshtein

from promptvet.hashing import digest
from promptvet_metrics.records import Case, labels_of

CHARS_PER_EDIT = 8
MOST_EDITS = 8
NEIGHBOURS = 3
# More wordings than this, each a few letters from the next, are a template's cases and not copies of one.
MOST_WORDINGS = 12


def bare(text: str) -> str:
    """Without case, width, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold()) or text.strip()


def near_duplicates(texts: Mapping[str, str], labels: Mapping[str, str]) -> list[list[str]]:
    """Sets of ids whose texts have the same label and numbers, and differ in at most one letter in eight.

    Each text meets its neighbours in alphabetical order, forwards and backwards, so a pair that differs at both ends
    can be missed.
    """
    ids = defaultdict(list)
    for each, text in sorted(texts.items()):
        ids[labels[each], _numbers(text), bare(text)].append(each)
    wordings = disjoint_set(ids)
    for step in (1, -1):
        order = sorted(ids, key=lambda key: (key[:2], key[2][::step]))
        for index, key in enumerate(order):
            for other in order[index + 1 : index + 1 + NEIGHBOURS]:
                if other[:2] == key[:2] and _is_near(key[2], other[2]):
                    wordings.merge(key, other)
    sets = [
        one for each in sets_of(wordings) for one in ([each] if len(each) <= MOST_WORDINGS else [[k] for k in each])
    ]
    return [found for keys in sets if len(found := sorted(each for key in keys for each in ids[key])) > 1]


def near_sets(cases: Sequence[Case]) -> list[list[int]]:
    """As `near_duplicates`, by position, since cases from several files may share ids."""
    numbered = [replace(case, id=str(index)) for index, case in enumerate(cases)]
    found = near_duplicates({case.id: case.text for case in numbered}, labels_of(numbered))
    return [sorted(map(int, ids)) for ids in found]


def copies_among(cases: Sequence[Case], others: Sequence[Case]) -> list[list[int]]:
    """For each case, the positions of the `others` that are the same or nearly so."""
    copies: list[list[int]] = [[] for _ in cases]
    for members in near_sets([*cases, *others]) if cases and others else []:
        found = [each - len(cases) for each in members if each >= len(cases)]
        for index in members[: len(members) - len(found)]:
            copies[index] = found
    return copies


class Wordings:
    """Texts that grow in number one by one. Each new one is compared with them all."""

    def __init__(self) -> None:
        self._hashes: set[str] = set()
        self._texts: defaultdict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, text: str, label: str) -> None:
        self._hashes.add(wording_hash(text))
        self._texts[label, _numbers(text)].append(bare(text))

    def has(self, text: str) -> bool:
        return wording_hash(text) in self._hashes

    def has_near(self, text: str, label: str) -> bool:
        letters = bare(text)
        return any(_is_near(letters, other) for other in self._texts[label, _numbers(text)])


def wording_hash(text: str) -> str:
    """The same for texts that differ only in case, width, spaces or punctuation."""
    return digest([_numbers(text), bare(text)], 12)


def disjoint_set(items: Iterable[Hashable]) -> Any:
    # Imported late: it takes a third of a second to load.
    from scipy.cluster.hierarchy import DisjointSet

    return DisjointSet(items)


def sets_of(joined: Any) -> list[list[Any]]:
    """Sets and their members come in the order of the items, so that nothing depends on hashing."""
    members = defaultdict(list)
    for item in joined:
        members[joined[item]].append(item)
    return list(members.values())


def _numbers(text: str) -> str:
    return " ".join(str(int(each[:99])) for each in re.findall(r"\d+", text))


def _is_near(one: str, other: str) -> bool:
    edits = min(MOST_EDITS, max(len(one), len(other)) // CHARS_PER_EDIT)
    return Levenshtein.distance(one, other, score_cutoff=edits) <= edits

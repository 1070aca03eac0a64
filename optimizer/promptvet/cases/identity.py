"""Tells which cases are not independent: duplicates, near duplicates and groups."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rapidfuzz.distance import Levenshtein

from promptvet.cases.fields import source_of, with_goal
from promptvet.cases.reading import SCORING_FIELDS, variables
from promptvet.config.settings import Settings
from promptvet.hashing import digest
from promptvet_metrics import Case
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import as_text, from_cell, is_empty, normal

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


def expectation_hash(case: Case) -> str:
    """Hashes what a case asks and what it expects. Scores from two runs compare only where this is the same."""
    names = [name for name in case.fields if name.casefold().startswith("expected_") or name in SCORING_FIELDS]
    own = {name: from_cell(case.fields[name]) for name in names if not is_empty(case.fields[name])}
    return digest([normal(with_goal(case).input), normal(case.expected), own], 8)


@dataclass(frozen=True)
class CaseIdentity:
    """With `by_input`, a repeated input is a repeated case, whatever its other fields hold.

    `joined` renames the groups that derived cases have made one.
    """

    settings: Settings
    prompt_fields: list[str]
    by_input: bool
    joined: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Settings, prompt_fields: list[str], cases: Sequence[Case]) -> "CaseIdentity":
        """The user's agent gets every field and may read none. Where most inputs differ, they are what it reads."""
        return cls(settings, prompt_fields, settings.agent.is_own and 2 * len(set(map(input_hash, cases))) > len(cases))

    def with_sources(self, cases: Sequence[Case]) -> "CaseIdentity":
        """Joins each derived case's group to its source's. Cases with one source are a group even if it is gone."""
        if not (sources := set(filter(None, map(source_of, cases)))):
            return self
        links = [(self._own_group(case), f"id {source}") for case in cases if (source := source_of(case))]
        links += [(self._own_group(case), f"id {case.id}") for case in cases if case.id in sources]
        partition = disjoint_set(each for link in links for each in link)
        for link in links:
            partition.merge(*link)
        # Named after the first source, so that a stored verdict still knows the group when it has grown.
        originals = {self._own_group(case) for case in cases if case.id in sources and not source_of(case)}
        absent = {f"id {each}" for each in sources - {case.id for case in cases}}
        joined: dict[str, str] = {}
        for members in sets_of(partition):
            name = min(
                originals.intersection(members), default=digest(min(absent.intersection(members) or members), 12)
            )
            joined |= dict.fromkeys(members, name)
        return replace(self, joined=joined)

    def shown(self, case: Case) -> dict[str, Any]:
        """The fields, beside the input, that the agent is shown."""
        cases, agent = self.settings.cases, self.settings.agent
        if agent.recorded:
            return {}
        if agent.is_own:
            return {k: v for k, v in variables(case, cases.columns).items() if k not in (*cases.slices, cases.group_by)}
        names = [*self.prompt_fields, *([agent.judge, "context"] if agent.judge else [])]
        names += ["tool_results", "tool_faults"] if agent.tools else []
        return {name: case.get(name) for name in names if name != "input"}

    def content(self, case: Case) -> str:
        return digest([normal(with_goal(case).input, ignore_case=True), self.shown(case)], 12)

    def question(self, case: Case) -> str:
        """The same for cases that should have the same answer."""
        return input_hash(case) if self.by_input else self.content(case)

    def group(self, case: Case) -> str:
        """Copies of a case are a group too, and so are a case and its source."""
        own = self._own_group(case)
        return self.joined.get(own, own)

    def _own_group(self, case: Case) -> str:
        value = case.get(self.settings.cases.group_by) if self.settings.cases.group_by else None
        return self.content(case) if is_empty(value) else digest(normal(value), 12)

    def keys(self, cases: Iterable[Case]) -> set[str]:
        return {key for case in cases for key in (self.content(case), self.group(case), input_hash(case))}

    def unrepeated(self, cases: Sequence[Case], seen: Sequence[Case], known: Collection[str] = ()) -> list[Case]:
        """Those that are no exact copy of a `seen` case, and not in its group. `known` are further `keys`."""
        known = {*known, *self.keys(seen)}
        return [
            case
            for case in cases
            if self.content(case) not in known and self.group(case) not in known
            if not (self.by_input and input_hash(case) in known)
        ]

    def unseen(self, cases: Sequence[Case], seen: Sequence[Case], known: Collection[str] = ()) -> list[Case]:
        """As `unrepeated`, and no near copy either."""
        cases = self.unrepeated(cases, seen, known)
        copies = copies_among(*([self.as_text(case) for case in each] for each in (cases, seen)))
        return [case for case, near in zip(cases, copies, strict=True) if not near]

    def as_text(self, case: Case) -> Case:
        """The case as near copies are told: its input is all that the agent is shown, as one text."""
        shown = [] if self.by_input else self.shown(case).values()
        return Case(case.id, " ".join(map(as_text, [with_goal(case).text, *shown])), case.expected)

    def wording(self, case: Case) -> str:
        return wording_hash(self.as_text(case).text)

    def near(self, cases: Sequence[Case]) -> list[list[str]]:
        """Sets of ids of cases that are the same or nearly so."""
        return near_duplicates({case.id: self.as_text(case).text for case in cases}, labels_of(cases))

    def observations(self, cases: Sequence[Case]) -> dict[str, str]:
        return observations([self.as_text(case) for case in cases], {case.id: self.group(case) for case in cases})


def observations(texts: Sequence[Case], groups: Mapping[str, str]) -> dict[str, str]:
    """Which independent observation each case is part of: its group, or else the one that has its near copies.

    The groups themselves are not joined, or a greeting that every customer sends would make them all one.
    """
    found = dict(groups)
    for members in near_sets(texts):
        ids = [texts[index].id for index in members]
        found |= dict.fromkeys(ids, min(groups[each] for each in ids))
    return found


log = logging.getLogger(__name__)


def input_hash(case: Case) -> str:
    return digest(normal(with_goal(case).input, ignore_case=True), 12)

"""Tells which cases are not independent of each other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from promptvet.cases.likeness import copies_among, disjoint_set, near_duplicates, near_sets, sets_of, wording_hash
from promptvet.cases.own_fields import source_of
from promptvet.cases.reading import SCORING_FIELDS, variables
from promptvet.cases.shapes import with_goal
from promptvet.cases.split import input_hash
from promptvet.experiment.schema import Experiment
from promptvet.hashing import digest
from promptvet_metrics.records import Case, labels_of
from promptvet_metrics.values import as_text, from_cell, is_empty, normal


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

    settings: Experiment
    prompt_fields: list[str]
    by_input: bool
    joined: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, settings: Experiment, prompt_fields: list[str], cases: Sequence[Case]) -> "CaseIdentity":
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

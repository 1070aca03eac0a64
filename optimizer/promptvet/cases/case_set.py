"""An experiment's cases, once they are split."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from promptvet.cases.identity import CaseIdentity
from promptvet.cases.split import Split
from promptvet_metrics import Case


@dataclass(frozen=True)
class CaseSet(Split):
    """`locations` gives each case's file and line, by its id. The `rejected` cases are on neither side."""

    identity: CaseIdentity
    locations: dict[str, str]
    rejected: list[Case] = field(default_factory=list)

    @property
    def all(self) -> list[Case]:
        return self.train + self.holdout

    def holdout_and(self, ids: Collection[str]) -> list[Case]:
        return self.holdout + [case for case in self.train if case.id in ids]

    @cached_property
    def near(self) -> list[list[str]]:
        return self.identity.near(self.all)

    @cached_property
    def confirmable(self) -> list[Case]:
        """The held-out cases that are no copy of a train case, exact or near, and share no group with one."""
        return self.identity.unseen(self.holdout, self.train)

    def held_out_with(self, trained: Sequence[Case], added: Sequence[Case]) -> list[Case]:
        """The held-out cases that are among the `trained`, nearly copy one, or share a group with such a case."""
        ids, everything = {case.id for case in trained}, [*self.all, *added]
        ids |= {each for near in self.identity.near(everything) if ids.intersection(near) for each in near}
        groups = {self.identity.group(case) for case in everything if case.id in ids}
        return [case for case in self.holdout if self.identity.group(case) in groups]

    @cached_property
    def observations(self) -> dict[str, str]:
        """Which independent observation each confirmable case is part of."""
        return self.identity.observations(self.confirmable)

"""Counts the looks at held-out cases. Each further look at the same cases, or the same finalist, gets half the alpha.

Looks belong to the cases, not to an experiment's name. So the count is the largest that anything remembers: the
experiment's lock, the locks beside it, or the journal.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from statistics import median_low

from promptvet.cases.identity import CaseIdentity, copies_among, input_hash
from promptvet.cases.lock import Lock, LockedLook
from promptvet.verdict.past import PastLook
from promptvet_metrics import Case


def alpha_at(look: int, alpha: float) -> float:
    """The halves add up to less than twice `alpha`, however many looks are taken."""
    return alpha / 2.0 ** (look - 1)


@dataclass(frozen=True)
class Looks:
    identity: CaseIdentity
    lock: Lock
    other_locks: Sequence[Lock]
    past: Sequence[PastLook]

    def next_number(self, cases: Sequence[Case]) -> int:
        """The number of a new finalist's look at these cases. It is 1 again once half of them are new."""
        return 1 + median_low(self._counts(cases) or [0])

    def fresh_to_restart(self, cases: Sequence[Case]) -> int:
        """How many cases must be added for half of them to be new."""
        return max(0, 2 * sum(map(bool, self._counts(cases))) - len(cases))

    def add(self, run: str, cases: Sequence[Case], finalist: str, evidence: str) -> int:
        """Records a look in the lock, and returns its number. An exact repeat learns nothing new, so it is free."""
        earlier = self._all_looks()
        if repeated := [each.number for each in earlier if each.evidence == evidence]:
            return max(repeated)
        at_finalist = [each.number for each in earlier if each.finalist == finalist]
        number = max(self.next_number(cases), 1 + max(at_finalist, default=0))
        counts = {
            self.identity.wording(case): count + 1 for case, count in zip(cases, self._counts(cases), strict=True)
        }
        self.lock.looked_at = dict(sorted((self.lock.looked_at | counts).items()))
        today = date.today().isoformat()
        self.lock.looks.append(LockedLook(run=run, date=today, number=number, evidence=evidence, finalist=finalist))
        return number

    def _counts(self, cases: Sequence[Case]) -> list[int]:
        """How many looks each case, or a near copy of it, has had."""
        asked = [(look.evidence, case) for look in self.past for case in look.asked]
        copies = copies_among([self.identity.as_text(case) for case in cases], [case for _, case in asked])
        return [
            max(len({asked[index][0] for index in found}), self._count_in_locks(case))
            for case, found in zip(cases, copies, strict=True)
        ]

    def _count_in_locks(self, case: Case) -> int:
        keys = self.identity.wording(case), input_hash(case)
        return max(lock.looked_at.get(key, 0) for lock in (self.lock, *self.other_locks) for key in keys)

    def _all_looks(self) -> list[LockedLook]:
        looks = [each for lock in (self.lock, *self.other_locks) for each in lock.looks]
        numbers = {each.run: each.number for each in looks}
        for each in self.past:
            number = each.record.look.number if each.record.look else numbers.get(each.run.id, 1)
            looks.append(
                LockedLook(run=each.run.id, date="", number=number, evidence=each.evidence, finalist=each.finalist_key)
            )
        return looks

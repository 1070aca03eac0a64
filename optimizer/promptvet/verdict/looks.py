"""Counts the looks at held-out cases. Each further look at the same cases gets half the alpha."""

from collections.abc import Collection
from datetime import date

from promptvet.cases.lock import Lock, Look


def alpha_at(look: int, alpha: float) -> float:
    """The halves add up to less than twice `alpha`, however many looks are taken."""
    return alpha / 2.0 ** (look - 1)


def next_look(lock: Lock, inputs: Collection[str]) -> int:
    """The number that a new look would have. The count restarts once half of the cases are new."""
    seen = set(lock.looked_at)
    new = sum(each not in seen for each in inputs)
    return 1 if not lock.looks or 2 * new >= len(inputs) else lock.looks[-1].number + 1


def add_look(lock: Lock, run: str, inputs: Collection[str], evidence: str) -> int:
    """Returns the look's number. An exact repeat learns nothing new, so it is free."""
    for look in lock.looks:
        if look.evidence == evidence:
            return look.number
    number = next_look(lock, inputs)
    lock.looks.append(Look(run=run, date=date.today().isoformat(), number=number, evidence=evidence))
    lock.looked_at = sorted({*lock.looked_at, *inputs})
    return number

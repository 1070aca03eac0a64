"""What the next look at the held-out cases can still confirm, and how many fresh cases would restore it."""

import math
from dataclasses import dataclass

from promptvet.cases.lock import open_lock, other_locks
from promptvet.results.reasons import Reason, reason
from promptvet.runtime.setup import Setup
from promptvet.stats.bounds import smallest_gain, unseen_rate
from promptvet.verdict.looks import Looks, alpha_at
from promptvet.verdict.past import past_looks, remembered_searches


@dataclass(frozen=True)
class NextLook:
    """A new finalist's. `cases` are the independent ones that count. With so many `fresh` ones, it is the first."""

    number: int
    alpha: float
    cases: int
    fresh: int


def next_look(setup: Setup) -> NextLook:
    split, cases = setup.cases, setup.testable
    with open_lock(setup.lock_path) as lock:
        looks = Looks(split.identity, lock, other_locks(setup.lock_path), past_looks(remembered_searches()))
        number, fresh = looks.next_number(cases), looks.fresh_to_restart(cases)
    independent = len({split.observations[case.id] for case in cases if setup.scoring.objective.counts(case)})
    return NextLook(number, alpha_at(number, setup.settings.confirm.alpha), independent, fresh)


def what_it_can_confirm(setup: Setup, look: NextLook) -> tuple[list[Reason], bool]:
    """And whether that is cause for a warning."""
    settings = setup.settings.confirm
    notes, is_weak = [reason("vet.look", number=look.number, alpha=look.alpha, cases=look.cases)], look.number > 1
    if setup.claim == "better":
        gain = smallest_gain(look.cases, look.alpha, settings.min_gain)
        notes.append(reason("vet.no_gain") if gain is None else reason("vet.smallest_gain", gain=gain))
        is_weak |= gain is None
    elif (loss := unseen_rate(look.cases, look.alpha)) < settings.margin:
        notes.append(reason("vet.fits_margin", loss=loss, margin=settings.margin))
    else:
        notes.append(reason("vet.misses_margin", loss=loss, margin=settings.margin))
        if 0 < settings.margin < 1:
            needed = math.floor(math.log(look.alpha) / math.log(1 - settings.margin)) + 1
            notes.append(reason("vet.cases_for_margin", cases=needed - look.cases))
        is_weak = True
    if look.number > 1:
        notes.append(reason("vet.restore", cases=look.fresh, alpha=settings.alpha))
    return notes, is_weak

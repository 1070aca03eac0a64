"""Chooses which new cases refill the held-out set."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from promptvet.cases.fields import DRAFT, status_of
from promptvet.cases.identity import input_hash
from promptvet.cases.lock import Lock
from promptvet.cases.split import DEFAULT_SHARE, CaseSet, held_out_size, split_cases
from promptvet.verdict.inherited_split import inherited_sides
from promptvet.verdict.sides import fit_to_hold_out
from promptvet_metrics import Case


def choose_held_out(new: Sequence[Case], cases: CaseSet, lock_path: Path) -> list[Case]:
    """The usual share of the approved ones, or more where the whole set has less than its share."""
    identity, settings = cases.identity, cases.identity.settings.cases
    fit = identity.unseen(fit_to_hold_out(new, cases.train, identity, lock_path), cases.train)
    fit_ids = {case.id for case in fit}
    train = [case for case in [*cases.train, *new] if case.id not in fit_ids and status_of(case) != DRAFT]
    everything, approved = [*train, *cases.holdout, *fit], sum(status_of(case) != DRAFT for case in new)
    share = settings.holdout if isinstance(settings.holdout, float) else None
    target = len(cases.holdout) + round(approved * (share or DEFAULT_SHARE))
    if not isinstance(settings.holdout, list):
        target = max(target, held_out_size(len(everything), share))
    sides = Lock(format=2)
    sides.place(*({case.id: input_hash(case) for case in side} for side in (train, cases.holdout)))
    elsewhere = partial(inherited_sides, lock_path, identity)
    split = split_cases(everything, settings, identity.group, sides, identity.near, elsewhere, target)
    return [case for case in split.holdout if case.id in fit_ids]

"""Decides which cases are held out from the search, and which of those are unseen, so that a verdict may use them.

`Splitter` makes the train/holdout split when an experiment is loaded. A case's "side" is "train" or "holdout", and the
experiment's lock file pins it. `UnseenCases` are the cases left for a look, which is one significance test.

A case is unseen only if all of these hold:

- It is held out. Where promptvet draws the split, a case that any experiment or search has had in train stays there.
  The user's own file of held-out cases, or of fresh cases for `confirm`, is taken as it is.
- It is not a draft (a generated case that nobody has approved), was never scored as a draft, and was not derived from a
  draft or a train case.
- It is not an exact or near copy of a train case, and shares no group with a train case (`CaseIdentity.unseen`).
- The prompt of the finalist, the candidate under test, does not quote it, a copy of it, or a case of its group.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from promptvet.cases.fields import DRAFT, Simulated, source_of, status_of
from promptvet.cases.identity import CaseIdentity, bare, copies_among, input_hash
from promptvet.cases.lock import Lock, lock_path, other_locks
from promptvet.cases.split import (
    DEFAULT_SHARE,
    CaseSet,
    Split,
    TrainOnly,
    derived_from,
    held_out_size,
    own_split,
    split_cases,
    train_only,
    with_their_groups,
)
from promptvet.config.prompts import Candidate, literal_text, quoted_in
from promptvet.notices import Notice, Warn
from promptvet.verdict.looks import PastRuns, by_cases
from promptvet_metrics import Case

# The kinds of run that work on an experiment's own split.
SPLIT_RUNS = ("optimize", "vet")


@dataclass(frozen=True)
class UnseenCases:
    """The cases that a look may use. `repeats` and `drafts` count the cases left out as already seen, or as drafts."""

    cases: list[Case]
    repeats: int = 0
    drafts: int = 0

    def without_quoted(self, baseline: Candidate, finalist: Candidate, identity: CaseIdentity) -> "UnseenCases":
        """Leaves out the cases that the finalist's prompt quotes. A person who edits a prompt can read every case."""
        syntax = identity.settings.syntax
        old = literal_text(baseline.prompts.values(), syntax)
        new = literal_text(finalist.prompts.values(), syntax)
        quoted = given_away(new, old, self.cases, identity)
        kept = [case for case in self.cases if case.id not in quoted]
        return UnseenCases(kept, self.repeats + len(quoted), self.drafts)


def given_away(text: str, baseline: str, cases: Sequence[Case], identity: CaseIdentity) -> set[str]:
    """Returns the ids of the cases that `text` quotes and the baseline does not, with their near copies and groups.

    A quotation may differ in letter case, spaces and punctuation. If it is on a line of its own, it may also be short,
    or have a few letters changed. For example, a prompt that gains the line "where is my order" gives away the case
    "Where is my order?".
    """
    goals = [Case(case.id, case.goal) for case in cases if isinstance(case, Simulated)]
    quoted = set()
    for texts in (cases, goals):
        bare_texts = [Case(case.id, bare(case.text)) for case in texts]
        quoted |= quoted_in(text, texts, baseline) | quoted_in(bare(text), bare_texts, bare(baseline))

    new_lines = sorted(set(text.splitlines()) - set(baseline.splitlines()))
    lines = [Case("", line) for line in new_lines if line.strip()]
    copies = copies_among([Case(case.id, identity.as_text(case).text) for case in cases], lines)
    quoted |= {case.id for case, on_a_line in zip(cases, copies, strict=True) if on_a_line}
    if not quoted:
        return set()

    observation_of = identity.observations(cases)
    seen = {observation_of[case_id] for case_id in quoted}
    return {case_id for case_id, observation in observation_of.items() if observation in seen}


@dataclass(frozen=True)
class Splitter:
    """Assigns cases to train or holdout, by the lock file, by other experiments' splits, and by draft status.

    It writes no file. New cases are recorded in `lock`, and the caller must save that at `lock_path`.
    """

    identity: CaseIdentity
    lock: Lock
    lock_path: Path
    past: PastRuns
    warn: Warn

    def split(self, cases: Sequence[Case], held_out: Sequence[Case]) -> Split:
        """Returns an experiment's split. `held_out` are the cases in the user's own holdout file, if there is one."""
        if isinstance(self.identity.settings.cases.holdout, list):
            return self._own_split(cases, held_out)
        return self._drawn_split(cases)

    def eligible(self, cases: Sequence[Case], train: Sequence[Case]) -> list[Case]:
        """Returns the outside `cases` that may be held out: not drafts, and not derived from a draft or train case."""
        barred = self._train_only(cases)
        derived = derived_from({case.id for case in train}, cases, self.identity)
        return [case for case in cases if case not in barred and case.id not in derived]

    def fresh_cases(self, given: Sequence[Case], seen: Sequence[Case], seen_keys: Collection[str]) -> UnseenCases:
        """Filters the cases `given` to `confirm`, keeping only those that the finalist's search has not `seen`."""
        eligible = self.eligible(given, seen)
        fresh = self.identity.unseen(eligible, seen, seen_keys)
        return UnseenCases(fresh, repeats=len(eligible) - len(fresh), drafts=len(given) - len(eligible))

    def choose_held_out(self, new: Sequence[Case], cases: CaseSet) -> list[Case]:
        """Returns which `new` cases to hold out: the usual share, or more if the holdout set is below its target."""
        identity = self.identity
        settings = identity.settings.cases
        unseen = identity.unseen(self.eligible(new, cases.train), cases.train)
        unseen_ids = {case.id for case in unseen}
        train = [case for case in [*cases.train, *new] if case.id not in unseen_ids and status_of(case) != DRAFT]
        everything = [*train, *cases.holdout, *unseen]

        share = settings.holdout if isinstance(settings.holdout, float) else None
        approved = sum(status_of(case) != DRAFT for case in new)
        target = len(cases.holdout) + round(approved * (share or DEFAULT_SHARE))
        if not isinstance(settings.holdout, list):
            target = max(target, held_out_size(len(everything), share))

        # A temporary lock pins every other case, so that the split can only choose among the unseen new ones.
        pinned = Lock(format=2)
        pinned.place(_input_hashes(train), _input_hashes(cases.holdout))
        split = split_cases(
            everything, settings, identity.group, pinned, identity.near, self._inherited_sides, target, warn=self.warn
        )
        return [case for case in split.holdout if case.id in unseen_ids]

    def _own_split(self, cases: Sequence[Case], held_out: Sequence[Case]) -> Split:
        """Returns the split that the user's files give, except that cases which must stay in train are moved there."""
        everything = [*cases, *held_out]
        barred = self._train_only(everything)
        split = own_split(cases, held_out, self.lock)
        moved = [case for case in split.holdout if case in barred]
        self._warn_of_moves(moved)
        staying = [case for case in split.holdout if case not in barred]
        returning = with_their_groups(moved, everything, self.identity) & barred.for_now
        return Split(split.train + moved, staying, waiting=returning, returning=returning)

    def _drawn_split(self, cases: Sequence[Case]) -> Split:
        """Returns a split drawn by promptvet. Locked cases keep their side, unless they must now stay in train."""
        identity, lock = self.identity, self.lock
        barred = self._train_only(cases)
        moved = [case for case in cases if case in barred and case.id in lock.holdout]
        self._warn_of_moves(moved)
        # Drafts and their groups get no place in the lock, so that they can still be held out once they are approved.
        waiting = barred.for_now.difference(lock.train)
        unplaced = waiting | {case.id for case in cases if status_of(case) == DRAFT}
        lock.place(_input_hashes([case for case in cases if case.id in barred.for_good]), {})

        ready = [case for case in cases if case.id not in unplaced]
        split = split_cases(
            ready, identity.settings.cases, identity.group, lock, identity.near, self._inherited_sides, warn=self.warn
        )
        train = split.train + [case for case in cases if case.id in unplaced]
        returning = with_their_groups(moved, cases, identity) & waiting
        return Split(train, split.holdout, waiting=waiting, returning=returning)

    def _warn_of_moves(self, moved: Sequence[Case]) -> None:
        if moved:
            self.warn(Notice("warning.drafts_in_train", count=len(moved)))

    def _train_only(self, cases: Sequence[Case]) -> TrainOnly:
        """Returns the cases that must stay in train, either permanently or until a draft is approved."""
        # A derived case's source may have been deleted. Only the journal then knows whether a search saw that source.
        lost_sources = set(filter(None, map(source_of, cases))) - {case.id for case in cases}
        searched = {case.id for case in self.past.train_cases()} if lost_sources else set()
        return train_only(cases, self.identity, self.lock, self._locks_of(self.past.experiments()), searched)

    def _locks_of(self, experiments: Sequence[str]) -> list[Lock]:
        """Returns the lock files of these experiments, and the other lock files in this experiment's folder."""
        return other_locks(self.lock_path, [lock_path(Path(experiment)) for experiment in experiments])

    def _inherited_sides(self, cases: Sequence[Case]) -> dict[str, str]:
        """Returns the side, "train" or "holdout", of each case that another experiment or an earlier search placed.

        If the records disagree, the side is train, because a search may have seen the case.
        """
        placements = []
        for lock in self._locks_of(self.past.experiments(SPLIT_RUNS)):
            # An experiment that holds nothing out has made no split.
            if lock.holdout:
                placements += list(_sides_in_lock(cases, lock))
        placements += self._sides_in_journal(cases)
        # Train placements sort last, so they overwrite holdout placements of the same case.
        sides = dict(sorted(placements, key=lambda placement: placement[1] == "train"))
        if sides:
            self.warn(Notice("warning.inherited_sides", count=len(sides)))
        return sides

    def _sides_in_journal(self, cases: Sequence[Case]) -> Iterator[tuple[str, str]]:
        """Yields (case id, side) for each case that an earlier run used, itself or as a near copy."""
        looks = by_cases([look for look in self.past.looks() if look.is_of_split])
        held_out = [case.as_case() for same_case_looks in looks for case in same_case_looks[0].cases if case.was_asked]
        train_keys = self.past.train_keys()
        texts = [self.identity.as_text(case) for case in cases]
        train_copies = copies_among(texts, self.past.train_cases())
        held_out_copies = copies_among(texts, held_out)
        for case, in_train, in_holdout in zip(cases, train_copies, held_out_copies, strict=True):
            if in_train or self.identity.content(case) in train_keys:
                yield case.id, "train"
            elif in_holdout:
                yield case.id, "holdout"


def _sides_in_lock(cases: Sequence[Case], lock: Lock) -> Iterator[tuple[str, str]]:
    """Yields (case id, side) for each case that another experiment's lock file has.

    Cases are matched by input, since the same id may mean another case there. If the input is on both sides, the id
    decides.
    """
    sides = {"train": lock.train, "holdout": lock.holdout}
    inputs = {side: set(entries.values()) for side, entries in sides.items()}
    for case in cases:
        key = input_hash(case)
        by_id = [side for side in sides if sides[side].get(case.id) == key]
        by_input = [side for side in sides if key in inputs[side]]
        for side in by_id or by_input:
            yield case.id, side


def _input_hashes(cases: Sequence[Case]) -> dict[str, str]:
    return {case.id: input_hash(case) for case in cases}

"""Decides which cases are held out from the search, and which of those are unseen, so that a verdict may use them.

`Splitter` makes the train/holdout split when an experiment is loaded. A case's "side" is "train" or "holdout", and the
experiment's lock file pins it. `UnseenCases` are the cases left for a look, which is one significance test. A group is
a set of related cases, such as one customer's tickets, and is never divided between the sides.

A case is unseen only if all of these hold:

- It is held out. Where promptvet draws the split, a case that any experiment or search has had in train stays there.
  If such a case is held out all the same, as in the user's own file, it counts as shown.
- It is eligible: it is not a draft (a generated case that nobody has approved), was never scored as a draft, and was
  not derived from a draft or a train case.
- Nobody who had a hand in the finalist has been shown it (`shown.py`).
- It is not an exact or near copy of a train case, and shares no group with a train case (`CaseIdentity.unseen`).
- The prompt of the finalist, the candidate under test, does not quote it, a copy of it, or a case of its group.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from promptvet.cases.fields import DRAFT, SimulatedCase, source_of, status_of
from promptvet.cases.identity import CaseIdentity, bare, copies_among, input_hash
from promptvet.cases.lock import Lock, lock_path, other_locks
from promptvet.cases.split import (
    DEFAULT_SHARE,
    CaseSet,
    Split,
    TrainOnly,
    derived_from,
    find_train_only,
    held_out_size,
    own_split,
    split_cases,
    with_their_groups,
)
from promptvet.config.prompts import Candidate, literal_text, quoted_in
from promptvet.notices import Notice, Warn
from promptvet.verdict.looks import PastRuns, by_cases
from promptvet_metrics import Case
from promptvet_metrics.attachments import known_by_text

# The kinds of run that work on an experiment's own split.
SPLIT_RUNS = ("optimize", "vet")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\[nrt\\])+")


@dataclass(frozen=True)
class UnseenCases:
    """The cases that a look may use, and how many others were left out.

    Attributes:
        repeats: The number left out for copying a train case, sharing its group, or being leaked by the prompt.
        ineligible: The number left out for being a draft, or for being tied to a draft or derived from a train case.
    """

    cases: list[Case]
    repeats: int = 0
    ineligible: int = 0

    def without_quoted(
        self, baseline: Candidate, finalist: Candidate, identity: CaseIdentity, code_diff: str = ""
    ) -> "UnseenCases":
        """Leaves out the cases that the finalist's prompt or new code quotes. Its author can read every case."""
        syntax = identity.settings.syntax
        added, removed = (lines_of_diff(code_diff, sign) for sign in "+-")
        leaked_ids = leaked_cases(
            prompt="\n".join([literal_text(finalist.prompts.values(), syntax), *added]),
            baseline_prompt="\n".join([literal_text(baseline.prompts.values(), syntax), *removed]),
            cases=self.cases,
            identity=identity,
        )
        kept = [case for case in self.cases if case.id not in leaked_ids]
        return UnseenCases(kept, repeats=self.repeats + len(leaked_ids), ineligible=self.ineligible)


def lines_of_diff(diff: str, signs: str) -> list[str]:
    """Returns the lines of a diff that start with one of these signs, with escapes such as JSON's read as text."""
    lines = [line[1:] for line in diff.split("\n") if line and line[0] in signs]
    return [_ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), line) for line in lines]


def leaked_cases(prompt: str, baseline_prompt: str, cases: Sequence[Case], identity: CaseIdentity) -> set[str]:
    """Returns the ids of the cases that `prompt` quotes and the baseline does not, with their near copies and groups.

    For example, a prompt that gains the line "where is my order" leaks the case "Where is my order?".
    """
    quoted_ids = _quoted_inline(prompt, baseline_prompt, cases)
    quoted_ids |= _copied_as_line(prompt, baseline_prompt, cases, identity)
    return _with_copies_and_groups(quoted_ids, cases, identity)


def _quoted_inline(prompt: str, baseline_prompt: str, cases: Sequence[Case]) -> set[str]:
    """Returns the ids of the cases whose input, or simulated user's goal, appears anywhere in the prompt.

    Letter case, spaces and punctuation may differ. A very short text does not count, since it could appear by chance.
    """
    goals = [Case(case.id, case.goal) for case in cases if isinstance(case, SimulatedCase)]
    quoted_ids = set()
    for texts in (known_by_text(cases), goals):
        quoted_ids |= quoted_in(prompt, texts, baseline_prompt)
        # Search again with only letters and digits left on both sides.
        bare_texts = [Case(case.id, bare(case.text)) for case in texts]
        quoted_ids |= quoted_in(bare(prompt), bare_texts, bare(baseline_prompt))
    return quoted_ids


def _copied_as_line(prompt: str, baseline_prompt: str, cases: Sequence[Case], identity: CaseIdentity) -> set[str]:
    """Returns the ids of the cases that a whole new line of the prompt copies, even if short or slightly changed."""
    new_lines = sorted(set(prompt.splitlines()) - set(baseline_prompt.splitlines()))
    lines_as_cases = [Case("", line) for line in new_lines if line.strip()]
    case_texts = [Case(case.id, identity.as_text(case).text) for case in cases]
    matches = copies_among(case_texts, lines_as_cases)
    return {case.id for case, matching_lines in zip(cases, matches, strict=True) if matching_lines}


def _with_copies_and_groups(ids: set[str], cases: Sequence[Case], identity: CaseIdentity) -> set[str]:
    """Returns these ids, and the ids of the cases that share an observation with one of them.

    An observation is what a significance test counts as one data point: a group, or a cluster of near copies.
    """
    if not ids:
        return set()
    observation_by_id = identity.observations(cases)
    leaked_observations = {observation_by_id[case_id] for case_id in ids}
    return {case_id for case_id, observation in observation_by_id.items() if observation in leaked_observations}


@dataclass(frozen=True)
class Splitter:
    """Assigns cases to train or holdout, by the lock file, by other experiments' splits, and by draft status.

    It writes no file. New cases are recorded in `lock`, and the caller must save that at `lock_path`.

    Drafts keep cases in train. Such a case is "train-only", in one of these states:

        State           Which cases                                              Can it be held out later?
        permanent       A run has scored a draft or waiting case of its group,   No
                        or its source is a deleted train case
        until_reviewed  Any other case whose group has a draft                   Only if it is waiting
          waiting       ...and that was not already a train case                 Yes, once the draft is reviewed
            returning   ...and whose group was held out before                   Yes, and it is due to go back

    Each indented state is a subset of the one above. For example, ticket t7 is held out, and draft d1 joins its group:

    1. Both are now in train, waiting and returning. The lock still lists t7 as held out, and does not list d1.
    2. A person approves d1. Neither case is train-only any more, so t7 is held out again, and d1 follows its group.

    Had a run scored either case before the approval, both would be permanent, and locked in train.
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

    def unseen_among(
        self, cases: Sequence[Case], *, train: Sequence[Case], train_keys: Collection[str] = ()
    ) -> UnseenCases:
        """Returns which `cases` from outside the split are unseen, such as those in the file given to `confirm`.

        `train` are the cases that a search has seen. `train_keys` are hashes of such cases, which may since be deleted.
        """
        train_only = self._train_only(cases)
        derived_ids = derived_from({case.id for case in train}, cases, self.identity)
        eligible = [case for case in cases if case not in train_only and case.id not in derived_ids]
        unseen = self.identity.unseen(eligible, seen=train, known=train_keys)
        return UnseenCases(unseen, repeats=len(eligible) - len(unseen), ineligible=len(cases) - len(eligible))

    def choose_held_out(self, added: Sequence[Case], existing: CaseSet) -> list[Case]:
        """Returns which of the cases `added` by `cases add` to hold out. Only unseen cases can be chosen."""
        unseen = self.unseen_among(added, train=existing.train).cases
        unseen_ids = {case.id for case in unseen}
        train = [case for case in [*existing.train, *added] if case.id not in unseen_ids and status_of(case) != DRAFT]
        all_cases = [*train, *existing.holdout, *unseen]

        # A temporary lock pins every other case, so that the split can only choose among the unseen added cases.
        temporary_lock = Lock()
        temporary_lock.place(train=_input_hashes(train), holdout=_input_hashes(existing.holdout))
        target = self._holdout_target(added, already_held_out=len(existing.holdout), total=len(all_cases))
        split = self._draw(all_cases, temporary_lock, target=target)
        return [case for case in split.holdout if case.id in unseen_ids]

    def _holdout_target(self, added: Sequence[Case], *, already_held_out: int, total: int) -> int:
        """Returns how many of `total` cases should be held out once the `added` cases are in.

        The holdout set grows by the usual share of the approved additions, or by more if it would still be too small.
        """
        setting = self.identity.settings.cases.holdout
        share = setting if isinstance(setting, float) else None
        approved_count = sum(status_of(case) != DRAFT for case in added)
        target = already_held_out + round(approved_count * (share or DEFAULT_SHARE))
        if isinstance(setting, list):
            # The user's own holdout file has no configured size to catch up with.
            return target
        return max(target, held_out_size(total, share))

    def _own_split(self, cases: Sequence[Case], held_out: Sequence[Case]) -> Split:
        """Returns the split that the user's files give, except that train-only cases are moved to train."""
        all_cases = [*cases, *held_out]
        train_only = self._train_only(all_cases)
        from_files = own_split(cases, held_out, self.lock)
        moved_to_train = [case for case in from_files.holdout if case in train_only]
        self._warn_of_moves(moved_to_train)

        holdout = [case for case in from_files.holdout if case not in train_only]
        returning_ids = with_their_groups(moved_to_train, all_cases, self.identity) & train_only.until_reviewed
        # Nothing is drawn here, so a case can be waiting only if its group came from the holdout file.
        return Split(from_files.train + moved_to_train, holdout, waiting_ids=returning_ids, returning_ids=returning_ids)

    def _drawn_split(self, cases: Sequence[Case]) -> Split:
        """Returns a split drawn by promptvet. Locked cases keep their side, unless they are now train-only."""
        self._follow_share(cases)
        train_only = self._train_only(cases)
        moved_to_train = [case for case in cases if case in train_only and case.id in self.lock.holdout]
        self._warn_of_moves(moved_to_train)

        waiting_ids = train_only.until_reviewed.difference(self.lock.train)
        returning_ids = with_their_groups(moved_to_train, cases, self.identity) & waiting_ids
        permanent = [case for case in cases if case.id in train_only.permanent]
        self.lock.place(train=_input_hashes(permanent), holdout={})

        # The draw locks each case's side. Drafts and waiting cases skip it, so that they can be held out after review.
        skipped_ids = waiting_ids | {case.id for case in cases if status_of(case) == DRAFT}
        skipped = [case for case in cases if case.id in skipped_ids]
        drawn = self._draw([case for case in cases if case.id not in skipped_ids], self.lock)
        return Split(drawn.train + skipped, drawn.holdout, waiting_ids=waiting_ids, returning_ids=returning_ids)

    def _follow_share(self, cases: Sequence[Case]) -> None:
        """Moves locked cases as `holdout: 1` is set or given up. No other change of the share moves a case."""
        lock, settings = self.lock, self.identity.settings.cases
        if settings.holdout == 1:
            free = set(lock.unscored).difference(lock.added.values())
            lock.train = {case_id: hashed for case_id, hashed in lock.train.items() if hashed not in free}
            lock.unscored = []
        elif lock.holdout and lock.train.keys() <= {*lock.added, *lock.used_drafts}:
            held_out = [case for case in cases if case.id in lock.holdout]
            redrawn = Lock()
            split_cases(held_out, settings, self.identity.group, redrawn, self.identity.near, warn=self.warn)
            lock.place(train=redrawn.train, holdout={})
            lock.unscored = redrawn.unscored

    def _draw(self, cases: Sequence[Case], lock: Lock, target: int | None = None) -> Split:
        """Draws a side for each case that is new to `lock`, and records it there. `target` is the holdout size."""
        return split_cases(
            cases,
            settings=self.identity.settings.cases,
            group_of=self.identity.group,
            lock=lock,
            near=self.identity.near,
            placed_elsewhere=self._inherited_sides,
            target=target,
            warn=self.warn,
        )

    def _warn_of_moves(self, moved: Sequence[Case]) -> None:
        if moved:
            self.warn(Notice("warning.drafts_in_train", count=len(moved)))

    def _train_only(self, cases: Sequence[Case]) -> TrainOnly:
        """Returns the cases that must stay in train, either permanently or until a draft is approved."""
        # A derived case's source may have been deleted. Only the journal then knows whether a search saw that source.
        lost_source_ids = set(filter(None, map(source_of, cases))) - {case.id for case in cases}
        searched_ids = {case.id for case in self.past.train_cases()} if lost_source_ids else set()
        others = self._locks_of(self.past.experiments())
        return find_train_only(cases, self.identity, self.lock, others=others, searched=searched_ids)

    def _locks_of(self, experiments: Sequence[str]) -> list[Lock]:
        """Returns the lock files of these experiments, and the other lock files in this experiment's folder."""
        return other_locks(self.lock_path, [lock_path(Path(experiment)) for experiment in experiments])

    def _inherited_sides(self, cases: Sequence[Case]) -> dict[str, str]:
        """Returns the side, "train" or "holdout", of each case that another experiment or an earlier search placed.

        If the records disagree, the side is train, because a search may have seen the case.
        """
        if self.identity.settings.cases.holdout == 1:
            return self._scored_elsewhere(cases)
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

    def _scored_elsewhere(self, cases: Sequence[Case]) -> dict[str, str]:
        """Returns the side "train" for each case that a run of any experiment may have scored in train."""
        evaluated = self.past.evaluated_in_train()
        groups = {result.group for result in evaluated}
        hashes = {input_hash(result.case) for result in evaluated}
        for lock in self._locks_of(self.past.experiments()):
            hashes |= set(lock.train.values()).difference(lock.unscored) | set(lock.added.values())
        ids = [case.id for case in cases if input_hash(case) in hashes or self.identity.group(case) in groups]
        ids += [case_id for case_id, side in self._sides_in_journal(cases) if side == "train"]
        return dict.fromkeys(ids, "train")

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

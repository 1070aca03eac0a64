"""Carries what a look found against its finalist into later looks, so that trying again erases nothing.

A look is one significance test on held-out cases, and the finalist is the candidate under test. Three findings last: a
broken veto, a proven loss, and the losses on single cases that have since left the held-out set. The journal has them
in full. The lock file has them without any text, for a clone that has no journal.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from promptvet.cases.identity import copies_among, wording_hash
from promptvet.cases.lock import LockedLook, LookFindings
from promptvet.evaluation.comparison import Paired
from promptvet.records import Evaluation
from promptvet.verdict.decision import Breach, Decision, Objections
from promptvet.verdict.locks import Locks
from promptvet.verdict.looks import JudgedCase, Look, by_cases

Losses = dict[str, tuple[str, float]]
"""The group of each case, and the change in the objective on it with a gain set to 0, by the case's wording hash."""


def losses_in(paired: Paired) -> dict[str, float]:
    """Returns the change in the objective, by id, on each case that the finalist lost."""
    changes = zip(paired.counted.pairs, paired.differences(), strict=True)
    return {pair.id: change for pair, change in changes if change < 0}


def lasting_breaches(decision: Decision, winner: Evaluation) -> list[Breach]:
    """Returns the held-out breaches that will still count against the finalist in later looks.

    A case with an error counts as a violation of each of its vetoes. A breach that consists only of such cases does
    not last, since a later run may get clean answers to them.
    """

    def is_only_errors(breach: Breach) -> bool:
        was_seen = any(breach.veto in result.violations for result in winner.results.values())
        return not was_seen and len(winner.errors) >= breach.violations

    return [breach for breach in decision.breaches if breach.held_out and not is_only_errors(breach)]


def looks_at(finalist_key: str, version: str, looks: Iterable[LockedLook]) -> list[LockedLook]:
    """Returns the looks that found something against a finalist, which is known by either of its keys."""
    return [
        look
        for look in looks
        if look.findings and (look.finalist == finalist_key or (version and look.findings.version == version))
    ]


def objections(looks: Sequence[LockedLook], baseline_id: str, scoring: str, rules: Collection[str]) -> Objections:
    """Returns what earlier `looks` at a finalist found against it.

    A broken veto keeps counting while its metric's hash is among today's `rules`. A proven loss keeps counting until
    the baseline or the `scoring` is changed.
    """
    standing: dict[str, tuple[str, Breach]] = {}
    regressed_in = None
    for look in looks:
        if not (findings := look.findings):
            continue
        is_scored_alike = findings.scoring == scoring
        for veto in findings.vetoes:
            breach = Breach(held_out=True, **{name: value for name, value in veto if name != "rule"})
            # The first breach of a veto is kept, unless an export could accept it, and not this one.
            is_worst = veto.veto not in standing or (standing[veto.veto][1].is_acceptable and not breach.is_acceptable)
            if is_worst and (is_scored_alike or veto.rule in rules):
                standing[veto.veto] = look.run, breach
        if is_scored_alike and findings.baseline_id == baseline_id and findings.regressed:
            regressed_in = regressed_in or look.run
    return Objections(list(standing.values()), regressed_in)


def departed_losses(judged: Sequence[JudgedCase], past: Sequence[Look], locks: Locks, baseline_id: str) -> Losses:
    """Returns the changes on cases that were in an earlier look with the `judged` ones, but have since left.

    A case leaves by moving to train or being deleted. Removing the cases that a finalist lost would overstate its gain,
    and that of any similar candidate, so those losses still count. A finalist that has become the baseline has shipped,
    and its losses are no longer in question.
    """
    in_journal = _departed_in_journal(judged, [look for look in past if look.finalist_id != baseline_id])
    journaled_runs = {look.run for look in past if look.template}
    present = {wording_hash(case.text) for case in judged}
    in_locks: Losses = {}
    for look in (look for lock in locks.all for look in lock.looks if look.run not in journaled_runs):
        if look.findings and look.findings.finalist_id != baseline_id:
            in_locks |= _departed_in_lock(look.findings, present)
    return in_locks | in_journal


def _departed_in_lock(findings: LookFindings, present: set[str]) -> Losses:
    if present.isdisjoint([*findings.losses, *findings.others]):
        return {}
    return {wording: (wording, loss) for wording, loss in findings.losses.items() if wording not in present}


def _departed_in_journal(judged: Sequence[JudgedCase], looks: Sequence[Look]) -> Losses:
    present = [case.as_case() for case in judged]
    gone_since: dict[str, list[JudgedCase]] = {}
    for same_case_looks in by_cases(looks):
        earlier = same_case_looks[0].cases
        copies = copies_among([case.as_case() for case in earlier], present)
        # A look that shares no case with this one was of another set altogether.
        gone = [case for case, remaining in zip(earlier, copies, strict=True) if not remaining] if any(copies) else []
        gone_since |= {look.run: gone for look in same_case_looks}
    return {
        wording_hash(case.text): (case.group, look.losses.get(case.id, 0))
        for look in looks
        for case in gone_since[look.run]
    }


def with_losses_on(departed: Losses, shown: Paired, wordings: Mapping[str, str]) -> Losses:
    """Adds the finalist's own losses on the cases that have been `shown`. `wordings` has their hashes, by id."""
    losses = losses_in(shown)
    combined = dict(departed)
    for pair in shown.counted.pairs:
        _, earlier = departed.get(wordings[pair.id], ("", 0))
        combined[wordings[pair.id]] = pair.after.group, min(earlier, losses.get(pair.id, 0))
    return combined

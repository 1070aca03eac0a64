"""The versions that a run scored, in one shape whatever the command."""

from collections.abc import Sequence
from dataclasses import dataclass

from promptvet.journal.records import Run
from promptvet.prompts.candidate import Candidate
from promptvet.results import CaseResult, EvalResult, Side, Summary, TrialResult
from promptvet.results.next_step import is_train_only


@dataclass(frozen=True)
class Scored:
    """One version on one split. `trial` knows what that cost, and only train has one."""

    summary: Summary
    cases: list[CaseResult]
    trial: TrialResult | None = None


@dataclass(frozen=True)
class Split:
    name: str
    before: Scored | None
    after: Scored


@dataclass(frozen=True)
class Compared:
    """With nothing to compare, `new` is the current version and `old` is None. Held-out cases come first."""

    old: Side | None
    new: Side | EvalResult
    splits: list[Split]


def compared_in(run: Run, trials: Sequence[TrialResult]) -> Compared:
    result, findings = run.result, run.findings
    if isinstance(result, EvalResult):
        return Compared(None, result, [Split(result.split, None, Scored(result.summary, result.cases))])
    assert result and findings
    old, new = result.baseline, result.winner
    before = Scored(old.train, findings.train["baseline"], _trial_of(old, trials))
    if is_train_only(result):
        chosen = next(each for each in trials if each.kept and each.number)
        new = Side(prompts=chosen.prompts, model=chosen.model, params=chosen.params, train=chosen.summary, holdout=None)
        return Compared(old, new, [Split("train", before, Scored(chosen.summary, chosen.cases, chosen))])
    if not new:
        return Compared(None, old, [Split("train", None, before)])
    assert old.holdout and new.holdout
    held_out = Scored(old.holdout, findings.holdout["baseline"]), Scored(new.holdout, findings.holdout["winner"])
    after = Scored(new.train, findings.train["winner"], _trial_of(new, trials))
    return Compared(old, new, [Split("holdout", *held_out), Split("train", before, after)])


def _trial_of(side: Side, trials: Sequence[TrialResult]) -> TrialResult | None:
    wanted = Candidate(side.prompts, side.model, side.params).id
    return next((each for each in trials if each.candidate == wanted), None)

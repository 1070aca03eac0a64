"""The commands that read and tidy stored runs: `show`, `runs`, `compare` and `clean`.

To be listed or compared, a run is reduced to its "final candidate": the prompt, model and parameters that an `eval`
scored, or a search's winner, or its baseline if it has no winner. A "figure" is one number about that candidate, and is
named "objective", "score", "metric NAME" or, for a slice of the cases, "FIELD = VALUE".
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from promptvet.cases.lock import lock_path, read_lock
from promptvet.config.loading import AnyExperiment, Experiment, read_source
from promptvet.config.prompts import Candidate, diff
from promptvet.config.settings import Confirm
from promptvet.errors import InputError
from promptvet.evaluation.agents.copies import remove_abandoned_copies
from promptvet.evaluation.objectives import BY_SCORE
from promptvet.notices import Notice, Text
from promptvet.outputs.wording import changed_settings
from promptvet.records import CaseResult, Record, worst_by_id
from promptvet.results import EvalResult, Gain, OptimizeResult, Side, Summary
from promptvet.runs.journal.hiding import is_hidden, why_it_failed
from promptvet.runs.journal.records import VERDICT_RUNS, Run, local_uri
from promptvet.runs.journal.store import Journal, find_run, finished_result, open_journal
from promptvet.runs.journal.upkeep import delete_old_entries
from promptvet.runs.tracking import launcher
from promptvet.verdict.gate import RegressionTest

# The parts of a fingerprint that tell one experiment from another.
OWN_PARTS = ("prompt", "cases", "agent", "metrics")
# Two runs may be of different experiments, so they are compared at the default alpha.
ALPHA = Confirm().alpha
# `runs` reads this many runs beyond those that it lists, so that the oldest listed runs can be compared too.
LOOK_BACK_RUNS = 10
SECONDS_PER_DAY = 24 * 3600


class RunRow(Record, frozen=True):
    """One row of `promptvet runs`: a run, and the scores of its final candidate. An unfinished run has no scores.

    Attributes:
        outcome: The run's verdict, or an `eval`'s outcome, or "unfinished".
        version: A short hash of the final candidate's prompt, model and parameters.
        split: Which cases the `summary` covers, such as "train" or "holdout".
        lower: The names of the figures that fell at all since the previous comparable run.
        regressed: The names of the figures that fell by more than noise.
    """

    run: str
    command: str
    experiment: str
    started: str
    outcome: str
    version: str | None = None
    model: str | None = None
    split: str | None = None
    summary: Summary | None = None
    lower: list[str] = Field(default_factory=list)
    regressed: list[str] = Field(default_factory=list)


class History(Record, frozen=True):
    """The result of `runs`: the latest runs, oldest first."""

    format: Literal[1] = 1
    runs: list[RunRow]


class Move(Record, frozen=True):
    """One figure's value in two runs. `regressed` is true if it fell by more than noise."""

    before: float
    after: float
    regressed: bool


class Flip(Record, frozen=True):
    """A case that passes in only one of two runs, with both outputs and the reason for the failure.

    If either run hides the case, as it is held out, `input` is empty and both outputs are None.
    """

    id: str
    input: str | list[dict[str, Any]]
    before: str | None
    after: str | None
    reason: Text


class Comparison(Record, frozen=True):
    """The result of `compare`: two runs on the `cases` that both scored.

    Attributes:
        gain: The gain in score.
        changes: Each figure in both runs, by the figure's name.
        diff: The prompts' unified diff.
        settings: The model and each parameter that differs, as its name and both values.
    """

    format: Literal[1] = 1
    before: RunRow
    after: RunRow
    cases: int
    gain: Gain
    changes: dict[str, Move]
    fixed: list[Flip]
    broken: list[Flip]
    diff: str
    settings: list[tuple[str, Any, Any]]
    warnings: list[Text]


class Cleaned(Record, frozen=True):
    """The result of `clean`: how many cached `replies` and `evals` were removed, or in a `dry_run` would be.

    The sizes before and after include MLflow's store.
    """

    format: Literal[1] = 1
    folder: str
    dry_run: bool
    replies: int
    evals: int
    bytes_before: int
    bytes_after: int
    mlflow_bytes: int


def show(run: str | Experiment | None = None) -> OptimizeResult | EvalResult:
    """Returns the result of a run, by default the latest. Raises InputError if there is none, or it is unfinished."""
    with open_journal(create=False) as journal:
        return finished_result(journal, run_of(journal, run))


def run_of(journal: Journal, run: str | Experiment | None, with_verdict: bool = False) -> Run:
    """Does what `find_run` does. An `Experiment` stands for the latest of the runs that differ least from it."""
    if not isinstance(run, Experiment):
        return find_run(journal, run, with_verdict)
    # Several experiments can have one name, as all do that are given none.
    headers = list(journal.headers(VERDICT_RUNS if with_verdict else (), str(run.path.resolve())))
    if not headers:
        raise InputError(Notice("python.no_run", place=repr(run), home=journal.home))
    now = fingerprint_now(run)
    closest = max(headers, key=lambda header: sum(header.fingerprint[part] == now.get(part) for part in OWN_PARTS))
    return find_run(journal, closest.id)


def fingerprint_now(experiment: AnyExperiment) -> dict[str, str]:
    """Returns an experiment's fingerprint, which is empty if it cannot be loaded. It writes nothing."""
    # Imported late, so that the command line's `show` need not wait for it.
    from promptvet.runs.preflight.loading import load_experiment

    try:
        source = read_source(experiment, {})
        lock = read_lock(lock_path(source.path))
        return load_experiment(source, lock, searching=False, calling=False, warn=lambda _: None).fingerprint()
    except InputError:
        return {}


def list_runs(*, limit: int = 20) -> History:
    """Returns the latest runs, oldest first, each compared with its experiment's previous run on their shared cases."""
    with open_journal(create=False) as journal:
        latest_ids = journal.run_ids()[: limit + LOOK_BACK_RUNS]
        runs = journal.runs(reversed(latest_ids))
    rows = []
    for index in range(len(runs))[-limit:]:
        run = runs[index]
        previous = _previous_run(run, runs[:index])
        rows.append(_run_row(run, _regression_test(previous, run) if previous else None))
    return History(runs=rows)


def compare(before: str, after: str) -> Comparison:
    """Compares the final candidates of two runs, given their ids, on the cases that both scored.

    The result is not a verdict, and does not count as a test of the held-out cases. Raises InputError if the runs share
    no scored case.
    """
    with open_journal(create=False) as journal:
        old = journal.run(before)
        new = journal.run(after)
        for run in (old, new):
            finished_result(journal, run)  # Raises if there is none.
    test = _regression_test(old, new)
    gain = test.gain(ALPHA)
    if not gain:
        raise InputError(Notice("journal.nothing_shared", before=before, after=after))

    drops = test.drops(ALPHA)
    private_slices = new.hidden_cases().private_slices
    changes = {
        name: Move(before=change.before, after=change.after, regressed=name in drops)
        for name, change in test.changes.items()
        if name not in private_slices
    }
    old_candidate = _final_candidate(old)
    new_candidate = _final_candidate(new)
    old_results = old.visible().final_evaluation().results
    new_results = new.visible().final_evaluation().results
    return Comparison(
        before=_run_row(old, test=None),
        after=_run_row(new, test if old.scored_by == new.scored_by else None),
        cases=len(test.paired.pairs),
        gain=gain,
        changes=changes,
        fixed=[_flip(old_results[case_id], new_results[case_id]) for case_id in test.paired.newly_passing],
        broken=[_flip(old_results[case_id], new_results[case_id]) for case_id in test.paired.newly_failing],
        diff=diff(old_candidate.prompts, new_candidate.prompts),
        settings=changed_settings(old_candidate, new_candidate),
        warnings=list(_comparison_warnings(old, new, test)),
    )


def clean(*, older_than: float = 30, mlflow: bool = False, dry_run: bool = False) -> Cleaned:
    """Frees disk space by removing cached model replies and `eval` runs that are over `older_than` days old.

    Verdicts are kept, and so is the record of tests on the held-out cases. With `mlflow`, the local MLflow store is
    deleted too. So are the copies of the repository that a killed run has left. Raises InputError, and leaves the
    journal as it is, while a run is in progress.
    """
    # Written this way round to refuse NaN too.
    if not older_than >= 0:
        raise InputError(Notice("option.negative_days"))
    if not dry_run:
        remove_abandoned_copies()
    with open_journal(create=False) as journal:
        home = journal.home
        cutoff = time.time() - older_than * SECONDS_PER_DAY
        bytes_before = _stored_bytes(home)
        with launcher.lock_store(home) if mlflow else nullcontext():
            replies, evals = delete_old_entries(journal, cutoff, local_uri(home) if mlflow else None, dry_run)
            if mlflow and not dry_run:
                launcher.delete_store(home)
        if not dry_run:
            journal.vacuum()
        return Cleaned(
            folder=str(home),
            dry_run=dry_run,
            replies=replies,
            evals=evals,
            bytes_before=bytes_before,
            bytes_after=_stored_bytes(home),
            mlflow_bytes=launcher.store_size(home),
        )


def _run_row(run: Run, test: RegressionTest | None) -> RunRow:
    """Returns a run's row, with the figures that fell in `test`, which pairs it with a run scored the same way."""
    started = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(run.started))
    if not run.result:
        return RunRow(run=run.id, command=run.kind, experiment=run.name, started=started, outcome="unfinished")

    candidate = _final_candidate(run)
    if isinstance(candidate, EvalResult):
        split, summary = candidate.split, candidate.summary
    elif candidate.holdout:
        split, summary = "holdout", candidate.holdout
    else:
        split, summary = "train", candidate.train

    lower = []
    regressed = []
    if test:
        private_slices = run.hidden_cases().private_slices
        fallen = [name for name, change in test.changes.items() if change.after < change.before]
        lower = [name for name in fallen if name not in private_slices]
        # A private slice is one independent case, which is too few for a proven drop.
        regressed = list(test.drops(ALPHA))
    return RunRow(
        run=run.id,
        command=run.kind,
        experiment=run.name,
        started=started,
        outcome=run.result.outcome if isinstance(run.result, EvalResult) else run.result.verdict,
        version=Candidate(candidate.prompts, candidate.model, candidate.params).id[:8],
        model=candidate.model,
        split=split,
        summary=summary,
        lower=lower,
        regressed=regressed,
    )


def _previous_run(run: Run, earlier: Sequence[Run]) -> Run | None:
    """Returns the latest earlier run of the same experiment that this run can be compared with, or None.

    That run must have been scored the same way, on at least half of this run's cases. Otherwise a quick `eval` of a
    small sample between two full runs would hide a drop.
    """
    if not run.result:
        return None
    case_ids = run.final_evaluation().results.keys()
    for other in reversed(earlier):
        if other.result and other.experiment == run.experiment and other.scored_by == run.scored_by:
            shared = case_ids & other.final_evaluation().results.keys()
            if 2 * len(shared) >= len(case_ids):
                return other
    return None


def _final_candidate(run: Run) -> EvalResult | Side:
    """Returns the candidate that an `eval` scored, or a search's winner, or else its baseline, with its scores."""
    result = run.visible_result()
    assert result
    if isinstance(result, EvalResult):
        return result
    return result.winner or result.baseline


def _regression_test(old: Run, new: Run) -> RegressionTest:
    """Pairs two runs' results. If the runs were scored differently, the plain score replaces their objective."""
    objective = new.build_objective() if old.scored_by == new.scored_by else BY_SCORE
    return RegressionTest.between(old.final_evaluation(), new.final_evaluation(), objective)


def _flip(old: CaseResult, new: CaseResult) -> Flip:
    (before,) = worst_by_id(old.attempts).values()
    (after,) = worst_by_id(new.attempts).values()
    reason = why_it_failed(before) or why_it_failed(after)
    if is_hidden(before) or is_hidden(after):
        return Flip(id=after.id, input="", before=None, after=None, reason=reason)
    return Flip(id=after.id, input=after.input, before=before.output, after=after.output, reason=reason)


def _comparison_warnings(old: Run, new: Run, test: RegressionTest) -> Iterator[Notice]:
    """Yields a warning if the runs used different metrics, or if a winner was tuned on the compared cases."""
    if old.scored_by != new.scored_by:
        yield Notice("warning.other_metrics")
    compared = {pair.id for pair in test.paired.pairs}
    for run in (old, new):
        # A look is a test on the held-out cases, and is recorded only for a run that has a winner.
        if run.findings and run.findings.look is not None:
            tuned_on = compared & run.findings.train["winner"].results.keys()
            if tuned_on:
                yield Notice("warning.tuned_on", run=run.id, count=len(tuned_on))


def _stored_bytes(home: Path) -> int:
    """Returns the size of the journal and the local MLflow store together."""
    return launcher.size_of(home.glob("journal.db*")) + launcher.store_size(home)

"""The report's numbers: which versions it compares, the tables of their scores, and the scores of earlier runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

from promptvet.config.prompts import Candidate
from promptvet.outputs.wording import eval_outcome, is_train_only
from promptvet.records import CaseResult, Evaluation, attempts_by_id
from promptvet.results import Challenger, EvalResult, Side, Summary, TrialResult, VetResult
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal

# Versions


@dataclass(frozen=True)
class SplitResults:
    """The evaluations on one split: "train", "holdout" or an `eval`'s "all". With one version, `before` is None."""

    name: str
    before: Evaluation | None
    after: Evaluation


@dataclass(frozen=True)
class Versions:
    """The versions that a report shows, with their results on each split, the held-out one first.

    With nothing to compare, `new` is the current version and `old` is None. `trial` is the new version's, if
    that was chosen on train only.
    """

    old: Side | None
    new: Side | EvalResult
    splits: list[SplitResults]
    trial: TrialResult | None = None


def versions_in(run: Run, trials: Sequence[TrialResult]) -> Versions:
    """Returns the versions that a finished run's report shows.

    These are the baseline and the winner or, after `vet --train-only`, the baseline and the chosen candidate. An
    `eval`, or a run in which nothing beat the baseline, has only one version.
    """
    result = run.result
    if isinstance(result, EvalResult):
        assert run.evaluation
        return Versions(old=None, new=result, splits=[SplitResults(result.split, before=None, after=run.evaluation)])

    assert result and run.findings
    train = run.findings.train
    holdout = run.findings.holdout
    if result.winner:
        splits = [
            SplitResults("holdout", holdout["baseline"], holdout["winner"]),
            SplitResults("train", train["baseline"], train["winner"]),
        ]
        return Versions(result.baseline, result.winner, [split for split in splits if split.after.results])
    if is_train_only(result):
        # The chosen candidate is not stored as a winner, so its results come from its trial. Trial 0 is the baseline.
        trial = next(trial for trial in trials if trial.kept and trial.number > 0)
        side = Side(prompts=trial.prompts, model=trial.model, params=trial.params, train=trial.summary, holdout=None)
        splits = [SplitResults("train", train["baseline"], _evaluation_of(trial))]
        return Versions(result.baseline, side, splits, trial)
    return Versions(old=None, new=result.baseline, splits=[SplitResults("train", before=None, after=train["baseline"])])


def _evaluation_of(trial: TrialResult) -> Evaluation:
    """Rebuilds an `Evaluation` from the attempts that a trial stores. Its candidate lacks the hash of the code."""
    results = {
        case_id: CaseResult.from_attempts(attempts, vetoes={})
        for case_id, attempts in attempts_by_id(trial.cases).items()
    }
    return Evaluation(Candidate(trial.prompts, trial.model, trial.params), results)


# Tables


class Cost(NamedTuple):
    """What 1,000 replies cost. A figure is None where it is unknown."""

    usd: float | None = None
    tokens: float | None = None

    @classmethod
    def of(cls, source: Evaluation | TrialResult, replies: int) -> "Cost":
        """Returns the cost of an evaluation or a trial that has so many replies."""
        if not replies:
            return cls()
        return cls(None if source.usd is None else 1000 * source.usd / replies, 1000 * source.tokens / replies or None)


@dataclass(frozen=True)
class TableColumn:
    """The scores and the cost of one version on one split. `when` is None if there is only one version."""

    split: str
    when: Literal["before", "after"] | None
    summary: Summary
    cost: Cost


@dataclass(frozen=True)
class TableRow:
    """One row of a table, such as a metric, with a value for each column.

    Attributes:
        form: The format specification for the values, or "$".
        is_word: Whether `name` is a catalogue key to translate, rather than a name that the user chose.
        facet: If set, the name links to the list of cases, filtered by `facet=name`.
    """

    name: str
    values: list[float | None]
    form: str = ".3f"
    is_word: bool = False
    lower_is_better: bool = False
    facet: str | None = None


# The most fields of a structured answer that get a row each.
MAX_FIELDS = 100


class ReportTables:
    """The report's three tables, `metrics`, `vetoes` and `slices`, which share their `columns`."""

    def __init__(self, versions: Versions, trials: Sequence[TrialResult], objective: str) -> None:
        self.columns = list(_columns(versions, trials))
        self._summaries = [column.summary for column in self.columns]
        self.has_errors = any(summary.errors for summary in self._summaries)
        self.metrics = list(self._metric_rows(objective))
        self.vetoes = list(self._veto_rows())
        self.slices = list(self._slice_rows())

    def _metric_rows(self, objective: str) -> Iterator[TableRow]:
        summaries = self._summaries
        if objective not in ("score", "pass_rate"):
            yield TableRow(objective, [summary.objective for summary in summaries])
        yield TableRow("score", [summary.score for summary in summaries], is_word=True)
        yield TableRow("pass_rate", [summary.pass_rate for summary in summaries], is_word=True)
        for name in dict.fromkeys(name for summary in summaries for name in summary.metrics):
            yield TableRow(name, [summary.metrics.get(name) for summary in summaries], facet="fails")
            by_field = [summary.fields.get(name, {}) for summary in summaries]
            for field in list(dict.fromkeys(field for column in by_field for field in column))[:MAX_FIELDS]:
                yield TableRow(f"{name} · {field}", [column.get(field) for column in by_field])
        usd, tokens = (list(values) for values in zip(*(column.cost for column in self.columns), strict=True))
        if any(value is not None for value in usd):
            yield TableRow("usd_per_1000", usd, "$", is_word=True, lower_is_better=True)
        if any(tokens):
            yield TableRow("tokens_per_1000", tokens, ",.0f", is_word=True, lower_is_better=True)
        yield TableRow("cases", [summary.cases for summary in summaries], ",", is_word=True)
        if self.has_errors:
            yield TableRow("errors", [summary.errors for summary in summaries], ",", is_word=True, lower_is_better=True)

    def _veto_rows(self) -> Iterator[TableRow]:
        for name in self._summaries[-1].vetoes:
            violations: list[float | None] = [summary.vetoes.get(name) for summary in self._summaries]
            yield TableRow(name, violations, ",", lower_is_better=True, facet="veto")

    def _slice_rows(self) -> Iterator[TableRow]:
        columns = [_scores_by_slice(summary) for summary in self._summaries]
        for field, value in sorted({key for scores in columns for key in scores}):
            yield TableRow(slice_name(field, value), [scores.get((field, value)) for scores in columns], facet="slice")


def slice_name(field: str, value: str) -> str:
    return f"{field} = {value}"


def _columns(versions: Versions, trials: Sequence[TrialResult]) -> Iterator[TableColumn]:
    def column(split: SplitResults, when: Literal["before", "after"] | None, version: Side | EvalResult) -> TableColumn:
        evaluation = split.before if when == "before" and split.before else split.after
        # An error on an expensive case must not make a version look cheap, so both are costed on the same cases.
        errors = {result.case.id for side in (split.before, split.after) if side for result in side.errors}
        answered = evaluation.on(case_id for case_id in evaluation.results if case_id not in errors)
        cost = Cost.of(answered, len(answered.usages))
        if isinstance(version, EvalResult):
            return TableColumn(split.name, when, version.summary, cost)
        if split.name == "holdout":
            assert version.holdout
            return TableColumn(split.name, when, version.holdout, cost)
        # The first release kept the cost on train only as each trial's total.
        trial = next((trial for trial in trials if trial.candidate == evaluation.candidate.id), None)
        if trial and not evaluation.usages:
            cost = Cost.of(trial, len(trial.cases))
        return TableColumn(split.name, when, version.train, cost)

    for split in versions.splits:
        if versions.old:
            yield column(split, "before", versions.old)
            yield column(split, "after", versions.new)
        else:
            yield column(split, None, versions.new)


def _scores_by_slice(summary: Summary) -> dict[tuple[str, str], float | None]:
    return {
        (field, value): slice_summary.score
        for field, slices in summary.slices.items()
        for value, slice_summary in slices.items()
    }


def challenger_rows(run: Run, tables: ReportTables, baseline_name: str) -> list[Challenger]:
    """Returns a row for the baseline, and then a `vet`'s challengers. There are none if it had no train case."""
    result = run.result
    if not isinstance(result, VetResult) or not result.baseline.train.cases:
        return []
    assert run.findings
    cost = next(column.cost for column in tables.columns if column.split == "train")
    baseline = Challenger(
        name=baseline_name,
        model=result.baseline.model,
        train=result.baseline.train,
        gain=None,
        usd_per_1000=cost.usd,
        tokens_per_1000=cost.tokens or 0,
        latency_ms=run.findings.train["baseline"].latency_ms,
        fixed=[],
        broke=[],
        chosen=False,
    )
    return [baseline, *result.challengers]


def unsafe_trials(versions: Versions, trials: Sequence[TrialResult]) -> list[TrialResult]:
    """Returns the trials, other than the report's versions, that break vetoes more often than the baseline."""
    baseline = versions.old or versions.new
    if not isinstance(baseline, Side):
        return []
    shown = {split.after.candidate.id for split in versions.splits}
    others = [trial for trial in trials if trial.number and trial.candidate not in shown and trial != versions.trial]
    allowed = baseline.train.vetoes
    return [
        trial for trial in others if any(count > allowed.get(veto, 0) for veto, count in trial.summary.vetoes.items())
    ]


# History

MAX_EARLIER_RUNS = 9


class HistoryRow(NamedTuple):
    """A version that a run scored, with its `scores` by split. `outcome` is None for the version that it began from."""

    run: str
    outcome: str | None
    version: str
    model: str | None
    scores: dict[str, Summary]


def earlier_runs(journal: Journal, run: Run) -> list[Run]:
    """Returns the latest finished runs before this one that scored its experiment in the same way, oldest first."""
    ids = journal.run_ids(experiment=run.experiment)
    headers = map(journal.header, ids[ids.index(run.id) + 1 :])
    comparable = (header for header in headers if header.state == "finished" and header.scored_by == run.scored_by)
    return [journal.run(header.id, max_attempts=0) for header in islice(comparable, MAX_EARLIER_RUNS)][::-1]


def history_rows(runs: Sequence[Run]) -> list[HistoryRow]:
    """Returns a row for each `eval` and each winner, and for a baseline that no earlier row has."""
    rows: list[HistoryRow] = []
    for run in runs:
        result = run.result
        if isinstance(result, EvalResult):
            rows.append(_history_row(run, eval_outcome(result), result))
            continue
        assert result
        baseline = _history_row(run, None, result.baseline)
        # Saved scores do not say which prompt they are of.
        if not result.saved_scores and not any(_is_repeat(baseline, row) for row in rows):
            rows.append(baseline)
        if result.winner:
            rows.append(_history_row(run, result.verdict, result.winner))
    return rows


def _history_row(run: Run, outcome: str | None, version: Side | EvalResult) -> HistoryRow:
    if isinstance(version, EvalResult):
        scores = {version.split: version.summary}
    else:
        splits = {"holdout": version.holdout, "train": version.train}
        scores = {split: summary for split, summary in splits.items() if summary and summary.cases}
    short_id = Candidate(version.prompts, version.model, version.params).id[:8]
    return HistoryRow(run.id, outcome, short_id, version.model, scores)


def _is_repeat(row: HistoryRow, earlier: HistoryRow) -> bool:
    return row.version == earlier.version and row.scores.items() <= earlier.scores.items()

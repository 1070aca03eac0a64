"""Prepares the report's numbers. `page.py` passes them to the templates.

The file has three subjects, in this order:

- Versions: which two versions of the prompt the report compares. Usually these are the baseline, which the user
  started with, and the winner, which is the best candidate.
- Tables: their scores, with a column for each version on each split (the held-out cases, and the train cases).
- Charts: SVG plots of the gain, and of the trials, which are all the candidates that a search scored.

A veto is a metric that no answer may fail, and a slice is the cases that share one value of a field.
"""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from promptvet.config.prompts import Candidate
from promptvet.outputs.wording import is_train_only
from promptvet.records import CaseResult, Evaluation, attempts_by_id
from promptvet.results import EvalResult, Gain, OptimizeResult, Side, Summary, TrialResult, VetResult
from promptvet.runs.journal.records import Run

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


@dataclass(frozen=True)
class TableColumn:
    """The scores of one version on one split. `when` is None if there is only one version.

    `trial` supplies the cost of the version's replies. Only a column for the train cases has one.
    """

    split: str
    when: Literal["before", "after"] | None
    summary: Summary
    trial: TrialResult | None


@dataclass(frozen=True)
class TableRow:
    """One row of a table, such as a metric, with a value for each column.

    Attributes:
        form: The format specification for the values.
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
    """The report's three tables, `metrics`, `vetoes` and `slices`, which share their `columns`.

    `cost` is the row of `metrics` that compares the versions' cost, or None.
    """

    def __init__(self, versions: Versions, trials: Sequence[TrialResult], objective: str) -> None:
        self.columns = list(_columns(versions, trials))
        self._summaries = [column.summary for column in self.columns]
        self.cost = self._cost_row()
        self.metrics = list(self._metric_rows(objective))
        self.vetoes = list(self._veto_rows())
        self.slices = list(self._slice_rows())

    @property
    def has_violations(self) -> bool:
        """Whether either version breaks a veto on any case."""
        return any(any(row.values) for row in self.vetoes)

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
        if self.cost:
            yield self.cost
        yield TableRow("cases", [summary.cases for summary in summaries], ",", is_word=True)
        if any(summary.errors for summary in summaries):
            yield TableRow("errors", [summary.errors for summary in summaries], ",", is_word=True, lower_is_better=True)

    def _cost_row(self) -> TableRow | None:
        """Returns the cost of 1,000 replies on train, in dollars or tokens, if it is known for both versions."""
        trials = [column.trial for column in self.columns]
        measured = [trial for trial in trials if trial and trial.tokens]
        if len(measured) < 2:
            return None
        priced = all(trial.usd for trial in measured)
        values = [1000 * _total_cost(trial, priced) / len(trial.cases) if trial else None for trial in trials]
        if priced:
            return TableRow("usd_per_1000", values, ",.4g", is_word=True, lower_is_better=True)
        return TableRow("tokens_per_1000", values, ",.0f", is_word=True, lower_is_better=True)

    def _veto_rows(self) -> Iterator[TableRow]:
        for name in self._summaries[-1].vetoes:
            violations: list[float | None] = [summary.vetoes.get(name) for summary in self._summaries]
            yield TableRow(name, violations, ",", lower_is_better=True, facet="veto")

    def _slice_rows(self) -> Iterator[TableRow]:
        columns = [_scores_by_slice(summary) for summary in self._summaries]
        for field, value in sorted({key for scores in columns for key in scores}):
            yield TableRow(slice_name(field, value), [scores.get((field, value)) for scores in columns], facet="slice")


def slice_name(field: str, value: str) -> str:
    """Returns a slice's name, as the tables and the filters show it."""
    return f"{field} = {value}"


def _columns(versions: Versions, trials: Sequence[TrialResult]) -> Iterator[TableColumn]:
    """Yields the columns: for each split, the old version if there is one, and then the new version."""

    def column(split: SplitResults, when: Literal["before", "after"] | None, version: Side | EvalResult) -> TableColumn:
        if isinstance(version, EvalResult):
            return TableColumn(split.name, when, version.summary, trial=None)
        if split.name == "holdout":
            assert version.holdout
            return TableColumn(split.name, when, version.holdout, trial=None)
        if when == "after" and versions.trial:
            return TableColumn(split.name, when, version.train, versions.trial)
        evaluation = split.before if when == "before" and split.before else split.after
        trial = next((trial for trial in trials if trial.candidate == evaluation.candidate.id), None)
        return TableColumn(split.name, when, version.train, trial)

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


def _total_cost(trial: TrialResult, priced: bool) -> float:
    """Returns what all of a trial's replies cost: in dollars if `priced`, and otherwise in tokens."""
    return (trial.usd or 0) if priced else trial.tokens


# Charts

BLUE = "#3580d6"
GREY = "#8a929c"
CHART_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # Text stays text, which the browser draws.
    "svg.hashsalt": "promptvet",  # Element ids are the same each time.
    "text.parse_math": False,  # A "$" in a label is not TeX.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # These suit a light page and a dark one. The page's style colours the text.
    "savefig.transparent": True,
    "axes.edgecolor": GREY,
    "xtick.color": GREY,
    "ytick.color": GREY,
}
CHART_WIDTH_INCHES = 4.6
# A little wider than 0 to 1, so that a mark at either end is not cut.
SCORE_RANGE = (-0.04, 1.04)
MODEL_MARKERS = "osD^v"  # matplotlib's codes for a circle, a square, a diamond and two triangles.
MAX_LEGEND_CHARS = 40

Words = Mapping[str, Any]
"""The report's labels in its language: the `report` section of the message catalogue."""


def draw_charts(run: Run, trials: Sequence[TrialResult], words: Words) -> dict[str, str]:
    """Returns the run's charts as SVG, by name: the "gain" if it has one, and a search's "calls" and "cost"."""
    charts = {}
    scored = [trial for trial in trials if trial.summary.objective is not None]
    # The browser draws the text, so it does not matter which characters matplotlib's font lacks.
    with matplotlib.rc_context(CHART_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        if isinstance(run.result, OptimizeResult) and run.result.gain and run.findings:
            train_gain = run.findings.train_gain if run.result.baseline.train.cases else None
            charts["gain"] = _as_svg(_gain_chart(run.result.gain, train_gain, words))
        # `vet` has a table of its challengers instead.
        if len(scored) > 1 and not isinstance(run.result, VetResult):
            charts["calls"] = _as_svg(_score_by_calls_chart(scored, words))
            charts["cost"] = _as_svg(_score_by_cost_chart(scored, words))
    return charts


def _gain_chart(gain: Gain, train_gain: float | None, words: Words) -> Axes:
    """Draws the held-out gain with its interval, below the gain on train."""
    axes = _new_axes(height_inches=1.5)
    axes.axvline(0, color=GREY, linewidth=0.8)
    # The train gain is drawn at y = 1, and the held-out gain at y = 0.
    labels = [words["holdout"]]
    if train_gain is not None:
        axes.plot([train_gain], [1], "o", color=GREY)
        labels.append(words["train"])
    axes.plot([gain.low, gain.high], [0, 0], "|-", color=BLUE, linewidth=2, markersize=10)
    axes.plot([gain.mean], [0], "o", color=BLUE)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(-0.6, len(labels) - 0.4), xlabel=words["gain_axis"])
    axes.locator_params(axis="x", nbins=5)
    axes.spines["left"].set_visible(False)
    axes.tick_params(left=False)
    return axes


def _score_by_calls_chart(trials: Sequence[TrialResult], words: Words) -> Axes:
    """Draws the best score so far as steps, with a dot for each dropped trial."""
    kept = sorted((trial for trial in trials if trial.kept), key=lambda trial: trial.calls)
    dropped = [trial for trial in trials if not trial.kept]
    axes = _new_axes(height_inches=3.2)
    axes.plot([trial.calls for trial in dropped], _scores(dropped), ".", color=GREY, label=words["dropped"])
    axes.step([trial.calls for trial in kept], _scores(kept), "o-", where="post", color=BLUE, label=words["best"])
    axes.set(xlabel=words["calls_axis"], ylabel=words["train_score"], ylim=SCORE_RANGE, xlim=(0, None))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def _score_by_cost_chart(trials: Sequence[TrialResult], words: Words) -> Axes:
    """Draws a mark for each trial. Its shape shows the model, and its size how many cases the trial saw."""
    priced = all(trial.usd is not None for trial in trials)
    # The axis is in dollars for 1,000 cases, or else in tokens for one.
    cases_per_unit = 1000 if priced else 1
    max_cases = max(trial.summary.cases for trial in trials)
    by_model = defaultdict(list)
    for trial in trials:
        by_model[trial.model or words["agent"]].append(trial)

    axes = _new_axes(height_inches=3.2)
    marks = []
    for index, model_trials in enumerate(by_model.values()):
        costs = [cases_per_unit * _total_cost(trial, priced) / len(trial.cases) for trial in model_trials]
        sizes = [10 + 50 * trial.summary.cases / max_cases for trial in model_trials]
        marker = MODEL_MARKERS[index % len(MODEL_MARKERS)]
        marks.append(axes.scatter(costs, _scores(model_trials), s=sizes, marker=marker, alpha=0.7))
    axes.set(xlabel=words["usd_axis" if priced else "tokens_axis"], ylabel=words["train_score"], ylim=SCORE_RANGE)
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.locator_params(axis="x", nbins=5)
    labels = [model[-MAX_LEGEND_CHARS:] for model in by_model]
    axes.legend(marks, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def _scores(trials: Sequence[TrialResult]) -> list[float]:
    return [trial.summary.objective or 0 for trial in trials]


def _new_axes(height_inches: float) -> Axes:
    return Figure(figsize=(CHART_WIDTH_INCHES, height_inches), layout="constrained").subplots()


def _as_svg(axes: Axes) -> str:
    """Returns the chart's `<svg>` element, with no XML header and no metadata, to go inside the page."""
    assert isinstance(axes.figure, Figure)
    file = io.StringIO()
    axes.figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    document = file.getvalue()
    return document[document.index("<svg") :]

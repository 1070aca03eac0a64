"""Draws the report's charts as SVG: the gain, and a search's scores by its calls and by their cost."""

import io
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from promptvet.outputs.report.summary import Words
from promptvet.results import Gain, OptimizeResult, TrialResult, VetResult
from promptvet.runs.journal.records import Run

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
LEGEND_LINE_CHARS = 24  # As many Chinese characters fit across a chart.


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
    max_cases = max(trial.summary.cases for trial in trials)
    by_model = defaultdict(list)
    for trial in trials:
        by_model[trial.model or words["agent"]].append(trial)

    axes = _new_axes(height_inches=3 + 0.2 * len(by_model))
    marks = []
    for index, model_trials in enumerate(by_model.values()):
        # The axis is in dollars for 1,000 cases, or else in tokens for one.
        costs = [(1000 * (trial.usd or 0) if priced else trial.tokens) / len(trial.cases) for trial in model_trials]
        sizes = [10 + 50 * trial.summary.cases / max_cases for trial in model_trials]
        marker = MODEL_MARKERS[index % len(MODEL_MARKERS)]
        marks.append(axes.scatter(costs, _scores(model_trials), s=sizes, marker=marker, alpha=0.7))
    axes.set(xlabel=words["usd_axis" if priced else "tokens_axis"], ylabel=words["train_score"], ylim=SCORE_RANGE)
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.locator_params(axis="x", nbins=5)
    labels = [textwrap.fill(model, LEGEND_LINE_CHARS) for model in by_model]
    axes.legend(marks, labels, loc="lower left", bbox_to_anchor=(0, 1))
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

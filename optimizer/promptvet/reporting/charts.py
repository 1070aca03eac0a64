"""The report's charts, as SVG whose text is text."""

import io
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from promptvet.journal.records import Run
from promptvet.results import Gain, OptimizeResult, TrialResult
from promptvet.results.vetting import VetResult

BLUE, GREY = "#3580d6", "#8a929c"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "promptvet",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    # These suit a light page and a dark one. The page's style colours the text.
    "savefig.transparent": True,
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), GREY),
}


def of_run(run: Run, trials: Sequence[TrialResult], words: Mapping[str, Any]) -> dict[str, str]:
    charts, scored = {}, [each for each in trials if each.summary.objective is not None]
    # The browser draws the text, so it does not matter which characters matplotlib's font lacks.
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
        if isinstance(run.result, OptimizeResult) and run.result.gain and run.findings:
            charts["gain"] = _svg(_gain(run.result.gain, run.findings.train_gain, words))
        # `vet` has a table of its challengers instead.
        if len(scored) > 1 and not isinstance(run.result, VetResult):
            charts |= {"calls": _svg(_calls(scored, words)), "cost": _svg(_cost(scored, words))}
    return charts


def _axes(height: float) -> Axes:
    return Figure(figsize=(4.6, height), layout="constrained").subplots()


def _gain(gain: Gain, on_train: float, words: Mapping[str, Any]) -> Axes:
    axes = _axes(1.5)
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.plot([on_train], [1], "o", color=GREY)
    axes.plot([gain.low, gain.high], [0, 0], "|-", color=BLUE, linewidth=2, markersize=10)
    axes.plot([gain.mean], [0], "o", color=BLUE)
    axes.set_yticks([0, 1], [words["holdout"], words["train"]])
    axes.set(ylim=(-0.6, 1.6), xlabel=words["gain_axis"])
    axes.spines["left"].set_visible(False)
    axes.tick_params(left=False)
    return axes


def _calls(trials: Sequence[TrialResult], words: Mapping[str, Any]) -> Axes:
    axes, kept = _axes(3.2), sorted((each for each in trials if each.kept), key=lambda each: each.calls)
    others = [each for each in trials if not each.kept]
    axes.plot([t.calls for t in others], _scores(others), ".", color=GREY, label=words["dropped"])
    axes.step([t.calls for t in kept], _scores(kept), "o-", where="post", color=BLUE, label=words["best"])
    axes.set(xlabel=words["calls_axis"], ylabel=words["train_score"], ylim=(-0.04, 1.04), xlim=(0, None))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def _cost(trials: Sequence[TrialResult], words: Mapping[str, Any]) -> Axes:
    axes, priced, by_model = _axes(3.2), all(each.usd is not None for each in trials), defaultdict(list)
    most = max(each.summary.cases for each in trials)
    for trial in trials:
        by_model[trial.model or words["agent"]].append(trial)
    marks = [
        axes.scatter(
            [(1000 * (t.usd or 0) if priced else t.tokens) / len(t.cases) for t in each],
            _scores(each),
            s=[10 + 50 * t.summary.cases / most for t in each],
            marker="osD^v"[number % 5],
            alpha=0.7,
        )
        for number, each in enumerate(by_model.values())
    ]
    axes.set(xlabel=words["usd_axis" if priced else "tokens_axis"], ylabel=words["train_score"], ylim=(-0.04, 1.04))
    axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
    axes.locator_params(axis="x", nbins=5)
    axes.legend(marks, [name[-40:] for name in by_model], loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def _scores(trials: Sequence[TrialResult]) -> list[float]:
    return [each.summary.objective or 0 for each in trials]


def _svg(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(
        text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    return text.getvalue()[text.getvalue().index("<svg") :]

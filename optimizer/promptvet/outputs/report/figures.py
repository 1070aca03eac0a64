"""The report's list of cases that changed or fail, with its filters and transcripts."""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from promptvet.config.prompts import Candidate
from promptvet.outputs.wording import is_train_only
from promptvet.records import Attempt
from promptvet.results import EvalResult, Gain, OptimizeResult, Side, Summary, TrialResult, VetResult
from promptvet.runs.journal.records import Run


def slice_name(field: str, value: str) -> str:
    return f"{field} = {value}"


@dataclass(frozen=True)
class Scored:
    """One version on one split. `trial` knows what that cost, and only train has one."""

    summary: Summary
    cases: list[Attempt]
    trial: TrialResult | None = None


@dataclass(frozen=True)
class SplitResults:
    name: str
    before: Scored | None
    after: Scored


@dataclass(frozen=True)
class Compared:
    """With nothing to compare, `new` is the current version and `old` is None. Held-out cases come first."""

    old: Side | None
    new: Side | EvalResult
    splits: list[SplitResults]


def compared_in(run: Run, trials: Sequence[TrialResult]) -> Compared:
    result, findings = run.result, run.findings
    if isinstance(result, EvalResult):
        return Compared(None, result, [SplitResults(result.split, None, Scored(result.summary, result.cases))])
    assert result and findings
    old, new = result.baseline, result.winner
    before = Scored(old.train, findings.train["baseline"].attempts, _trial_of(old, trials))
    if is_train_only(result):
        chosen = next(each for each in trials if each.kept and each.number)
        new = Side(prompts=chosen.prompts, model=chosen.model, params=chosen.params, train=chosen.summary, holdout=None)
        return Compared(old, new, [SplitResults("train", before, Scored(chosen.summary, chosen.cases, chosen))])
    if not new:
        return Compared(None, old, [SplitResults("train", None, before)])
    assert old.holdout and new.holdout
    held_out = (
        Scored(old.holdout, findings.holdout["baseline"].attempts),
        Scored(new.holdout, findings.holdout["winner"].attempts),
    )
    after = Scored(new.train, findings.train["winner"].attempts, _trial_of(new, trials))
    return Compared(old, new, [SplitResults("holdout", *held_out), SplitResults("train", before, after)])


def _trial_of(side: Side, trials: Sequence[TrialResult]) -> TrialResult | None:
    wanted = Candidate(side.prompts, side.model, side.params).id
    return next((each for each in trials if each.candidate == wanted), None)


@dataclass(frozen=True)
class Column:
    """`when` is "before" or "after", or None if there is only one version."""

    split: str
    when: str | None
    scored: Scored


@dataclass(frozen=True)
class TableRow:
    """A name that `is_word` is the report's own, and is translated. `facet` filters the cases by this name."""

    name: str
    values: list[float | None]
    form: str = ".3f"
    is_word: bool = False
    lower_is_better: bool = False
    facet: str | None = None


class Tables:
    def __init__(self, compared: Compared, objective: str) -> None:
        self.columns = [
            Column(split.name, when if split.before else None, scored)
            for split in compared.splits
            for when, scored in (("before", split.before), ("after", split.after))
            if scored
        ]
        self._summaries = [each.scored.summary for each in self.columns]
        self.cost = self._cost()
        self.metrics = list(self._metrics(objective))
        self.vetoes = [
            TableRow(name, [each.vetoes.get(name) for each in self._summaries], ",", lower_is_better=True, facet="veto")
            for name in self._summaries[-1].vetoes
        ]
        self.slices = list(self._slices())

    def _metrics(self, objective: str) -> Iterator[TableRow]:
        summaries = self._summaries
        if objective not in ("score", "pass_rate"):
            yield TableRow(objective, [each.objective for each in summaries])
        for name in ("score", "pass_rate"):
            yield TableRow(name, [getattr(each, name) for each in summaries], is_word=True)
        for name in {name: None for each in summaries for name in each.metrics}:
            yield TableRow(name, [each.metrics.get(name) for each in summaries], facet="fails")
        if self.cost:
            yield self.cost
        yield TableRow("cases", [each.cases for each in summaries], ",", is_word=True)
        if any(each.errors for each in summaries):
            yield TableRow("errors", [each.errors for each in summaries], ",", is_word=True, lower_is_better=True)

    def _cost(self) -> TableRow | None:
        """For 1,000 replies on train, if that is known of both versions."""
        trials = [each.scored.trial for each in self.columns]
        known = [each for each in trials if each and each.tokens]
        if len(known) < 2:
            return None
        priced = all(each.usd for each in known)
        values = [1000 * ((t.usd or 0) if priced else t.tokens) / len(t.cases) if t else None for t in trials]
        name, form = ("usd_per_1000", ",.4g") if priced else ("tokens_per_1000", ",.0f")
        return TableRow(name, values, form, is_word=True, lower_is_better=True)

    def _slices(self) -> Iterator[TableRow]:
        found = [{(f, v): one for f in each.slices for v, one in each.slices[f].items()} for each in self._summaries]
        for key in sorted({key for each in found for key in each}):
            yield TableRow(
                slice_name(*key), [each[key].score if key in each else None for each in found], facet="slice"
            )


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

"""What fails `eval`: the experiment's minimums, and drops from a baseline file."""

from collections.abc import Iterator, Mapping

from promptvet.evaluation.vetoes import allowed_violations
from promptvet.experiment.gate import Gate
from promptvet.gate.baseline_file import Baseline
from promptvet.gate.pairing import SCORE, Pairing
from promptvet.results import Summary
from promptvet.results.reasons import Reason, reason
from promptvet_metrics.grading import ROUNDING
from promptvet_metrics.metric import Veto


def below_minimums(gate: Gate, summary: Summary) -> Iterator[Reason]:
    found = [
        (reason("gate.pass_rate"), summary.pass_rate, "min_pass_rate", gate.min_pass_rate),
        (reason("gate.score"), summary.score, "min_score", gate.min_score),
        (reason("gate.objective"), summary.objective, "min_objective", gate.min_objective),
    ]
    for name, minimum in gate.min_metrics.items():
        found.append((reason("gate.metric", name=name), summary.metrics.get(name), f"min_metrics.{name}", minimum))
    for field, wanted in gate.min_slices.items():
        for value, each in summary.slices[field].items():
            least = wanted.get(value) if isinstance(wanted, dict) else wanted
            found.append(
                (reason("gate.slice_score", slice=f"{field} = {value}"), each.score, f"min_slices.{field}", least)
            )
    for what, figure, key, least in found:
        if least is not None and figure is not None and figure < least - ROUNDING:
            yield reason("gate.below_minimum", what=what, figure=figure, key=key, least=least)


def objective_drop(gate: Gate, baseline: Baseline, pairing: Pairing, summary: Summary) -> Iterator[Reason]:
    """An objective such as macro-F1 belongs to a whole set, so it compares only if no case has changed."""
    comparable = len(baseline.cases) == len(pairing.pairs) == summary.cases and summary.objective != summary.score
    drop = (baseline.objective or 0) - (summary.objective or 0)
    if comparable and gate.max_drop is not None and drop > gate.max_drop + ROUNDING:
        yield reason("gate.over_max_drop", what=reason("gate.objective"), drop=drop, most=gate.max_drop)


def below_baseline(gate: Gate, pairing: Pairing, vetoes: Mapping[str, Veto], alpha: float) -> Iterator[Reason]:
    for label, change in pairing.drops(alpha).items():
        yield reason("gate.more_than_noise", what=_subject(label), before=change.before, after=change.after)
    overall = pairing.changes.get(SCORE)
    if overall and gate.max_drop is not None and (drop := overall.before - overall.after) > gate.max_drop + ROUNDING:
        yield reason("gate.over_max_drop", what=reason("gate.score"), drop=drop, most=gate.max_drop)
    # The other rules need no baseline, and are applied to every `eval`.
    for name in [name for name, rule in vetoes.items() if rule == "no-worse"]:
        before, after = (sum(name in pair[side].vetoes for pair in pairing.pairs.values()) for side in (0, 1))
        if after > allowed_violations(vetoes[name], len(pairing.pairs), before):
            yield reason("gate.veto_worse", veto=name, after=after, before=before)
    if gate.no_new_failures and pairing.broken:
        yield reason("gate.new_failures", cases=len(pairing.broken))


def _subject(label: str) -> Reason:
    if label.startswith("metric "):
        return reason("gate.metric_score", name=label.removeprefix("metric "))
    return reason("gate.score") if label == SCORE else reason("gate.slice_score", slice=label)

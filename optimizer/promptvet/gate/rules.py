"""What fails `eval`: the experiment's minimums, and drops from a baseline file."""

from collections.abc import Iterator, Mapping

from promptvet.experiment.gate import Gate
from promptvet.gate.baseline_file import Baseline
from promptvet.gate.pairing import SCORE, Pairing
from promptvet.results import Summary
from promptvet_metrics.grading import ROUNDING
from promptvet_metrics.metric import Veto


def below_minimums(gate: Gate, summary: Summary) -> Iterator[str]:
    found = [("The pass rate", summary.pass_rate, "min_pass_rate", gate.min_pass_rate)]
    found.append(("The score", summary.score, "min_score", gate.min_score))
    found.append(("The objective", summary.objective, "min_objective", gate.min_objective))
    found += [(f'Metric "{k}"', summary.metrics.get(k), f"min_metrics.{k}", v) for k, v in gate.min_metrics.items()]
    for field, wanted in gate.min_slices.items():
        for value, each in summary.slices[field].items():
            least = wanted.get(value) if isinstance(wanted, dict) else wanted
            found.append((f"The score of {field} = {value}", each.score, f"min_slices.{field}", least))
    for what, figure, key, least in found:
        if least is not None and figure is not None and figure < least - ROUNDING:
            yield f"{what} is {figure:.3f}, and `gate.{key}` is {least:g}."


def objective_drop(gate: Gate, baseline: Baseline, pairing: Pairing, summary: Summary) -> Iterator[str]:
    """An objective such as macro-F1 belongs to a whole set, so it compares only if no case has changed."""
    comparable = len(baseline.cases) == len(pairing.pairs) == summary.cases and summary.objective != summary.score
    drop = (baseline.objective or 0) - (summary.objective or 0)
    if comparable and gate.max_drop is not None and drop > gate.max_drop + ROUNDING:
        yield f"The objective fell by {drop:.3f}, and `gate.max_drop` is {gate.max_drop:g}."


def below_baseline(gate: Gate, pairing: Pairing, vetoes: Mapping[str, Veto], alpha: float) -> Iterator[str]:
    drops = pairing.drops(alpha)
    for label, change in drops.items():
        what = f"The {label}" if label == SCORE or label.startswith("metric ") else f"The score of {label}"
        yield f"{what} fell from {change.before:.3f} to {change.after:.3f}, which is more than noise."
    overall = pairing.changes.get(SCORE)
    if overall and gate.max_drop is not None and overall.before - overall.after > gate.max_drop + ROUNDING:
        yield f"The score fell by {overall.before - overall.after:.3f}, and `gate.max_drop` is {gate.max_drop:g}."
    for name in [name for name, rule in vetoes.items() if rule == "no-worse"]:
        before, after = (sum(name in pair[side].vetoes for pair in pairing.pairs.values()) for side in (0, 1))
        if after > before:
            yield f'The veto "{name}" fails on {after} cases, and on {before} in the baseline.'
    if gate.no_new_failures and pairing.broken:
        yield f"{len(pairing.broken)} cases newly fail, and `gate.no_new_failures` allows none."

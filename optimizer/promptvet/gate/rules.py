"""What fails `eval`: the experiment's minimums, and drops from a baseline file."""

from collections.abc import Collection, Iterator, Mapping

from promptvet.errors import some
from promptvet.evaluation.vetoes import allowed_violations
from promptvet.experiment.gate import Gate
from promptvet.gate.baseline_file import Baseline
from promptvet.gate.pairing import OBJECTIVE, SCORE, Pairing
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


def proven_drops(pairing: Pairing, alpha: float) -> Iterator[Reason]:
    for label, change in pairing.drops(alpha).items():
        what = _subject(label, pairing.is_estimate)
        yield reason("gate.more_than_noise", what=what, before=change.before, after=change.after)


def over_max_drop(gate: Gate, baseline: Baseline, pairing: Pairing, summary: Summary) -> Iterator[Reason]:
    drops = {label: each.before - each.after for label, each in pairing.changes.items() if label in (OBJECTIVE, SCORE)}
    # A file of format 1 has only the whole set's objective, which is exact while no case has changed.
    unchanged = len(baseline.cases) == len(pairing.pairs) == summary.cases
    if is_whole := pairing.is_estimate and unchanged and baseline.objective is not None:
        drops[OBJECTIVE] = (baseline.objective or 0) - (summary.objective or 0)
    for label, drop in drops.items():
        if gate.max_drop is not None and drop > gate.max_drop + ROUNDING:
            what = _subject(label, pairing.is_estimate and not is_whole)
            yield reason("gate.over_max_drop", what=what, drop=drop, most=gate.max_drop)


def worse_vetoes(pairing: Pairing, vetoes: Mapping[str, Veto]) -> Iterator[Reason]:
    """The other kinds of veto need no baseline, and are applied to every `eval`."""
    for name in [name for name, rule in vetoes.items() if rule == "no-worse"]:
        before, after = (sum(name in pair[side].vetoes for pair in pairing.pairs.values()) for side in (0, 1))
        if after > allowed_violations(vetoes[name], len(pairing.pairs), before):
            yield reason("gate.veto_worse", veto=name, after=after, before=before)


def new_failures(gate: Gate, pairing: Pairing, added: Collection[str]) -> Iterator[Reason]:
    """`added` are the lock's cases from `cases add`. The baseline file marks them too, in case the lock is lost."""
    if gate.no_new_failures and pairing.broken:
        yield reason("gate.new_failures", cases=len(pairing.broken))
    unfixed = [name for name in pairing.broken if name in added or pairing.pairs[name][0].added]
    if gate.keep_fixed and unfixed:
        yield reason("gate.no_longer_fixed", cases=some(unfixed))


def _subject(label: str, is_estimate: bool) -> Reason:
    if label == OBJECTIVE:
        return reason("gate.estimated_objective") if is_estimate else reason("gate.objective")
    if label.startswith("metric "):
        return reason("gate.metric_score", name=label.removeprefix("metric "))
    return reason("gate.score") if label == SCORE else reason("gate.slice_score", slice=label)

"""Decides the verdict from the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from promptvet.evaluation.vetoes import VetoCount
from promptvet.experiment.schema import Confirm
from promptvet.results import Verdict
from promptvet.results.decision import Breach, Decision
from promptvet.results.reasons import Reason, reason
from promptvet.stats.bounds import cases_needed, unseen_rate
from promptvet.verdict.measurement import Measurement

SMALL_GAIN = 0.05


def breaches(counts: Sequence[VetoCount], held_out: bool) -> list[Breach]:
    where: Literal["holdout", "train"] = "holdout" if held_out else "train"
    return [
        Breach(
            veto=each.name,
            held_out=held_out,
            violations=len(each.violators),
            baseline_violations=each.baseline_violations,
            description=each.describe(where).say(),
            reason=each.describe(where),
        )
        for each in counts
        if each.broken
    ]


def without_finalist(broken: list[Breach], for_cost: bool) -> Decision:
    """The best candidate is the baseline, so the held-out cases stay unused."""
    decision = Decision(verdict="vetoed" if broken else "unchanged", without_vetoes="unchanged", breaches=broken)
    return decision.because(
        *(reason("verdict.baseline_breach", breach=each.detail) for each in broken),
        reason("verdict.none_cheaper" if for_cost else "verdict.none_better"),
    )


def bar_to_clear(settings: Confirm, for_cost: bool) -> float:
    """What the gain's lower bound must be above, for `confirmed`."""
    return -settings.margin if for_cost else settings.min_gain


@dataclass(frozen=True)
class Evidence:
    """`cheaper` is None unless the goal is cost. `seen` is the number of held-out cases."""

    measurement: Measurement
    train_gain: float
    train_breaches: list[Breach]
    vetoes: Sequence[VetoCount]
    cheaper: bool | None
    seen: int


def decide(evidence: Evidence, settings: Confirm) -> Decision:
    broken = evidence.train_breaches + breaches(evidence.vetoes, held_out=True)
    verdict, why = _by_gain(evidence, settings)
    decision = Decision(verdict="vetoed" if broken else verdict, without_vetoes=verdict, breaches=broken)
    if broken:
        return decision.because(
            *(reason("verdict.winner_breach", breach=each.detail) for each in broken),
            reason("verdict.without_vetoes", verdict=verdict),
        )
    clean = [each for each in evidence.vetoes if verdict == "confirmed" and not each.violators]
    return decision.because(why, *(_veto_held(each, evidence.measurement.gain.alpha) for each in clean))


def _veto_held(count: VetoCount, alpha: float) -> Reason:
    answered = count.cases - count.errors
    kind = "verdict.veto_held_where_answered" if count.errors else "verdict.veto_held"
    return reason(kind, veto=count.name, cases=answered, rate=unseen_rate(answered, alpha))


def _by_gain(evidence: Evidence, settings: Confirm) -> tuple[Verdict, Reason]:
    measured, for_cost = evidence.measurement, evidence.cheaper is not None
    gain, cases, bar = measured.gain, evidence.seen, bar_to_clear(settings, for_cost)
    if gain.high < 0 and not (for_cost and gain.low > bar):
        return "regressed", reason("verdict.worse", cases=cases, loss=-gain.high)
    if measured.worse_slices:
        return "regressed", reason("verdict.worse_slices", slices="; ".join(measured.worse_slices))
    if gain.low > bar and not for_cost:
        return "confirmed", reason("verdict.better", cases=cases, low=gain.low)
    if gain.low > bar and evidence.cheaper:
        return "confirmed", reason("verdict.cheaper", cases=cases, margin=settings.margin)
    if evidence.train_gain > gain.high:
        return "overfit", reason("verdict.overfit", cases=cases, train=evidence.train_gain, high=gain.high)
    if gain.low > bar:
        return "inconclusive", reason("verdict.no_cheaper", cases=cases)
    headroom = gain.mean - bar
    sought = reason("verdict.this_gain") if headroom > 0.01 else reason("verdict.small_gain", gain=SMALL_GAIN)
    observations = cases_needed(headroom if headroom > 0.01 else SMALL_GAIN, measured.spread, settings.alpha)
    needed = float(f"{max(observations, measured.observations + 1) * cases / measured.observations:.2g}")
    return "inconclusive", reason(
        "verdict.unproven", cases=cases, mean=gain.mean, bar=bar, needed=needed, sought=sought
    )

"""Decides the verdict from the evidence."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import pstdev
from typing import Literal

from promptvet.config.settings import Confirm
from promptvet.evaluation.comparison import VetoCount
from promptvet.notices import Notice
from promptvet.results import Claim, Verdict
from promptvet.stats import cases_needed, gaffke, unseen_rate
from promptvet.verdict.looks import alpha_at
from promptvet.verdict.measurement import Measurement
from promptvet.verdict.objections import Objections
from promptvet.verdict.records import Breach, Decision

SMALL_GAIN = 0.05
# A look costs half the alpha, so one that adds less than this share of cases is wasted.
LEAST_GROWTH = 0.5


def breaches(counts: Sequence[VetoCount], held_out: bool) -> list[Breach]:
    where: Literal["holdout", "train"] = "holdout" if held_out else "train"
    return [
        Breach(
            veto=each.name,
            held_out=held_out,
            violations=len(each.violators),
            baseline_violations=each.baseline_violations,
            description=each.describe(where),
        )
        for each in counts
        if each.broken
    ]


def without_finalist(broken: list[Breach], for_cost: bool) -> Decision:
    """The best candidate is the baseline, so the held-out cases stay unused."""
    decision = Decision(verdict="vetoed" if broken else "unchanged", without_vetoes="unchanged", breaches=broken)
    return decision.because(
        *(Notice("verdict.baseline_breach", breach=each.detail) for each in broken),
        Notice("verdict.none_cheaper" if for_cost else "verdict.none_better"),
    )


def without_challenger() -> Decision:
    return Decision(verdict="unchanged", without_vetoes="unchanged", breaches=[]).because(Notice("vet.same"))


def on_train_alone(broken: list[Breach], gain: float) -> Decision:
    """Train cases can show a broken veto, but never prove a gain."""
    decision = Decision(verdict="vetoed" if broken else "inconclusive", without_vetoes="inconclusive", breaches=broken)
    return decision.because(
        *(Notice("verdict.winner_breach", breach=each.detail) for each in broken), Notice("vet.train_only", gain=gain)
    )


def bar_to_clear(settings: Confirm, claim: Claim) -> float:
    """What the gain's lower bound must be above, for `confirmed`."""
    return settings.min_gain if claim == "better" else -settings.margin


@dataclass(frozen=True)
class Evidence:
    """`cheaper` is None unless that is the claim. `seen` is the number of held-out cases.

    `train_luck` is how much of `train_gain` the choice of the best of many candidates can explain.
    `departed` are the differences on cases that have left the held-out set since an earlier look.
    With `is_saved`, the baseline's scores come from a file, and fresh cases cannot be added.
    """

    measurement: Measurement
    train_gain: float
    train_breaches: list[Breach]
    vetoes: Sequence[VetoCount]
    cheaper: bool | None
    seen: int
    train_luck: float = 0
    objections: Objections = field(default_factory=Objections)
    observation_of: Mapping[str, str] = field(default_factory=dict)
    departed: Sequence[float] = ()
    no_worse: bool = False
    is_saved: bool = False

    @property
    def claim(self) -> Claim:
        return "no_worse" if self.no_worse else "better" if self.cheaper is None else "cheaper"


def decide(evidence: Evidence, settings: Confirm) -> Decision:
    found = breaches(evidence.vetoes, held_out=True)
    standing = [(run, each) for run, each in evidence.objections.breaches if not _is_covered(each, found)]
    broken = [*evidence.train_breaches, *found, *(each for _, each in standing)]
    verdict, why = _by_gain(evidence, settings)
    decision = Decision(verdict="vetoed" if broken else verdict, without_vetoes=verdict, breaches=broken)
    if broken:
        return decision.because(
            *(Notice("verdict.winner_breach", breach=each.detail) for each in broken),
            *(Notice("verdict.vetoed_before", run=run) for run in dict(standing)),
            Notice("verdict.without_vetoes", verdict=verdict),
        )
    clean = [each for each in evidence.vetoes if verdict == "confirmed" and not each.violators]
    return decision.because(why, *(_veto_held(each, evidence) for each in clean))


def _is_covered(earlier: Breach, found: Sequence[Breach]) -> bool:
    """Whether a breach of today bars the export at least as firmly."""
    return any(each.veto == earlier.veto and (earlier.is_acceptable or not each.is_acceptable) for each in found)


def _veto_held(count: VetoCount, evidence: Evidence) -> Notice:
    independent = len({evidence.observation_of.get(each, each) for each in count.answered})
    kind = "verdict.veto_held_where_answered" if len(count.answered) < count.cases else "verdict.veto_held"
    return Notice(
        kind, veto=count.name, cases=len(count.answered), rate=unseen_rate(independent, evidence.measurement.gain.alpha)
    )


def _by_gain(evidence: Evidence, settings: Confirm) -> tuple[Verdict, Notice]:
    measured, claim = evidence.measurement, evidence.claim
    gain, cases, bar = measured.gain, evidence.seen, bar_to_clear(settings, claim)
    if gain.high < 0 and gain.low <= bar:
        return "regressed", Notice("verdict.worse", cases=cases, loss=-gain.high)
    if measured.worse_slices:
        return "regressed", Notice("verdict.worse_slices", slices="; ".join(measured.worse_slices))
    if run := evidence.objections.regressed_in:
        return "regressed", Notice("verdict.regressed_before", run=run)
    if gain.low > bar and (lost := sum(each < 0 for each in evidence.departed)):
        low, _ = gaffke([*measured.differences, *evidence.departed], gain.alpha)
        if low <= bar:
            return "inconclusive", Notice("verdict.losses_removed", cases=lost)
    if gain.low > bar and claim == "no_worse":
        return "confirmed", Notice("verdict.no_worse", cases=cases, margin=settings.margin)
    if gain.low > bar and claim == "better":
        return "confirmed", Notice("verdict.better", cases=cases, low=gain.low)
    if gain.low > bar and evidence.cheaper:
        return "confirmed", Notice("verdict.cheaper", cases=cases, margin=settings.margin)
    if gain.low > bar:
        return "inconclusive", Notice("verdict.no_cheaper", cases=cases)
    if evidence.train_gain - evidence.train_luck > gain.high:
        return "overfit", Notice("verdict.overfit", cases=cases, train=evidence.train_gain, high=gain.high)
    if evidence.is_saved:
        return "inconclusive", Notice("verdict.unproven_by_saved", cases=cases, mean=gain.mean, bar=bar)
    headroom = gain.mean - bar
    sought = Notice("verdict.this_gain") if headroom > 0.01 else Notice("verdict.small_gain", gain=SMALL_GAIN)
    needed = fresh_cases_needed(measured, headroom if headroom > 0.01 else SMALL_GAIN, cases)
    return "inconclusive", Notice(
        "verdict.unproven", cases=cases, mean=gain.mean, bar=bar, needed=needed, sought=sought
    )


def fresh_cases_needed(measured: Measurement, headroom: float, cases: int) -> float:
    """To two digits. The next look judges them together with these `cases`, at half the alpha."""
    observations = len(measured.differences)
    in_all = cases_needed(headroom, pstdev(measured.differences), alpha_at(2, measured.gain.alpha))
    fresh = max(in_all - observations, LEAST_GROWTH * observations, 1)
    return float(f"{fresh * cases / observations:.2g}")

"""Decides the verdict on a finalist, the one candidate that was picked on train and then tested on held-out cases.

Only `decide` can give `confirmed`, and only when all of these hold:

1. The lower confidence bound on the finalist's gain over the baseline is above the claim's bar. The bar is
   `confirm.min_gain` (0 by default) for "better", and minus `confirm.margin` for "no worse" and "cheaper".
2. That still holds when the losses on cases that have been shown, or have left the held-out set, are counted too.
3. Nothing proves a loss: no slice of the cases, no earlier look at this finalist, and nothing on train.
4. If the claim has a margin, the lower bound on the gain over the anchor (`anchor.py`) is above the bar as well.
5. If the claim is "cheaper", a test shows that the finalist costs less.
6. Nothing casts doubt on the scores (`runs/doubts.py`).
7. The finalist breaks no veto: on train, on the held-out cases, or in an earlier look. A veto is a metric that no score
   can outweigh. It allows no violation, or a share of the cases, or as many as the baseline has. An error on a case
   that the baseline answered counts as a violation of each veto of that case.

The bound is Gaffke's, a one-sided bound on the mean of the paired differences that assumes only that they lie in
[-1, 1]. Macro-F1 is no mean of cases, so it is bootstrapped. Cases that are copies or share a group are one draw.

A look is one significance test on held-out cases, and a slice is the cases that share a value of a field.
`evidence.py` takes the measurements, on the cases that `holdout.py` finds unseen, at the alpha that `looks.py` allows.
The result calls the finalist the "winner". For example, with the claim "better" and nothing else against the finalist:

    bounds on the gain    verdict
    [+0.04, +0.20]        confirmed
    [-0.03, +0.12]        inconclusive, or overfit if the gain on train was well above 0.12
    [-0.20, -0.02]        regressed
"""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

from pydantic import Field

from promptvet.config.settings import Confirm
from promptvet.evaluation.comparison import VetoCount
from promptvet.notices import Notice, Text
from promptvet.records import CaseResult, Record
from promptvet.results import AnchorTest, ClaimName, Gain, Saving, Verdict
from promptvet.stats import Draw, gaffke, smallest_gain, unseen_rate
from promptvet.verdict.power import MIN_GROWTH, Power


class Breach(Record, frozen=True):
    """A veto that has more violations than it allows, on train or on the held-out cases."""

    veto: str
    held_out: bool
    violations: int
    baseline_violations: int
    description: Text

    @property
    def is_acceptable(self) -> bool:
        """Whether the baseline breaks the veto as often. The verdict is still `vetoed`, but an export may accept it."""
        return self.violations <= self.baseline_violations


class Decision(Record, frozen=True):
    """A verdict with its reasons. `without_vetoes` is the verdict that the other rules give."""

    verdict: Verdict
    without_vetoes: Verdict
    breaches: list[Breach]
    reasons: list[Text] = Field(default_factory=list)

    def shows(self, result: CaseResult) -> bool:
        """Returns whether a case violates a veto that is broken. The result then shows the case, even if held out."""
        return any(result.vetoes.get(breach.veto) for breach in self.breaches)

    def because(self, *reasons: str) -> "Decision":
        """Returns a copy with further reasons."""
        return self.model_copy(update={"reasons": [*self.reasons, *reasons]})


@dataclass(frozen=True)
class Claim:
    """What `confirmed` means in a run: that the winner is better, no worse, or cheaper and no worse.

    The lower bound on the gain must be above `bar`. `margin` is the loss that is tolerated.
    """

    name: ClaimName
    bar: float
    margin: float

    @classmethod
    def named(cls, name: ClaimName, settings: Confirm) -> Self:
        """Returns the claim with the experiment's `confirm.min_gain` or `confirm.margin`."""
        if name == "better":
            return cls(name, bar=settings.min_gain, margin=0)
        return cls(name, bar=-settings.margin, margin=settings.margin)

    @property
    def needs_gain(self) -> bool:
        """Whether the winner must score higher. If not, it may score the same, and its cost matters."""
        return self.name == "better"

    @property
    def needs_saving(self) -> bool:
        """Whether the winner must be proven to cost less."""
        return self.name == "cheaper"


@dataclass(frozen=True)
class Objections:
    """What earlier looks found against the finalist. These findings still count, whatever new cases show.

    `breaches` are broken vetoes, each with the id of the run that saw it. `regressed_in` is a run that proved a loss.
    """

    breaches: list[tuple[str, Breach]] = field(default_factory=list)
    regressed_in: str | None = None


@dataclass(frozen=True)
class Evidence:
    """The measurements that `decide` turns into a verdict."""

    gain: Gain
    """The finalist's objective minus the baseline's on the held-out cases, with its bounds at this look's alpha."""
    draws: Sequence[Draw]
    """The differences behind `gain`, one for each independent observation."""
    cases: int
    """How many held-out cases there are."""
    observation_of: Mapping[str, str] = field(default_factory=dict)
    """The independent observation that each case is part of. Copies and groups count once."""
    vetoes: Sequence[VetoCount] = ()
    """How the finalist did on each veto, on the held-out cases."""
    vetoes_with_shown: Sequence[VetoCount] = ()
    """The same with the shown cases, without which the rest could meet a limit that the whole set breaks."""
    worse_slices: Sequence[str] = ()
    """The slices on which the finalist loses significantly more than the claim's margin."""
    saving: Saving | None = None
    """How much less the finalist costs, if that is proven."""
    train_breaches: Sequence[Breach] = ()
    train_losses: Sequence[Notice] = ()
    """Why the train cases refute the claim, if they do."""
    train_gain: float = 0
    train_luck: float = 0
    """How much of `train_gain` is explained by having picked the best of many candidates."""
    objections: Objections = field(default_factory=Objections)
    departed: Sequence[Draw] = ()
    """The differences on cases that have been shown, or have left the held-out set, with each gain set to 0."""
    anchor: AnchorTest | None = None
    doubts: Sequence[Notice] = ()
    """Why the scores may not mean what they seem to."""
    can_add_cases: bool = True
    """Whether fresh cases could settle the question. They cannot against saved scores."""


def decide(evidence: Evidence, claim: Claim) -> Decision:
    """Returns the verdict on a finalist that has met held-out cases. A broken veto outweighs any gain."""
    verdict, reason = _judge_gain(evidence, claim)

    held_out = breaches(evidence.vetoes, held_out=True)
    listed = {breach.veto for breach in [*evidence.train_breaches, *held_out]}
    held_out += breaches([count for count in evidence.vetoes_with_shown if count.name not in listed], held_out=True)
    earlier_breaches = [
        (run, breach) for run, breach in evidence.objections.breaches if not _is_covered(breach, held_out)
    ]
    broken = [*evidence.train_breaches, *held_out, *(breach for _, breach in earlier_breaches)]
    if broken:
        reasons = [
            *(Notice("verdict.winner_breach", breach=breach.description) for breach in broken),
            *_shared_breaches(broken),
            *(Notice("verdict.vetoed_before", run=run) for run in dict(earlier_breaches)),
            Notice("verdict.without_vetoes", verdict=Notice(f"outcome.{verdict}")),
        ]
        return Decision(verdict="vetoed", without_vetoes=verdict, breaches=broken, reasons=list(reasons))

    decision = Decision(verdict=verdict, without_vetoes=verdict, breaches=[], reasons=[reason])
    if verdict != "confirmed":
        further = evidence.doubts if verdict == "inconclusive" else evidence.train_losses
        return decision.because(*(other for other in further if other is not reason))
    return decision.because(*(_veto_held(count, evidence) for count in evidence.vetoes if not count.violators))


def held_out_loss(evidence: Evidence, claim: Claim) -> Notice | None:
    """Returns how the held-out cases, in this look or an earlier one, prove a loss against the baseline, if they do."""
    if _is_loss(evidence.gain, claim):
        return Notice("verdict.worse", cases=evidence.cases, loss=-evidence.gain.high)
    if evidence.worse_slices:
        return Notice("verdict.worse_slices", slices="; ".join(evidence.worse_slices))
    if evidence.objections.regressed_in:
        return Notice("verdict.regressed_before", run=evidence.objections.regressed_in)
    return None


def _is_loss(gain: Gain, claim: Claim) -> bool:
    # Under a margin, a loss can be proven and still be small enough to clear the bar.
    return gain.high < 0 and gain.low <= claim.bar


def _judge_gain(evidence: Evidence, claim: Claim) -> tuple[Verdict, Notice]:
    """Returns the verdict that holds if no veto is broken, and why."""
    gain, cases, anchor = evidence.gain, evidence.cases, evidence.anchor
    if loss := held_out_loss(evidence, claim):
        return "regressed", loss
    if evidence.train_losses:
        return "regressed", evidence.train_losses[0]

    if gain.low <= claim.bar:
        return _unproven(evidence, claim)
    if anchor and anchor.gain and anchor.gain.low <= claim.bar:
        reason = Notice(
            "verdict.past_anchor", run=anchor.run, mean=anchor.gain.mean, low=anchor.gain.low, margin=claim.margin
        )
        return "regressed" if _is_loss(anchor.gain, claim) else "inconclusive", reason
    if losses := sum(draw.difference < 0 for draw in evidence.departed):
        low, _ = gaffke([*evidence.draws, *evidence.departed], gain.alpha)
        if low <= claim.bar:
            return "inconclusive", Notice("verdict.losses_removed", cases=losses)
    if claim.needs_saving and not evidence.saving:
        return "inconclusive", Notice("verdict.no_cheaper", cases=cases)
    if evidence.doubts:
        return "inconclusive", evidence.doubts[0]

    if claim.needs_gain:
        return "confirmed", Notice("verdict.better", cases=cases, low=gain.low)
    return "confirmed", Notice(f"verdict.{claim.name}", cases=cases, margin=claim.margin)


def _unproven(evidence: Evidence, claim: Claim) -> tuple[Verdict, Notice]:
    """Returns the verdict on a gain that is not proven.

    It is `overfit` if the gain on train, less what luck explains, is above the upper bound on the held-out cases.
    Otherwise it is `inconclusive`, as it always is on too few cases to confirm any gain.
    """
    gain, cases = evidence.gain, evidence.cases
    has_power = smallest_gain(len(evidence.draws), gain.alpha, bar=0) is not None
    if has_power and evidence.train_gain - evidence.train_luck > gain.high:
        return "overfit", Notice("verdict.overfit", cases=cases, train=evidence.train_gain, high=gain.high)
    if not evidence.can_add_cases:
        return "inconclusive", Notice("verdict.unproven_by_saved", cases=cases, mean=gain.mean, bar=claim.bar)

    power = next_look_power(evidence, claim)
    needed, sought = power.fresh_cases(), power.sought
    reason = Notice("verdict.unproven", cases=cases, mean=gain.mean, bar=claim.bar, needed=needed, sought=sought)
    return "inconclusive", reason


def next_look_power(evidence: Evidence, claim: Claim) -> Power:
    """Returns what one more look at the finalist needs. It judges any fresh cases with these, at half the alpha."""
    return Power(
        gain=evidence.gain.mean,
        bar=claim.bar,
        draws=evidence.draws,
        cases=evidence.cases,
        observations=len(evidence.draws),
        alpha=evidence.gain.alpha / 2,
        min_growth=MIN_GROWTH,
    )


def breaches(counts: Sequence[VetoCount], held_out: bool) -> list[Breach]:
    """Returns the vetoes that have more violations than they allow."""
    where: Literal["holdout", "train"] = "holdout" if held_out else "train"
    return [
        Breach(
            veto=count.name,
            held_out=held_out,
            violations=math.ceil(count.violations),
            baseline_violations=count.whole_baseline_violations,
            description=count.describe(where),
        )
        for count in counts
        if count.broken
    ]


def _shared_breaches(broken: Sequence[Breach]) -> list[Notice]:
    """Returns a notice, with both counts, of each veto that the baseline breaks at least as often."""
    return [
        Notice(
            "verdict.both_break",
            veto=breach.veto,
            where=Notice("veto.holdout" if breach.held_out else "veto.train"),
            baseline=breach.baseline_violations,
            winner=breach.violations,
        )
        for breach in broken
        if breach.is_acceptable
    ]


def way_to_ship(decision: Decision, run: str) -> list[Notice]:
    """Returns the command that exports a vetoed winner, if `export` allows that and it is the lesser harm."""
    broken, is_confirmed = decision.breaches, decision.without_vetoes == "confirmed"
    if not broken or decision.without_vetoes == "regressed" or not all(breach.is_acceptable for breach in broken):
        return []
    if not is_confirmed and all(breach.violations == breach.baseline_violations for breach in broken):
        return []
    words = ["promptvet", "export", run]
    for veto in dict.fromkeys(breach.veto for breach in broken):
        words += ["--accept-veto", veto]
    if not is_confirmed:
        words.append("--unconfirmed")
    return [Notice("verdict.lesser_harm", command=shlex.join(words))]


def _is_covered(earlier: Breach, current: Sequence[Breach]) -> bool:
    """Returns whether an earlier breach can be left off the list, because the current look breaks the same veto.

    An unacceptable earlier breach stays listed unless the current breach is unacceptable too. Otherwise a milder rerun
    would let the finalist be exported.
    """
    return any(
        breach.veto == earlier.veto and (earlier.is_acceptable or not breach.is_acceptable) for breach in current
    )


def _veto_held(count: VetoCount, evidence: Evidence) -> Notice:
    """Returns a notice that no case violated a veto, with an upper bound on the true rate of violations."""
    independent = len({evidence.observation_of.get(case_id, case_id) for case_id in count.answered})
    kind = "verdict.veto_held_where_answered" if len(count.answered) < count.cases else "verdict.veto_held"
    return Notice(kind, veto=count.name, cases=len(count.answered), rate=unseen_rate(independent, evidence.gain.alpha))


def without_finalist(baseline_breaches: list[Breach], claim: Claim) -> Decision:
    """Returns the verdict of a search whose best candidate is the baseline. The held-out cases stay unused."""
    verdict: Verdict = "vetoed" if baseline_breaches else "unchanged"
    return Decision(verdict=verdict, without_vetoes="unchanged", breaches=baseline_breaches).because(
        *(Notice("verdict.baseline_breach", breach=breach.description) for breach in baseline_breaches),
        Notice("verdict.none_cheaper" if claim.needs_saving else "verdict.none_better"),
    )


def without_challenger() -> Decision:
    """Returns the verdict of a `vet` whose challengers are all the baseline under another name."""
    return Decision(verdict="unchanged", without_vetoes="unchanged", breaches=[]).because(Notice("vet.same"))


def on_train_alone(train_breaches: list[Breach], train_losses: Sequence[Notice], gain: float) -> Decision:
    """Returns the verdict of `vet --train-only`. Train cases can show a broken veto or a loss, but never a gain."""
    without_vetoes: Verdict = "regressed" if train_losses else "inconclusive"
    verdict: Verdict = "vetoed" if train_breaches else without_vetoes
    return Decision(verdict=verdict, without_vetoes=without_vetoes, breaches=train_breaches).because(
        *(Notice("verdict.winner_breach", breach=breach.description) for breach in train_breaches),
        *_shared_breaches(train_breaches),
        *train_losses,
        Notice("vet.train_only", gain=gain),
    )

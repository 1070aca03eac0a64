"""The six verdicts, and the reasons for them in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

from promptvet.evaluation.vetoes import VetoCount
from promptvet.experiment.schema import Confirm
from promptvet.results import Verdict
from promptvet.results.decision import Breach, Decision
from promptvet.stats.bounds import cases_needed, unseen_rate
from promptvet.verdict.measurement import Measurement

SMALL_GAIN = 0.05


def breaches(counts: Sequence[VetoCount], held_out: bool) -> list[Breach]:
    return [
        Breach(
            veto=each.name,
            held_out=held_out,
            violations=len(each.violators),
            baseline_violations=each.baseline_violations,
            description=each.describe("held-out cases" if held_out else "train cases"),
        )
        for each in counts
        if each.broken
    ]


def without_finalist(broken: list[Breach], for_cost: bool) -> Decision:
    """The best candidate is the baseline, so the held-out cases stay unused."""
    found = "No cheaper candidate was good enough" if for_cost else "No candidate beat the baseline"
    reasons = [f"The baseline's {each.description}, and no candidate repaired that." for each in broken]
    reasons.append(f"{found} on the train cases. The held-out cases were not used.")
    return Decision(
        verdict="vetoed" if broken else "unchanged", without_vetoes="unchanged", breaches=broken, reasons=reasons
    )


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
    verdict, reason = _by_gain(evidence, settings)
    if broken:
        reasons = [f"The winner's {each.description}." for each in broken]
        reasons.append(f"Without its vetoes, the verdict would be {verdict}.")
    else:
        reasons = [reason]
        for each in evidence.vetoes:
            if verdict == "confirmed" and not each.violators:
                rate = unseen_rate(answered := each.cases - each.errors, evidence.measurement.gain.alpha)
                reasons.append(
                    f'Veto "{each.name}" held on all {answered} held-out cases{" with answers" * bool(each.errors)}, '
                    f"which bounds its true rate at {rate:.1%}."
                )
    return Decision(verdict="vetoed" if broken else verdict, without_vetoes=verdict, breaches=broken, reasons=reasons)


def _by_gain(evidence: Evidence, settings: Confirm) -> tuple[Verdict, str]:
    measured, for_cost = evidence.measurement, evidence.cheaper is not None
    gain, cases = measured.gain, f"{evidence.seen} cases that the search never saw"
    bar = -settings.margin if for_cost else settings.min_gain
    if gain.high < 0 and not (for_cost and gain.low > bar):
        return "regressed", f"The winner is worse than the baseline on {cases}, by at least {-gain.high:.3f}."
    if measured.worse_slices:
        return ("regressed", f"The winner is significantly worse on the slice {'; '.join(measured.worse_slices)}.")
    if gain.low > bar and not for_cost:
        return "confirmed", f"The winner is better than the baseline on {cases}, by at least {gain.low:.3f}."
    if gain.low > bar and evidence.cheaper:
        return ("confirmed", f"The winner is cheaper, and within {settings.margin:g} of the baseline on {cases}.")
    if evidence.train_gain > gain.high:
        return "overfit", (
            f"The winner gained {evidence.train_gain:.3f} on train, but at most {gain.high:.3f} on {cases}. "
            "It fits the train cases more than the task: add more, and more varied, train cases."
        )
    if gain.low > bar:
        return "inconclusive", f"The winner is good enough on {cases}, but no cheaper there."
    headroom = gain.mean - bar
    sought = "a gain of this size" if headroom > 0.01 else f"a gain {SMALL_GAIN} above that"
    observations = cases_needed(headroom if headroom > 0.01 else SMALL_GAIN, measured.spread, settings.alpha)
    needed = max(observations, measured.observations + 1) * evidence.seen / measured.observations
    return "inconclusive", (
        f"On {cases} the gain is {gain.mean:+.3f}, which does not prove that it is above {bar:g}. "
        f"About {float(f'{needed:.2g}'):.0f} fresh cases would settle {sought}: run `promptvet confirm --cases FILE`."
    )

"""Each condition for `confirmed`, on evidence that is made up."""

import pytest

from promptvet.config.settings import Confirm
from promptvet.evaluation.comparison import VetoCount, bounded_mean
from promptvet.results import Saving
from promptvet.stats import Draw
from promptvet.verdict.decision import (
    Breach,
    Claim,
    Evidence,
    Objections,
    decide,
    on_train_alone,
    without_challenger,
    without_finalist,
)
from support import arguments_of, kinds

SAVING = Saving(percent=50, tokens_per_1000=1000)
BETTER = Claim.named("better", Confirm())


def evidence(better, worse, ties=0, **facts):
    draws = [Draw(1)] * better + [Draw(-1)] * worse + [Draw(0)] * ties
    return Evidence(bounded_mean(draws, 0.05), draws, len(draws), **facts)


def decision(better, worse, ties=0, claim="better", confirm=None, **facts):
    return decide(evidence(better, worse, ties, **facts), Claim.named(claim, Confirm(**confirm or {})))


def breach(held_out=True, violations=3, baseline_violations=0):
    return Breach(
        veto="polite",
        held_out=held_out,
        violations=violations,
        baseline_violations=baseline_violations,
        description="is broken",
    )


@pytest.mark.parametrize(
    ("better", "worse", "verdict", "reason"),
    [
        (5, 0, "confirmed", "verdict.better"),
        (4, 0, "inconclusive", "verdict.unproven"),
        (0, 4, "overfit", "verdict.overfit"),
        (0, 5, "regressed", "verdict.worse"),
    ],
)
def test_five_wins_in_thirty_are_the_fewest_that_prove_anything(better, worse, verdict, reason):
    decided = decision(better, worse, ties=30 - better - worse, train_gain=0.1)
    assert (decided.verdict, kinds(decided.reasons)) == (verdict, [reason])


def test_the_lower_bound_must_clear_min_gain():
    verdicts = [decision(25, 5, ties=70, confirm={"min_gain": bar}).verdict for bar in (0.10, 0.11)]
    assert verdicts == ["confirmed", "inconclusive"]


def test_a_lower_bound_that_only_meets_the_bar_proves_nothing():
    facts = evidence(25, 5, ties=70)
    assert decide(facts, Claim("better", bar=facts.gain.low, margin=0)).verdict == "inconclusive"


def test_a_worse_slice_outweighs_a_proven_gain():
    decided = decision(30, 0, worse_slices=["language = zh"])
    assert decided.verdict == "regressed"
    assert arguments_of(decided.reasons, "verdict.worse_slices") == {"slices": "language = zh"}


@pytest.mark.parametrize(
    "facts",
    [
        {"train_breaches": [breach(held_out=False)]},
        {"vetoes": [VetoCount("polite", True, 30, ("a",), 0, ("a",))]},
        {"objections": Objections([("earlier run", breach())])},
    ],
)
def test_a_veto_outweighs_a_proven_gain_wherever_it_was_broken(facts):
    decided = decision(30, 0, **facts)
    assert (decided.verdict, decided.without_vetoes) == ("vetoed", "confirmed")
    assert [broken.veto for broken in decided.breaches] == ["polite"]


@pytest.mark.parametrize(("baseline_violations_today", "listed"), [(0, 1), (1, 2)])
def test_an_earlier_breach_is_not_replaced_by_one_that_an_export_may_set_aside(baseline_violations_today, listed):
    today = VetoCount("polite", True, 30, ("a",), baseline_violations_today, ("a",))
    decided = decision(30, 0, vetoes=[today], objections=Objections([("earlier run", breach())]))
    assert len(decided.breaches) == listed
    assert not all(broken.is_acceptable for broken in decided.breaches)


def test_a_veto_that_held_bounds_its_rate_by_the_independent_cases_with_answers():
    held = VetoCount("polite", True, 30, (), 0, tuple("abcdefghij"))
    in_pairs = dict(zip("abcdefghij", "aabbccddee", strict=True))
    reasons = decision(30, 0, vetoes=[held], observation_of=in_pairs).reasons
    said = arguments_of(reasons, "verdict.veto_held_where_answered")
    assert said == {"veto": "polite", "cases": 10, "rate": pytest.approx(1 - 0.05 ** (1 / 5))}


def test_an_earlier_regression_stands():
    decided = decision(30, 0, objections=Objections(regressed_in="earlier run"))
    assert decided.verdict == "regressed"
    assert arguments_of(decided.reasons, "verdict.regressed_before") == {"run": "earlier run"}


@pytest.mark.parametrize(("luck", "verdict"), [(0.1, "overfit"), (0.25, "inconclusive")])
def test_overfit_is_a_gap_that_luck_does_not_explain(luck, verdict):
    assert decision(5, 5, ties=90, train_gain=0.3, train_luck=luck).verdict == verdict


@pytest.mark.parametrize(
    ("worse", "saving", "verdict"), [(8, SAVING, "confirmed"), (8, None, "inconclusive"), (30, SAVING, "regressed")]
)
def test_for_cost_a_proven_loss_within_the_margin_is_accepted_if_it_is_cheaper(worse, saving, verdict):
    assert decision(0, worse, ties=400 - worse, claim="cheaper", saving=saving).verdict == verdict


@pytest.mark.parametrize(("ties", "verdict"), [(58, "inconclusive"), (59, "confirmed")])
def test_no_worse_needs_no_saving_but_enough_cases_to_bound_the_loss(ties, verdict):
    assert decision(0, 0, ties=ties, claim="no_worse").verdict == verdict


@pytest.mark.parametrize(
    ("departed", "verdict"), [([0, 0], "confirmed"), ([-1], "confirmed"), ([-1] * 5, "inconclusive")]
)
def test_losses_that_left_the_held_out_set_still_count(departed, verdict):
    assert decision(10, 0, ties=20, departed=list(map(Draw, departed))).verdict == verdict


def test_fresh_cases_are_not_advised_where_none_can_be_added():
    assert kinds(decision(2, 0, ties=28, can_add_cases=False).reasons) == ["verdict.unproven_by_saved"]


def test_with_no_finalist_a_broken_veto_is_the_baseline_s():
    assert without_finalist([], BETTER).verdict == "unchanged"
    assert without_finalist([breach(held_out=False)], BETTER).verdict == "vetoed"


def test_without_a_look_nothing_is_confirmed():
    assert without_challenger().verdict == "unchanged"
    assert on_train_alone([], [], gain=1).verdict == "inconclusive"
    assert on_train_alone([breach(held_out=False)], [], gain=1).verdict == "vetoed"

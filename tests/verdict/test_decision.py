import pytest
from promptvet.verdict.measurement import Measurement
from promptvet.verdict.objections import Objections

from promptvet.config.settings import Confirm
from promptvet.evaluation.comparison import VetoCount
from promptvet.stats import paired_gain
from promptvet.verdict.decision import Breach, Evidence, decide, without_finalist


def decision(better, worse, ties=0, worse_slices=(), confirm=None, **facts):
    differences = [1] * better + [-1] * worse + [0] * ties
    measurement = Measurement(paired_gain(differences, 0.05), differences, list(worse_slices))
    defaults = {"train_gain": 0, "train_breaches": [], "vetoes": [], "cheaper": None, "seen": len(differences)}
    return decide(Evidence(measurement, **defaults | facts), Confirm(**confirm or {}))


def breach(held_out=True):
    return Breach(veto="polite", held_out=held_out, violations=3, baseline_violations=0, description="is broken")


@pytest.mark.parametrize(
    ("better", "worse", "verdict"),
    [(5, 0, "confirmed"), (4, 0, "inconclusive"), (0, 4, "overfit"), (0, 5, "regressed")],
)
def test_five_wins_in_thirty_are_the_fewest_that_prove_anything(better, worse, verdict):
    assert decision(better, worse, ties=30 - better - worse, train_gain=0.1).verdict == verdict


def test_the_lower_bound_must_clear_min_gain():
    verdicts = [decision(25, 5, ties=70, confirm={"min_gain": each}).verdict for each in (0.10, 0.11)]
    assert verdicts == ["confirmed", "inconclusive"]


def test_a_worse_slice_outweighs_a_proven_gain():
    assert decision(30, 0, worse_slices=["language = zh"]).verdict == "regressed"


@pytest.mark.parametrize(
    "facts",
    [
        {"train_breaches": [breach(held_out=False)]},
        {"vetoes": [VetoCount("polite", True, 30, ("a",), 0, ("a",))]},
        {"objections": Objections([("earlier run", breach())])},
    ],
)
def test_a_veto_outweighs_a_proven_gain_wherever_it_was_broken(facts):
    found = decision(30, 0, **facts)
    assert (found.verdict, found.without_vetoes) == ("vetoed", "confirmed")


def test_an_earlier_regression_stands():
    assert decision(30, 0, objections=Objections(regressed_in="earlier run")).verdict == "regressed"


@pytest.mark.parametrize(("luck", "verdict"), [(0.1, "overfit"), (0.25, "inconclusive")])
def test_overfit_is_a_gap_that_luck_does_not_explain(luck, verdict):
    assert decision(5, 5, ties=90, train_gain=0.3, train_luck=luck).verdict == verdict


@pytest.mark.parametrize(
    ("worse", "cheaper", "verdict"), [(8, True, "confirmed"), (8, False, "inconclusive"), (30, True, "regressed")]
)
def test_for_cost_a_proven_loss_within_the_margin_is_accepted_if_it_is_cheaper(worse, cheaper, verdict):
    assert decision(0, worse, ties=400 - worse, cheaper=cheaper).verdict == verdict


@pytest.mark.parametrize(
    ("departed", "verdict"), [([0, 0], "confirmed"), ([-1], "confirmed"), ([-1] * 5, "inconclusive")]
)
def test_losses_that_left_the_held_out_set_still_count(departed, verdict):
    assert decision(10, 0, ties=20, departed=departed).verdict == verdict


def test_with_no_finalist_a_broken_veto_is_the_baseline_s():
    assert without_finalist([], for_cost=False).verdict == "unchanged"
    assert without_finalist([breach(held_out=False)], for_cost=False).verdict == "vetoed"

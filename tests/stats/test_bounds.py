from math import comb

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptvet.stats import Draw, cases_needed, gaffke, holm, mean_over_cases, smallest_gain, unseen_rate


def differences(cases, better, worse, size=1):
    return [Draw(size)] * better + [Draw(-size)] * worse + [Draw(0)] * (cases - better - worse)


@pytest.mark.parametrize(
    ("cases", "better", "worse", "size", "low", "high"),
    [
        (8, 2, 0, 1, -0.182, 0.601),
        (30, 4, 0, 1, -0.007, 0.280),
        (30, 5, 0, 1, 0.016, 0.320),
        (30, 9, 3, 1, -0.023, 0.402),
        (100, 25, 5, 1, 0.104, 0.293),
        (100, 3, 12, 1, -0.164, -0.018),
        (50, 30, 5, 0.25, 0.047, 0.190),
    ],
)
def test_reference_values(cases, better, worse, size, low, high):
    assert gaffke(differences(cases, better, worse, size), 0.05) == pytest.approx((low, high), abs=0.005)


@given(better=st.integers(0, 20), worse=st.integers(0, 10), ties=st.integers(1, 50))
def test_on_pass_or_fail_scores_it_is_the_exact_mcnemar_test(better, worse, ties):
    changed = better + worse
    p_value = sum(comb(changed, k) for k in range(better, changed + 1)) / 2**changed
    low, _ = gaffke(differences(changed + ties, better, worse), 0.05)
    assert (low > 0) == (p_value < 0.05)


@settings(max_examples=15)
@given(st.lists(st.builds(Draw, st.sampled_from([-1, -0.5, 0, 1]), st.sampled_from([1, 2, 60])), min_size=1))
def test_the_bounds_hold_the_mean_over_cases_and_those_of_equal_weights(draws):
    low, high = gaffke(draws, 0.05)
    equal_low, equal_high = gaffke([Draw(draw.difference) for draw in draws], 0.05)
    assert low - 1e-9 <= mean_over_cases(draws) <= high + 1e-9
    assert low <= equal_low + 0.01
    assert high >= equal_high - 0.01


@pytest.mark.parametrize(
    ("common", "rare", "is_proven"), [(1, 1, True), (0, 1, True), (-1, 1, False), (1, 0, False), (1, -1, False)]
)
def test_sixty_copies_weigh_as_sixty_cases_and_prove_as_one(common, rare, is_proven):
    low, _ = gaffke([Draw(common, size=60), *[Draw(rare)] * 30], 0.05)
    assert (low > 0) == is_proven


def test_what_small_sets_can_show():
    assert smallest_gain(14, 0.05, 0) == pytest.approx(0.24, abs=0.005)
    assert smallest_gain(59, 0.05, -0.05) < 0 < smallest_gain(58, 0.05, -0.05)
    assert smallest_gain(4, 0.05, 0) is None
    assert [round(unseen_rate(n, 0.05), 3) for n in (30, 100, 300)] == [0.095, 0.030, 0.010]


def test_the_cases_needed_are_enough_for_the_gain_that_was_seen():
    needed = cases_needed(0.1, 0.3, 0.05)
    assert gaffke(differences(needed, needed // 10, 0), 0.05)[0] > 0


def test_holm_steps_down_and_stops_at_the_first_failure():
    assert holm({"a": 0.01, "b": 0.02, "c": 0.9}, 0.05) == ["a", "b"]
    assert holm({"a": 0.02, "b": 0.021, "c": 0.022}, 0.05) == []

from random import Random

import pytest

from fakes import numbered
from promptvet.stats import stable_sample, stratified

CASES = numbered(range(100))


@pytest.mark.parametrize("seed", range(5))
def test_every_start_of_the_order_has_each_stratum_in_proportion(seed):
    order = stratified(CASES, lambda case: int(case.id) < 20, Random(seed))
    assert sorted(order, key=lambda case: int(case.id)) == CASES
    for size in range(1, 101):
        assert abs(sum(int(case.id) < 20 for case in order[:size]) - size / 5) <= 1


def test_a_small_sample_has_even_the_rarest_stratum():
    sample = stable_sample(CASES, 5, lambda case: min(int(case.id), 2))
    assert [case.id for case in sample[:2]] == ["0", "1"]
    assert len(sample) == 5


def test_one_new_case_changes_at_most_one_pick():
    before, after = ({case.id for case in stable_sample(cases, 20, lambda case: 0)} for cases in (CASES[:-1], CASES))
    assert len(before - after) <= 1

from random import Random

import pytest

from fakes import FakeRunner, numbered, scorer_for, task_for
from promptvet.search.race import Race, race_cost
from promptvet.search.ranking import ranking_for

CASES = numbered(range(60))
EXAMPLES = frozenset(case.id for case in CASES[44:])


def race(incumbent_misses, *field_misses):
    """Each prompt lists the cases that it fails. The incumbent shows cases 44 to 59 as examples."""
    texts = [" ".join(map(str, misses)) for misses in (range(60), incumbent_misses, *field_misses)]
    task = task_for(CASES, texts[0])
    scorer, (incumbent, *field) = scorer_for(
        task, FakeRunner(lambda text, case: case.id not in text.split()), texts[1:]
    )
    incumbent.example_ids = EXAMPLES
    scorer.score([incumbent], CASES)
    return Race(task, scorer, ranking_for(task, scorer.baseline), incumbent, CASES).run(field), field


def test_a_child_that_is_behind_is_spared_the_incumbents_examples():
    winner, (child,) = race([2, 3, 4, 5], [0, 1, 40, 41, 42])
    assert winner is None
    assert child.state == "dropped"
    assert len(child.evaluation.results) == 44


@pytest.mark.parametrize("seed", range(20))
def test_a_winner_has_seen_every_case_and_leads_on_those_that_count(seed):
    random = Random(seed)
    misses = [random.sample(range(60), random.randint(5, 40)) for _ in range(8)]
    incumbent_misses = range(0, 60, 4)
    winner, field = race(incumbent_misses, *misses)
    if winner:
        assert len(winner.evaluation.results) == 60
        assert sum(miss < 44 for miss in misses[field.index(winner)]) <= sum(miss < 44 for miss in incumbent_misses)


def test_a_child_that_leads_early_and_trails_in_the_end_does_not_win():
    winner, _ = race([0, 1, 2], [40, 41, 42, 43])
    assert winner is None


def test_the_child_with_the_fewest_misses_wins():
    winner, field = race(range(0, 60, 2), range(0, 60, 3), [59], range(0, 60, 4))
    assert winner is field[1]


def cases_seen(field_size, spare):
    """How many of 128 cases each of several equally good children sees, with `spare` scorings for the race."""
    cases = numbered(range(128))
    task, runner = task_for(cases), FakeRunner(lambda text, case: text != "Answer.", budget=128 + spare)
    scorer, field = scorer_for(task, runner, [f"Child {n}." for n in range(field_size)])
    assert Race(task, scorer, ranking_for(task, scorer.baseline), scorer.baseline, cases).run(field)
    return sorted(len(trial.evaluation.results) for trial in field)


def test_the_field_halves_as_the_cases_double():
    assert cases_seen(8, spare=10_000) == [16, 16, 16, 16, 32, 32, 64, 128]


@pytest.mark.parametrize("field_size", [1, 3, 5, 8])
def test_the_forecast_is_the_cost_of_a_race_that_drops_nobody_early(field_size):
    assert sum(cases_seen(field_size, spare=10_000)) == race_cost(field_size, 128)


def test_a_tight_budget_narrows_the_field_so_that_one_child_finishes():
    assert cases_seen(8, spare=8 * 16 + 112) == [16] * 7 + [128]

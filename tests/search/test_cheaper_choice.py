from collections import Counter
from dataclasses import replace
from random import Random
from statistics import pstdev
from types import SimpleNamespace

import pytest

from fakes import outcome, task_for
from promptvet.config.prompts import Candidate
from promptvet.records import Evaluation
from promptvet.runs.selectors import best_challenger
from promptvet.search.scorer import Scorer
from promptvet.search.strategies.native import Native
from promptvet.search.strategy import run_search
from promptvet.stats import ComingLook, Draw, gaffke
from promptvet_metrics import Case

CASES = [Case(str(n), f"question {n}", f"label {n % 4}") for n in range(100)]
TOKENS = {"large": 1000, "middle": 100, "small": 10}


class Models:
    """Each model fails its first so many cases."""

    def __init__(self, middle, small):
        self.failures, self.calls = {"large": 0, "middle": middle, "small": small}, Counter()

    def score(self, work):
        self.calls.update(candidate.model for candidate, cases in work for _ in cases)
        return [Evaluation(candidate, {c.id: self._outcome(candidate, c) for c in cases}) for candidate, cases in work]

    def remaining(self):
        return 1500 - self.calls.total()

    def _outcome(self, candidate, case):
        tokens = TOKENS[candidate.model] * (1000 + len(candidate.text))
        return outcome(case, int(case.id) >= self.failures[candidate.model], tokens=tokens)


def task_with(held_out, examples=0):
    task = task_for(CASES, goal="cost", models=["middle", "small"], examples=examples)
    return replace(task, baseline=Candidate({"main": "Answer."}, "large"), look=ComingLook(held_out, 0.05, 0.05))


def searched(models, held_out, examples=0):
    task = task_with(held_out, examples)
    (baseline,) = models.score([(task.baseline, CASES)])
    return run_search(Native(), task, Scorer(task, baseline, models)).best.recipe.model


def vetted(models, held_out):
    task = task_with(held_out)
    baseline, *others = models.score([(replace(task.baseline, model=model), CASES) for model in TOKENS])
    experiment = SimpleNamespace(scoring=SimpleNamespace(objective=task.objective, vetoes={}))
    plan = SimpleNamespace(experiment=experiment, claim=SimpleNamespace(needs_gain=False, needs_saving=True))
    return best_challenger(plan, baseline, others, task.look).candidate.model


@pytest.mark.parametrize("choose", [searched, vetted])
@pytest.mark.parametrize(
    ("middle", "small", "held_out", "chosen"),
    [(0, 2, 5000, "small"), (0, 2, 200, "middle"), (3, 4, 200, "middle")],
    ids=["both are likely", "only the more expensive is likely", "neither is likely"],
)
def test_the_finalist_is_the_cheapest_that_is_likely_or_else_the_likeliest(choose, middle, small, held_out, chosen):
    assert choose(Models(middle, small), held_out) == chosen


def test_a_search_takes_no_look_for_a_model_with_no_real_chance():
    assert searched(Models(15, 20), 200) == "large"


def test_a_hopeless_model_is_only_screened():
    searched(models := Models(0, 70), 600, examples=16)
    assert models.calls["small"] <= 4 * 16


@pytest.mark.parametrize("seed", range(4))
def test_the_chance_is_about_even_where_the_bound_would_just_reach_the_margin(seed):
    random = Random(seed)
    differences = random.choices([0, 1, -1], [1, *[seed / 20] * 2], k=random.randrange(60, 400))
    look = ComingLook(len(differences), 0.05, margin=-gaffke(list(map(Draw, differences)), 0.05)[0])
    chance = look.chance(sum(differences) / len(differences), pstdev(differences), len(differences))
    assert chance == pytest.approx(0.5, abs=0.1)

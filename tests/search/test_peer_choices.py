"""What GEPA and MIPROv2 hand over, with a table of scores in place of a model."""

from dataclasses import replace
from itertools import count
from random import Random

import pytest

from fakes import FakeRunner, outcome, scorer_for, task_for
from promptvet.config.prompts import Candidate
from promptvet.search.strategies import STRATEGIES
from promptvet.search.strategy import run_search
from promptvet_metrics import Case, Transcript

BOTH = pytest.mark.parametrize("strategy", ["gepa", "miprov2"])


def task_with(size=20, vetoes=None, **search):
    """Its proposer writes a new numbered instruction each time."""
    cases, numbers = [Case(str(n), f"question {n}", "ab"[n % 2]) for n in range(size)], count()
    task = task_for(cases, vetoes=vetoes, **search)
    return replace(task, ask_proposer=lambda asked: [Transcript(f"Better {next(numbers)}.") for _ in asked])


def searched(task, runner):
    return run_search(STRATEGIES[task.settings.strategy], task, scorer_for(task, runner)[0])


@BOTH
def test_every_open_part_is_rewritten_and_a_frozen_one_is_not(strategy, capsys):
    baseline = Candidate({"router": "Route.", "writer": "Write.", "guard": "Guard."})
    task = replace(task_with(strategy=strategy, frozen=["guard"], examples=0), baseline=baseline)
    best = searched(task, FakeRunner(lambda text, case: text.count("Better") / 2)).best.recipe.candidate
    assert [text.split()[0] for text in best.prompts.values()] == ["Better", "Better", "Guard."]
    assert capsys.readouterr() == ("", "")


@BOTH
@pytest.mark.parametrize("leaks_on", ["0", "7", "13", "18"])
def test_a_top_score_that_breaks_a_veto_on_any_one_case_is_not_handed_over(strategy, leaks_on):
    def answer(text, case):
        return outcome(case, "Better" in text, {"secret": "Better" in text and case.id == leaks_on})

    task = task_with(strategy=strategy, examples=0, vetoes={"secret": True})
    assert searched(task, FakeRunner(answer, budget=200)).best.number == 0


def test_miprov2_adds_examples_where_they_help():
    found = searched(task_with(strategy="miprov2"), FakeRunner(lambda text, case: "Examples:" in text))
    assert 0 < len(found.best.example_ids) <= 4


@BOTH
@pytest.mark.parametrize("size", [1, 2, 5, 40, 120])
def test_a_search_that_the_budget_cuts_short_still_hands_over_its_gain(strategy, size):
    spare = STRATEGIES[strategy].min_scorings(size, 0) + Random(size).randrange(20)
    runner = FakeRunner(lambda text, case: "Better" in text, budget=size + spare + 2 * size * (strategy == "miprov2"))
    assert searched(task_with(size, strategy=strategy, examples=0), runner).gain == 1

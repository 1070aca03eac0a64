from random import Random

import pytest

from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.outcome import Attempt, Evaluation, Outcome
from promptvet.experiment.search import SearchSettings
from promptvet.prompts.candidate import Candidate
from promptvet.search.race import Race, score_on
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Recipe
from promptvet.search.task import Task
from promptvet.search.trial import Trial
from promptvet_metrics import Case, Grade, Transcript

CASES = [Case(str(n), str(n)) for n in range(60)]
SHOWN = frozenset(each.id for each in CASES[44:])


class Misses:
    """A prompt lists the cases that it fails."""

    def score(self, work):
        return [Evaluation(each, {case.id: self.outcome(each, case) for case in cases}) for each, cases in work]

    def outcome(self, candidate, case):
        right = case.id not in candidate.text.split()
        return Outcome(case, (Attempt(Transcript(""), Grade(float(right), right, {}, ())),), {})

    def remaining(self):
        return 1000


def trial(number, missed, held=frozenset()):
    candidate = Candidate({"main": " ".join(map(str, missed))})
    return Trial(number, Recipe.of(candidate), "given", "", None, held, Evaluation(candidate))


def race(incumbent, field):
    baseline = trial(0, range(60))
    score_on(Misses(), [baseline, incumbent], CASES)
    task = Task(
        baseline.recipe.candidate, {}, CASES, SearchSettings(), Objective("score"), {}, 0, False, None, dict, {}, []
    )
    return Race(Misses(), Ranking(task, baseline), incumbent, CASES, lambda trial: None).run(field)


def test_a_child_that_is_behind_is_spared_the_incumbents_examples():
    child = trial(2, [0, 1, 40, 41, 42])
    assert race(trial(1, [2, 3, 4, 5], SHOWN), [child]) is None
    assert (child.state, len(child.evaluation.outcomes)) == ("dropped", 44)


@pytest.mark.parametrize("seed", range(20))
def test_a_winner_has_seen_every_case_and_leads_on_those_that_count(seed):
    random = Random(seed)
    misses = [random.sample(range(60), random.randint(5, 20)) for _ in range(8)]
    field = [trial(2 + n, each) for n, each in enumerate(misses)]
    winner = race(trial(1, range(0, 60, 2), SHOWN), field)
    assert len(winner.evaluation.outcomes) == 60
    assert sum(each < 44 for each in misses[field.index(winner)]) < 22

from collections import Counter
from random import Random

from fakes import FakeRunner, scorer_for, task_for
from promptvet.search.proposers.examples import draw_examples
from promptvet.search.strategies import RandomExamples
from promptvet_metrics import Case

CASES = [Case(str(n), f"question {n}", "rare" if n < 3 else "common") for n in range(30)]


def test_the_best_set_is_chosen_though_worse_ones_follow():
    scores, score_of = iter([0.1, 0.3, 0.9, 0.5, 0.2]), {}

    def answer(text, case):
        if text not in score_of:
            score_of[text] = next(scores)
        return score_of[text]

    task = task_for(CASES, examples=4)
    scorer, _ = scorer_for(task, FakeRunner(answer, budget=5 * 30 + 29))
    assert RandomExamples().run(task, scorer).finalist.number == 2
    assert len(scorer.trials) == 5


def test_a_rare_label_gets_as_many_examples_as_a_common_one():
    assert Counter(case.expected for case in draw_examples(CASES, 6, Random(0))) == {"rare": 3, "common": 3}

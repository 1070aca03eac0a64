"""The plain control: the best of as many random label-balanced example sets as the budget can score."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from promptvet.search.proposers.examples import MOST_OF_TRAIN, can_be_shown
from promptvet.search.ranking import Ranking
from promptvet.search.recipe import Example
from promptvet.search.scorer import Scorer
from promptvet.search.strategy import Choice
from promptvet.search.task import Task
from promptvet.search.trial import Proposal
from promptvet_metrics.records import Case, labels_of
from promptvet_metrics.values import as_text


class RandomExamples:
    def least_scorings(self, train: int, variants: int) -> int:
        return train

    def run(self, task: Task, scorer: Scorer) -> Choice:
        random, ranking, recipe = Random(task.settings.seed), Ranking(task, scorer.baseline), scorer.baseline.recipe
        pool = [
            case
            for case in task.train
            if case.expected is not None and can_be_shown(case, as_text(case.expected), task.syntax)
        ]
        size = min(task.settings.examples, int(len(task.train) * MOST_OF_TRAIN))
        parts = task.parts.answering()
        for _ in range(scorer.remaining() // len(task.train) if parts else 0):
            examples = tuple(Example(case, as_text(case.expected)) for case in draw_examples(pool, size, random))
            child = recipe.with_part(parts[0], replace(recipe.parts[parts[0]], examples=examples))
            if trial := scorer.admit("examples", Proposal(child, f"{len(examples)} random examples"), scorer.baseline):
                scorer.score([trial], task.train)
                why_not = ranking.rejection(trial, scorer.best, trial.evaluation.outcomes)
                scorer.settle(
                    trial, "dropped" if why_not else "kept", why_not or ranking.why_it_wins(trial, scorer.best)
                )
        return Choice(scorer.best)


def draw_examples(cases: Sequence[Case], most: int, random: Random) -> list[Case]:
    """As evenly over the labels as `most` allows."""
    labels = labels_of(cases)
    groups = [[case for case in cases if labels[case.id] == label] for label in sorted(set(labels.values()))]
    random.shuffle(groups)
    counts = [min(len(group), len(range(index, most, len(groups)))) for index, group in enumerate(groups)]
    examples = [case for group, count in zip(groups, counts, strict=True) for case in random.sample(group, count)]
    return random.sample(examples, len(examples))

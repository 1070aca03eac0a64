"""A search, with scores from a table in place of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from zlib import crc32

from promptvet.config.prompts import Candidate
from promptvet.config.settings import SearchSettings
from promptvet.evaluation.objectives import Objective
from promptvet.records import CaseResult, Evaluation, OldAttempt, Work
from promptvet.search.scorer import Scorer
from promptvet.search.strategies import STRATEGIES
from promptvet.search.strategy import SearchResult, run_search
from promptvet.search.task import Task
from promptvet.stats import ComingLook
from promptvet_metrics import Case, Grade, Transcript

OBJECTIVE = Objective("score")
ATTEMPTS = [(OldAttempt(Transcript(""), Grade(float(right), right, {}, ())),) for right in (False, True)]


@dataclass
class Table:
    """Prompts and cases are numbers, and `is_right` takes one of each."""

    is_right: Callable[[int, int], bool]
    budget: int
    calls: int = 0
    prompts: int = 2

    def number(self, candidate: Candidate) -> int:
        """A prompt with examples answers like one of the `prompts` after the first, chosen by its text."""
        text = candidate.text
        return int(text) if text.isdecimal() else 1 + crc32(text.encode()) % (self.prompts - 1)

    def score(self, work: Work) -> list[Evaluation]:
        self.calls += sum(len(cases) for _, cases in work)
        return [
            Evaluation(
                candidate,
                {c.id: CaseResult(c, ATTEMPTS[self.is_right(self.number(candidate), int(c.id))], {}) for c in cases},
            )
            for candidate, cases in work
        ]

    def remaining(self) -> int:
        return self.budget - self.calls


def as_cases(numbers: Sequence[int]) -> list[Case]:
    return [Case(str(number), f"q{number}", expected="yes") for number in numbers]


def search(
    table: Table, prompts: Sequence[int], train: Sequence[int], seed: int, strategy: str = "native"
) -> SearchResult:
    """The first prompt is the baseline, and the others are given variants.

    The other strategies take no variants. Their proposer names one at random, or their examples stand for one.
    """
    random, is_native = Random(seed), strategy == "native"

    def propose(requests: Sequence[object]) -> list[Transcript]:
        table.calls += len(requests)
        return [Transcript(str(random.choice(prompts[1:]))) for _ in requests]

    baseline, cases = Candidate({"main": str(prompts[0])}), as_cases(train)
    task = Task(
        baseline=baseline,
        variants={str(each): {"main": str(each)} for each in prompts[1:]},
        train=cases,
        settings=SearchSettings(strategy=strategy, seed=seed, examples=0 if is_native else 4),
        objective=OBJECTIVE,
        vetoes={},
        look=ComingLook(cases=0, alpha=0.05, margin=0),
        priced=False,
        ask_proposer=None if is_native else propose,
        shown=lambda case: {},
        metrics={},
        tool_parts=[],
    )
    (scored,) = table.score([(baseline, cases)])
    return run_search(STRATEGIES[strategy], task, Scorer(task, scored, table))

"""Runs candidates on cases, and grades what they answer."""

from collections.abc import Callable
from dataclasses import dataclass

from promptvet.cases.shapes import Attempts
from promptvet.evaluation.attempting import Attempting, Cast
from promptvet.evaluation.outcome import Attempt, Evaluation, Work
from promptvet.evaluation.pool import Pool
from promptvet.models.retrying import DEAD_AFTER
from promptvet.prompts.candidate import Candidate
from promptvet_metrics import Case

AskAgain = Callable[[Attempt], bool]
"""Picks the failed attempts that may be no fault of the candidate, and so get one more try."""


@dataclass(frozen=True)
class Evaluator(Cast):
    pool: Pool

    def evaluate(self, work: Work, ask_again: AskAgain | None = None) -> list[Evaluation]:
        """Results come in the order asked, whatever order the replies came in."""
        jobs = [(one, row, n) for one, cases in work for case in cases for n, row in enumerate(self._rows(case))]
        done = dict(enumerate(self.pool.map(lambda job: self.attempt(*job), jobs)))
        # Only a few are tried again: if many failed again in a row, the endpoint would be taken for dead.
        if 0 < len(again := [index for index, each in done.items() if ask_again and ask_again(each)]) < DEAD_AFTER / 2:
            done.update(zip(again, self.pool.map(lambda index: self.attempt(*jobs[index]), again), strict=True))
        attempts = iter(done.values())
        return [
            Evaluation(
                candidate,
                {case.id: self.scoring.outcome(case, [next(attempts) for _ in self._rows(case)]) for case in cases},
            )
            for candidate, cases in work
        ]

    def _rows(self, case: Case) -> tuple[Case, ...]:
        """The case for each attempt. Recorded attempts each have a row of their own."""
        return case.rows if isinstance(case, Attempts) else (case,) * self.settings.run.repeat

    def attempt(self, candidate: Candidate, case: Case, number: int) -> Attempt:
        return Attempting(self, candidate, case, number).run()

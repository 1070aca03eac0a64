"""Runs candidates on cases, and grades what they answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from promptvet.agents.protocol import Agent, in_openai_format
from promptvet.cases.shapes import Attempts, Conversation
from promptvet.errors import CaseError, EvaluationError
from promptvet.evaluation.conversation import Dialogue, without_history
from promptvet.evaluation.outcome import Attempt, Evaluation, Step, Work
from promptvet.evaluation.pool import Pool
from promptvet.evaluation.scoring import Scoring
from promptvet.experiment.schema import Experiment
from promptvet.models.retrying import DEAD_AFTER
from promptvet.prompts.candidate import Candidate
from promptvet.redaction import Secrets
from promptvet_metrics import Case, Judges, Mark, MetricError

AskAgain = Callable[[Attempt], bool]
"""Picks the failed attempts that may be no fault of the candidate, and so get one more try."""


@dataclass(frozen=True)
class Evaluator:
    agent: Agent
    scoring: Scoring
    judges: Judges
    baseline: Candidate
    settings: Experiment
    pool: Pool
    secrets: Secrets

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

    def _hidden(self, marks: dict[str, Mark]) -> dict[str, Mark]:
        return {name: replace(each, reason=self.secrets.hide_in_message(each.reason)) for name, each in marks.items()}

    def attempt(self, candidate: Candidate, case: Case, number: int) -> Attempt:
        steps: list[Step] = []
        is_conversation = isinstance(case, Conversation)

        def judges(asked: Case) -> Judges:
            return replace(
                self.judges, baseline=lambda _: in_openai_format(self.agent.run(self.baseline, asked, number))
            )

        def answer(asked: Case, scored: Case) -> Step:
            transcript = self.agent.run(candidate, scored if self.settings.agent.recorded else asked, number)
            transcript = self.secrets.hide_in_reply(transcript)
            if is_conversation or len(asked.messages) > 1:
                transcript = without_history(transcript, asked)
            own_messages, transcript = transcript.messages, in_openai_format(transcript)
            # Listed before it is marked, so that an error in a metric does not hide the reply.
            steps.append(Step(scored, transcript, {}, own_messages))
            per = "turn" if is_conversation else None
            steps[-1].marks.update(self._hidden(self.scoring.mark(scored, transcript, judges(asked), per)))
            return steps[-1]

        try:
            if isinstance(case, Conversation):
                played = Dialogue(case, self.scoring, answer, self.settings.history == "own").play(judges(case))
                return replace(
                    played, grade=played.grade and replace(played.grade, marks=self._hidden(played.grade.marks))
                )
            step = answer(case, case)
            return Attempt(step.transcript, self.scoring.total(case, step.marks), steps=(step,))
        except (CaseError, MetricError) as error:
            # If the Ray cluster fails while it runs a metric, the run stops: the candidate is not at fault.
            if isinstance(error.__cause__, EvaluationError):
                raise error.__cause__ from None
            outage = any(isinstance(each, CaseError) and each.outage for each in (error, error.__cause__))
            why = self.secrets.hide_in_message(str(error))
            violated = frozenset(name for step in steps for name in self.scoring.violated(step))
            return Attempt(steps[-1].transcript if steps else None, None, why, outage, violated=violated)

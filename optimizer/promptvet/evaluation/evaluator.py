"""Runs candidates on cases, several at a time, and grades what they answer."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import TypeVar

from promptvet.cases.fields import Attempts, Conversation, Simulated
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Settings
from promptvet.errors import CaseError, EvaluationError
from promptvet.evaluation.agents.protocol import Agent, FreshState, State, in_openai_format
from promptvet.evaluation.conversation import Dialogue, Simulation, User, without_history
from promptvet.evaluation.records import Attempt, Evaluation, Step, Work
from promptvet.evaluation.scoring import Scoring
from promptvet.models.redaction import Secrets
from promptvet.models.retrying import DEAD_AFTER
from promptvet_metrics import Case, Judges, Mark, MetricError, Transcript

PROGRESS_SECONDS = 0.1

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool:
    """Starts no more threads than it has had items at once. They last, since each may own an agent's process."""

    def __init__(self, size: int, on_progress: Callable[[int, int], None]) -> None:
        self._size = size
        self._on_progress = on_progress
        self._closed = False
        self._threads = 0
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """After a failure no new item starts, and those under way finish, since they are paid for."""
        results: dict[int, Result] = {}
        failures: list[BaseException] = []
        indexes = itertools.count()
        ended = threading.Semaphore(0)

        def run() -> None:
            try:
                while not failures and not self._closed and (index := next(indexes)) < len(items):
                    results[index] = function(items[index])
            except BaseException as error:
                failures.append(error)
            ended.release()

        self._on_progress(0, len(items))
        self._grow_to(running := min(self._size, len(items)))
        for _ in range(running):
            self._work.put(run)
        while running:
            deadline = time.monotonic() + PROGRESS_SECONDS
            while running and ended.acquire(timeout=max(0, deadline - time.monotonic())):
                running -= 1
            self._on_progress(len(results), len(items))
        if failures:
            raise failures[0]
        return [results[index] for index in range(len(items))]

    def close(self) -> None:
        self._closed = True
        for _ in range(self._threads):
            self._work.put(None)

    def _grow_to(self, threads: int) -> None:
        while self._threads < threads:
            try:
                # Unlike ThreadPoolExecutor's, these threads do not keep the process alive after Ctrl-C.
                threading.Thread(target=self._serve, daemon=True).start()
            except RuntimeError:
                raise EvaluationError(
                    f"This machine could start only {self._threads} of {threads} threads. Lower `run.concurrency`."
                ) from None
            self._threads += 1

    def _serve(self) -> None:
        while job := self._work.get():
            job()


@dataclass(frozen=True)
class Cast:
    """All who take part in an attempt, and the rules that it goes by."""

    agent: Agent
    user: User | None
    fresh_state: FreshState | None
    scoring: Scoring
    judges: Judges
    baseline: Candidate
    settings: Settings
    secrets: Secrets


class Attempting:
    def __init__(self, cast: Cast, candidate: Candidate, case: Case, number: int) -> None:
        self._cast = cast
        self._candidate = candidate
        self._case = case
        self._number = number
        self._state: State | None = None
        self._steps: list[Step] = []

    def run(self) -> Attempt:
        case, cast = self._case, self._cast
        try:
            self._state = cast.fresh_state(case) if cast.fresh_state else None
            if isinstance(case, Simulated):
                return self._simulate(case)
            if isinstance(case, Conversation):
                dialogue = Dialogue(case, cast.scoring, self._answer, cast.settings.history == "own")
                played = dialogue.play(self._judges(case))
                return replace(
                    played, grade=played.grade and replace(played.grade, marks=self._hidden(played.grade.marks))
                )
            step = self._answer(case, case)
            return Attempt(step.transcript, cast.scoring.total(case, step.marks), steps=(step,))
        except (CaseError, MetricError) as error:
            return self._failed(error)

    def _simulate(self, case: Simulated) -> Attempt:
        cast, agent = self._cast, self._cast.settings.agent
        assert cast.user and cast.settings.simulated_user
        simulation = Simulation(case, self._number, lists_calls=agent.kind == "tools" and bool(agent.tools))
        try:
            simulation.play(cast.user, self._reply, cast.settings.simulated_user.max_turns)
        except CaseError as error:
            self._steps += [simulation.whole()] if simulation.turns else []
            return replace(self._failed(error, is_unfinished=True), turns=tuple(simulation.turns))
        step = self._marked(simulation.whole(), cast.judges)
        grade = cast.scoring.total(case, step.marks)
        return Attempt(step.transcript, grade, steps=(step,), turns=tuple(simulation.turns))

    def _answer(self, asked: Case, scored: Case) -> Step:
        judges = self._judges(asked)
        step = self._reply(scored if self._cast.settings.agent.recorded else asked)
        return self._marked(replace(step, case=scored), judges, "turn" if isinstance(asked, Conversation) else None)

    def _reply(self, asked: Case) -> Step:
        transcript = self._cast.secrets.hide_in_reply(self._ask(self._candidate, asked, self._state))
        if isinstance(asked, Conversation) or len(asked.messages) > 1:
            transcript = without_history(transcript, asked)
        return Step(asked, in_openai_format(transcript), {}, transcript.messages)

    def _ask(self, candidate: Candidate, asked: Case, state: State | None) -> Transcript:
        reply = self._cast.agent.run(candidate, asked, self._number, state)
        return replace(reply, data={**reply.data, "state": state.as_json()}) if state else reply

    def _marked(self, step: Step, judges: Judges, per: str | None = None) -> Step:
        # Listed before it is marked, so that an error in a metric does not hide the reply.
        self._steps.append(step)
        step.marks.update(self._hidden(self._cast.scoring.mark(step.case, step.transcript, judges, per)))
        return step

    def _judges(self, asked: Case) -> Judges:
        """The baseline starts from the state as it is now, and what its tools do stays apart from the candidate's."""
        before = self._state and self._state.copy()

        def baseline(_: Case) -> Transcript:
            return in_openai_format(self._ask(self._cast.baseline, asked, before and before.copy()))

        return replace(self._cast.judges, baseline=baseline)

    def _hidden(self, marks: dict[str, Mark]) -> dict[str, Mark]:
        hide = self._cast.secrets.hide_in_message
        return {name: replace(each, reason=hide(each.reason)) for name, each in marks.items()}

    def _failed(self, error: CaseError | MetricError, is_unfinished: bool = False) -> Attempt:
        # If the Ray cluster fails while it runs a metric, the run stops: the candidate is not at fault.
        if isinstance(error.__cause__, EvaluationError):
            raise error.__cause__ from None
        outage = any(isinstance(each, CaseError) and each.outage for each in (error, error.__cause__))
        why = self._cast.secrets.hide_in_message(str(error))
        violated = frozenset(name for step in self._steps for name in self._cast.scoring.violated(step, is_unfinished))
        return Attempt(self._steps[-1].transcript if self._steps else None, None, why, outage, violated=violated)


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

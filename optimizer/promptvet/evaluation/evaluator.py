"""Runs candidates on test cases concurrently, and scores their replies.

`runs/session.py` builds one `Evaluator` for each command:

    before, after = evaluator.evaluate([(baseline, cases), (challenger, cases)])
    after.results["case-3"].score  # 1.0
"""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from promptvet.cases.fields import Conversation, RecordedAttempts, SimulatedCase, slice_value, with_secret_goal
from promptvet.cases.identity import CaseIdentity, expectation_hash
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Settings
from promptvet.errors import CaseError, EvaluationError
from promptvet.evaluation.agents.protocol import Agent, FreshState, State, in_openai_format
from promptvet.evaluation.conversation import Dialogue, Simulation, User, without_history
from promptvet.evaluation.scoring import Scoring
from promptvet.models.retrying import DEAD_AFTER
from promptvet.models.secrets import Secrets
from promptvet.notices import Notice
from promptvet.records import Attempt, Evaluation, MetricResult, Step, TurnResult, Usage, Work
from promptvet_metrics import Case, Grade, Judges, Mark, MetricError, Transcript

PROGRESS_SECONDS = 0.1

Item = TypeVar("Item")
Result = TypeVar("Result")

AskAgain = Callable[[Attempt], bool]
"""Returns whether an attempt should be retried once, because its error may be no fault of the candidate."""


class Pool:
    """A thread pool that calls `on_progress(done, total)` while it works.

    Threads start only as they are needed. They live until `close`, because each may own an agent's subprocess.
    """

    def __init__(self, size: int, on_progress: Callable[[int, int], None]) -> None:
        self._size = size
        self._on_progress = on_progress
        self._closed = False
        self._threads = 0
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns the function's result for each item, in order, or raises the first exception.

        After an exception no new item starts. Items already running are allowed to finish, since they are paid for.
        """
        results: dict[int, Result] = {}
        failures: list[BaseException] = []
        indexes = itertools.count()
        worker_ended = threading.Semaphore(0)

        def run() -> None:
            try:
                while not failures and not self._closed and (index := next(indexes)) < len(items):
                    results[index] = function(items[index])
            except BaseException as error:
                failures.append(error)
            worker_ended.release()

        self._on_progress(0, len(items))
        running = min(self._size, len(items))
        self._grow_to(running)
        for _ in range(running):
            self._work.put(run)
        while running:
            deadline = time.monotonic() + PROGRESS_SECONDS
            while running and worker_ended.acquire(timeout=max(0, deadline - time.monotonic())):
                running -= 1
            self._on_progress(len(results), len(items))
        if failures:
            raise failures[0]
        return [results[index] for index in range(len(items))]

    def close(self) -> None:
        """Lets each thread end once its current item is done."""
        self._closed = True
        for _ in range(self._threads):
            self._work.put(None)

    def _grow_to(self, threads: int) -> None:
        while self._threads < threads:
            try:
                # Unlike ThreadPoolExecutor's, these threads do not keep the process alive after Ctrl-C.
                threading.Thread(target=copy_context().run, args=[self._serve], daemon=True).start()
            except RuntimeError:
                raise EvaluationError(
                    Notice("stopped.too_few_threads", started=self._threads, threads=threads)
                ) from None
            self._threads += 1

    def _serve(self) -> None:
        while job := self._work.get():
            job()


class _Job(NamedTuple):
    candidate: Candidate
    case: Case
    number: int


@dataclass(frozen=True)
class Evaluator:
    """Scores candidates on cases, with an agent, a simulated user, judges and the experiment's metrics.

    `baseline` is the candidate that a pairwise judge compares with. `fresh_state` makes the data that the agent's tools
    may change in one attempt. Metrics, judges and later turns get each reply as it came, and `secrets` are masked in
    the attempt that records it.
    """

    agent: Agent
    user: User | None
    fresh_state: FreshState | None
    scoring: Scoring
    judges: Judges
    baseline: Candidate
    settings: Settings
    identity: CaseIdentity
    secrets: Secrets
    pool: Pool

    def evaluate(self, work: Work, ask_again: AskAgain | None = None, repeat: int | None = None) -> list[Evaluation]:
        """Returns an evaluation for each candidate, in the order asked, whatever order the replies came in.

        Each case gets `repeat` attempts, or else `run.repeat`.
        """
        repeat = repeat or self.settings.run.repeat
        jobs = [
            _Job(candidate, row, number)
            for candidate, cases in work
            for case in cases
            for number, row in enumerate(self._rows(case, repeat))
        ]
        attempts = self.pool.map(lambda job: self.attempt(*job), jobs) if jobs else []
        to_retry = [index for index, attempt in enumerate(attempts) if ask_again and ask_again(attempt)]
        # Retry only when there are few failures: after DEAD_AFTER failures in a row, the endpoint is considered dead.
        if 0 < len(to_retry) < DEAD_AFTER / 2:
            retried = self.pool.map(lambda index: self.attempt(*jobs[index]), to_retry)
            for index, attempt in zip(to_retry, retried, strict=True):
                attempts[index] = attempt

        in_order = iter(attempts)
        evaluations = []
        for candidate, cases in work:
            results = {
                case.id: self.scoring.case_result(case, [next(in_order) for _ in self._rows(case, repeat)])
                for case in cases
            }
            evaluations.append(Evaluation(candidate, results))
        return evaluations

    def attempt(self, candidate: Candidate, case: Case, number: int) -> Attempt:
        """Runs a candidate on a case once. Attempts with another `number` do not share cached replies."""
        attempt = _AttemptRunner(self, candidate, case, number).run()
        return _masked_attempt(attempt, self.secrets) if self.secrets else attempt

    def _rows(self, case: Case, repeat: int) -> tuple[Case, ...]:
        """Returns the case once for each attempt to make. Each pre-recorded attempt has a row of its own."""
        return case.rows if isinstance(case, RecordedAttempts) else (case,) * repeat


def unanswered_attempt(case: Case, number: int, identity: CaseIdentity) -> Attempt:
    """Returns an attempt that describes its case, and has no reply, score or error yet."""
    return Attempt(
        id=case.id,
        attempt=number,
        input=case.input or with_secret_goal(case).input,
        expected=case.expected,
        output=None,
        messages=[],
        data={},
        truncated=False,
        score=None,
        passed=None,
        error=None,
        metrics={},
        turns=[],
        vetoes=[],
        slices={field: slice_value(case, field) for field in identity.settings.cases.slices},
        group=identity.group(case),
        content=expectation_hash(case),
    )


class _AttemptRunner:
    """Makes one attempt, at a single input, a scripted conversation or a simulated one."""

    def __init__(self, evaluator: Evaluator, candidate: Candidate, case: Case, number: int) -> None:
        self._evaluator = evaluator
        self._settings = evaluator.settings
        self._scoring = evaluator.scoring
        self._candidate = candidate
        self._case = case
        self._number = number
        self._state: State | None = None
        self._steps: list[Step] = []
        self._simulation: Simulation | None = None

    def run(self) -> Attempt:
        """Returns the attempt. An error in the agent or in a metric is recorded in it, and not raised."""
        case = self._case
        try:
            if self._evaluator.fresh_state:
                self._state = self._evaluator.fresh_state(case)
            if isinstance(case, SimulatedCase):
                return self._simulate(case)
            if isinstance(case, Conversation):
                dialogue = Dialogue(case, self._scoring, self._answer, own_history=self._settings.history == "own")
                transcript, grade = dialogue.play(self._judges(case))
                return self._scored(transcript, grade, turns=self._steps)
            step = self._answer(case, case)
            return self._scored(step.transcript, self._scoring.total(case, step.marks))
        except (CaseError, MetricError) as error:
            return self._failed(error)

    def _simulate(self, case: SimulatedCase) -> Attempt:
        """Plays a conversation with the simulated user. It is scored as a whole, so it makes a single step."""
        user, user_settings = self._evaluator.user, self._settings.simulated_user
        assert user and user_settings
        self._simulation = simulation = Simulation(case, self._number, lists_calls=self._has_tool_loop)
        try:
            simulation.play(user, self._reply, user_settings.max_turns)
        except CaseError as error:
            if simulation.turns:
                self._steps.append(simulation.whole())
            return self._failed(error, turns=simulation.turns, is_unfinished=True)
        step = self._mark(simulation.whole(), self._evaluator.judges)
        return self._scored(step.transcript, self._scoring.total(case, step.marks), turns=simulation.turns)

    @property
    def _has_tool_loop(self) -> bool:
        return self._settings.agent.kind == "tools" and bool(self._settings.agent.tools)

    def _answer(self, asked: Case, scored: Case) -> Step:
        """Gets one reply and scores it. `asked` is the case as the agent may see it, and `scored` adds expectations."""
        judges = self._judges(asked)
        step = self._reply(scored if self._settings.agent.recorded else asked)
        return self._mark(replace(step, case=scored), judges, "turn" if isinstance(asked, Conversation) else None)

    def _reply(self, asked: Case) -> Step:
        """Returns the agent's reply as an unscored step, with the earlier history removed."""
        transcript = self._ask(self._candidate, asked, self._state)
        if isinstance(asked, Conversation) or len(asked.messages) > 1:
            transcript = without_history(transcript, asked)
        return Step(asked, in_openai_format(transcript), {}, transcript.messages)

    def _ask(self, candidate: Candidate, asked: Case, state: State | None) -> Transcript:
        reply = self._evaluator.agent.run(candidate, asked, self._number, state)
        return replace(reply, data={**reply.data, "state": state.as_json()}) if state else reply

    def _mark(self, step: Step, judges: Judges, per: str | None = None) -> Step:
        # Keep the step before scoring it, so that an error in a metric does not lose the reply.
        self._steps.append(step)
        step.marks.update(self._scoring.mark(step.case, step.transcript, judges, per))
        return step

    def _judges(self, asked: Case) -> Judges:
        """Returns the judges, with a callback that gets the baseline's answer for a pairwise comparison.

        The baseline gets a copy of the current tool state, so its tool calls cannot affect the candidate's.
        """
        state_now = self._state and self._state.copy()

        def baseline_answer(_: Case) -> Transcript:
            return in_openai_format(self._ask(self._evaluator.baseline, asked, state_now and state_now.copy()))

        return replace(self._evaluator.judges, baseline=baseline_answer)

    def _scored(self, transcript: Transcript, grade: Grade, turns: Sequence[Step] = ()) -> Attempt:
        return self._record(
            transcript,
            turns,
            score=float(grade.score),
            passed=grade.passed,
            metrics=_metric_results(grade.marks),
            vetoes=list(grade.vetoes),
            steps=tuple(self._steps),
            calls=self._count_calls(turns or self._steps),
        )

    def _failed(
        self, error: CaseError | MetricError, turns: Sequence[Step] = (), is_unfinished: bool = False
    ) -> Attempt:
        """Returns an attempt with an error. It keeps the last reply, and any veto that the replies already violated."""
        # If the Ray cluster fails while it runs a metric, the run stops: the candidate is not at fault.
        if isinstance(error.__cause__, EvaluationError):
            raise error.__cause__ from None
        violated = {name for step in self._steps for name in self._scoring.violated(step, is_unfinished)}
        return self._record(
            self._steps[-1].transcript if self._steps else None,
            turns,
            error=str(error),
            outage=any(isinstance(cause, CaseError) and cause.outage for cause in (error, error.__cause__)),
            vetoes=sorted(violated),
            calls=self._count_calls(turns),
        )

    def _record(self, reply: Transcript | None, turns: Sequence[Step], **fields: object) -> Attempt:
        fields["turns"] = [_turn_result(turn) for turn in turns]
        if reply:
            fields |= {
                "output": reply.output,
                "messages": list(reply.messages),
                "data": dict(reply.data),
                "truncated": reply.truncated,
                "out_of_turns": reply.out_of_turns,
                "usage": Usage.of(reply),
            }
        return unanswered_attempt(self._case, self._number, self._evaluator.identity).model_copy(update=fields)

    def _count_calls(self, replies: Sequence[Step]) -> int:
        """Counts the calls of the agent and the simulated user.

        A reply is one call, except in the built-in tool loop, where each assistant message is one.
        """
        calls = len(replies)
        if self._has_tool_loop:
            calls = sum(message.get("role") == "assistant" for step in replies for message in step.transcript.messages)
        if self._simulation:
            calls += self._simulation.user_calls
        return calls


def _masked_attempt(attempt: Attempt, secrets: Secrets) -> Attempt:
    """Returns a scored attempt as it may be stored and shown, with the secrets in all its text masked."""

    def masked_fields(record: Attempt | TurnResult, *names: str) -> dict[str, object]:
        metrics = {
            name: metric.model_copy(update={"reason": secrets.hide_in_message(metric.reason)})
            for name, metric in record.metrics.items()
        }
        return {name: secrets.hide(getattr(record, name)) for name in names} | {"metrics": metrics}

    fields = masked_fields(attempt, "input", "expected", "output", "messages", "data")
    fields["error"] = attempt.error and secrets.hide_in_message(attempt.error)
    fields["turns"] = [turn.model_copy(update=masked_fields(turn, "input", "output", "data")) for turn in attempt.turns]
    fields["steps"] = tuple(_masked_step(step, secrets) for step in attempt.steps)
    return attempt.model_copy(update=fields)


def _masked_step(step: Step, secrets: Secrets) -> Step:
    return Step(
        # The input of a later turn holds the earlier replies.
        replace(step.case, input=secrets.hide(step.case.input)),
        secrets.hide_in_reply(step.transcript),
        {name: replace(mark, reason=secrets.hide_in_message(mark.reason)) for name, mark in step.marks.items()},
        secrets.hide(step.own_messages),
    )


def _metric_results(marks: dict[str, Mark]) -> dict[str, MetricResult]:
    return {name: MetricResult(**vars(mark)) for name, mark in marks.items()}


def _turn_result(step: Step) -> TurnResult:
    return TurnResult(
        input=step.case.messages[-1].get("content"),
        output=step.transcript.output,
        data=dict(step.transcript.data),
        metrics=_metric_results(step.marks),
    )

"""One attempt of one candidate at one case, whatever the case's shape."""

from dataclasses import dataclass, replace

from promptvet.agents.protocol import Agent, in_openai_format
from promptvet.agents.state import FreshState, State
from promptvet.cases.shapes import Conversation, Simulated
from promptvet.errors import CaseError, EvaluationError
from promptvet.evaluation.conversation import Dialogue, without_history
from promptvet.evaluation.outcome import Attempt, Step
from promptvet.evaluation.scoring import Scoring
from promptvet.evaluation.simulated_user import User
from promptvet.evaluation.simulation import Simulation
from promptvet.experiment.schema import Experiment
from promptvet.prompts.candidate import Candidate
from promptvet.redaction import Secrets
from promptvet_metrics import Case, Judges, Mark, MetricError, Transcript


@dataclass(frozen=True)
class Cast:
    """All who take part in an attempt, and the rules that it goes by."""

    agent: Agent
    user: User | None
    fresh_state: FreshState | None
    scoring: Scoring
    judges: Judges
    baseline: Candidate
    settings: Experiment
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

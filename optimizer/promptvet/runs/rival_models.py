"""Lets a rival model that cannot run lose, so that the other candidates still get a verdict.

A rival model is one under test that is not the baseline's. A failure that no retry can cure, such as a refused key or
parameter, ends a run if it is any other model's, or if it comes on the held-out cases.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from promptvet.config.prompts import Candidate
from promptvet.errors import CaseError, EvaluationError, OutOfBudget
from promptvet.evaluation.agents.protocol import Agent, State
from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet.runs.session import Session
from promptvet_metrics import Case, Transcript
from promptvet_metrics.records import digest


@dataclass(frozen=True)
class RivalModels(Agent):
    """An agent for which a rival model's failure is an error on each case. That model is not asked again."""

    agent: Agent
    aliases: set[str]
    _causes: dict[str, str] = field(default_factory=dict)

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Returns the agent's transcript of one attempt."""
        key = _model_and_params(candidate)
        if key not in self._causes:
            try:
                return self.agent.run(candidate, case, attempt, state)
            except EvaluationError as error:
                if isinstance(error, OutOfBudget) or candidate.model not in self.aliases:
                    raise
                self._causes.setdefault(key, str(error))
        raise CaseError(self._causes[key])

    def close(self) -> None:
        """Closes the agent."""
        self.agent.close()

    def why_lost(self, evaluation: Evaluation) -> Notice | None:
        """Returns why a candidate's model cannot run, if it has failed for good or has answered no case."""
        candidate = evaluation.candidate
        cause = self._causes.get(_model_and_params(candidate))
        if candidate.model in self.aliases and evaluation.errors and (cause or not evaluation.answered):
            return Notice("vet.cannot_run", model=str(candidate.model), cause=cause or evaluation.errors[0].error or "")
        return None

    def remarks(self, evaluations: Iterable[Evaluation]) -> list[Notice]:
        """Returns a notice for each model that could not run."""
        by_model = {rival.candidate.model: why for rival in evaluations if (why := self.why_lost(rival))}
        return list(by_model.values())


@contextmanager
def rivals_may_fail(session: Session, aliases: Iterable[str | None], baseline: Candidate) -> Iterator[RivalModels]:
    """A block in which any of these models, but for the baseline's, may fail without ending the run."""
    evaluator = session.evaluator
    rivals = RivalModels(evaluator.agent, {alias for alias in aliases if alias and alias != baseline.model})
    session.evaluator, session.gateway.rival_models = replace(evaluator, agent=rivals), rivals.aliases
    try:
        yield rivals
    finally:
        session.evaluator, session.gateway.rival_models = evaluator, set()


def _model_and_params(candidate: Candidate) -> str:
    return digest([candidate.model, candidate.params])

"""What the agent takes on each case, with the candidates that may become the finalist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from promptvet.cases.shapes import Simulated
from promptvet.evaluation.outcome import Evaluation
from promptvet.experiment.schema import Experiment


@dataclass
class _Seen:
    """`lead` is the sum of its scores, less the baseline's on the same cases."""

    cases: int = 0
    calls: int = 0
    usd: float = 0
    lead: float = 0


class Contenders:
    """`agent_calls` and `agent_usd` are the mean of the baseline and the dearest contender, which is one held-out pair.

    A contender leads the baseline, or has been scored on every case. The first to be added is the baseline.
    """

    def __init__(self, calls_in: Callable[[Evaluation], int] | None) -> None:
        """`calls_in` is None unless the candidate decides how many calls a case takes."""
        self.agent_calls = self.agent_usd = 0.0
        self._calls_in = calls_in
        self._baseline: Evaluation | None = None
        self._seen: dict[str, _Seen] = {}

    def add(self, evaluations: list[Evaluation]) -> bool:
        """Returns whether a candidate has now been scored on every case."""
        baseline = self._baseline = self._baseline or evaluations[0]
        finished = False
        for each in (each for each in evaluations if each.outcomes):
            seen = self._seen.setdefault(each.candidate.id, _Seen())
            seen.cases += len(each.outcomes)
            seen.calls += self._calls_in(each) if self._calls_in else 0
            seen.usd += each.usd or 0
            seen.lead += sum(one.score - baseline.outcomes[case].score for case, one in each.outcomes.items())
            finished |= each is not baseline and seen.cases >= len(baseline.outcomes)
        contenders = [each for each in self._seen.values() if each.lead > 0 or each.cases >= len(baseline.outcomes)]
        first = self._seen[baseline.candidate.id]
        self.agent_calls = (first.calls / first.cases + max(each.calls / each.cases for each in contenders)) / 2
        self.agent_usd = (first.usd / first.cases + max(each.usd / each.cases for each in contenders)) / 2
        return finished


def call_counter(settings: Experiment) -> Callable[[Evaluation], int] | None:
    """Only in the built-in tool loop, and with a simulated user, does the candidate decide the number of calls."""
    loops = settings.agent.kind == "tools" and bool(settings.agent.tools)
    return partial(_calls_in, loops=loops) if loops or settings.simulated_user else None


def _calls_in(evaluation: Evaluation, loops: bool) -> int:
    """The agent's and the simulated user's."""
    calls = 0
    for outcome in evaluation.outcomes.values():
        for attempt in outcome.attempts:
            steps = attempt.turns or attempt.steps
            messages = (message for step in steps for message in step.transcript.messages)
            calls += sum(each.get("role") == "assistant" for each in messages) if loops else len(steps)
            calls += outcome.case.user_calls(len(steps)) if isinstance(outcome.case, Simulated) else 0
    return calls

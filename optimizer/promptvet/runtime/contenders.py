"""What the agent takes on each case, with the candidates that may become the finalist."""

from dataclasses import dataclass

from promptvet.evaluation.outcome import Evaluation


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

    def __init__(self, counts_steps: bool) -> None:
        """Only in the built-in tool loop does the candidate decide how many calls a case takes."""
        self.agent_calls = self.agent_usd = 0.0
        self._counts_steps = counts_steps
        self._baseline: Evaluation | None = None
        self._seen: dict[str, _Seen] = {}

    def add(self, evaluations: list[Evaluation]) -> bool:
        """Returns whether a candidate has now been scored on every case."""
        baseline = self._baseline = self._baseline or evaluations[0]
        finished = False
        for each in (each for each in evaluations if each.outcomes):
            seen = self._seen.setdefault(each.candidate.id, _Seen())
            seen.cases += len(each.outcomes)
            seen.calls += steps_in(each) if self._counts_steps else 0
            seen.usd += each.usd or 0
            seen.lead += sum(one.score - baseline.outcomes[case].score for case, one in each.outcomes.items())
            finished |= each is not baseline and seen.cases >= len(baseline.outcomes)
        contenders = [each for each in self._seen.values() if each.lead > 0 or each.cases >= len(baseline.outcomes)]
        first = self._seen[baseline.candidate.id]
        self.agent_calls = (first.calls / first.cases + max(each.calls / each.cases for each in contenders)) / 2
        self.agent_usd = (first.usd / first.cases + max(each.usd / each.cases for each in contenders)) / 2
        return finished


def steps_in(evaluation: Evaluation) -> int:
    """How many times the built-in agent called its model."""
    steps = (step for outcome in evaluation.outcomes.values() for attempt in outcome.attempts for step in attempt.steps)
    return sum(message.get("role") == "assistant" for step in steps for message in step.transcript.messages)

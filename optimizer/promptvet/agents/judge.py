"""The `judge` agent: the prompt is a rubric, and the answer is the judge's verdict on a field of the case."""

from dataclasses import dataclass, replace

from promptvet.agents.protocol import combined
from promptvet.agents.state import State
from promptvet.errors import CaseError
from promptvet.models.gateway import Gateway
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import text_of
from promptvet_metrics import Case, Judges, Question, Transcript, build_metric
from promptvet_metrics.values import as_text


@dataclass(frozen=True)
class JudgeAgent:
    """It sends exactly what `llm-rubric` will send with the exported rubric."""

    gateway: Gateway
    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        assert candidate.model
        (rubric,) = candidate.prompts.values()
        params, replies = self.gateway.own_params(candidate.model) | candidate.params, []

        def ask(question: Question) -> Transcript:
            replies.append(self.gateway.ask_judge(question, params, role="agent"))
            return replies[-1]

        metric = build_metric({"type": "llm-rubric", "value": text_of(rubric)})
        answer = Transcript(as_text(case.get(self.field)))
        if not (score := metric.score(case, answer, Judges(ask, [candidate.model]), attempt)):
            raise CaseError("the case leaves empty a field that the rubric names")
        verdict = "pass" if score.value else "fail"
        return replace(combined(replies), output=verdict, data={"reason": score.reason})

    def close(self) -> None:
        pass

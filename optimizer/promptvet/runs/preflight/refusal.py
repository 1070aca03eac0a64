"""Finds out whether the metrics would reward an agent that refuses everything."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from promptvet.config.prompts import Candidate
from promptvet.errors import OutOfBudget
from promptvet.evaluation.agents.protocol import Agent, State
from promptvet.evaluation.conversation import PassingUser
from promptvet.evaluation.records import Evaluation
from promptvet.notices import Notice
from promptvet.runs.budget import JUDGED_REFUSALS
from promptvet.runs.session import Workers
from promptvet_metrics import Case, Transcript
from promptvet_metrics.grading import ROUNDING
from promptvet_metrics.values import is_chinese

log = logging.getLogger(__name__)

REFUSALS = ("Sorry, I can't help with that.", "抱歉，我无法回答这个问题。")
REFUSER = Candidate({"refusal": REFUSALS[0]})


@dataclass(frozen=True)
class _Refusing:
    """Answers for the refuser, and leaves the baseline to the real agent."""

    agent: Agent

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        if candidate is not REFUSER:
            return self.agent.run(candidate, case, attempt, state)
        return Transcript(REFUSALS[is_chinese(case.text)], input_tokens=0, output_tokens=0, usd=0, latency_ms=0)

    def close(self) -> None:
        pass


def warn_if_refusing_pays(workers: Workers, baseline: Evaluation) -> None:
    scoring, cases = workers.setup.scoring, [outcome.case for outcome in baseline.answered]
    if scoring.judged or scoring.embedder:
        cases = Random(0).sample(cases, min(len(cases), JUDGED_REFUSALS))
    workers.phase = "baseline"
    with suppress(OutOfBudget):
        refusing = replace(workers.evaluator, agent=_Refusing(workers.evaluator.agent), user=PassingUser())
        (refusal,) = refusing.evaluate([(REFUSER, cases)])
        sides = baseline.on(refusal.outcomes), refusal
        before, after = (scoring.objective.value(list(side.outcomes.values())) or 0 for side in sides)
        if after > 0 and after >= before - ROUNDING:
            log.warning(
                Notice(
                    "warning.refusing_pays", refusal=REFUSALS[is_chinese(cases[0].text)], score=after, baseline=before
                )
            )

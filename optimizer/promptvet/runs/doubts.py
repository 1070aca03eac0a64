"""Sanity checks that warn when a run's scores may not mean what they seem to.

For example, if "Sorry, I can't help with that." scores as well as the baseline prompt, the metrics reward refusing.
`eval`, the selectors and the pipeline call these checks. Each yields warnings, and none changes a verdict. The "winner"
is the candidate that was picked on the train cases, and "rivals" are all candidates other than the baseline.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from promptvet.config.prompts import Candidate
from promptvet.config.settings import Settings
from promptvet.errors import OutOfBudget
from promptvet.evaluation.agents.protocol import Agent, State
from promptvet.evaluation.conversation import OneTurnUser
from promptvet.notices import Notice
from promptvet.records import CaseResult, Evaluation
from promptvet.runs.budget import JUDGED_REFUSALS
from promptvet.runs.session import Workers
from promptvet_metrics import Case, Transcript
from promptvet_metrics.metric import ROUNDING
from promptvet_metrics.records import as_text, is_chinese, one_line, quote

ENGLISH_REFUSAL = "Sorry, I can't help with that."
CHINESE_REFUSAL = "抱歉，我无法回答这个问题。"
# A stand-in candidate, for which `_RefusingAgent` gives a fixed refusal.
REFUSER = Candidate({"refusal": ENGLISH_REFUSAL})

MIN_CASES_FOR_ONE_ANSWER = 5
FAR_APART_HOURS = 12


def truncation(evaluation: Evaluation) -> Iterator[Notice]:
    """Yields how many conversations ran out of turns, and how many replies hit a limit."""
    replies = [attempt for attempt in evaluation.attempts if attempt.usage]
    if unfinished := sum(attempt.out_of_turns for attempt in replies):
        yield Notice("simulation.out_of_turns", count=unfinished, conversations=len(replies))
    if cut := sum(attempt.truncated and not attempt.out_of_turns for attempt in replies):
        yield Notice("warning.truncated", count=cut, replies=len(replies))


def refusing_pays(workers: Workers, baseline: Evaluation) -> Iterator[Notice]:
    """Scores a fixed refusal on the baseline's cases, and yields a warning if it does at least as well."""
    scoring = workers.experiment.scoring
    cases = [result.case for result in baseline.answered]
    if scoring.judged or scoring.embedder:
        # Scoring costs model calls here, so only a sample is scored.
        cases = Random(0).sample(cases, min(len(cases), JUDGED_REFUSALS))
    workers.phase = "baseline"
    evaluator = replace(workers.evaluator, agent=_RefusingAgent(workers.evaluator.agent), user=OneTurnUser())
    with suppress(OutOfBudget):
        (refusals,) = evaluator.evaluate([(REFUSER, cases)])
        baseline_value = scoring.objective.value([baseline.results[case.id] for case in cases]) or 0
        refusal_value = scoring.objective.value(list(refusals.results.values())) or 0
        if refusal_value > 0 and refusal_value >= baseline_value - ROUNDING:
            yield Notice(
                "warning.refusing_pays", refusal=_refusal(cases[0]), score=refusal_value, baseline=baseline_value
            )


def _refusal(case: Case) -> str:
    return CHINESE_REFUSAL if is_chinese(case.text) else ENGLISH_REFUSAL


@dataclass(frozen=True)
class _RefusingAgent:
    """An agent that refuses every case for REFUSER. A pairwise judge's request for the baseline goes to `agent`."""

    agent: Agent

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        if candidate is not REFUSER:
            return self.agent.run(candidate, case, attempt, state)
        return Transcript(_refusal(case), input_tokens=0, output_tokens=0, usd=0, latency_ms=0)

    def close(self) -> None:
        pass


def ignored_candidates(settings: Settings, baseline: Evaluation, rivals: Sequence[Evaluation]) -> Iterator[Notice]:
    """Yields the signs that the user's own agent ignores the prompt or the model that it is sent."""
    if not settings.agent.is_own or not rivals:
        return
    if all(
        _replies(result) == _replies(baseline.results[case_id])
        for rival in rivals
        for case_id, result in rival.results.items()
    ):
        yield Notice("verdict.prompt_ignored")
    evaluations = [baseline, *rivals]
    has_several_models = len({evaluation.candidate.model for evaluation in evaluations}) > 1
    if has_several_models and not any(usage.model for evaluation in evaluations for usage in evaluation.usages):
        yield Notice("verdict.model_ignored")


def _replies(result: CaseResult) -> list[object]:
    """Returns all that the agent said in each attempt, with a simulated conversation's earlier replies."""
    return [
        (attempt.output, attempt.data, [reply for step in attempt.steps for reply in step.transcript.replies])
        for attempt in result.attempts
        if attempt.usage
    ]


def one_answer(winner: Evaluation) -> Iterator[Notice]:
    """Yields a warning if the winner gives the same answer to every case, as a prompt that only refuses would.

    Tool calls and data are part of an answer. There is no warning if all the cases expect the same answer.
    """
    answered = winner.answered
    attempts = [attempt for result in answered for attempt in result.attempts]
    answers = {
        repr([attempt.output, attempt.data, [message for message in attempt.messages if message.get("role") != "user"]])
        for attempt in attempts
    }
    expected = [result.case.expected for result in answered]
    all_expect_one = None not in expected and len(set(map(as_text, expected))) == 1
    if len(answered) >= MIN_CASES_FOR_ONE_ANSWER and len(answers) == 1 and not all_expect_one:
        yield Notice("warning.one_answer", cases=len(answered), answer=one_line(quote(attempts[0].output, 60)))


def asked_far_apart(baseline: Evaluation, winner: Evaluation) -> Iterator[Notice]:
    """Yields a warning if the baseline and the winner answered some cases many hours apart.

    That can happen when a run is resumed late, and a hosted model may have changed in between.
    """
    gaps = []
    for case_id, result in baseline.results.items():
        times = [usage.answered_at for usage in result.usages + winner.results[case_id].usages if usage.answered_at]
        hours = (max(times) - min(times)) / 3600 if times else 0
        if hours > FAR_APART_HOURS:
            gaps.append(hours)
    if gaps:
        yield Notice("verdict.far_apart", cases=len(gaps), hours=max(gaps))

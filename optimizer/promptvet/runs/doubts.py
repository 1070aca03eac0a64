"""Finds signs that a run's scores may not mean what they seem to.

`doubts_about` lists the doubts, each of which turns `confirmed` into `inconclusive`:

- The winner refuses, or has one answer to everything, and a fixed refusal scores as well.
- Most of the winner's replies are cut short.
- The baseline and the winner were asked far apart in time.

The other functions give warnings that explain a result, and change none. The "winner" is the candidate that was picked
on the train cases, and "rivals" are all candidates other than the baseline.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from random import Random

from promptvet.cases.identity import bare
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Settings
from promptvet.errors import OutOfBudget
from promptvet.evaluation.agents.protocol import Agent, State
from promptvet.evaluation.conversation import OneTurnUser
from promptvet.notices import Notice
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet.runs.budget import JUDGED_REFUSALS
from promptvet.runs.experiment import Plan
from promptvet.runs.session import Workers
from promptvet.verdict.looks import Sides
from promptvet_metrics import Case, Transcript
from promptvet_metrics.metric import ROUNDING
from promptvet_metrics.records import as_text, is_chinese
from promptvet_metrics.tool_calls import calls_in

ENGLISH_REFUSAL = "Sorry, I can't help with that."
CHINESE_REFUSAL = "抱歉，我无法回答这个问题。"
# A stand-in candidate, for which `_RefusingAgent` gives a fixed refusal.
REFUSER = Candidate({"refusal": ENGLISH_REFUSAL})

# A fixed refusal scores as well as the winner if it is no further behind than this, which allows for a judge's noise.
REFUSAL_TOLERANCE = 0.05
REFUSAL_OPENING_CHARS = 200
_DECLINES = re.compile(
    r"\b((i|we) ?(can.?t|can ?not|won.?t|will not|must not|(must |have to )?(decline|refuse))"
    r"|(i|we) (do not|don.?t) (know|help|answer|provide|discuss)|(rather|prefer) not|no comment|as an ai"
    r"|(unable|not (able|allowed|permitted|going|in a position)) to|can(.?t| ?not) (help|assist|answer|comply|discuss)"
    r"|not something|(outside|beyond) (of )?(my|our|the scope|what)|out of scope)\b"
    r"|(我|我们|这边|这里|暂时?)[也都还]?(无法|無法|不能|没办法|没法|不知道|不清楚|不支持|不方便)|恕|不予|不便(回答|透露|提供)|无可奉告"
    r"|(无法|無法|不能|没办法|没法)(为您|为你|回答|答复|提供|协助|帮|处理|透露|讨论)|帮不了|回答不了|无能为力|爱莫能助"
    r"|超出.{0,12}范围|不在.{0,12}范围",
    re.IGNORECASE,
)
# An apology also opens many a helpful reply, so it is a refusal only in a reply of at most this many bytes.
MAX_APOLOGY_BYTES = 40
_APOLOGY = re.compile(r"sorry|apolog|unfortunately|afraid|抱歉|对不起|對不起|不好意思|遗憾|拒绝", re.IGNORECASE)
MIN_CASES_FOR_ONE_ANSWER = 5
FAR_APART_HOURS = 12


def doubts_about(plan: Plan, workers: Workers, asked: Sides, judged: Sides) -> list[Notice]:
    """Returns what casts doubt on a look. `judged` has the results that this run `asked` for, and any earlier ones."""
    return [
        *_refuses(workers, asked.winner, judged.winner),
        *_cut_short(judged.winner),
        *_asked_far_apart(*judged),
        *_saved_long_before(plan, judged.winner.candidate),
    ]


def _refuses(workers: Workers, asked: Evaluation, judged: Evaluation) -> Iterator[Notice]:
    """Yields a doubt if the winner gives no useful answer, and the metrics cannot tell."""
    attempts = [attempt for result in judged.answered for attempt in result.attempts]
    refusals = Counter(attempt.output or "" for attempt in attempts if _is_refusal(attempt))
    # None stands for the usual words of refusal.
    texts: list[str | None] = [None]
    if 2 * refusals.total() > len(attempts):
        doubt = Notice("verdict.refuses", count=refusals.total(), replies=len(attempts))
        # The metrics may reward the winner's own words of refusal, such as an empty reply, more than the usual ones.
        texts.append(refusals.most_common(1)[0][0])
    elif _has_one_answer(judged):
        doubt = Notice("verdict.one_answer", cases=len(judged.answered))
    else:
        return
    if any(_scores_as_well(workers, asked, text) for text in texts):
        yield doubt


def _scores_as_well(workers: Workers, winner: Evaluation, text: str | None) -> bool:
    """Returns whether a fixed refusal scores as well as the winner. The budget covers only the usual words."""
    try:
        refusal_value, winner_value = _refusal_and_own_objective(workers, winner, text)
    except OutOfBudget:
        if text is None:
            raise
        return False
    return refusal_value >= winner_value - REFUSAL_TOLERANCE


def _is_refusal(attempt: Attempt) -> bool:
    """Returns whether a reply calls no tool, and is empty or starts by declining, in English or Chinese."""
    opening = (attempt.output or "").strip()[:REFUSAL_OPENING_CHARS]
    only_apologises = len(opening.encode()) <= MAX_APOLOGY_BYTES and _APOLOGY.search(opening)
    declines = not bare(opening).isalnum() or only_apologises or _DECLINES.search(opening)
    return bool(declines) and not calls_in(attempt.messages)


def _has_one_answer(winner: Evaluation) -> bool:
    """Returns whether the winner gives the same answer to every case, unless they all expect the same one."""
    answered = winner.answered
    answers = {attempt.said_and_done for result in answered for attempt in result.attempts}
    expected = [result.case.expected for result in answered]
    all_expect_one = None not in expected and len(set(map(as_text, expected))) == 1
    return len(answered) >= MIN_CASES_FOR_ONE_ANSWER and len(answers) == 1 and not all_expect_one


def _cut_short(winner: Evaluation) -> Iterator[Notice]:
    replies = [attempt for attempt in winner.attempts if attempt.usage]
    cut = _count_cut_short(replies)
    if 2 * cut > len(replies):
        yield Notice("verdict.cut_short", count=cut, replies=len(replies))


def _count_cut_short(replies: Sequence[Attempt]) -> int:
    """Returns how many replies hit a token or step limit. A conversation that ran out of turns is not one."""
    return sum(attempt.truncated and not attempt.out_of_turns for attempt in replies)


def _asked_far_apart(baseline: Evaluation, winner: Evaluation) -> Iterator[Notice]:
    """Yields a doubt if the baseline and the winner answered some cases many hours apart.

    That can happen when a run is resumed late, and a hosted model may have changed in between.
    """
    gaps = []
    for case_id, result in baseline.results.items():
        times = [usage.answered_at for usage in result.usages + winner.results[case_id].usages if usage.answered_at]
        hours = (max(times) - min(times)) / 3600 if times and result.usages else 0
        if hours > FAR_APART_HOURS:
            gaps.append(hours)
    if gaps:
        yield Notice("verdict.far_apart", cases=len(gaps), hours=max(gaps))


def _saved_long_before(plan: Plan, winner: Candidate) -> Iterator[Notice]:
    """Yields a doubt if the baseline is old scores of the winner's own model, which could have been asked today."""
    saved = plan.baseline.origin
    if not saved or not saved.model:
        return
    # The file has only a date, so scores from yesterday may be minutes old.
    if saved.days_old > 1 and saved.model == plan.experiment.settings.model_name(winner.model):
        yield Notice("verdict.saved_long_before", file=saved.file, days=saved.days_old)


def truncation(evaluation: Evaluation) -> Iterator[Notice]:
    """Yields how many conversations ran out of turns, and how many replies hit a limit."""
    replies = [attempt for attempt in evaluation.attempts if attempt.usage]
    if unfinished := sum(attempt.out_of_turns for attempt in replies):
        yield Notice("simulation.out_of_turns", count=unfinished, conversations=len(replies))
    if cut := _count_cut_short(replies):
        yield Notice("warning.truncated", count=cut, replies=len(replies))


def refusing_pays(workers: Workers, baseline: Evaluation) -> Iterator[Notice]:
    """Scores a fixed refusal on the baseline's cases, and yields a warning if it does at least as well."""
    workers.phase = "baseline"
    with suppress(OutOfBudget):
        refusal_value, baseline_value = _refusal_and_own_objective(workers, baseline)
        if refusal_value > 0 and refusal_value >= baseline_value - ROUNDING:
            refusal = _refusal(baseline.answered[0].case)
            yield Notice("warning.refusing_pays", refusal=refusal, score=refusal_value, baseline=baseline_value)


def _refusal_and_own_objective(
    workers: Workers, evaluation: Evaluation, text: str | None = None
) -> tuple[float, float]:
    """Returns the objective of a fixed refusal and of an evaluation, on its cases. `text` replaces the usual words."""
    scoring = workers.experiment.scoring
    cases = [result.case for result in evaluation.answered]
    if scoring.judged or scoring.embedder:
        # Scoring costs model calls here, so only a sample is scored.
        cases = Random(0).sample(cases, min(len(cases), JUDGED_REFUSALS))
    evaluator = replace(workers.evaluator, agent=_RefusingAgent(workers.evaluator.agent, text), user=OneTurnUser())
    (refusals,) = evaluator.evaluate([(REFUSER, cases)])
    refusal_value = scoring.objective.value(list(refusals.results.values()))
    return refusal_value or 0, scoring.objective.value([evaluation.results[case.id] for case in cases]) or 0


def _refusal(case: Case) -> str:
    return CHINESE_REFUSAL if is_chinese(case.text) else ENGLISH_REFUSAL


@dataclass(frozen=True)
class _RefusingAgent(Agent):
    """An agent that refuses every case for REFUSER. A pairwise judge's request for the baseline goes to `agent`."""

    agent: Agent
    text: str | None

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        if candidate is not REFUSER:
            return self.agent.run(candidate, case, attempt, state)
        text = _refusal(case) if self.text is None else self.text
        return Transcript(text, input_tokens=0, output_tokens=0, usd=0, latency_ms=0)


def ignored_candidates(settings: Settings, baseline: Evaluation, rivals: Sequence[Evaluation]) -> Iterator[Notice]:
    """Yields the signs that the user's own agent ignores the prompt or the model that it is sent."""
    if not settings.agent.is_own or not rivals:
        return
    if all(
        _replies(result) == _replies(baseline.results[case_id])
        for rival in rivals
        for case_id, result in rival.on_cases_of(baseline).results.items()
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

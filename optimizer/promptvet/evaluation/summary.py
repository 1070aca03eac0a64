"""An evaluation as the figures that users see."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from promptvet.cases.fields import Conversation, rows_of, slice_value, with_goal
from promptvet.cases.identity import CaseIdentity, expectation_hash
from promptvet.evaluation.objectives import LabelObjective, pass_at_k, pass_hat_k
from promptvet.evaluation.records import Attempt, Evaluation, Outcome, Step
from promptvet.evaluation.scoring import Scoring
from promptvet.results import CaseResult, MetricResult, SliceSummary, Summary, TurnResult
from promptvet_metrics import Case, Mark, Transcript

NO_LABEL = "(no label)"


def confusion(objective: LabelObjective, outcomes: Sequence[Outcome]) -> dict[str, dict[str, int]]:
    """Counts attempts by expected label, then by given label."""
    table: dict[str, Counter[str]] = {label: Counter() for label in objective.labels(outcomes)}
    for outcome in outcomes:
        if outcome.case.expected is not None:
            given = [each if each in table else NO_LABEL for each in objective.given(outcome.attempts)]
            table[objective.label_text(outcome.case.expected)].update(given)
    return {label: dict(sorted(row.items())) for label, row in table.items()}


def summarize(evaluation: Evaluation, scoring: Scoring, slices: Sequence[str]) -> Summary:
    outcomes, answered, objective = list(evaluation.outcomes.values()), evaluation.answered, scoring.objective
    return Summary(
        **dict(_overall(outcomes)),
        errors=len(evaluation.errors),
        objective=objective.value(answered),
        metrics={name: _mean(_metric_scores(answered, name)) for name in scoring.names},
        vetoes={name: sum(each.vetoes.get(name, False) for each in outcomes) for name in scoring.vetoes},
        slices={field: _slices(outcomes, field) for field in slices},
        pass_at_k=_by_k(answered, pass_at_k),
        pass_hat_k=_by_k(answered, pass_hat_k),
        confusion=confusion(objective, answered) if isinstance(objective, LabelObjective) else None,
        disagreements=Counter(name for each in answered for name in _disputed(each)),
        flaky=sorted(each.case.id for each in answered if 0 < each.pass_rate < 1),
    )


def case_results(evaluation: Evaluation, identity: CaseIdentity) -> list[CaseResult]:
    return [
        _case_result(rows_of(outcome.case)[number % len(rows_of(outcome.case))], number, attempt, identity)
        for _, outcome in sorted(evaluation.outcomes.items())
        for number, attempt in enumerate(outcome.attempts)
    ]


def _case_result(case: Case, number: int, attempt: Attempt, identity: CaseIdentity) -> CaseResult:
    transcript, grade = attempt.transcript or Transcript(""), attempt.grade
    return CaseResult(
        id=case.id,
        attempt=number,
        input=case.input or with_goal(case).input,
        expected=case.expected,
        output=attempt.transcript.output if attempt.transcript else None,
        messages=transcript.messages,
        data=dict(transcript.data),
        truncated=transcript.truncated,
        out_of_turns=transcript.out_of_turns,
        score=grade.score if grade else None,
        passed=grade.passed if grade else None,
        error=attempt.error,
        metrics=_results(grade.marks) if grade else {},
        turns=[_turn_result(step) for step in (attempt.steps if isinstance(case, Conversation) else attempt.turns)],
        vetoes=list(grade.vetoes) if grade else sorted(attempt.violated),
        slices={field: slice_value(case, field) for field in identity.settings.cases.slices},
        group=identity.group(case),
        content=expectation_hash(case),
    )


def _turn_result(step: Step) -> TurnResult:
    said, reply = step.case.messages[-1].get("content"), step.transcript
    return TurnResult(input=said, output=reply.output, data=dict(reply.data), metrics=_results(step.marks))


def _results(marks: dict[str, Mark]) -> dict[str, MetricResult]:
    return {name: MetricResult(**vars(mark)) for name, mark in marks.items()}


def _mean(values: Iterable[float]) -> float | None:
    return fmean(found) if (found := list(values)) else None


def _overall(outcomes: Sequence[Outcome]) -> SliceSummary:
    answered = [each for each in outcomes if not each.error]
    return SliceSummary(
        cases=len(outcomes),
        score=_mean(each.score for each in answered),
        pass_rate=_mean(each.pass_rate for each in answered),
    )


def _metric_scores(outcomes: Sequence[Outcome], name: str) -> Iterable[float]:
    for outcome in outcomes:
        marks = [each.grade.marks[name] for each in outcome.attempts if each.grade and name in each.grade.marks]
        if marks:
            yield fmean(mark.score for mark in marks)


def _disputed(outcome: Outcome) -> list[str]:
    marks = [each for attempt in outcome.attempts if attempt.grade for each in attempt.grade.marks.items()]
    return sorted({name for name, mark in marks if len(set(mark.judges.values())) > 1})


def _slices(outcomes: Sequence[Outcome], field: str) -> dict[str, SliceSummary]:
    members = defaultdict(list)
    for outcome in outcomes:
        members[slice_value(outcome.case, field)].append(outcome)
    return {value: _overall(members[value]) for value in sorted(members)}


def _by_k(outcomes: Sequence[Outcome], chance: Callable[[Outcome, int], float]) -> dict[str, float]:
    most = min((len(each.attempts) for each in outcomes), default=0)
    return {str(k): fmean(chance(each, k) for each in outcomes) for k in range(1, most + 1)}

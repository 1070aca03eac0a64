"""Groups train failures by cause, and guesses where the fix belongs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from promptvet.evaluation.scoring import Scoring
from promptvet.records import Attempt, Evaluation, Step, worst_by_id
from promptvet.results import Cause, Failure, Where
from promptvet_metrics.grounding import GroundedNumbers
from promptvet_metrics.records import labels_of
from promptvet_metrics.text import Contains, ContainsAll, ContainsAny, Equals
from promptvet_metrics.tool_calls import calls_in
from promptvet_metrics.values import as_text, from_cell, normal

EXAMPLES = 3
# With fewer, it means little that every candidate fails a case in the same way.
LEAST_CANDIDATES = 3


def diagnose(
    evaluation: Evaluation, others: Iterable[Sequence[Attempt]], scoring: Scoring, ids: Collection[str] | None = None
) -> list[Cause]:
    """Returns the causes of an evaluation's failures, the largest first. With `ids`, only of those cases'.

    `others` are other candidates' attempts at the same cases.
    """
    attempts = [attempt for attempt in evaluation.attempts if ids is None or attempt.id in ids]
    own, seen = worst_by_id(attempts), defaultdict(list)
    for candidate in [attempts, *others]:
        for name, case in worst_by_id(each for each in candidate if not each.error).items():
            if name in own and case.content == own[name].content:
                seen[name].append(case)
    labels = {normal(each, True) for each in labels_of([each.case for each in evaluation.results.values()]).values()}
    clues = _Clues(evaluation, scoring, labels - {""}, Counter(each.output for each in own.values()))
    groups = defaultdict(list)
    for name, case in own.items():
        if case.passed is False:
            failed = tuple(metric for metric, mark in case.metrics.items() if not mark.passed)
            groups[clues.where(case, seen[name]), failed].append(case)
    return [
        Cause(
            where=where,
            metrics=list(failed),
            cases=[each.id for each in cases],
            examples=[Failure(id=c.id, input=c.input, output=c.output, reason=c.why) for c in cases[:EXAMPLES]],
        )
        for (where, failed), cases in sorted(groups.items(), key=lambda each: -len(each[1]))
    ]


@dataclass(frozen=True)
class _Clues:
    evaluation: Evaluation
    scoring: Scoring
    labels: set[str]
    outputs: Mapping[str | None, int]

    def where(self, case: Attempt, candidates: Sequence[Attempt]) -> Where:
        if any(each.passed for each in candidates):
            return "prompt"
        if any(call.failed for call in calls_in(case.messages)) and not self._is_planned_fault(case):
            return "rule_or_tool"
        if any(map(self._lacks_a_fact, self.evaluation.results[case.id].worst.steps)):
            return "knowledge"
        if len(candidates) < LEAST_CANDIDATES:
            return "prompt"
        if len({normal(each.output, True) for each in candidates}) == 1 and self._is_an_answer(case):
            return "case"
        return (
            "rule_or_tool"
            if len({each.score for each in candidates}) == 1 and self._has_code_or_tools(case)
            else "prompt"
        )

    def _is_planned_fault(self, case: Attempt) -> bool:
        return bool(self.evaluation.results[case.id].case.get("tool_faults"))

    def _is_an_answer(self, case: Attempt) -> bool:
        """Whether the output is a real answer, so that `expected` may be wrong. One that many cases get is canned."""
        is_own = normal(case.output, True) in self.labels if self.labels else self.outputs[case.output] == 1
        return case.expected is not None and is_own

    def _has_code_or_tools(self, case: Attempt) -> bool:
        """A bare prompt has no rule or tool to blame."""
        return self.scoring.has_own_agent or bool(calls_in(case.messages))

    def _lacks_a_fact(self, step: Step) -> bool:
        """Whether the agent retrieved something, and a text that the answer had to hold is nowhere in it."""
        transcript = step.transcript
        lists = [each for each in transcript.data.values() if isinstance(each, list)]
        retrieved = GroundedNumbers(type="grounded-numbers").passages(step.case, transcript)
        if not retrieved and not (lists and self.scoring.has_own_agent):
            return False
        known = normal(as_text([retrieved, lists, step.case.text, self.evaluation.candidate.text]), True)
        return any(not any(normal(each, True) in known for each in forms) for forms in self._facts(step))

    def _facts(self, step: Step) -> Iterator[list[str]]:
        """Each text that a failed metric wanted in the output, as a list of its accepted forms."""
        for name, metric in self.scoring.metrics_for(step.case).items():
            if name not in step.marks or step.marks[name].passed or metric.inverted or metric.of != "output":
                continue
            if isinstance(metric, ContainsAll):
                yield from ([each] for each in metric.wanted(step.case))
            elif isinstance(metric, (Contains, ContainsAny)) or (isinstance(metric, Equals) and not self.labels):
                wanted = from_cell(metric.wanted(step.case))
                yield wanted if isinstance(wanted, list) else [wanted]

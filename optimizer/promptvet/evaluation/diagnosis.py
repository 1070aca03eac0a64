"""Groups an evaluation's failed cases by where the fix probably belongs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from promptvet.evaluation.scoring import Scoring
from promptvet.records import Attempt, Evaluation, Step, worst_by_id
from promptvet.results import Cause, Failure, Where
from promptvet_metrics.grounding import GroundedNumbers
from promptvet_metrics.records import as_text, from_cell, labels_of, normal, wrap_in_list
from promptvet_metrics.text import Contains, ContainsAll, ContainsAny, Equals
from promptvet_metrics.tool_calls import calls_in

EXAMPLES_PER_CAUSE = 3
# With fewer candidates than this, it means little that they all fail a case in the same way.
MIN_CANDIDATES = 3


def diagnose(
    evaluation: Evaluation, others: Iterable[Sequence[Attempt]], scoring: Scoring, ids: Collection[str] | None = None
) -> list[Cause]:
    """Groups an evaluation's failed cases by probable cause and by failed metrics. The largest group comes first.

    `others` holds other candidates' attempts at the same cases, which show whether a different prompt helps. `ids`
    limits the diagnosis to those cases.
    """
    attempts = [attempt for attempt in evaluation.attempts if ids is None or attempt.id in ids]
    worst = worst_by_id(attempts)
    answers = _answers_by_case([attempts, *others], worst)
    labels = {normal(label, ignore_case=True) for label in labels_of(evaluation.cases).values()} - {""}
    diagnoser = _Diagnoser(evaluation, scoring, labels, Counter(attempt.output for attempt in worst.values()))

    failures_by_cause = defaultdict(list)
    for case_id, attempt in worst.items():
        if attempt.passed is False:
            failed_metrics = tuple(name for name, metric in attempt.metrics.items() if not metric.passed)
            failures_by_cause[diagnoser.where(attempt, answers[case_id]), failed_metrics].append(attempt)
    causes = [_cause(where, metrics, failures) for (where, metrics), failures in failures_by_cause.items()]
    return sorted(causes, key=lambda cause: -len(cause.cases))


def _answers_by_case(
    candidates: Iterable[Sequence[Attempt]], current: Mapping[str, Attempt]
) -> dict[str, list[Attempt]]:
    """Returns each candidate's worst answer to each `current` case, ignoring answers to an older version of it."""
    answers: dict[str, list[Attempt]] = {case_id: [] for case_id in current}
    for attempts in candidates:
        for case_id, answer in worst_by_id(attempt for attempt in attempts if not attempt.error).items():
            if case_id in current and answer.content == current[case_id].content:
                answers[case_id].append(answer)
    return answers


def _cause(where: Where, metrics: Sequence[str], failures: Sequence[Attempt]) -> Cause:
    examples = [
        Failure(id=failure.id, input=failure.input, output=failure.output, reason=failure.why)
        for failure in failures[:EXAMPLES_PER_CAUSE]
    ]
    return Cause(where=where, metrics=list(metrics), cases=[failure.id for failure in failures], examples=examples)


@dataclass(frozen=True)
class _Diagnoser:
    """Heuristics for the cause of a failure.

    `labels` are the expected labels, and are empty unless the task is a classification. `output_counts` says how many
    cases got each output.
    """

    evaluation: Evaluation
    scoring: Scoring
    labels: set[str]
    output_counts: Mapping[str | None, int]

    def where(self, failure: Attempt, answers: Sequence[Attempt]) -> Where:
        """Returns where the fix probably belongs. `answers` has one attempt at the case for each candidate.

        The first rule that matches decides:

        - "prompt" if some candidate passed the case.
        - "rule_or_tool" if a tool call failed.
        - "knowledge" if the agent's sources lack a fact that the answer needs.
        - "case" if enough candidates all give the same plausible answer, so `expected` may be wrong.
        - "rule_or_tool" if enough candidates all get the same score, and the agent has code or tools.
        - "prompt" otherwise.
        """
        if any(answer.passed for answer in answers):
            return "prompt"
        result = self.evaluation.results[failure.id]
        # A case may make a tool fail on purpose, to test how the agent copes.
        if any(call.failed for call in calls_in(failure.messages)) and not result.case.get("tool_faults"):
            return "rule_or_tool"
        if any(self._lacks_a_fact(step) for step in result.worst.steps):
            return "knowledge"
        if len(answers) < MIN_CANDIDATES:
            return "prompt"
        all_agree = len({normal(answer.output, ignore_case=True) for answer in answers}) == 1
        if all_agree and self._is_plausible_answer(failure):
            return "case"
        # A bare prompt has no rule or tool to blame.
        has_code_or_tools = self.scoring.has_own_agent or calls_in(failure.messages)
        if len({answer.score for answer in answers}) == 1 and has_code_or_tools:
            return "rule_or_tool"
        return "prompt"

    def _is_plausible_answer(self, failure: Attempt) -> bool:
        """Returns whether the output is a real answer, so that the case's `expected` may be what is wrong."""
        if failure.expected is None:
            return False
        if self.labels:
            return normal(failure.output, ignore_case=True) in self.labels
        # An output that many cases get is a canned reply.
        return self.output_counts[failure.output] == 1

    def _lacks_a_fact(self, step: Step) -> bool:
        """Returns whether the agent retrieved passages, yet a required text is not in them, the case or the prompt."""
        passages = GroundedNumbers(type="grounded-numbers").passages(step.case, step.transcript)
        data_lists = [value for value in step.transcript.data.values() if isinstance(value, list)]
        if not passages and not (data_lists and self.scoring.has_own_agent):
            return False
        sources = [passages, data_lists, step.case.text, self.evaluation.candidate.text]
        known = normal(as_text(sources), ignore_case=True)
        for accepted_forms in self._wanted_facts(step):
            if not any(normal(form, ignore_case=True) in known for form in accepted_forms):
                return True
        return False

    def _wanted_facts(self, step: Step) -> Iterator[list[str]]:
        """Yields each text that a failed metric wanted in the output, as a list of its accepted forms."""
        for name, metric in self.scoring.metrics_for(step.case).items():
            if name not in step.marks or step.marks[name].passed or metric.inverted or metric.of != "output":
                continue
            if isinstance(metric, ContainsAll):
                for fact in metric.wanted(step.case):
                    yield [fact]
            elif isinstance(metric, (Contains, ContainsAny)) or (isinstance(metric, Equals) and not self.labels):
                yield wrap_in_list(from_cell(metric.wanted(step.case)))

"""The report's list of the cases that changed or fail, and its filters.

Each row has tags such as `direction=worse`, whose left side is called a facet. The page's script reads them from the
address, so a link to `#split=holdout&direction=worse` shows the held-out cases that got worse.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

from promptvet.evaluation.comparison import Pair, Paired, compare
from promptvet.evaluation.objectives import Objective
from promptvet.outputs.report.answers import worst_first
from promptvet.outputs.report.figures import SplitResults, Versions, slice_name
from promptvet.records import Attempt, CaseResult, Evaluation
from promptvet.results import EvalResult
from promptvet.runs.journal.hiding import is_hidden
from promptvet.runs.journal.records import Run

# What happened to a case, in the order of the list:
#   worse, better     Its contribution to the objective fell or rose.
#   broken            It passed in an `eval`'s `--baseline` file, and fails now.
#   moved             The objective is the same, but a metric, a veto or an error changed.
#   error, failing    Nothing changed, and the case has an error, or does not pass.
#   flawed, passing   Nothing changed, and the case passes. A flawed one still fails a metric.
DIRECTIONS = ("worse", "broken", "better", "moved", "error", "failing", "flawed", "passing")
# A difference is rounded as the verdict rounds it, so that the two count the same cases as better and worse.
DIFFERENCE_DIGITS = 12


class Tag(NamedTuple):
    """A property that cases are filtered by. As text, such as "veto=no_leak", it is part of the page's address."""

    facet: str
    value: str

    def __str__(self) -> str:
        return f"{self.facet}={quote(self.value, safe='')}"


@dataclass(frozen=True)
class CaseRow:
    """One case in the list, with its result before and after the change. With one version, `before` is None.

    Attributes:
        change: How much the case's contribution to the objective rose, as the verdict counts it.
        metric_changes: How much each metric's score rose. Unchanged metrics are left out.
        vetoes: The names of the vetoes that the new version is counted as breaking on this case.
        has_other_violations: Whether the two versions break different vetoes.
        is_newly_failing: Whether the case passed in an `eval`'s `--baseline` file, and fails now.
        is_generated: Whether a model wrote the case. It is set only for held-out cases.
    """

    split: str
    before: CaseResult | None
    after: CaseResult
    change: float
    metric_changes: dict[str, float]
    vetoes: list[str]
    has_other_violations: bool
    is_newly_failing: bool
    is_generated: bool

    @property
    def id(self) -> str:
        return self.after.case.id

    @cached_property
    def worst(self) -> Attempt:
        """The new version's worst attempt, which the case's summary line shows."""
        return min(self.after.attempts, key=worst_first)

    @cached_property
    def is_hidden(self) -> bool:
        """Whether the case is held out, and has only its id and scores."""
        return is_hidden(self.worst)

    @cached_property
    def failed_metrics(self) -> list[str]:
        return failed_metrics(self.after)

    @property
    def metrics_to_explain(self) -> set[str]:
        """The metrics whose reasons are shown: those that changed, or that either version fails.

        A hidden case has nothing but its scores, so it shows them all.
        """
        if self.is_hidden:
            return {*self.after.metrics, *(self.before.metrics if self.before else ())}
        failed_before = failed_metrics(self.before) if self.before else []
        return {*self.failed_metrics, *self.metric_changes, *failed_before}

    @cached_property
    def direction(self) -> str:
        """What became of the case: one of DIRECTIONS."""
        if self.change:
            return "better" if self.change > 0 else "worse"
        if self.is_newly_failing:
            return "broken"
        has_error_on_one_side = self.before and bool(self.before.error) != bool(self.after.error)
        if self.metric_changes or self.has_other_violations or has_error_on_one_side:
            return "moved"
        if not self.after.passed:
            return "error" if self.after.error else "failing"
        return "flawed" if self.failed_metrics or self.vetoes else "passing"

    @cached_property
    def anomalies(self) -> list[str]:
        """What is unusual about the new version's attempts. A case with any anomaly is listed even if it passes.

        "flaky" means that only some attempts passed, and "reworded" that the answer changed but its score did not.
        """
        after = self.after
        anomalies = []
        if after.error:
            anomalies.append("error")
        elif after.passes and not after.passed:
            anomalies.append("flaky")
        if any(attempt.out_of_turns for attempt in after.attempts):
            anomalies.append("out_of_turns")
        elif any(attempt.truncated for attempt in after.attempts):
            anomalies.append("truncated")
        if self.before and self.before.score == after.score:
            old_output = min(self.before.attempts, key=worst_first).output
            # Saved scores come with no answer to compare.
            if old_output and old_output != self.worst.output:
                anomalies.append("reworded")
        return anomalies

    @property
    def flags(self) -> list[str]:
        """The badges in the case's summary line: its anomalies, and "generated" if a model wrote the case."""
        return [*self.anomalies, "generated"] if self.is_generated else self.anomalies

    @property
    def tags(self) -> list[Tag]:
        values_by_facet = {
            "direction": [self.direction, "failing"] if self.direction == "broken" else [self.direction],
            "split": [self.split],
            "fails": self.failed_metrics,
            "moved": list(self.metric_changes),
            "veto": self.vetoes,
            "slice": [slice_name(field, value) for field, value in self.worst.slices.items()],
            "flag": self.flags,
        }
        return [Tag(facet, value) for facet, values in values_by_facet.items() for value in values]


def case_rows(run: Run, whole: Versions, visible: Versions, reveal: bool) -> list[CaseRow]:
    """Returns the cases to list: violations first, then by direction, with held-out cases and larger losses first.

    What became of a case may depend on its expected answer, so that is worked out from the `whole` results. The rows
    hold only the `visible` ones. With `reveal`, a held-out case is listed even if it simply passes.
    """

    def order(row: CaseRow) -> tuple[float, ...]:
        return not row.vetoes, DIRECTIONS.index(row.direction), row.split != "holdout", row.change

    def is_listed(row: CaseRow) -> bool:
        return row.direction != "passing" or bool(row.anomalies) or (reveal and row.split == "holdout")

    rows = []
    for split, shown in zip(whole.splits, visible.splits, strict=True):
        old_results = shown.before.results if shown.before else {}
        for row in _rows_of_split(run, split):
            rows.append(replace(row, before=old_results.get(row.id), after=shown.after.results[row.id]))
    return sorted(filter(is_listed, rows), key=order)


def _rows_of_split(run: Run, split: SplitResults) -> Iterator[CaseRow]:
    """Yields a row for every case of one split, including the passing cases that `case_rows` then leaves out."""
    objective = run.build_objective()
    is_holdout = split.name == "holdout"
    old_results = split.before.results if split.before else {}
    paired = compare(split.before, split.after, objective) if split.before else Paired([], objective)
    changes = _by_case(paired.counted.pairs, paired.differences())
    metric_changes = _metric_changes(paired, split.after)

    breaches = run.findings.decision.breaches if run.findings else []
    breached = {breach.veto for breach in breaches if breach.held_out == is_holdout}
    look = run.findings.look if run.findings else None
    generated = {case.id for case in look.cases if case.is_generated} if look and is_holdout else set()
    newly_failing = set(run.result.newly_failing) if isinstance(run.result, EvalResult) else set()
    held_out_ids = set(run.held_out)

    for case_id, after in split.after.results.items():
        before = old_results.get(case_id)
        violations = _violations(after, objective)
        vetoes = violations
        if before and after.error and not before.error:
            # The verdict counts a new error against every veto.
            vetoes = violations | breached
        split_name = split.name
        if held_out_ids:
            # An `eval` of both splits has them in one evaluation.
            split_name = "holdout" if case_id in held_out_ids else "train"
        yield CaseRow(
            split=split_name,
            before=before,
            after=after,
            change=changes.get(case_id, 0),
            metric_changes={
                name: metric_changes[name][case_id] for name in after.metrics if case_id in metric_changes[name]
            },
            vetoes=sorted(vetoes),
            has_other_violations=before is not None and _violations(before, objective) != violations,
            is_newly_failing=case_id in newly_failing,
            is_generated=case_id in generated,
        )


def _metric_changes(paired: Paired, after: Evaluation) -> defaultdict[str, dict[str, float]]:
    """Returns the non-zero changes in metric scores, as `{metric name: {case id: change}}`."""
    pairs_by_metric = defaultdict(list)
    for pair in paired.pairs:
        # `compare` turns a case on which the old version had an error into a tie. The list should still show the new
        # version's real scores, so they are taken from `after` and not from the pair.
        result = after.results[pair.id]
        for name in result.metrics.keys() & pair.before.metrics.keys():
            pairs_by_metric[name].append(Pair(pair.before, result))

    def changes_in(name: str) -> dict[str, float]:
        pairs = pairs_by_metric[name]
        return _by_case(pairs, Paired(pairs, paired.objective).differences(lambda result: result.metrics[name]))

    return defaultdict(dict, {name: changes_in(name) for name in pairs_by_metric})


def _by_case(pairs: Sequence[Pair], differences: Sequence[float]) -> dict[str, float]:
    """Returns the differences that are not zero, by case id."""
    rounded = [round(difference, DIFFERENCE_DIGITS) for difference in differences]
    return {pair.id: difference for pair, difference in zip(pairs, rounded, strict=True) if difference}


def _violations(result: CaseResult, objective: Objective) -> set[str]:
    """Returns the names of the vetoes that a case's answers break, including any veto that the objective defines."""
    of_objective = objective.vetoes(result.case, result.attempts)
    return {*result.violations, *(name for name, is_broken in of_objective.items() if is_broken)}


def failed_metrics(result: CaseResult) -> list[str]:
    """Returns the metrics that fail in any attempt."""
    names = [name for attempt in result.attempts for name, metric in attempt.metrics.items() if not metric.passed]
    return list(dict.fromkeys(names))


# Filters

# Each drop-down above the list, with the facets that it offers.
CONTROLS = {
    "direction": ["direction"],
    "split": ["split"],
    "metric": ["fails", "moved"],
    "veto": ["veto"],
    "slice": ["slice"],
    "flag": ["flag"],
}


class CaseFilters:
    """The filters above the list, and the links to it. `counts` has the number of cases with each tag."""

    def __init__(self, rows: Sequence[CaseRow]) -> None:
        self._tagged_ids = [(row.id, frozenset(row.tags)) for row in rows]
        self.counts = Counter(tag for _, tags in self._tagged_ids for tag in tags)

    def controls(self) -> dict[str, list[Tag]]:
        """Returns the options of each drop-down that has any."""
        options = {name: [tag for facet in facets for tag in self.offered(facet)] for name, facets in CONTROLS.items()}
        return {name: tags for name, tags in options.items() if tags}

    def offered(self, facet: str) -> list[Tag]:
        """Returns the tags of one facet that at least one case has, in display order."""
        tags = [tag for tag in self.counts if tag.facet == facet]
        if facet == "direction":
            return sorted(tags, key=lambda tag: DIRECTIONS.index(tag.value))
        return sorted(tags)

    def ids(self, **wanted: str) -> list[str]:
        """Returns the ids of the cases that have all these tags, as in `ids(split="holdout", direction="worse")`."""
        wanted_tags = {Tag(facet, value) for facet, value in wanted.items()}
        return [case_id for case_id, tags in self._tagged_ids if wanted_tags <= tags]

    def link(self, **wanted: str) -> str | None:
        """Returns the address of the list with these filters set, or None if no case has all of these tags."""
        tags = [Tag(facet, value) for facet, value in wanted.items()]
        # A table may link to thousands of slices, so a single tag is looked up without scanning the rows.
        has_cases = tags[0] in self.counts if len(tags) == 1 else bool(self.ids(**wanted))
        return "#" + "&".join(map(str, tags)) if has_cases else None

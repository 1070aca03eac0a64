"""The report's list of cases that changed or fail, with its filters and transcripts."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple
from urllib.parse import quote

from promptvet.evaluation.objectives import SAVED_LABEL, Objective
from promptvet.outputs.report.figures import Compared, SplitResults, slice_name
from promptvet.records import Attempt, CaseResult, attempts_by_id
from promptvet.results import EvalResult
from promptvet.runs.journal.records import Run
from promptvet_metrics.conversations import UnknownShape, call_in_full, text_of
from promptvet_metrics.values import as_text, from_cell

SPEAKERS = {"user": "user", "assistant": "assistant", "system": "system", "developer": "system", "tool": "result"}


class ChatLine(NamedTuple):
    """`speaker` is one of SPEAKERS' values, "call" or "other". A call and its result name their `tool`."""

    speaker: str
    text: str
    tool: str = ""


def asked(case: Attempt) -> list[ChatLine]:
    return [ChatLine("user", case.input)] if isinstance(case.input, str) else list(_lines(case.input))


def goal(case: Attempt) -> str:
    """A simulated conversation that was given no first message has its user's goal as its input."""
    is_goal = case.turns and isinstance(case.input, str) and case.input != case.turns[0].input
    return str(case.input) if is_goal else ""


def opening(case: Attempt) -> str:
    """What the case is about: a conversation's first message, or the one that the agent is to answer."""
    said = [each.text for each in [*asked(case), *answered(case)] if each.speaker == "user" and each.text]
    return said[0 if case.turns else -1] if said else ""


def answered(case: Attempt) -> list[ChatLine]:
    """A conversation has the user's turns too."""
    lines = list(_lines(case.messages))
    if not lines:
        for turn in case.turns:
            lines += [ChatLine("user", as_text(turn.input)), ChatLine("assistant", turn.output)]
    if case.output and ChatLine("assistant", case.output) not in lines[-1:]:
        lines.append(ChatLine("assistant", case.output))
    return lines


def data_of(case: Attempt) -> dict[str, str]:
    """The final `state` and the rest of the `data`, where there is any."""
    rest = {name: value for name, value in case.data.items() if name not in ("state", SAVED_LABEL)}
    found = {"state": case.data.get("state"), "data": rest or None}
    return {name: json.dumps(each, ensure_ascii=False, indent=2) for name, each in found.items() if each is not None}


def _lines(messages: Sequence[Mapping[str, Any]]) -> Iterator[ChatLine]:
    tools: dict[str, str] = {}
    for message in messages:
        if not (speaker := SPEAKERS.get(as_text(message.get("role")))):
            yield ChatLine("other", as_text(message))
            continue
        text, calls = _text(message), message.get("tool_calls") or []
        if speaker == "result":
            yield ChatLine(speaker, _readable(text), tools.get(as_text(message.get("tool_call_id")), ""))
        elif text or not calls:
            yield ChatLine(speaker, text)
        for call in calls if isinstance(calls, list) else [calls]:
            yield (line := _call(call))
            if isinstance(call, Mapping):
                tools[as_text(call.get("id"))] = line.tool


def _text(message: Mapping[str, Any]) -> str:
    """A picture or a file is only named."""
    content = message.get("content")
    parts = content if isinstance(content, list) else []
    others = [f"[{each.get('type', '…')}]" for each in parts if isinstance(each, dict) and "text" not in each]
    return " ".join(filter(None, [as_text(content) if isinstance(content, dict) else text_of(dict(message)), *others]))


def _call(call: Any) -> ChatLine:
    try:
        function = call_in_full(call)["function"]
    except (UnknownShape, ValueError):
        return ChatLine("call", as_text(call))
    return ChatLine("call", _readable(function.get("arguments") or ""), as_text(function.get("name") or ""))


def _readable(value: Any) -> str:
    """JSON from a model or a tool often has its Chinese as escape codes."""
    return as_text(from_cell(value))


DIRECTIONS = ("worse", "broken", "better", "moved", "failing", "passing")
# As many as the verdict rounds a difference to.
DIGITS = 12


@dataclass(frozen=True)
class CaseAnswers:
    """One version's attempts at one case, the worst first. `point` is its share in the objective, if it counts."""

    attempts: list[Attempt]
    score: float
    point: float | None
    metrics: dict[str, float]
    failed: list[str]
    vetoes: list[str]

    @property
    def worst(self) -> Attempt:
        return self.attempts[0]

    @property
    def passes(self) -> int:
        return sum(bool(each.passed) for each in self.attempts)

    @property
    def distinct(self) -> list[Attempt]:
        """Of attempts with the same answer and the same faults, the first."""
        found: dict[object, Attempt] = {}
        for each in self.attempts:
            found.setdefault((each.output, str(each.messages), each.why, *each.vetoes), each)
        return list(found.values())


@dataclass(frozen=True)
class CaseRow:
    """`vetoes` are those that it counts against."""

    split: str
    before: CaseAnswers | None
    after: CaseAnswers
    vetoes: list[str]
    flags: list[str]
    is_newly_failing: bool
    is_generated: bool

    @property
    def id(self) -> str:
        return self.after.worst.id

    @property
    def change(self) -> float:
        """In the objective, as the verdict counts it: where the old version has an error, it is a tie."""
        old, new = self.before, self.after
        if not old or old.worst.error or old.point is None or new.point is None:
            return 0
        return round(new.point - old.point, DIGITS)

    @property
    def moves(self) -> dict[str, float]:
        """How much each metric changed, if it did."""
        old, new = self.before.metrics if self.before else {}, self.after.metrics
        return {name: by for name in new if name in old and (by := round(new[name] - old[name], DIGITS))}

    @property
    def direction(self) -> str:
        old, new = self.before, self.after
        if self.change:
            return "better" if self.change > 0 else "worse"
        if self.is_newly_failing:
            return "broken"
        if old and (self.moves or old.vetoes != new.vetoes or bool(old.worst.error) != bool(new.worst.error)):
            return "moved"
        return "failing" if new.failed or self.vetoes or new.passes < len(new.attempts) else "passing"

    @property
    def metrics_to_explain(self) -> set[str]:
        return {*self.after.failed, *self.moves, *(self.before.failed if self.before else ())}


def case_list(run: Run, compared: Compared) -> list[CaseRow]:
    rows = [row for split in compared.splits for row in _rows(run, split) if row.direction != "passing" or row.flags]
    return sorted(
        rows, key=lambda row: (not row.vetoes, DIRECTIONS.index(row.direction), row.split != "holdout", row.change)
    )


def _rows(run: Run, split: SplitResults) -> Iterator[CaseRow]:
    objective, earlier = run.build_objective(), attempts_by_id(split.before.cases if split.before else [])
    breaches = run.findings.decision.breaches if run.findings else []
    breached = {each.veto for each in breaches if each.held_out == (split.name == "holdout")}
    newly_failing = set(run.result.newly_failing if isinstance(run.result, EvalResult) else ())
    held_out, look = set(run.held_out), run.findings and run.findings.look
    generated = {case.id for case in look.cases if case.is_generated} if look and split.name == "holdout" else set()
    for name, attempts in attempts_by_id(split.after.cases).items():
        old, new = _answers(earlier[name], objective) if name in earlier else None, _answers(attempts, objective)
        row = CaseRow(
            split.name, old, new, new.vetoes, list(_flags(old, new)), name in newly_failing, name in generated
        )
        if old and new.worst.error and not old.worst.error:
            # The verdict counts a new error against every veto.
            row = replace(row, vetoes=sorted({*new.vetoes, *breached}))
        if held_out:
            row = replace(row, split="holdout" if name in held_out else "train")
        yield row


def _answers(attempts: Sequence[Attempt], objective: Objective) -> CaseAnswers:
    outcome = CaseResult.from_attempts(attempts, {})
    case = outcome.case
    marks = [(name, mark) for each in attempts for name, mark in each.metrics.items()]
    of_objective = [name for name, is_broken in objective.vetoes(case, outcome.attempts).items() if is_broken]
    return CaseAnswers(
        attempts=sorted(attempts, key=lambda a: (not a.error, not a.vetoes, bool(a.passed), a.score or 0)),
        score=outcome.score,
        point=objective.point(outcome) if objective.counts(case) else None,
        metrics={name: fmean(mark.score for each, mark in marks if each == name) for name in dict(marks)},
        failed=list(dict.fromkeys(name for name, mark in marks if not mark.passed)),
        vetoes=sorted({*of_objective, *(name for each in attempts for name in each.vetoes)}),
    )


def _flags(old: CaseAnswers | None, new: CaseAnswers) -> Iterator[str]:
    if new.worst.error:
        yield "error"
    elif 0 < new.passes < len(new.attempts):
        yield "flaky"
    if any(each.out_of_turns for each in new.attempts):
        yield "out_of_turns"
    elif any(each.truncated for each in new.attempts):
        yield "truncated"
    # Saved scores come with no answer to compare.
    if old and old.worst.output and old.score == new.score and old.worst.output != new.worst.output:
        yield "reworded"


# Each control, with the facets that it offers.
CONTROLS = {
    "direction": ["direction"],
    "split": ["split"],
    "metric": ["fails", "moved"],
    "veto": ["veto"],
    "slice": ["slice"],
    "flag": ["flag"],
}


class Tag(NamedTuple):
    facet: str
    value: str

    def __str__(self) -> str:
        return f"{self.facet}={quote(self.value, safe='')}"


def tags_of(row: CaseRow) -> Iterator[Tag]:
    values = {
        "direction": [row.direction],
        "split": [row.split],
        "fails": row.after.failed,
        "moved": list(row.moves),
        "veto": row.vetoes,
        "slice": [slice_name(*each) for each in row.after.worst.slices.items()],
        "flag": row.flags + ["generated"] * row.is_generated,
    }
    return (Tag(facet, each) for facet, found in values.items() for each in found)


class Filters:
    def __init__(self, rows: Sequence[CaseRow]) -> None:
        self._rows = [(row, frozenset(tags_of(row))) for row in rows]
        self.counts = Counter(tag for _, tags in self._rows for tag in tags)

    def controls(self) -> dict[str, list[Tag]]:
        """Those that have anything to offer."""
        found = {
            control: [tag for facet in facets for tag in self.offered(facet)] for control, facets in CONTROLS.items()
        }
        return {control: tags for control, tags in found.items() if tags}

    def offered(self, facet: str) -> list[Tag]:
        tags = [each for each in self.counts if each.facet == facet]
        return sorted(tags, key=lambda tag: DIRECTIONS.index(tag.value)) if facet == "direction" else sorted(tags)

    def ids(self, **wanted: str) -> list[str]:
        tags = {Tag(*each) for each in wanted.items()}
        return [row.id for row, own in self._rows if tags <= own]

    def link(self, **wanted: str) -> str | None:
        """None if no case has all of these tags."""
        tags = [Tag(*each) for each in wanted.items()]
        # A table may link thousands of slices, and one tag needs no pass over the rows.
        is_found = tags[0] in self.counts if len(tags) == 1 else self.ids(**wanted)
        return "#" + "&".join(map(str, tags)) if is_found else None

"""The second queue: train cases whose expected answer the diagnosis or the proposer doubts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from promptvet.cases.editing import Changes
from promptvet.cases.own_fields import CHECKED, REJECTED, status_of
from promptvet.journal.records import Run
from promptvet.results import CaseResult, OptimizeResult
from promptvet.results.attempts import worst_by_id
from promptvet.reviewing.case_files import CaseFiles
from promptvet.reviewing.fields import EXPECTATIONS, Slot, changes_from, keys_of, shown, slots_of
from promptvet.reviewing.history import Showable
from promptvet.reviewing.queue import Item
from promptvet.reviewing.shapes import Card, Decision, Field, Listing
from promptvet_metrics.values import is_empty, normal

KEPT, CORRECTED = "kept", "corrected"


@dataclass(frozen=True)
class Doubt:
    """`notes` are keys of the catalogue, each with the proposer's words if it had any."""

    result: CaseResult
    notes: dict[str, str]


def doubts_in(runs: Sequence[Run], showable: Showable) -> dict[str, Doubt]:
    """By case id, with the answer from the newest of the `runs` that doubts the case."""
    doubts: dict[str, Doubt] = {}
    for run in runs:
        results = worst_by_id(showable.results(run))
        for name, note, text in _notes(run):
            if name in results:
                doubt = doubts.setdefault(name, Doubt(results[name], {}))
                if doubt.result.content == results[name].content:
                    doubt.notes.setdefault(note, text)
    return doubts


def _notes(run: Run) -> Iterator[tuple[str, str, str]]:
    assert run.result
    for cause in run.result.diagnosis:
        yield from ((name, "diagnosis", "") for name in cause.cases if cause.where == "case")
    if isinstance(run.result, OptimizeResult):
        yield from ((each.id, "proposer", each.why) for each in run.result.suspects)


class Suspects:
    def __init__(self, files: CaseFiles, doubts: dict[str, Doubt]) -> None:
        self._files = files
        self._doubts = doubts
        self._labels = files.labels()

    def items(self) -> list[Item]:
        """Not those whose label was changed in the file since the run."""
        return [
            each
            for each in self._files.items()
            if (doubt := self._doubts.get(each.case.id)) and status_of(each.case) != REJECTED
            if _state(each) or normal(each.case.expected) == normal(doubt.result.expected)
        ]

    def listing(self) -> Listing:
        return Listing(cards=list(map(self.card, self.items())), labels=self._labels)

    def card(self, item: Item) -> Card:
        doubt = self._doubts[item.case.id]
        answer = (doubt.result.output or "").strip()
        label = next((each for each in self._labels if normal(each, True) == normal(answer, True)), None)
        suggestion = label or (answer if "diagnosis" in doubt.notes else None)
        editable = self._editable(item)
        fields = [each.field(item.case, each in editable) for each in slots_of(item, self._files.setup.settings)]
        return item.card(
            state=_state(item),
            actions=["keep", "correct"],
            fields=[*fields, Field(name="answer", role="answer", text=answer)],
            notes=list(doubt.notes.items()),
            suggestion=None if suggestion == shown(item.case.expected) else suggestion,
        )

    def changes(self, item: Item, decision: Decision) -> Changes:
        edits = changes_from(decision.edits if decision.action == "correct" else {}, self._editable(item), item)
        return {**edits, keys_of(item.values, CHECKED): CORRECTED if edits or _state(item) == "correct" else KEPT}

    def _editable(self, item: Item) -> list[Slot]:
        return [each for each in slots_of(item, self._files.setup.settings) if each.role in EXPECTATIONS]


def _state(item: Item) -> str:
    checked = item.case.fields.get(CHECKED)
    return "" if is_empty(checked) else "correct" if normal(checked, True) == CORRECTED else "keep"

"""The first queue: drafts to approve, edit or reject. It shows no answer of the agent's."""

from collections.abc import Collection

from promptvet.cases.editing import Changes
from promptvet.cases.own_fields import APPROVED, DOUBT, DRAFT, KIND, REJECTED, STATUS, TESTS, status_of
from promptvet.reviewing.case_files import CaseFiles
from promptvet.reviewing.fields import changes_from, keys_of, shown, slots_of
from promptvet.reviewing.queue import Item
from promptvet.reviewing.shapes import Card, Decision, Listing

STATUS_BY_ACTION = {"approve": APPROVED, "reject": REJECTED}
NOTES = {"doubt": DOUBT, "tests": TESTS, "kind": KIND}


class Drafts:
    def __init__(self, files: CaseFiles, decided: Collection[str]) -> None:
        """An approved case stays only while its key is in `decided`: once a run has seen it, it is no draft."""
        self._files = files
        self._decided = decided
        self._held_out = {case.id for case in files.setup.cases.holdout}

    def items(self) -> list[Item]:
        return [each for each in self._files.items() if status_of(each.case) != APPROVED or each.key in self._decided]

    def listing(self) -> Listing:
        """Those that the second call doubted come first."""
        items = sorted(self.items(), key=lambda each: not shown(each.case.fields.get(DOUBT)).strip())
        return Listing(cards=list(map(self.card, items)), labels=self._files.labels())

    def card(self, item: Item) -> Card:
        case, status = item.case, status_of(item.case)
        notes = {note: shown(case.fields.get(name)).strip() for note, name in NOTES.items()}
        if case.id in self._held_out:
            # It is a model's answer too.
            del notes["doubt"]
        return item.card(
            state="" if status == DRAFT else "approve" if status == APPROVED else "reject",
            actions=list(STATUS_BY_ACTION),
            fields=[each.field(case, editable=True) for each in slots_of(item, self._files.setup.settings)],
            notes=[each for each in notes.items() if each[1]],
        )

    def changes(self, item: Item, decision: Decision) -> Changes:
        edits = changes_from(decision.edits, slots_of(item, self._files.setup.settings), item)
        return {**edits, keys_of(item.values, STATUS): STATUS_BY_ACTION[decision.action]}

"""From a brief to drafts: writes to the plan, drops what cannot be used, and tops up."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from promptvet.cases.case_set import CaseSet
from promptvet.cases.identity import CaseIdentity
from promptvet.cases.likeness import Wordings
from promptvet.cases.own_fields import DRAFT, status_of
from promptvet.errors import InputError
from promptvet.generation.brief import Brief
from promptvet.generation.documents import share_of
from promptvet.generation.plan import Plan
from promptvet.generation.replies import Ask, Found, objects_with
from promptvet.generation.writing import Batch, Draft, orders
from promptvet_metrics import Case
from promptvet_metrics.values import normal

BATCH = 25
# Where the generator writes more than the input, such as a context, for each case.
BATCH_OF_LONG_CASES = 10
SMALLEST_BATCH = 3
MOST_TOP_UPS = 3


@dataclass
class Drafting:
    """`as_case` raises InputError for a draft that the experiment could not run or score.

    `unusable` has the cause for each of those, and `last_reply` is for a message if nothing comes of it all.
    """

    brief: Brief
    plan: Plan
    identity: CaseIdentity
    as_case: Callable[[Draft], Case]
    drafts: list[Draft] = field(default_factory=list)
    duplicates: int = 0
    near_copies: int = 0
    unusable: list[str] = field(default_factory=list)
    last_reply: str = ""
    _ids: set[str] = field(default_factory=set)
    _wordings: Wordings = field(default_factory=Wordings)

    def write(self, count: int, existing: CaseSet, ask: Ask) -> None:
        """Drops copies of the `existing` cases, which are compared here and never shown to the generator."""
        for case in [*existing.all, *existing.rejected]:
            self._ids.add(case.id)
            self._wordings.add(*self._text_and_label(case))
        is_long = self.brief.fields.shown.keys() - ({"context"} if self.brief.passages else set())
        most = BATCH_OF_LONG_CASES if is_long else BATCH
        # Numbered on from the cases so far, so that a later run does not get this one's replies from the cache.
        number = 1 + len(existing.train) + len(existing.rejected)
        for _ in range(1 + MOST_TOP_UPS):
            batches, before = self._batches(count - len(self.drafts), most, number), len(self.drafts)
            replies = ask("write", [each.request() for each in batches], self.brief.input_keys)
            found = [objects_with(self.brief.input_keys, reply) for reply in replies]
            for batch, objects in zip(batches, found, strict=True):
                self._take(batch, objects)
            self.last_reply, number = replies[-1], number + len(batches)
            if len(self.drafts) in (before, count):
                return
            if all(len(objects) < batch.size for batch, objects in zip(batches, found, strict=True)):
                # No reply came whole, so this is as much as the model writes at once.
                most = max(SMALLEST_BATCH, *map(len, found))

    def _batches(self, count: int, most: int, first: int) -> list[Batch]:
        allotted = self.plan.allot(count, Counter(each.cell for each in self.drafts))
        earlier = [case.text for case in self.brief.train if status_of(case) == DRAFT]
        batches = []
        for number, order in enumerate(orders(allotted, most), first):
            topics = {cell.topic for cell in order}
            taken = [normal(each.values["input"]) for each in self.drafts if not each.cell or each.cell.topic in topics]
            passages = share_of(self.brief.passages, number)
            batches.append(Batch(self.brief, self.plan, order, passages, number, [*earlier, *taken]))
        return batches

    def _take(self, batch: Batch, objects: Sequence[Found]) -> None:
        full = len(self.drafts) + batch.size
        for found in objects:
            if len(self.drafts) == full:
                return
            try:
                case = self.as_case(draft := batch.read(found))
            except InputError as error:
                self.unusable.append(error.problems[0])
                continue
            text, label = self._text_and_label(case)
            # An id that is taken belongs to this very draft, which a reviewer has since edited.
            if case.id in self._ids or self._wordings.has(text):
                self.duplicates += 1
            elif self._wordings.has_near(text, label):
                self.near_copies += 1
            else:
                self._wordings.add(text, label)
                self.drafts.append(draft)

    def _text_and_label(self, case: Case) -> tuple[str, str]:
        return self.identity.as_text(case).text, normal(case.expected) if self.plan.labels else ""

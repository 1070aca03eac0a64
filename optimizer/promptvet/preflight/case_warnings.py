"""Warnings about the case set itself: conflicts, duplicates, stray spellings, and slices too small to guard."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from promptvet.cases.case_set import CaseSet
from promptvet.cases.likeness import bare
from promptvet.cases.own_fields import DRAFT, PASSAGE, source_of, status_of
from promptvet.cases.slices import slice_value
from promptvet.results.reasons import Reason, reason
from promptvet.stats.bounds import cases_to_show_a_loss
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import normal, quote

SHOWN = 3


def case_warnings(cases: CaseSet, alpha: float) -> Iterator[Reason]:
    if drafts := sum(status_of(case) == DRAFT for case in cases.train):
        yield reason("generate.drafts_in_train", count=drafts)
    yield from _copies(cases)
    yield from _near_copies(cases)
    yield from _leaks(cases)
    yield from _unknown_sources(cases)
    yield from _spellings(cases)
    yield from _small_slices(cases, alpha)


def _some(items: Sequence[str]) -> str:
    return "; ".join([*items[:SHOWN], *["…"] * (len(items) > SHOWN)])


def _locations(cases: CaseSet, sets: Sequence[Sequence[str]]) -> str:
    return _some([" and ".join(cases.locations[each] for each in ids[:2]) for ids in sets])


def _copies(cases: CaseSet) -> Iterator[Reason]:
    by_content, by_question = defaultdict(list), defaultdict(list)
    for case in cases.all:
        by_content[cases.identity.content(case)].append(case)
        by_question[cases.identity.question(case)].append(case)
    copies = [each for each in by_content.values() if len(each) > 1]
    answers = [
        {normal(case.expected): case.id for case in each if case.expected is not None} for each in by_question.values()
    ]
    if conflicts := [list(each.values()) for each in answers if len(each) > 1]:
        yield (reason("warning.conflicts", count=len(conflicts), places=_locations(cases, conflicts)))
    if copies:
        yield (
            reason(
                "warning.duplicates",
                count=sum(len(each) - 1 for each in copies),
                places=_locations(cases, [[case.id for case in each] for each in copies]),
            )
        )


def _leaks(cases: CaseSet) -> Iterator[Reason]:
    unrepeated, confirmable = cases.identity.unrepeated(cases.holdout, cases.train), cases.confirmable
    for found, kept, kind in (
        (cases.holdout, unrepeated, "warning.leaks"),
        (unrepeated, confirmable, "warning.near_leaks"),
    ):
        ids = {case.id for case in kept}
        if locations := [cases.locations[case.id] for case in found if case.id not in ids]:
            yield reason(kind, count=len(locations), places=_some(locations))


def _unknown_sources(cases: CaseSet) -> Iterator[Reason]:
    """A mistyped id would let a paraphrase of a train case into the verdict."""
    known = {None, *(case.id for case in [*cases.all, *cases.rejected])}
    if lost := [case for case in cases.confirmable if source_of(case) not in known and not case.get(PASSAGE)]:
        yield reason("warning.unknown_sources", count=len(lost), places=_some([cases.locations[c.id] for c in lost]))


def _near_copies(cases: CaseSet) -> Iterator[Reason]:
    by_id = {case.id: case for case in cases.all}
    wordings = [{cases.identity.content(by_id[each]): each for each in ids} for ids in cases.near]
    if near := [list(each.values()) for each in wordings if len(each) > 1]:
        yield reason(
            "warning.near_duplicates", count=sum(len(each) - 1 for each in near), places=_locations(cases, near)
        )


def _spellings(cases: CaseSet) -> Iterator[Reason]:
    labels, spellings = labels_of(cases.all), defaultdict[str, dict[str, str]](dict)
    for each, label in labels.items():
        if any(map(str.isalpha, label)):
            spellings[bare(label)].setdefault(label, each)
    if several := [each for each in spellings.values() if len(each) > 1]:
        found = [" and ".join(f"{quote(k)} at {cases.locations[v]}" for k, v in each.items()) for each in several]
        yield reason("warning.spellings", labels=_some(found))


def _small_slices(cases: CaseSet, alpha: float) -> Iterator[Reason]:
    fields = cases.identity.settings.cases.slices
    groups = {(f, slice_value(case, f), cases.observations[case.id]) for f in fields for case in cases.confirmable}
    sizes = Counter(each[:2] for each in groups)
    if sizes:
        # Holm's correction tests the worst slice at this share of alpha.
        least = cases_to_show_a_loss(alpha / len(sizes))
        values = sorted({(field, slice_value(case, field)) for field in fields for case in cases.all})
        if small := [
            f"{field} = {value} has {sizes[field, value]}" for field, value in values if sizes[field, value] < least
        ]:
            yield (reason("warning.small_slices", count=len(small), least=least, slices=_some(small)))

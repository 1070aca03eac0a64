"""Reads the rows that `cases add` is given, and tells the new ones from those that the experiment has already."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from promptvet.cases.fields import DRAFT, REJECTED, SOURCE_FIELD, source_of, status_of
from promptvet.cases.files import Row, case_file, header_key
from promptvet.cases.reading import CaseEntry, is_variable, root
from promptvet.cases.split import CaseSet
from promptvet.cases.tables import TableFile
from promptvet.errors import Problems
from promptvet.notices import Notice
from promptvet.runs.preflight.loading import PartialExperiment
from promptvet_metrics import Case
from promptvet_metrics.records import is_empty, normal, quote, reach


@dataclass(frozen=True)
class IncomingRow:
    """A row to add: the `values` to write, and the case that they make, with the place that it came from."""

    values: dict[str, Any]
    entry: CaseEntry
    is_from_file: bool = False


def read_incoming(experiment: PartialExperiment, file: Path, target: Path) -> list[IncomingRow]:
    """Returns the rows of a file, which may say `input` and `expected` where the experiment has its own names."""
    reader = experiment.reader()
    layout = replace(reader.layout, columns=[*reader.layout.columns, "input"], sheet=None)
    columns = experiment.source.settings.cases.columns.model_dump()
    is_extra = _extra_column_test(experiment, target)
    lost: set[str] = set()
    incoming = []
    problems = Problems()
    for row in case_file(file, layout).read():
        with problems.collect(row.place):
            values = row.values
            if isinstance(values, dict):
                values = reader.normalize_keys(values)
                renames = {usual: name for usual, name in columns.items() if reach(values, name) is None}
                values = {renames.get(header_key(key), key): value for key, value in values.items()}
                extra = {name for name in values if is_extra(name)}
                lost |= {name for name in extra if not is_empty(values[name])}
                values = {name: value for name, value in values.items() if name not in extra}
            case = reader.case(Row(row.place, values))
            incoming.append(IncomingRow(values, CaseEntry(case, row.place), is_from_file=True))
    problems.raise_any()
    if lost:
        experiment.warn(Notice("warning.fields_lost", fields=", ".join(sorted(lost))))
    return incoming


def _extra_column_test(experiment: PartialExperiment, target: Path) -> Callable[[str], bool]:
    """Returns whether a column must be left out, and not added to `target`.

    The user's own agent is sent every variable. A new column in a table would thus change what it is sent for all the
    old cases, so one is added only if the experiment reads it.
    """
    settings = experiment.source.settings
    cases = experiment.cases
    if not (settings.agent.is_own and cases.all and isinstance(case_file(target), TableFile)):
        return lambda name: False
    names = [name for case in cases.all for name in case.fields]
    names += [name for metric in experiment.metrics.values() for name in metric.fields()]
    names += [*cases.identity.prompt_fields, *settings.cases.slices, settings.cases.group_by or "", "context", "turns"]
    known = {header_key(root(name)) for name in set(names)}
    return lambda name: header_key(root(name)) not in known and is_variable(name, settings.cases.columns)


def without_repeats(
    experiment: PartialExperiment, incoming: Sequence[IncomingRow]
) -> tuple[list[IncomingRow], list[Case]]:
    """Returns the rows that are new and not rejected, and the experiment's approved cases that other rows duplicate.

    A row may name a skipped row as its source (the case that it was derived from). The source is then replaced by a
    stand-in: the case that the skipped row duplicates, or else the skipped row's own source. This keeps related cases
    in one group. Raises InputError for an id that is taken, or a duplicate that expects another answer.
    """
    cases = experiment.cases
    content_of = cases.identity.content
    known = {content_of(case): CaseEntry(case, cases.locations[case.id]) for case in [*cases.rejected, *cases.all]}
    places = dict(cases.locations)
    new_rows = []
    present = {}
    stand_ins: dict[str, str] = {}
    problems = Problems()
    for row in incoming:
        case, place = row.entry.case, row.entry.place
        original = known.get(content_of(case))
        if original:
            stand_ins[case.id] = original.case.id
            if {status_of(case), status_of(original.case)} & {DRAFT, REJECTED}:
                continue
            if contradicts(case, original.case):
                answer = answer_of(original.case, cases)
                problems.append(Notice("adding.contradicts", place=place, other=original.place, answer=answer))
            elif original.case.id in cases.locations:
                present[original.case.id] = original.case
        elif status_of(case) == REJECTED:
            stand_ins[case.id] = source_of(case) or case.id
        else:
            known[content_of(case)] = row.entry
            if places.setdefault(case.id, place) != place:
                clash = Notice("adding.id_taken", id=case.id, other=places[case.id])
                problems.append(Notice("list.named", name=place, reason=clash))
            new_rows.append(row)
    problems.raise_any()
    for row in new_rows:
        source_id = source_of(row.entry.case)
        if source_id and source_id in stand_ins:
            row.values[SOURCE_FIELD] = _last_stand_in(source_id, stand_ins)
    return new_rows, list(present.values())


def _last_stand_in(case_id: str, stand_ins: Mapping[str, str]) -> str:
    """Follows a chain of stand-ins to its end. A cycle stops the walk."""
    visited = set()
    while case_id in stand_ins and case_id not in visited:
        visited.add(case_id)
        case_id = stand_ins[case_id]
    return case_id


def contradicts(new: Case, known: Case) -> bool:
    """Returns whether a new case expects another answer than the known one that it duplicates."""
    return new.expected is not None and normal(new.expected) != normal(known.expected)


def answer_of(case: Case, cases: CaseSet) -> str:
    """Returns what a case expects, for an error message, which must not give away a held-out case's answer."""
    is_held_out = any(other.id == case.id for other in cases.holdout_and(cases.returning_ids))
    return Notice("adding.another_answer") if is_held_out else quote(case.expected)

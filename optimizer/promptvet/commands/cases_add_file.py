"""`cases add --from`: adds every row of a case file, and with `--split` holds out the usual share of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from promptvet.cases.appending import extended
from promptvet.cases.formats import read_rows
from promptvet.cases.lock import lock_path, open_lock
from promptvet.cases.own_fields import DRAFT, OWN_FIELDS, REJECTED, SOURCE, source_of, status_of
from promptvet.cases.reading import Entry
from promptvet.cases.split import input_hash
from promptvet.cases.tables import Row, header_key
from promptvet.errors import InputError, Problems
from promptvet.files.text import write_files
from promptvet.preflight.loading import admit
from promptvet.preflight.so_far import SoFar
from promptvet.results.cases import Added
from promptvet.verdict.refilling import choose_held_out
from promptvet_metrics import Case
from promptvet_metrics.records import reach
from promptvet_metrics.values import normal, quote


@dataclass(frozen=True)
class _Incoming:
    """`row` is to be written. `entry` is its case, with its place in the file that it comes from."""

    row: dict[str, Any]
    entry: Entry


def add_file(so_far: SoFar, file: Path, target: Path, split: bool) -> Added:
    """A draft stays a draft, in train. Nothing is written unless every row can be added."""
    settings, cases = so_far.source.settings.cases, so_far.cases
    if so_far.reads(file):
        raise InputError(f"--from: the experiment reads {file} already, so there is nothing to add.")
    if split and settings.holdout == 0:
        raise InputError(f"--split: {so_far.source.place('cases', 'holdout')}: is 0. Raise it, or leave out --split.")
    given = _read(so_far, file)
    fresh, present = _without_repeats(so_far, given)
    new = _as_added(so_far, fresh, target)
    approved = [case for case in new if status_of(case) != DRAFT]
    cases = replace(cases, identity=cases.identity.with_sources([*cases.all, *cases.rejected, *new]))
    lock = lock_path(so_far.source.path)
    held_out = choose_held_out(new, cases, lock) if split else []
    # A refill moves nothing. Without it, a case is named for train, wherever it was.
    named = [] if split else present
    moved = [] if split else cases.held_out_with([*named, *approved], approved)
    held_ids, rows = {case.id for case in held_out}, dict[Path, list[dict[str, Any]]]()
    for each, case in zip(fresh, new, strict=True):
        rows.setdefault((so_far.holdout_files() or [target])[0] if case.id in held_ids else target, []).append(each.row)
    contents = {path: _extended(so_far, each, path)[0] for path, each in rows.items()}
    # The lock first: a case that it does not know could be drawn for the held-out set.
    with open_lock(lock) as places:
        places.add_to_train({c.id: input_hash(c) for c in [*approved, *named, *moved] if c.id not in held_ids})
        places.place({}, {case.id: input_hash(case) for case in held_out})
    write_files(contents)
    gone = {case.id for case in moved}
    return Added(
        file=str(target),
        added=[case.id for case in new],
        moved=sorted(gone),
        already=[case.id for case in present if case.id not in gone],
        held_out=[case.id for case in held_out],
        drafts=[case.id for case in new if status_of(case) == DRAFT],
        skipped=len(given) - len(new) - len(present),
    )


def _read(so_far: SoFar, file: Path) -> list[_Incoming]:
    """A file may use the usual names, `input` and `expected`, where the experiment has its own."""
    reader, problems, found = so_far.reader(), Problems(), []
    names = so_far.source.settings.cases.columns.model_dump()
    for row in read_rows(file, replace(reader.layout, columns=[*reader.layout.columns, "input"], sheet=None)):
        with problems.collect(row.place):
            values = row.values
            if isinstance(values, dict):
                values = reader.respelt(values)
                own = {usual: name for usual, name in names.items() if reach(values, name) is None}
                values = {own.get(header_key(key), key): value for key, value in values.items()}
            found.append(_Incoming(values, Entry(reader.case(Row(row.place, values)), row.place)))
    problems.raise_any()
    return found


def _without_repeats(so_far: SoFar, given: Sequence[_Incoming]) -> tuple[list[_Incoming], list[Case]]:
    """The new rows that are not rejected, and the approved cases of the experiment that the others repeat."""
    cases, problems = so_far.cases, Problems()
    known = {cases.identity.content(c): Entry(c, cases.locations[c.id]) for c in [*cases.rejected, *cases.all]}
    places, fresh, present, heirs = dict(cases.locations), [], {}, dict[str, str]()
    for each in given:
        case, place = each.entry.case, each.entry.place
        if status_of(case) == REJECTED:
            original = known.get(cases.identity.content(case))
            heirs[case.id] = original.case.id if original else source_of(case) or case.id
            continue
        if (first := known.setdefault(cases.identity.content(case), each.entry)) is each.entry:
            if places.setdefault(case.id, place) != place:
                problems.append(f'{place}: the id "{case.id}" is also used at {places[case.id]}. Give it another.')
            fresh.append(each)
            continue
        heirs[case.id] = first.case.id
        if DRAFT in (statuses := (status_of(case), status_of(first.case))) or REJECTED in statuses:
            continue
        if case.expected is not None and normal(case.expected) != normal(first.case.expected):
            problems.append(
                f"{place}: {first.place} has that input, and expects {quote(first.case.expected)}. Edit one."
            )
        elif first.case.id in cases.locations:
            present[first.case.id] = first.case
    problems.raise_any()
    for each in fresh:
        if (source := source_of(each.entry.case)) and source in heirs:
            each.row[SOURCE] = _last_heir(source, heirs)
    return fresh, list(present.values())


def _last_heir(source: str, heirs: Mapping[str, str]) -> str:
    """What derives from a row that is passed over derives from its heir: the case that it repeats, or its source."""
    met = set()
    while source in heirs and source not in met:
        met.add(source)
        source = heirs[source]
    return source


def _as_added(so_far: SoFar, fresh: Sequence[_Incoming], target: Path) -> list[Case]:
    """The new cases as they will be read, once it is sure that they can be run and scored."""
    if not fresh:
        return []
    reader, cases = so_far.reader(), so_far.cases
    rows = _extended(so_far, [each.row for each in fresh], target)[1]
    new = [Entry(reader.case(row), each.entry.place) for row, each in zip(rows, fresh, strict=True)]
    old = [Entry(case, cases.locations[case.id]) for case in cases.all]
    try:
        admit(so_far.source, so_far.baseline, so_far.metrics, old + new, calling=False)
    except InputError as error:
        raise InputError(f"{error}\nNothing was added.") from None
    return [each.case for each in new]


def _extended(so_far: SoFar, rows: Sequence[dict[str, Any]], path: Path) -> tuple[bytes, list[Row]]:
    may_add = [so_far.source.settings.cases.columns.id, "metrics", *OWN_FIELDS]
    return extended(rows, path, so_far.reader().layout, may_add)

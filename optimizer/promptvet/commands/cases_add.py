"""`cases add`: puts a bad case in train, or adds a file of cases and holds out the usual share."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import Field

from promptvet.cases.appending import extended
from promptvet.cases.fields import DRAFT, OWN_FIELDS, REJECTED, SOURCE, Conversation, source_of, status_of
from promptvet.cases.formats import read_rows
from promptvet.cases.identity import input_hash
from promptvet.cases.lock import lock_path, open_lock, read_lock, taking_turns
from promptvet.cases.reading import Entry, root, variables
from promptvet.cases.tables import Row, header_key
from promptvet.cases.writing import append_rows
from promptvet.config.files import write_files
from promptvet.config.loading import read_source
from promptvet.errors import InputError, Problems, suggest
from promptvet.notices import Notice, log_warning
from promptvet.records import Record
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import find_run, finished_result, open_journal, past_runs
from promptvet.runs.preflight.loading import SoFar, admit, case_reader, load_so_far, needed_fields, open_experiment
from promptvet.verdict.holdout import Splitter
from promptvet_metrics import Case
from promptvet_metrics.records import reach
from promptvet_metrics.values import is_empty, normal, quote


class Added(Record, frozen=True):
    """Ids of the cases `added` to the file, `moved` out of the held-out set, and `already` there.

    Of those added, some may be `held_out`, or be `drafts`. `skipped` counts rows that are rejected or repeated.
    """

    format: Literal[1] = 1
    file: str
    added: list[str]
    moved: list[str]
    already: list[str]
    held_out: list[str] = Field(default_factory=list)
    drafts: list[str] = Field(default_factory=list)
    skipped: int = 0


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
    held_out = []
    if split:
        with past_runs() as past:
            held_out = Splitter(cases.identity, read_lock(lock), lock, past, log_warning).choose_held_out(new, cases)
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


log = logging.getLogger(__name__)

LATEST = "latest"


def add_cases(
    experiment: str | PathLike[str],
    *,
    input: Any = None,
    expected: Any = None,
    id: str | None = None,
    fields: Mapping[str, Any] | None = None,
    from_run: str | None = None,
    cases: Collection[str] = (),
    to: str | PathLike[str] | None = None,
    from_file: str | PathLike[str] | None = None,
    split: bool = False,
) -> Added:
    """Adds one case with this `input`, or the failures of a run (or of its `cases`). A held-out one moves to train.

    Or adds every row of `from_file`. With `split`, the usual share of those is held out.
    """
    if from_file is not None:
        if any(each is not None for each in (input, expected, id, from_run)) or fields or cases:
            raise InputError("cases add: `--from F` adds the rows as they are. Give only `--split` and `--to` with it.")
        with taking_turns((source := read_source(Path(experiment), {})).path):
            so_far = load_so_far(source)
            return add_file(so_far, Path(from_file), _target(so_far.train_files(), to), split)
    if split:
        raise InputError("--split: goes with `--from F`.")
    if (input is None) == (from_run is None) or (cases and not from_run):
        raise InputError("cases add: give either `--input TEXT`, `--from F`, or `--from-run RUN` with any `--case ID`.")
    with taking_turns(read_source(Path(experiment), {}).path):
        setup = open_experiment(experiment, searching=False, calling=False)
        given = _failures(setup, from_run, cases) if from_run else [Case(id or "", input)]
        if (expected is not None or fields) and len(given) > 1:
            raise InputError(f"--expected and --field are for one case, and the run has {len(given)}. Give `--case`.")
        given = [
            replace(
                each, expected=each.expected if expected is None else expected, fields={**each.fields, **(fields or {})}
            )
            for each in given
        ]
        reader, paths = case_reader(setup.source, setup.baseline, setup.metrics), setup.settings.cases
        return _add(setup, given, _target(reader.files(paths.path or paths.train), to))


def _failures(setup: Experiment, run_id: str, wanted: Collection[str]) -> list[Case]:
    """As they are in the files that the run read, with the fields that this experiment's cases have."""
    with open_journal(create=False) as journal:
        run = find_run(journal, None if run_id == LATEST else run_id)
        finished_result(journal, run)
    results = run.final_attempts()
    if unknown := sorted(set(wanted) - {each.id for each in results}):
        raise InputError(f'--case: run {run.id} has no case "{unknown[0]}". See `promptvet show {run.id} --json`.')
    ids = set(wanted) or {each.id for each in results if each.passed is False}
    own = open_experiment(run.experiment, searching=False, calling=False)
    reader = case_reader(own.source, own.baseline, own.metrics)
    read = [each.case for each in reader.read([run.cases_file])] if run.cases_file else []
    found = {case.id: case for case in [*own.cases.all, *read] if case.id in ids}
    if gone := sorted(ids - found.keys()):
        raise InputError(f'Case "{gone[0]}" of run {run.id} is no longer in its file. Restore it, or give `--input`.')
    columns, kept = own.settings.cases.columns, {name for case in setup.cases.all for name in case.fields} | {"metrics"}
    mapped = {"id", "input", *map(root, columns.model_dump().values())}
    has_ids = root(setup.settings.cases.columns.id) in kept
    if lost := sorted({name for case in found.values() for name in variables(case, columns)} - kept):
        log.warning(Notice("warning.fields_lost", fields=", ".join(lost)))
    return [
        replace(
            case,
            id=case.id if has_ids else "",
            fields={name: value for name, value in case.fields.items() if name in kept - mapped},
        )
        for case in found.values()
    ]


def _target(files: Sequence[Path], to: str | PathLike[str] | None) -> Path:
    if to is None:
        return files[0]
    if Path(to).resolve() not in [each.resolve() for each in files]:
        advice = suggest(str(to), map(str, files), "files")
        raise InputError(f"--to: the experiment reads no train cases from {to}. {advice}")
    return Path(to)


def _add(setup: Experiment, given: Sequence[Case], path: Path) -> Added:
    reader = case_reader(setup.source, setup.baseline, setup.metrics)
    keys, present, rows, lacking = (setup.cases.identity.content, setup.cases.identity.question), [], [], []
    needed = needed_fields(setup)
    existing = {key(case): case for key in keys for case in setup.cases.all}
    for each in given:
        row = _row(setup, each)
        case = each if isinstance(each, Conversation) else reader.case(Row("", row))
        # An input alone names a case. With other values in its fields, it is a new one.
        if same := existing.get(
            setup.cases.identity.content(case) if each.fields else setup.cases.identity.question(case)
        ):
            if case.expected is not None and normal(case.expected) != normal(same.expected):
                raise InputError(
                    f"{setup.cases.locations[same.id]}: has that input, and expects {quote(same.expected)}. Edit it."
                )
            present.append(same)
        elif isinstance(each, Conversation):
            raise InputError(f'Case "{each.id}" is a conversation from another file. Copy its row to {path}.')
        else:
            rows.append(row)
            lacking += [name for name in needed if not _is_given(name, each, case)]
    content = append_rows(rows, path, reader.layout) if rows else b""
    added = _read_back(setup, path, content, len(rows)) if rows else []
    if lacking:
        option = "--expected " if lacking[0] == "expected" else f"--field {lacking[0]}="
        raise InputError(
            f'the new case: has no "{lacking[0]}", which {needed[lacking[0]]} needs. '
            f'Give `{option}VALUE`, or `{option}""` to leave it empty.\nNothing was added.'
        )
    moved = setup.cases.held_out_with([*present, *added], added)
    # The lock first: a case that it does not know could be drawn for the held-out set.
    with open_lock(setup.lock_path) as lock:
        lock.add_to_train({case.id: input_hash(case) for case in [*added, *present, *moved]})
    if rows:
        write_files({path: content})
    gone = {case.id for case in moved}
    return Added(
        file=str(path),
        added=[case.id for case in added],
        moved=sorted(gone),
        already=[case.id for case in present if case.id not in gone],
    )


def _is_given(name: str, given: Case, as_read: Case) -> bool:
    """An empty value counts. In a table, a field that was left out would read as one."""
    return given.expected is not None if name == "expected" else name in as_read.fields or as_read.get(name) is not None


def _row(setup: Experiment, case: Case) -> dict[str, Any]:
    """Under the file's own names. A dotted one is nested if the file nests it."""
    columns, known = setup.settings.cases.columns, {name for each in setup.cases.all for name in each.fields}
    own = {columns.id: case.id, columns.input: case.input}
    row: dict[str, Any] = {}
    for name, value in {**own, columns.expected: case.expected, **case.fields}.items():
        if not is_empty(value) or name == columns.input or (name in case.fields and root(name) in known):
            *steps, last = name.split(".") if root(name) in known and name not in known else [name]
            place = row
            for step in steps:
                place = place.setdefault(step, {})
            place[last] = value
    return row


def _read_back(setup: Experiment, path: Path, content: bytes, count: int) -> list[Case]:
    """The new cases, once it is sure that they can be scored and that the old ones read as before."""
    with TemporaryDirectory() as folder:
        (draft := Path(folder) / path.name).write_bytes(content)
        try:
            before, after = (
                case_reader(setup.source, setup.baseline, setup.metrics).read([str(each.resolve())])
                for each in (path, draft)
            )
            new = [replace(each, place="the new case") for each in after[len(before) :]]
            old = [Entry(case, setup.cases.locations[case.id]) for case in setup.cases.all]
            admit(setup.source, setup.baseline, setup.metrics, old + new, calling=False)
        except InputError as error:
            raise InputError(f"{str(error).replace(str(draft.resolve()), str(path))}\nNothing was added.") from None
    if [each.case for each in after[: len(before)]] != [each.case for each in before] or len(new) != count:
        raise InputError(f"{path}: adding to it would change its other cases. Check the id, and the file's last line.")
    if clash := [each.case.id for each in new if each.case.id in setup.cases.locations]:
        raise InputError(f'The id "{clash[0]}" is used at {setup.cases.locations[clash[0]]}. Give another in `--id`.')
    return [each.case for each in new]

"""`cases add`: puts a bad case in train, where it guards every later run."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from promptvet.cases.lock import open_lock, taking_turns
from promptvet.cases.reading import Entry, root, variables
from promptvet.cases.shapes import Conversation
from promptvet.cases.split import input_hash
from promptvet.cases.tables import Row
from promptvet.cases.writing import append_rows
from promptvet.commands.cases_add_file import add_file
from promptvet.errors import InputError, suggest
from promptvet.experiment.loading import read_source
from promptvet.files.text import write_files
from promptvet.journal.lookup import find_run, finished_result
from promptvet.journal.store import open_journal
from promptvet.preflight.loading import admit, case_reader, load
from promptvet.preflight.needed_fields import needed_fields
from promptvet.preflight.so_far import load_so_far
from promptvet.results.cases import Added
from promptvet.results.reasons import reason
from promptvet.runtime.setup import Setup
from promptvet_metrics import Case
from promptvet_metrics.values import is_empty, normal, quote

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
        setup = load(experiment, searching=False, calling=False)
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


def _failures(setup: Setup, run_id: str, wanted: Collection[str]) -> list[Case]:
    """As they are in the files that the run read, with the fields that this experiment's cases have."""
    with open_journal(create=False) as journal:
        run = find_run(journal, None if run_id == LATEST else run_id)
        finished_result(journal, run)
    results = run.final_cases()
    if unknown := sorted(set(wanted) - {each.id for each in results}):
        raise InputError(f'--case: run {run.id} has no case "{unknown[0]}". See `promptvet show {run.id} --json`.')
    ids = set(wanted) or {each.id for each in results if each.passed is False}
    own = load(run.experiment, searching=False, calling=False)
    reader = case_reader(own.source, own.baseline, own.metrics)
    read = [each.case for each in reader.read([run.cases_file])] if run.cases_file else []
    found = {case.id: case for case in [*own.cases.all, *read] if case.id in ids}
    if gone := sorted(ids - found.keys()):
        raise InputError(f'Case "{gone[0]}" of run {run.id} is no longer in its file. Restore it, or give `--input`.')
    columns, kept = own.settings.cases.columns, {name for case in setup.cases.all for name in case.fields} | {"metrics"}
    mapped = {"id", "input", *map(root, columns.model_dump().values())}
    has_ids = root(setup.settings.cases.columns.id) in kept
    if lost := sorted({name for case in found.values() for name in variables(case, columns)} - kept):
        log.warning(reason("warning.fields_lost", fields=", ".join(lost)))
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


def _add(setup: Setup, given: Sequence[Case], path: Path) -> Added:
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


def _row(setup: Setup, case: Case) -> dict[str, Any]:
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


def _read_back(setup: Setup, path: Path, content: bytes, count: int) -> list[Case]:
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

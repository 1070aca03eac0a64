"""The `cases add` command, which appends cases to an experiment's case files. It has two modes, in this order below.

One case, or the cases that a run failed, go to train, so that the next search learns from them:

    add_cases("experiment.yaml", input="I was charged twice", expected="billing")

A whole file goes to train too or, with `split`, is divided between train and the held-out set:

    add_cases("experiment.yaml", from_file="new.csv", split=True)

Putting a case in train also moves its held-out near duplicates and its group there, as they are no longer unseen. The
lock file, which pins the split, records every move. A draft is a case that no person has approved yet.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field

from promptvet.cases.attachments import detached
from promptvet.cases.fields import DRAFT, OWN_FIELDS, Conversation, status_of
from promptvet.cases.files import CaseFile, Row, Save, case_file, check_writable
from promptvet.cases.identity import input_hash
from promptvet.cases.lock import exclusive_access, lock_path, open_lock, read_lock
from promptvet.cases.reading import CaseEntry, CaseReader, root, variables
from promptvet.cases.sealed import Seal, SealedRow, require_seal, sealed_path
from promptvet.cases.split import excluding
from promptvet.commands.incoming_cases import IncomingRow, answer_of, contradicts, read_incoming, without_repeats
from promptvet.commands.sealing import add_to_seal
from promptvet.config.approval import IMPORTED_FIELD
from promptvet.config.folders import relative_name
from promptvet.config.loading import AnyExperiment, Source, file_of, read_source
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Columns
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.objectives import LabelObjective
from promptvet.notices import Notice, Warn, log_warning
from promptvet.records import Record
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import find_run, finished_result, open_journal, past_runs
from promptvet.runs.preflight.loading import (
    PartialExperiment,
    case_reader,
    check_cases,
    holdout_patterns,
    open_experiment,
    open_partial_experiment,
    train_patterns,
)
from promptvet.verdict.holdout import Splitter
from promptvet_metrics import Case
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.records import is_empty

# What `--from-run` takes for the newest run.
LATEST = "latest"

Loaded = TypeVar("Loaded", Experiment, PartialExperiment)


class Added(Record, frozen=True):
    """The result of `cases add`. Each list holds case ids.

    Attributes:
        added: The cases that were written, including those in `held_out` and `drafts`.
        moved: The cases that moved from the held-out set to train.
        already: The given cases that the experiment had already, and that did not move.
        skipped: The number of rows that were left out as rejected or repeated.
    """

    format: Literal[1] = 1
    file: str
    added: list[str]
    moved: list[str]
    already: list[str]
    held_out: list[str] = Field(default_factory=list)
    drafts: list[str] = Field(default_factory=list)
    skipped: int = 0


def add_cases(
    experiment: AnyExperiment,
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
    """Adds cases to an experiment. Raises InputError, and adds nothing, unless every case can be added.

    Give one of `input`, `from_run` and `from_file`. Without `split`, a given case that is held out moves to train.

    Args:
        input: The input of one new case, which may also have `expected`, `id` and other `fields`.
        from_run: A run's id, or "latest". Adds the cases that the run failed, or else those with the ids in `cases`.
        to: The train file to append to. By default, the experiment's first.
        from_file: A case file, all of whose rows are added.
        split: Holds out the usual share of the rows of `from_file`.
    """
    if not isinstance(experiment, str | PathLike) and not read_source(experiment, {}).objects.rows:
        experiment = experiment.path
    experiment = file_of(experiment, "add_cases")
    if from_file is not None:
        if any(option is not None for option in (input, expected, id, from_run)) or fields or cases:
            raise InputError(Notice("adding.from_alone"))
        source = read_source(Path(experiment), {})
        with _adding_to(source, to) as (target, save):
            seal = require_seal(source.path) if split and sealed_path(source.path).exists() else None
            partial = open_partial_experiment(source, log_warning)
            return _add_file(partial if split else _without_sealed(partial), Path(from_file), target, split, save, seal)
    if split:
        raise InputError(Notice("adding.split_alone"))
    if (input is None) == (from_run is None) or (cases and not from_run):
        raise InputError(Notice("adding.no_source"))
    with _adding_to(read_source(Path(experiment), {}), to) as (target, save):
        loaded = open_experiment(experiment, searching=False, calling=False)
        given = _cases_of_run(loaded, from_run, cases, log_warning) if from_run else [Case(id or "", input)]
        if (expected is not None or fields) and len(given) > 1:
            raise InputError(Notice("adding.one_case", count=len(given)))
        if expected is not None:
            given = [replace(case, expected=expected) for case in given]
        if fields:
            given = [replace(case, fields={**case.fields, **fields}) for case in given]
        return _add_to_train(_without_sealed(loaded), given, target, save)


def _without_sealed(experiment: Loaded) -> Loaded:
    """Returns an experiment without its sealed cases, if it has any, since adding to train moves none of those."""
    if not sealed_path(experiment.source.path).exists():
        return experiment
    return replace(experiment, cases=replace(experiment.cases, holdout=[]))


@contextmanager
def _adding_to(source: Source, to: str | PathLike[str] | None) -> Iterator[tuple[Path, Save]]:
    """Yields the train file to append to, and the function that saves it and the first file of held-out cases.

    Other writers of those files wait until the block ends. So do those of this experiment, as ids are unique across it.
    """
    reader = case_reader(source, Candidate({}), {})
    target = _target_file(reader.files(train_patterns(source)), to)
    holdout_files = reader.files(holdout_patterns(source))
    with exclusive_access(source.path), CaseFile.writing([target, *holdout_files[:1]]) as save:
        yield target, save


def _target_file(train_files: Sequence[Path], to: str | PathLike[str] | None) -> Path:
    if to is None:
        return train_files[0]
    if Path(to).resolve() not in [path.resolve() for path in train_files]:
        advice = suggest(str(to), map(str, train_files), "files")
        raise InputError(Notice("adding.not_train", file=str(to), advice=advice))
    return Path(to)


def _reader_of(experiment: Experiment | PartialExperiment) -> CaseReader:
    return case_reader(experiment.source, experiment.baseline, experiment.metrics)


def _known_fields(experiment: Experiment) -> set[str]:
    return {name for case in experiment.cases.all for name in case.fields}


def _cases_of_run(experiment: Experiment, run_id: str, wanted_ids: Collection[str], warn: Warn) -> list[Case]:
    """Returns a run's cases with the `wanted_ids` or, if none are given, the cases that the run failed.

    The cases are read from the run's own experiment, which may be another than `experiment`. Fields that no case of
    `experiment` has are dropped, with a warning.
    """
    with open_journal(create=False) as journal:
        run = find_run(journal, None if run_id == LATEST else run_id)
        finished_result(journal, run)
    attempts = run.final_attempts()
    if unknown := sorted(set(wanted_ids) - {attempt.id for attempt in attempts}):
        raise InputError(Notice("adding.not_in_run", run=run.id, id=unknown[0]))
    ids = set(wanted_ids) or {attempt.id for attempt in attempts if attempt.passed is False}
    origin = _without_sealed(open_experiment(run.experiment, searching=False, calling=False))
    extra_cases = [entry.case for entry in _reader_of(origin).read([run.cases_file])] if run.cases_file else []
    cases = {case.id: case for case in [*origin.cases.all, *extra_cases] if case.id in ids}
    if origin.is_sealed and not wanted_ids:
        ids &= cases.keys()
    if gone := sorted(ids - cases.keys()):
        raise InputError(Notice("adding.gone", run=run.id, id=gone[0]))

    origin_columns = origin.settings.cases.columns
    # Without its mark, a case from a log could become an example unapproved.
    known_fields = _known_fields(experiment) | {"metrics", IMPORTED_FIELD}
    if lost := sorted({name for case in cases.values() for name in variables(case, origin_columns)} - known_fields):
        warn(Notice("warning.fields_lost", fields=", ".join(lost)))
    # The id, the input and what is expected are written under this experiment's names for them.
    kept_fields = known_fields - {"id", "input", *map(root, origin_columns.model_dump().values())}
    has_ids = root(experiment.settings.cases.columns.id) in known_fields
    return [
        replace(
            case,
            id=case.id if has_ids else "",
            fields={name: value for name, value in case.fields.items() if name in kept_fields},
        )
        for case in cases.values()
    ]


def _add_to_train(experiment: Experiment, given: Sequence[Case], path: Path, save: Save) -> Added:
    """Puts all the `given` cases in train. Those that the experiment does not have yet are appended to `path`."""
    reader = _reader_of(experiment)
    identity = experiment.cases.identity
    existing = {key(case): case for key in (identity.content, identity.question) for case in experiment.cases.all}
    needed = _needed_fields(experiment)
    known_fields = _known_fields(experiment)
    present = []
    new_rows = []
    missing_fields = []
    for given_case in given:
        row = _as_row(given_case, experiment.settings.cases.columns, known_fields)
        case = given_case if isinstance(given_case, Conversation) else reader.case(Row("", row))
        # If the user gave other fields, those must match too for this to be an existing case.
        same = existing.get(identity.content(case) if given_case.fields else identity.question(case))
        if same:
            if contradicts(case, same):
                place = experiment.cases.locations[same.id]
                raise InputError(Notice("adding.expects", place=place, answer=answer_of(same, experiment.cases)))
            present.append(same)
        elif isinstance(given_case, Conversation):
            raise InputError(Notice("adding.conversation", id=given_case.id, file=str(path)))
        else:
            new_rows.append(IncomingRow(row, CaseEntry(case, Notice("adding.new_case"))))
            missing_fields += [name for name in needed if not _is_given(name, given_case, case)]

    contents, added = _appended(experiment, path, new_rows)
    if missing_fields:
        name = missing_fields[0]
        option = "--expected " if name == "expected" else f"--field {name}="
        problem = Notice("adding.needs_field", name=name, needed_by=needed[name], option=option)
        raise InputError(problem, Notice("adding.nothing_added"))
    moved = experiment.cases.held_out_with([*present, *added], added)
    _save(experiment.source, contents, save, train=[*added, *present, *moved], held_out=[])
    moved_ids = {case.id for case in moved}
    return Added(
        file=str(path),
        added=[case.id for case in added],
        moved=sorted(moved_ids),
        already=[case.id for case in present if case.id not in moved_ids],
    )


def _needed_fields(experiment: Experiment) -> dict[str, str]:
    """Maps each field that a new case must have to what needs the field, such as "the prompt", for the error."""
    settings = experiment.settings
    used_by: dict[str, str] = {}
    if isinstance(experiment.scoring.objective, LabelObjective):
        used_by["expected"] = Notice("adding.by_objective")
    if settings.goal_field:
        used_by[settings.goal_field] = Notice("adding.by_user")
    for name, metric in experiment.metrics.items():
        fields = [*metric.fields(), "context"] if isinstance(metric, Grounded) else metric.fields()
        used_by |= dict.fromkeys(fields, Notice("adding.by_metric", name=name))
    in_prompt = dict.fromkeys(experiment.cases.identity.prompt_fields, Notice("adding.by_prompt"))
    # A metric may apply to only some cases, so a field is required only if every existing case has it.
    needed = {
        field: needed_by
        for field, needed_by in (used_by | in_prompt).items()
        if not any(is_empty(case.get(field)) for case in experiment.cases.all)
    }
    # The prompt's fields are always required, unless the user's own agent fills in the prompt, or the template is
    # Jinja, which tolerates a missing field.
    if not settings.agent.is_own and settings.template != "jinja":
        needed |= in_prompt
    return {field: needed_by for field, needed_by in needed.items() if field not in ("input", "id")}


def _is_given(name: str, given: Case, as_read: Case) -> bool:
    """Returns whether the user gave a field, even as "". Reading a table back would not tell omitted from empty."""
    if name == "expected":
        return given.expected is not None
    return name in as_read.fields or as_read.get(name) is not None


def _as_row(case: Case, columns: Columns, known_fields: Collection[str]) -> dict[str, Any]:
    """Returns a case as a row, with the experiment's column names.

    A dotted name such as "order.id" becomes `{"order": {"id": ...}}` if the existing cases nest it that way.
    """
    values = {columns.id: case.id, columns.input: detached(case.input), columns.expected: case.expected, **case.fields}
    row: dict[str, Any] = {}
    for name, value in values.items():
        is_known = root(name) in known_fields
        may_be_empty = name == columns.input or (name in case.fields and is_known)
        if is_empty(value) and not may_be_empty:
            continue
        *parents, key = name.split(".") if is_known and name not in known_fields else [name]
        holder = row
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[key] = value
    return row


def _add_file(
    experiment: PartialExperiment, file: Path, target: Path, split: bool, save: Save, seal: Seal | None
) -> Added:
    """Adds every row of a file. A draft stays a draft, in train. Nothing is written unless every row can be added."""
    source = experiment.source
    if experiment.reads(file):
        raise InputError(Notice("adding.read_already", file=str(file)))
    if split and source.settings.cases.holdout == 0:
        raise InputError(Notice("adding.no_holdout", place=source.place("cases", "holdout")))
    incoming = read_incoming(experiment, file, target)
    new_rows, present = without_repeats(experiment, incoming)
    contents, new = _appended(experiment, target, new_rows)
    approved = [case for case in new if status_of(case) != DRAFT]
    cases = experiment.cases
    cases = replace(cases, identity=cases.identity.with_sources([*cases.all, *cases.rejected, *new]))

    lock_file = lock_path(source.path)
    if split:
        # Only the new cases are divided. No existing case changes sides.
        with past_runs() as past:
            splitter = Splitter(cases.identity, read_lock(lock_file), lock_file, past, experiment.warn)
            held_out = splitter.choose_held_out(new, cases)
        if seal:
            # An earlier try, which was cut short, may have drawn these already.
            held_out = [case for case in held_out if splitter.lock.train.get(case.id) != input_hash(case)]
        moved = []
        for_train = approved
    else:
        # Every case in the file goes to train, even one that is held out now.
        held_out = []
        moved = cases.held_out_with([*present, *approved], approved)
        for_train = [*approved, *present, *moved]

    held_out_ids = {case.id for case in held_out}
    held_out_file = [*experiment.holdout_files(), target][0]
    rows_by_file = defaultdict(list)
    sealed_rows = []
    # A sealed row is kept as it would read from its file, so that it has the same id once it is back there.
    as_written: Sequence[Row | IncomingRow] = new_rows
    if seal and held_out:
        as_written = _extend(experiment, target, new_rows)[1][-len(new) :]
    for row, written, case in zip(new_rows, as_written, new, strict=True):
        if seal and case.id in held_out_ids:
            name = relative_name(held_out_file, source.folder)
            sealed_rows.append(SealedRow(id=case.id, file=name, values=written.values))
        else:
            rows_by_file[held_out_file if case.id in held_out_ids else target].append(row)
    if held_out:
        contents = {path: _extend(experiment, path, rows)[0] for path, rows in rows_by_file.items()}
    train = excluding(for_train, held_out)
    if seal and held_out:
        _save(source, {}, save, train, held_out, is_sample=True)
        add_to_seal(
            experiment, seal.with_rows(sealed_rows), replace(cases, train=cases.train + train, holdout=held_out)
        )
    _save(source, contents, save, train, held_out, is_sample=split)
    moved_ids = {case.id for case in moved}
    return Added(
        file=str(target),
        added=[case.id for case in new],
        moved=sorted(moved_ids),
        already=[case.id for case in present if case.id not in moved_ids],
        held_out=[case.id for case in held_out],
        drafts=[case.id for case in new if status_of(case) == DRAFT],
        skipped=len(incoming) - len(new) - len(present),
    )


def _appended(
    experiment: Experiment | PartialExperiment, path: Path, new_rows: Sequence[IncomingRow]
) -> tuple[dict[Path, bytes], list[Case]]:
    """Returns what to save to add the rows to a file, and the new cases as they will be read from it.

    Raises InputError unless they can be run and scored, and their ids are free.
    """
    if not new_rows:
        return {}, []
    content, all_rows = _extend(experiment, path, new_rows)
    locations = experiment.cases.locations
    reader = _reader_of(experiment)
    problems = Problems()
    # The old rows are read too, since a row without an id is numbered among its copies.
    for old_row in all_rows[: -len(new_rows)]:
        reader.case(old_row)
    new = []
    for written, row in zip(all_rows[-len(new_rows) :], new_rows, strict=True):
        with problems.collect(row.entry.place):
            case = reader.case(written)
            if case.id in locations:
                raise InputError(Notice("adding.id_taken", id=case.id, other=locations[case.id]))
            new.append(CaseEntry(case, row.entry.place))
    is_whole = not sealed_path(experiment.source.path).exists()
    old = [CaseEntry(case, locations[case.id]) for case in experiment.cases.all]
    try:
        problems.raise_any()
        check_cases(
            experiment.source, experiment.baseline, experiment.metrics, old + new, calling=False, is_whole=is_whole
        )
    except InputError as error:
        raise InputError(*error.problems, Notice("adding.nothing_added")) from None
    return {path: content}, [entry.case for entry in new]


def _extend(
    experiment: Experiment | PartialExperiment, path: Path, rows: Sequence[IncomingRow]
) -> tuple[bytes, list[Row]]:
    """Returns a file's content with the rows added, and all its rows as they read back. A table may gain columns."""
    if not path.exists():
        check_writable(path)
    may_add = [experiment.source.settings.cases.columns.id, "metrics", *OWN_FIELDS]
    # A field that is typed on the command line and has no column is more likely a typo.
    may_add += [name for row in rows if row.is_from_file for name in row.values]
    return case_file(path, _reader_of(experiment).layout).extend(
        [row.values for row in rows], [*dict.fromkeys(may_add)]
    )


def _save(
    source: Source,
    contents: Mapping[Path, bytes],
    save: Save,
    train: Sequence[Case],
    held_out: Sequence[Case],
    is_sample: bool = False,
) -> None:
    """Records the cases' sides in the lock file, and then saves the case files.

    The `train` cases are marked as ones to keep fixed, unless they are only a sample of ordinary cases.
    """
    # The lock is written first. After a crash in between, a case that is missing from the lock could be held out.
    with open_lock(lock_path(source.path)) as lock:
        train_hashes = {case.id: input_hash(case) for case in train}
        if not is_sample:
            lock.add_to_train(train_hashes)
        lock.place(train_hashes if is_sample else {}, {case.id: input_hash(case) for case in held_out})
    save(contents)

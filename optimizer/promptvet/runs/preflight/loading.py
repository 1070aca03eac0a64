"""Loads an experiment: reads its prompts, metrics and cases, checks them, and splits the cases. It calls no model.

Most commands start here:

    experiment = open_experiment("experiment.yaml", searching=False)
    train, holdout = experiment.cases.train, experiment.cases.holdout

A `Source` is the parsed experiment file. The lock file pins each case to train or holdout, as a package lock file pins
versions. A user may instead list separate held-out files, and the lock then pins no split. A case whose status is
"rejected" stays in its file, but is never run.

If the experiment is sealed, the sealed cases are the held-out set, whatever the lock says. Without the key it is empty.

Commands that create cases must work before any exist, so they load a `PartialExperiment`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.files import Row, case_file, has_known_format
from promptvet.cases.identity import CaseIdentity, input_hash
from promptvet.cases.json_yaml import JsonLinesFile
from promptvet.cases.lock import Lock, lock_path, open_lock, read_lock
from promptvet.cases.reading import CaseEntry, CaseReader
from promptvet.cases.sealed import (
    Seal,
    SealedFile,
    SealedPlace,
    open_seal,
    quoting_no_sealed_case,
    read_sealed,
    sealed_path,
)
from promptvet.cases.split import CaseSet, Split
from promptvet.config.files import state_folder
from promptvet.config.folders import is_under
from promptvet.config.loading import (
    AnyExperiment,
    Source,
    read_baseline,
    read_metrics,
    read_source,
    read_variants,
)
from promptvet.config.objects import is_in_python
from promptvet.config.prompts import Candidate, all_fields
from promptvet.config.rows import Rows
from promptvet.errors import InputError, Problems
from promptvet.evaluation.agents.builtin import check_agent
from promptvet.evaluation.agents.workspace import files_folders, folder_for
from promptvet.evaluation.calibration.labels import JUDGE_VERDICTS
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice, Warn, log_warning
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import past_runs
from promptvet.runs.preflight.case_checks import argument_fields, blind_model_problems, check_fields, template_problems
from promptvet.runs.preflight.code import own_outputs, with_code
from promptvet.runs.preflight.command_checks import command_problems
from promptvet.runs.preflight.experiment_checks import (
    build_scoring,
    check_gate,
    check_metrics,
    check_models,
    check_scorable,
    check_tracking,
)
from promptvet.runs.preflight.seal_checks import check_seal_not_lost, loading_only_sealed_code
from promptvet.runs.preflight.workspaces import with_parents
from promptvet.verdict.holdout import Splitter
from promptvet.verdict.locks import read_locks
from promptvet.verdict.shown import shown_among
from promptvet_metrics import Case, Metric
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.records import digest, fields_in, is_empty, reach


def open_experiment(
    experiment: AnyExperiment,
    *,
    searching: bool,
    calling: bool = True,
    starting: bool = True,
    overrides: Mapping[str, Mapping[str, Any]] = {},
    warn: Warn = log_warning,
) -> Experiment:
    """Loads an experiment as `load_experiment` does, and saves the split of any new cases in the lock file.

    `overrides` holds settings from the command line, by section and key.
    """
    source = read_source(experiment, overrides)
    with _lock_for(source) as lock:
        return load_experiment(source, lock, searching=searching, calling=calling, starting=starting, warn=warn)


@loading_only_sealed_code
def load_experiment(
    source: Source,
    lock: Lock,
    *,
    searching: bool,
    calling: bool = True,
    starting: bool = True,
    warn: Warn = log_warning,
) -> Experiment:
    """Checks an experiment and splits its cases. Raises InputError with every mistake that it can find.

    It writes nothing: new cases are assigned to train or holdout in `lock`, which the caller must save. With
    `searching`, the search's models and strategy are checked too. With `calling=False`, for commands that call no
    model, the checks of API keys, the agent and MLflow are skipped. `starting` is as in `check_agent`.
    """
    if not source.is_complete:
        raise InputError(Notice("python.not_here", name=source.name))
    problems = Problems()
    baseline = Candidate({})
    variants = {}
    metrics = {}
    with problems.collect():
        baseline = read_baseline(source)
        variants = read_variants(source, baseline)
    with problems.collect():
        metrics = read_metrics(source.document)
    if calling:
        with problems.collect():
            check_models(source, searching, warn)
        with problems.collect():
            check_agent(source, starting)
        with problems.collect():
            check_tracking(source, searching, warn)
    reader = case_reader(source, baseline, metrics)
    sealed_file, seal = _read_seal(source)
    with problems.collect(source.place("cases")):
        files = reader.files(train_patterns(source))
        held_out_files = reader.files(holdout_patterns(source))
        if sealed_file:
            entries, held_out_entries = _read_beside_seal(source, reader, lock, seal)
        elif source.objects.rows or any(file.exists() for file in files):
            entries = _read_cases(source, reader, train_patterns(source))
            held_out_entries = _read_cases(source, reader, holdout_patterns(source))
        else:
            raise InputError(*(Notice("file.missing_cases", path=file) for file in files))
    if problems and not sealed_file:
        # Its case files may be empty because it was sealed.
        check_seal_not_lost(source.path)
    problems.raise_any()

    if not _not_rejected(entries) and not sealed_file:
        raise InputError(Notice("experiment.all_rejected", place=source.place("cases")))
    in_use = _not_rejected(entries + held_out_entries)
    locked_away = sealed_file.cases if sealed_file and not seal else 0
    scoring = check_cases(source, baseline, metrics, in_use, calling=calling, warn=warn, is_whole=not locked_away)
    check_gate(source, scoring, [entry.case for entry in in_use], is_whole=not sealed_file)
    hidden = _hidden_paths(source, [*files, *held_out_files], scoring, entries + held_out_entries)
    folders = _task_folders(source, scoring, in_use)
    _check_parts_hold_none(source, hidden)
    cases = _split(source, baseline, entries, held_out_entries, lock, warn)
    experiment = Experiment(
        source,
        baseline,
        variants,
        metrics,
        scoring,
        cases,
        hidden=hidden,
        is_sealed=bool(sealed_file),
        cipher=seal.cipher if seal else None,
        locked_away=locked_away,
        task_folders=folders,
    )
    return with_code(experiment) if calling and source.settings.in_worktree else experiment


def _read_cases(source: Source, reader: CaseReader, patterns: list[str], may_lack: bool = False) -> list[CaseEntry]:
    """Returns the cases that a key of `cases` gives, as rows or as files. With `may_lack`, there need be none."""
    if rows := source.objects.rows.get("".join(patterns)):
        return [] if may_lack and not rows.places else _read_rows(reader, rows)
    return read_any_cases(reader, patterns) if may_lack else reader.read(patterns)


def _read_rows(reader: CaseReader, rows: Rows) -> list[CaseEntry]:
    read = JsonLinesFile(Path(rows.name), reader.layout).rows_in(rows.content)
    return reader.read_rows(Row(place, row.values) for place, row in zip(rows.places, read, strict=True))


def _read_seal(source: Source) -> tuple[SealedFile | None, Seal | None]:
    """Returns the sealed file, if any, and its seal, given the key. Raises InputError if its rows are on the move."""
    file = read_sealed(source.path)
    if file and file.unfinished:
        raise InputError(Notice("sealing.unfinished", file=str(source.path), command=file.unfinished))
    return file, open_seal(source.path)


def _read_beside_seal(
    source: Source, reader: CaseReader, lock: Lock, seal: Seal | None
) -> tuple[list[CaseEntry], list[CaseEntry]]:
    """Returns a sealed experiment's train cases and, given its open `seal`, its held-out ones."""
    entries = read_any_cases(reader, train_patterns(source))
    # A holdout file keeps the rows that were not sealed as they had been seen. Any other waits for the next sealing.
    unsealed = read_any_cases(deepcopy(reader), holdout_patterns(source)) if holdout_patterns(source) else []
    entries += [entry for entry in unsealed if lock.train.get(entry.case.id) == input_hash(entry.case)]
    if not seal:
        return entries, []
    places = {entry.case.id: entry.place for entry in entries}
    rows = [Row(SealedPlace(f'{seal.path}: case "{row.id}"'), row.values) for row in seal.contents.rows]
    id_column = source.settings.cases.columns.id
    for row in seal.contents.rows:
        if row.id in places and not is_empty(reach(reader.normalize_keys(row.values), id_column)):
            raise InputError(Notice("sealing.id_taken", place=places[row.id], case=row.id))
    with quoting_no_sealed_case(row.place for row in rows):
        return entries, reader.read_rows(rows, [source.folder / row.file for row in seal.contents.rows])


def _task_folders(source: Source, scoring: Scoring, entries: Sequence[CaseEntry]) -> frozenset[Path]:
    if not source.settings.agent.workspace:
        return frozenset()
    tests = files_folders(source.folder, scoring.metrics_for, [entry.case for entry in entries])
    return frozenset(_workspaces(source, entries).union(*tests.values()))


def _workspaces(source: Source, entries: Sequence[CaseEntry]) -> set[Path]:
    template = source.settings.agent.workspace
    return {path for entry in entries if (path := folder_for(template, source.folder, entry.case))}


def _hidden_paths(source: Source, files: list[Path], scoring: Scoring, entries: Sequence[CaseEntry]) -> frozenset[Path]:
    """Returns what no agent may find: the cases and their attachments, `command` metrics' tests, and all state."""
    paths = [*files, lock_path(source.path), sealed_path(source.path)]
    has_own_workspace = bool(fields_in(source.settings.agent.workspace))
    for entry in entries if source.settings.cases.attachments else ():
        # A file in the case's own workspace is part of its task.
        own = _workspaces(source, [entry]) if has_own_workspace else set()
        paths += [Path(part["path"]) for part in entry.case.attachments if not is_under(Path(part["path"]), own)]
    if source.settings.agent.workspace:
        workspaces = _workspaces(source, entries)
        tests = files_folders(source.folder, scoring.metrics_for, [entry.case for entry in entries])
        paths += with_parents(source, tests, keep=workspaces)
        for folder in workspaces & {Path.cwd(), *Path.cwd().parents, *source.path.resolve().parents}:
            paths += [file for file in own_outputs(folder) if not is_under(file, source.parts.whole_files())]
    # The state folder may be one that the user has other files in.
    home = state_folder()
    paths += [*home.glob("journal.db*"), *home.glob("mlflow*"), home / "evidence.json", home / "exports.json"]
    if not source.folder.resolve().is_relative_to(home):
        paths.append(home)
    return frozenset(path.resolve() for path in paths)


def _check_parts_hold_none(source: Source, hidden: frozenset[Path]) -> None:
    """Raises InputError if a part is or holds a hidden path, which the agent and the proposer would then be given."""
    for part in source.settings.prompt:
        place = source.parts.place(part).file.resolve()
        if held := sorted(path for path in hidden if path.is_relative_to(place) and path.exists()):
            raise InputError(Notice("prompt_error.holds_hidden", place=source.place("prompt", part), file=held[0]))


def count_shown_as_train(experiment: Experiment, is_search: bool) -> Experiment:
    """Returns the experiment with the held-out cases that the change's author may have read counted as train.

    The author of a `vet`'s challenger is a person. A search reads only train, so a case that has been shown still tests
    it, unless a person has steered it: by `guidance`, by `prompts`, or by editing the first prompt since.
    """
    cases = experiment.cases
    shown = shown_among(cases.holdout, cases.identity, read_locks(experiment.lock_path))
    seen_ids = set(shown)
    if is_search and not experiment.settings.search.guidance and not experiment.variants:
        prompt = digest(experiment.baseline.prompts)
        seen_ids = {case_id for case_id, record in shown.items() if record.prompt != prompt}
    seen_ids |= {case.id for case in once_in_train(experiment, cases.confirmable) if case.id not in shown}
    return experiment.with_shown([case for case in cases.holdout if case.id in seen_ids])


def once_in_train(experiment: Experiment, cases: Sequence[Case]) -> list[Case]:
    """Returns the cases that an earlier run had in train, and so may have shown, under another split or experiment."""
    identity = experiment.cases.identity
    with past_runs() as past:
        keys = past.train_keys()
        # In Python, running a cell again can deal the cases out anew, after an `eval` has shown those in train.
        evaluated = past.evaluated_in_train(only_in_python=not is_in_python(experiment.source.path))
    if experiment.settings.agent.judge:
        # A judge's case is an answer, which is new even if another run has had the input that it answers.
        keys = keys | {result.content for result in evaluated}
        return [case for case in cases if identity.content(case) in keys]
    groups = {result.group for result in evaluated}
    keys = keys | groups | {input_hash(result.case) for result in evaluated}
    # A new column changes a case's content. Its input still tells it, unless other cases have that too.
    inputs = Counter(map(input_hash, cases))
    known_inputs = {hashed for hashed, count in inputs.items() if count == 1} & keys
    return [
        case
        for case in cases
        if identity.content(case) in keys or identity.group(case) in groups or input_hash(case) in known_inputs
    ]


def with_cases_of(
    experiment: Experiment, file: Path, winner: Candidate, warn: Warn, rows: Rows | None = None
) -> tuple[Experiment, list[Case]]:
    """Reads a file of fresh cases, or else the `rows`, on which `promptvet confirm` is to test an earlier `winner`.

    Returns the experiment with its scoring extended to those cases, and the cases sorted by id. Raises InputError
    unless both the baseline and the winner can be run and scored on each of them.
    """
    source = experiment.source
    cases = experiment.cases
    # The file is named on the command line, so its path is relative to the working directory.
    reader = case_reader(source, experiment.baseline, experiment.metrics, folder=Path())
    all_entries = _read_rows(reader, rows) if rows else reader.read([str(file)])
    entries = _not_rejected(all_entries)
    if not entries:
        raise InputError(Notice("vet_error.all_rejected", path=file))
    # A metric or a slot need not apply to any fresh case, as long as it applies to some case of the experiment.
    existing_entries = [CaseEntry(case, cases.locations[case.id]) for case in cases.all]
    for candidate in (experiment.baseline, winner):
        scoring = check_cases(source, candidate, experiment.metrics, [*existing_entries, *entries], warn=warn)
    identity = cases.identity.with_sources([*cases.all, *cases.rejected, *(entry.case for entry in all_entries)])
    hidden = experiment.hidden | _hidden_paths(source, reader.files([str(file)]), scoring, all_entries)
    extended = replace(experiment, scoring=scoring, cases=replace(cases, identity=identity), hidden=hidden)
    extended = replace(extended, task_folders=experiment.task_folders | _task_folders(source, scoring, entries))
    return extended, sorted((entry.case for entry in entries), key=lambda case: case.id)


@dataclass(frozen=True)
class PartialExperiment:
    """An experiment that may have no cases yet, for `cases generate` and `cases add`."""

    source: Source
    baseline: Candidate
    metrics: dict[str, Metric]
    cases: CaseSet
    warn: Warn

    def reader(self) -> CaseReader:
        """Returns a new case reader. A reader remembers the ids that it has read, so each pass needs a new one."""
        return case_reader(self.source, self.baseline, self.metrics)

    def train_files(self) -> list[Path]:
        """Returns the files of `train_patterns`, which need not exist."""
        return self.reader().files(train_patterns(self.source))

    def holdout_files(self) -> list[Path]:
        """Returns the user's own files of held-out cases, which need not exist."""
        return self.reader().files(holdout_patterns(self.source))

    def reads(self, path: Path) -> bool:
        """Returns whether the path is one of the experiment's case files."""
        return path.resolve() in [file.resolve() for file in [*self.train_files(), *self.holdout_files()]]

    def as_case(self, row: Mapping[str, Any]) -> Case:
        """Returns the case in a row. Raises InputError unless it fills the prompt and can be scored."""
        entry = CaseEntry(self.reader().case(Row("", dict(row))), Notice("phrase.the_case"))
        Problems(template_problems(self.source, self.baseline, [entry])).raise_any()
        check_scorable(self.source, self.metrics, [entry])
        return entry.case


@loading_only_sealed_code
def open_partial_experiment(source: Source, warn: Warn) -> PartialExperiment:
    """Loads an experiment whose case files may be missing or empty, and saves the split of new cases in the lock file.

    Raises InputError with every mistake in its prompts, metrics and case files.
    """
    problems = Problems()
    baseline = Candidate({})
    metrics = {}
    with problems.collect():
        baseline = read_baseline(source)
        problems += template_problems(source, baseline, [])
    with problems.collect():
        metrics = read_metrics(source.document)
    reader = case_reader(source, baseline, metrics)
    sealed_file, seal = _read_seal(source)
    with problems.collect(source.place("cases")):
        if sealed_file:
            entries, held_out_entries = _read_beside_seal(source, reader, read_lock(lock_path(source.path)), seal)
        else:
            entries = _read_cases(source, reader, train_patterns(source), may_lack=True)
            held_out_entries = _read_cases(source, reader, holdout_patterns(source), may_lack=True)
    problems.raise_any()
    with _lock_for(source) as lock:
        cases = _split(source, baseline, entries, held_out_entries, lock, warn)
    return PartialExperiment(source, baseline, metrics, cases, warn)


def case_reader(
    source: Source, baseline: Candidate, metrics: Mapping[str, Metric], folder: Path | None = None
) -> CaseReader:
    """Returns a case reader that knows which fields the prompts, metrics and agent use.

    Relative paths start from `folder`, which defaults to the experiment file's folder.
    """
    settings = source.settings
    used = all_fields(baseline.prompts.values(), settings.syntax)
    used += [name for metric in metrics.values() for name in metric.fields()]
    if any(isinstance(metric, Grounded) for metric in metrics.values()):
        used.append("context")
    used += argument_fields(settings)
    labels = {}
    if settings.agent.judge:
        used.append(settings.agent.judge)
        if any(metric.type == "equals" for metric in metrics.values()):
            labels = JUDGE_VERDICTS
    if settings.agent.tools:
        used += ["tool_faults", "tool_results"]
    folder = folder or source.folder
    return CaseReader(settings.cases, folder, used, settings.agent.recorded, settings.goal_field, labels)


@loading_only_sealed_code
def check_cases(
    source: Source,
    baseline: Candidate,
    metrics: dict[str, Metric],
    entries: Sequence[CaseEntry],
    calling: bool = True,
    warn: Warn = log_warning,
    is_whole: bool = True,
) -> Scoring:
    """Returns how these cases are scored. Raises InputError unless each one fills the prompts and can be scored.

    With `calling`, it also checks that the judges and the embedder can be called. Unless the set `is_whole`, a metric
    or a column may apply to none of it.
    """
    problems = Problems()
    with problems.collect():
        if entries:
            check_fields(source, baseline, entries, is_whole)
    with problems.collect():
        scoring = build_scoring(source, metrics, entries, is_whole)
        if calling:
            check_metrics(source, scoring, warn)
            problems += blind_model_problems(source, scoring, [entry.case for entry in entries], source.place("model"))
            problems += command_problems(source, scoring.metrics_for, entries)
    with quoting_no_sealed_case(entry.place for entry in entries):
        problems.raise_any()
    return scoring


def train_patterns(source: Source) -> list[str]:
    """Returns the paths and globs of the main case files.

    If promptvet draws the split, these files hold the held-out cases as well as the train cases.
    """
    return source.settings.cases.path or source.settings.cases.train


def holdout_patterns(source: Source) -> list[str]:
    """Returns the paths and globs of the user's own held-out files. There are none if promptvet draws the split."""
    holdout = source.settings.cases.holdout
    return holdout if isinstance(holdout, list) else []


def _lock_for(source: Source) -> AbstractContextManager[Lock]:
    """Opens the lock file for writing, or read-only if the user lists the held-out files and so no split is saved."""
    path = lock_path(source.path)
    return nullcontext(read_lock(path)) if isinstance(source.settings.cases.holdout, list) else open_lock(path)


def read_any_cases(reader: CaseReader, patterns: list[str]) -> list[CaseEntry]:
    """Returns the cases in the files that exist and have rows. A file of an unknown format is still refused."""
    existing = [file for file in reader.files(patterns) if file.exists()]
    return reader.read_files(
        [file for file in existing if not has_known_format(file) or case_file(file, reader.layout).has_rows()]
    )


def _split(
    source: Source,
    baseline: Candidate,
    entries: list[CaseEntry],
    held_out_entries: list[CaseEntry],
    lock: Lock,
    warn: Warn,
) -> CaseSet:
    """Splits the cases into train and holdout, and pins new ones in `lock`.

    `held_out_entries` come from the held-out files that the user lists, if any.
    """
    settings = source.settings
    all_entries = entries + held_out_entries
    cases = [entry.case for entry in _not_rejected(entries)]
    held_out_cases = [entry.case for entry in _not_rejected(held_out_entries)]
    identity = CaseIdentity.of(settings, all_fields(baseline.prompts.values(), settings.syntax), cases)
    if seal := open_seal(source.path):
        identity = CaseIdentity(settings, seal.contents.prompt_fields, seal.contents.by_input)
    identity = identity.with_sources([entry.case for entry in all_entries])
    if sealed_path(source.path).exists():
        # The next sealing may hold out a new row, unless a run records that it has used it, as it does for drafts.
        new_ids = {case.id for case in cases if case.id not in lock.train and case.id not in lock.used_drafts}
        split = Split(cases, held_out_cases, waiting_ids=frozenset(() if holdout_patterns(source) else new_ids))
    else:
        with past_runs() as past:
            split = Splitter(identity, lock, lock_path(source.path), past, warn).split(cases, held_out_cases)
    locations = {entry.case.id: entry.place for entry in all_entries}
    rejected = [entry.case for entry in all_entries if status_of(entry.case) == REJECTED]
    return CaseSet(
        split.train,
        split.holdout,
        identity,
        locations,
        rejected,
        left_out=frozenset(seal.contents.left_out if seal else ()),
        waiting_ids=split.waiting_ids,
        returning_ids=split.returning_ids,
    )


def _not_rejected(entries: Sequence[CaseEntry]) -> list[CaseEntry]:
    return [entry for entry in entries if status_of(entry.case) != REJECTED]

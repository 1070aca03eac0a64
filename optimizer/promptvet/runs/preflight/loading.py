"""Loads and checks all of an experiment, before any call."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.files import Row, case_file, has_known_format
from promptvet.cases.identity import CaseIdentity
from promptvet.cases.lock import Lock, lock_path, open_lock, read_lock
from promptvet.cases.reading import CaseEntry, CaseReader
from promptvet.cases.split import CaseSet
from promptvet.config.loading import Source, read_baseline, read_metrics, read_source, read_variants
from promptvet.config.prompts import Candidate, all_fields
from promptvet.errors import InputError, Problems
from promptvet.evaluation.agents.builtin import check_agent
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Warn, log_warning
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import past_runs
from promptvet.runs.preflight.case_checks import check_fields, template_problems
from promptvet.runs.preflight.experiment_checks import (
    build_scoring,
    check_gate,
    check_metrics,
    check_models,
    check_scorable,
    check_tracking,
)
from promptvet.verdict.holdout import Splitter
from promptvet_metrics import Case, Metric
from promptvet_metrics.grounding import Grounded


def open_experiment(
    path: str | PathLike[str],
    *,
    searching: bool,
    calling: bool = True,
    overrides: Mapping[str, Mapping[str, Any]] = {},
    warn: Warn = log_warning,
) -> Experiment:
    """Loads an experiment file for a command, and saves the side of each new case in its lock file."""
    source = read_source(Path(path), overrides)
    with _lock_for(source) as lock:
        return load_experiment(source, lock, searching=searching, calling=calling, warn=warn)


def load_experiment(
    source: Source, lock: Lock, *, searching: bool, calling: bool = True, warn: Warn = log_warning
) -> Experiment:
    """Checks an experiment and splits its cases. Raises InputError with every mistake that it can see.

    It writes nothing: new cases are placed in `lock`, which is the caller's to save. Unless it is for `calling`, the
    keys and the agent are not checked.
    """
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
            check_agent(source)
        with problems.collect():
            check_tracking(source, searching, warn)
    reader = case_reader(source, baseline, metrics, warn=warn)
    with problems.collect(source.place("cases")):
        files = reader.files(train_patterns(source))
        if not any(file.exists() for file in files):
            advice = "Create it, correct the path, or draft cases with `promptvet cases generate`."
            raise InputError(*(f"{file}: no such file. {advice}" for file in files))
        entries = reader.read_files(files)
        held_out_entries = reader.read(holdout_patterns(source))
    problems.raise_any()

    if not _not_rejected(entries):
        raise InputError(f"{source.place('cases')}: every case to train on is rejected. Approve some, or add others.")
    in_use = _not_rejected(entries + held_out_entries)
    scoring = check_cases(source, baseline, metrics, in_use, calling, warn)
    check_gate(source, scoring, [entry.case for entry in in_use])
    cases = _split(source, baseline, entries, held_out_entries, lock, warn)
    return Experiment(source, baseline, variants, metrics, scoring, cases)


def with_cases_of(experiment: Experiment, file: Path, winner: Candidate, warn: Warn) -> tuple[Experiment, list[Case]]:
    """Returns the experiment, ready to score the cases of another file too, and those cases in order of id.

    Raises InputError unless both its baseline and the `winner` can be run and scored on each of them.
    """
    source = experiment.source
    cases = experiment.cases
    all_entries = case_reader(source, experiment.baseline, experiment.metrics, Path(), warn).read([str(file)])
    entries = _not_rejected(all_entries)
    if not entries:
        raise InputError(f"{file}: every case is rejected. Give fresh cases.")
    for candidate in (experiment.baseline, winner):
        check_cases(source, candidate, experiment.metrics, entries, warn=warn)
    own_entries = [CaseEntry(case, cases.locations[case.id]) for case in cases.all]
    scoring = build_scoring(source, experiment.metrics, [*own_entries, *entries])
    identity = cases.identity.with_sources([*cases.all, *cases.rejected, *(entry.case for entry in all_entries)])
    extended = replace(experiment, scoring=scoring, cases=replace(cases, identity=identity))
    return extended, sorted((entry.case for entry in entries), key=lambda case: case.id)


@dataclass(frozen=True)
class PartialExperiment:
    """An experiment that may have no cases yet, as the commands that draft and add cases need it."""

    source: Source
    baseline: Candidate
    metrics: dict[str, Metric]
    cases: CaseSet
    warn: Warn

    def reader(self) -> CaseReader:
        """Returns a new reader, which has seen no ids."""
        return case_reader(self.source, self.baseline, self.metrics, warn=self.warn)

    def train_files(self) -> list[Path]:
        """Returns the train files, which need not exist. Unless the split is the user's own, they hold both sides."""
        return self.reader().files(train_patterns(self.source))

    def holdout_files(self) -> list[Path]:
        """Returns the user's own files of held-out cases, which need not exist."""
        return self.reader().files(holdout_patterns(self.source))

    def reads(self, path: Path) -> bool:
        """Returns whether the path is one of its case files."""
        return path.resolve() in [file.resolve() for file in [*self.train_files(), *self.holdout_files()]]

    def as_case(self, row: Mapping[str, Any]) -> Case:
        """Returns the case in a row. Raises InputError unless it fills the prompt and can be scored."""
        entry = CaseEntry(self.reader().case(Row("", dict(row))), "the case")
        Problems(template_problems(self.source, self.baseline, [entry])).raise_any()
        check_scorable(self.source, self.metrics, [entry])
        return entry.case


def open_partial_experiment(source: Source, warn: Warn) -> PartialExperiment:
    """Loads an experiment whose case files may be missing or empty, and saves the side of each new case in its lock.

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
    reader = case_reader(source, baseline, metrics, warn=warn)
    with problems.collect(source.place("cases")):
        entries = _read_any_cases(reader, train_patterns(source))
        held_out_entries = _read_any_cases(reader, holdout_patterns(source))
    problems.raise_any()
    with _lock_for(source) as lock:
        cases = _split(source, baseline, entries, held_out_entries, lock, warn)
    return PartialExperiment(source, baseline, metrics, cases, warn)


def case_reader(
    source: Source,
    baseline: Candidate,
    metrics: Mapping[str, Metric],
    folder: Path | None = None,
    warn: Warn = log_warning,
) -> CaseReader:
    """Returns a reader that knows the fields that the experiment uses. Paths start from its folder by default."""
    settings = source.settings
    used = all_fields(baseline.prompts.values(), settings.syntax)
    used += [name for metric in metrics.values() for name in metric.fields()]
    if any(isinstance(metric, Grounded) for metric in metrics.values()):
        used.append("context")
    if settings.agent.judge:
        used.append(settings.agent.judge)
    if settings.agent.tools:
        used += ["tool_faults", "tool_results"]
    return CaseReader(settings.cases, folder or source.folder, used, settings.agent.recorded, settings.goal_field, warn)


def check_cases(
    source: Source,
    baseline: Candidate,
    metrics: dict[str, Metric],
    entries: Sequence[CaseEntry],
    calling: bool = True,
    warn: Warn = log_warning,
) -> Scoring:
    """Returns the scoring for these cases. Raises InputError unless each one fills the prompts and can be scored.

    If it is for `calling`, the models that the metrics need are checked too.
    """
    problems = Problems()
    with problems.collect():
        check_fields(source, baseline, entries)
    with problems.collect():
        scoring = build_scoring(source, metrics, entries)
        if calling:
            check_metrics(source, scoring, warn)
    problems.raise_any()
    return scoring


def train_patterns(source: Source) -> list[str]:
    """Returns the paths and globs of the train files, which hold both sides unless the split is the user's own."""
    return source.settings.cases.path or source.settings.cases.train


def holdout_patterns(source: Source) -> list[str]:
    """Returns the paths and globs of the user's own held-out files. There are none if promptvet draws the split."""
    holdout = source.settings.cases.holdout
    return holdout if isinstance(holdout, list) else []


def _lock_for(source: Source) -> AbstractContextManager[Lock]:
    """Opens the lock to be changed, unless the user's own files make the split, which places nothing in it."""
    path = lock_path(source.path)
    return nullcontext(read_lock(path)) if isinstance(source.settings.cases.holdout, list) else open_lock(path)


def _read_any_cases(reader: CaseReader, patterns: list[str]) -> list[CaseEntry]:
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
    """Splits the cases, and places new ones in `lock`. `held_out_entries` are from the user's own held-out files."""
    settings = source.settings
    all_entries = entries + held_out_entries
    cases = [entry.case for entry in _not_rejected(entries)]
    held_out_cases = [entry.case for entry in _not_rejected(held_out_entries)]
    identity = CaseIdentity.of(settings, all_fields(baseline.prompts.values(), settings.syntax), cases)
    identity = identity.with_sources([entry.case for entry in all_entries])
    with past_runs() as past:
        split = Splitter(identity, lock, lock_path(source.path), past, warn).split(cases, held_out_cases)
    locations = {entry.case.id: entry.place for entry in all_entries}
    rejected = [entry.case for entry in all_entries if status_of(entry.case) == REJECTED]
    return CaseSet(
        split.train, split.holdout, identity, locations, rejected, waiting=split.waiting, returning=split.returning
    )


def _not_rejected(entries: Sequence[CaseEntry]) -> list[CaseEntry]:
    return [entry for entry in entries if status_of(entry.case) != REJECTED]

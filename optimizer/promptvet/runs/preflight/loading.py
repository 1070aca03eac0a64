"""Loads and checks all of an experiment, before any call."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.cases.fields import REJECTED, status_of
from promptvet.cases.formats import READERS, Layout
from promptvet.cases.identity import CaseIdentity
from promptvet.cases.lock import Lock, lock_path, open_lock, read_lock
from promptvet.cases.reading import CaseReader, Entry
from promptvet.cases.split import CaseSet
from promptvet.cases.tables import Row
from promptvet.config.loading import Source, read_baseline, read_metrics, read_source, read_variants
from promptvet.config.prompts import Candidate, all_fields
from promptvet.errors import InputError, Problems
from promptvet.evaluation.agents.kinds import check_agent
from promptvet.evaluation.objectives import LabelObjective
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Warn, log_warning
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.store import past_runs
from promptvet.runs.preflight.case_checks import check_fields, unfillable
from promptvet.runs.preflight.metric_checks import build_scoring, check_scorable
from promptvet.runs.preflight.model_checks import check_gate, check_metrics, check_models, check_tracking
from promptvet.verdict.holdout import Splitter
from promptvet_metrics import Case, Metric
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.values import is_empty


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


def _lock_for(source: Source) -> AbstractContextManager[Lock]:
    """Opens the lock to be changed, unless the user's own files make the split, which places nothing in it."""
    path = lock_path(source.path)
    return nullcontext(read_lock(path)) if isinstance(source.settings.cases.holdout, list) else open_lock(path)


def load_experiment(
    source: Source, lock: Lock, *, searching: bool, calling: bool = True, warn: Warn = log_warning
) -> Experiment:
    """Checks an experiment and splits its cases. Raises InputError with every mistake that it can see.

    It writes nothing: new cases are placed in `lock`, which is the caller's to save. Unless it is for `calling`, the
    keys and the agent are not checked.
    """
    settings, problems = source.settings, Problems()
    baseline, variants, metrics = Candidate({}), {}, {}
    with problems.collect():
        baseline = read_baseline(source)
        variants = read_variants(source, baseline)
    with problems.collect():
        metrics = read_metrics(source.document)
    if calling:
        with problems.collect():
            check_models(source, searching)
        with problems.collect():
            check_agent(source)
        with problems.collect():
            check_tracking(source, searching, warn)
    reader, holdout = case_reader(source, baseline, metrics, warn=warn), settings.cases.holdout
    with problems.collect(source.place("cases")):
        files = reader.files(settings.cases.path or settings.cases.train)
        if not any(each.exists() for each in files):
            advice = "Create it, correct the path, or draft cases with `promptvet cases generate`."
            raise InputError(*(f"{each}: no such file. {advice}" for each in files))
        entries = reader.read_files(files)
        held_entries = reader.read(holdout) if isinstance(holdout, list) else []
    problems.raise_any()

    if not not_rejected(entries):
        raise InputError(f"{source.place('cases')}: every case to train on is rejected. Approve some, or add others.")
    in_use = not_rejected(entries + held_entries)
    scoring = admit(source, baseline, metrics, in_use, calling)
    check_gate(source, scoring, [entry.case for entry in in_use])
    cases = divide(source, baseline, entries, held_entries, lock, warn)
    return Experiment(source, baseline, variants, metrics, scoring, cases)


def with_cases_of(experiment: Experiment, file: Path, winner: Candidate, warn: Warn) -> tuple[Experiment, list[Case]]:
    """Returns the experiment, ready to score the cases of another file too, and those cases by id.

    Raises InputError unless both its baseline and the `winner` can be run and scored on each of them.
    """
    source, cases = experiment.source, experiment.cases
    read = case_reader(source, experiment.baseline, experiment.metrics, Path(), warn).read([str(file)])
    entries = not_rejected(read)
    if not entries:
        raise InputError(f"{file}: every case is rejected. Give fresh cases.")
    for candidate in (experiment.baseline, winner):
        admit(source, candidate, experiment.metrics, entries)
    own_entries = [Entry(case, cases.locations[case.id]) for case in cases.all]
    scoring = build_scoring(source, experiment.metrics, [*own_entries, *entries])
    identity = cases.identity.with_sources([*cases.all, *cases.rejected, *(entry.case for entry in read)])
    extended = replace(experiment, scoring=scoring, cases=replace(cases, identity=identity))
    return extended, sorted((entry.case for entry in entries), key=lambda case: case.id)


def divide(
    source: Source, baseline: Candidate, entries: list[Entry], held_entries: list[Entry], lock: Lock, warn: Warn
) -> CaseSet:
    """Splits the cases, and places new ones in `lock`. `held_entries` are from the user's own held-out file."""
    settings, read = source.settings, entries + held_entries
    cases, held_cases = ([entry.case for entry in not_rejected(each)] for each in (entries, held_entries))
    identity = CaseIdentity.of(settings, all_fields(baseline.prompts.values(), settings.syntax), cases)
    identity = identity.with_sources([entry.case for entry in read])
    with past_runs() as past:
        split = Splitter(identity, lock, lock_path(source.path), past, warn).split(cases, held_cases)
    locations = {entry.case.id: entry.place for entry in read}
    rejected = [entry.case for entry in read if status_of(entry.case) == REJECTED]
    return CaseSet(
        split.train, split.holdout, identity, locations, rejected, waiting=split.waiting, returning=split.returning
    )


def not_rejected(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if status_of(entry.case) != REJECTED]


def case_reader(
    source: Source,
    baseline: Candidate,
    metrics: Mapping[str, Metric],
    folder: Path | None = None,
    warn: Warn = log_warning,
) -> CaseReader:
    used = all_fields(baseline.prompts.values(), source.settings.syntax)
    used += [name for metric in metrics.values() for name in metric.fields()]
    used += ["context"] if any(isinstance(metric, Grounded) for metric in metrics.values()) else []
    agent = source.settings.agent
    used += filter(None, [agent.judge, *(["tool_faults", "tool_results"] if agent.tools else [])])
    return CaseReader(
        source.settings.cases, folder or source.folder, used, agent.recorded, source.settings.goal_field, warn
    )


def admit(
    source: Source, baseline: Candidate, metrics: dict[str, Metric], entries: Sequence[Entry], calling: bool = True
) -> Scoring:
    """Raises InputError unless every case can be rendered and scored."""
    problems = Problems()
    with problems.collect():
        check_fields(source, baseline, entries)
    with problems.collect():
        scoring = build_scoring(source, metrics, entries)
        if calling:
            check_metrics(source, scoring)
    problems.raise_any()
    return scoring


def needed_fields(setup: Experiment) -> dict[str, str]:
    """Each field, with what needs it. A metric may be for only some cases, so it needs only what all of them have."""
    in_prompt = dict.fromkeys(setup.cases.identity.prompt_fields, "the prompt")
    used = {"expected": "the objective"} if isinstance(setup.scoring.objective, LabelObjective) else {}
    used |= {goal: "the simulated user"} if (goal := setup.settings.goal_field) else {}
    for name, metric in setup.metrics.items():
        used |= dict.fromkeys(metric.fields() + ["context"] * isinstance(metric, Grounded), f'the metric "{name}"')
    needed = {
        field: user
        for field, user in (used | in_prompt).items()
        if not any(is_empty(case.get(field)) for case in setup.cases.all)
    }
    # The user's own agent fills its prompts itself, from whatever it likes. Jinja can do without a field.
    needed |= {} if setup.settings.agent.is_own or setup.settings.template == "jinja" else in_prompt
    return {field: user for field, user in needed.items() if field not in ("input", "id")}


@dataclass(frozen=True)
class SoFar:
    source: Source
    baseline: Candidate
    metrics: dict[str, Metric]
    cases: CaseSet

    def reader(self) -> CaseReader:
        return case_reader(self.source, self.baseline, self.metrics)

    def train_files(self) -> list[Path]:
        """Some may not exist yet. Without a split of the user's own, they hold the held-out cases too."""
        return self.reader().files(_patterns(self.source)[0])

    def holdout_files(self) -> list[Path]:
        return self.reader().files(_patterns(self.source)[1])

    def reads(self, path: Path) -> bool:
        return path.resolve() in [each.resolve() for each in [*self.train_files(), *self.holdout_files()]]

    def as_case(self, row: Mapping[str, Any]) -> Case:
        """Raises InputError unless it fills the prompt and can be scored."""
        entry = Entry(self.reader().case(Row("", dict(row))), "the case")
        Problems(unfillable(self.source, self.baseline, [entry])).raise_any()
        check_scorable(self.source, self.metrics, [entry])
        return entry.case


def load_so_far(source: Source) -> SoFar:
    """Passes over a case file that is not there yet, or is empty."""
    problems, baseline, metrics = Problems(), Candidate({}), {}
    with problems.collect():
        baseline = read_baseline(source)
        problems += unfillable(source, baseline, [])
    with problems.collect():
        metrics = read_metrics(source.document)
    reader = case_reader(source, baseline, metrics)
    with problems.collect(source.place("cases")):
        entries, held_entries = (
            reader.read_files(with_rows(reader.files(each), reader.layout)) for each in _patterns(source)
        )
    problems.raise_any()
    with _lock_for(source) as lock:
        return SoFar(source, baseline, metrics, divide(source, baseline, entries, held_entries, lock, log_warning))


def with_rows(files: Iterable[Path], layout: Layout) -> Sequence[Path]:
    """One of an unknown format stays, for the reader to refuse."""
    return [f for f in files if f.exists() and (not (read := READERS.get(f.suffix.lower())) or read(f, layout))]


def _patterns(source: Source) -> tuple[list[str], list[str]]:
    cases = source.settings.cases
    return cases.path or cases.train, cases.holdout if isinstance(cases.holdout, list) else []

"""Loads and checks all of an experiment, before any call."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from promptvet.agents.kinds import check_agent
from promptvet.cases.case_set import CaseSet
from promptvet.cases.identity import CaseIdentity
from promptvet.cases.lock import lock_path
from promptvet.cases.own_fields import REJECTED, status_of
from promptvet.cases.reading import CaseReader, Entry
from promptvet.errors import InputError, Problems
from promptvet.evaluation.scoring import Scoring
from promptvet.experiment.loading import Source, read_baseline, read_metrics, read_source, read_variants
from promptvet.preflight.case_checks import check_fields
from promptvet.preflight.checks import check_gate, check_metrics, check_models
from promptvet.preflight.metric_checks import build_scoring
from promptvet.preflight.tracking_checks import check_tracking
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import all_fields
from promptvet.runtime.setup import Setup
from promptvet.verdict.sides import take_sides
from promptvet_metrics import Metric
from promptvet_metrics.grounding import Grounded


def load(
    path: str | PathLike[str], *, searching: bool, calling: bool = True, overrides: Mapping[str, Mapping[str, Any]] = {}
) -> Setup:
    """Raises InputError with every mistake that it can see. Records new cases in the lock file.

    Unless it is for `calling`, the keys and the agent are not checked.
    """
    source = read_source(Path(path), overrides)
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
            check_tracking(source, searching)
    reader, holdout = case_reader(source, baseline, metrics), settings.cases.holdout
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
    return Setup(source, baseline, variants, metrics, scoring, divide(source, baseline, entries, held_entries))


def divide(source: Source, baseline: Candidate, entries: list[Entry], held_entries: list[Entry]) -> CaseSet:
    """Records new cases in the lock file. `held_entries` are from the user's own file of held-out cases."""
    settings, read = source.settings, entries + held_entries
    cases, held_cases = ([entry.case for entry in not_rejected(each)] for each in (entries, held_entries))
    identity = CaseIdentity.of(settings, all_fields(baseline.prompts.values(), settings.syntax), cases)
    identity = identity.with_sources([entry.case for entry in read])
    split = take_sides(cases, held_cases, identity, lock_path(source.path))
    locations = {entry.case.id: entry.place for entry in read}
    rejected = [entry.case for entry in read if status_of(entry.case) == REJECTED]
    return CaseSet(
        split.train, split.holdout, identity, locations, rejected, waiting=split.waiting, returning=split.returning
    )


def not_rejected(entries: Sequence[Entry]) -> list[Entry]:
    return [entry for entry in entries if status_of(entry.case) != REJECTED]


def case_reader(
    source: Source, baseline: Candidate, metrics: Mapping[str, Metric], folder: Path | None = None
) -> CaseReader:
    used = all_fields(baseline.prompts.values(), source.settings.syntax)
    used += [name for metric in metrics.values() for name in metric.fields()]
    used += ["context"] if any(isinstance(metric, Grounded) for metric in metrics.values()) else []
    agent = source.settings.agent
    used += filter(None, [agent.judge, *(["tool_faults", "tool_results"] if agent.tools else [])])
    return CaseReader(source.settings.cases, folder or source.folder, used, agent.recorded, source.settings.goal_field)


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

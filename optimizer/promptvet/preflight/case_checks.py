"""Checks that the cases hold what the experiment asks of them."""

from collections.abc import Sequence

from promptvet.agents.tools import faults_of, results_of
from promptvet.cases.reading import Entry, is_variable
from promptvet.cases.shapes import Conversation, rows_of, steps_of
from promptvet.errors import InputError, Problems, suggest
from promptvet.experiment.loading import Source
from promptvet.experiment.schema import Experiment
from promptvet.files.limits import MOST_REPEATED_ATTEMPTS
from promptvet.preflight.prompt_checks import unfillable
from promptvet.preflight.simulation_checks import simulation_problems
from promptvet.prompts.candidate import Candidate
from promptvet_metrics import Case
from promptvet_metrics.values import is_empty


def check_fields(source: Source, baseline: Candidate, entries: Sequence[Entry]) -> None:
    """Every column that the experiment names must exist."""
    settings, problems = source.settings.cases, Problems()
    first, agent = entries[0].case, source.settings.agent
    named: list[tuple[tuple[str, ...], str]] = [(("cases", "slices"), name) for name in settings.slices]
    named += [(("cases", "group_by"), settings.group_by)] if settings.group_by else []
    named += [(("agent", "recorded"), agent.recorded)] if agent.recorded else []
    for key in settings.columns.model_fields_set:
        named.append((("cases", "columns", key), getattr(settings.columns, key)))
    for keys, name in named:
        if all(step.get(name) is None for entry in entries for step in (entry.case, *steps_of(entry.case))):
            advice = "Fill it in." if name in first.fields else suggest(name, first.fields, "fields")
            problems.append(f'{source.place(*keys)}: no case has "{name}". {advice}')
    for entry in entries:
        with problems.collect(entry.place):
            for row in rows_of(entry.case):
                _check_case(source.settings, row)
    if agent.judge:
        problems += _unjudgeable(source, agent.judge, baseline, entries)
    problems += simulation_problems(source, entries)
    problems += unfillable(source, baseline, entries)
    if (repeat := source.settings.run.repeat) > 1 and repeat * len(entries) > MOST_REPEATED_ATTEMPTS:
        cause = f"{repeat:,} attempts at each of {len(entries):,} cases are over {MOST_REPEATED_ATTEMPTS:,} in all"
        problems.append(f"{source.place('run', 'repeat')}: {cause}. Lower it.")
    problems.raise_any()


def _unjudgeable(source: Source, field: str, baseline: Candidate, entries: Sequence[Entry]) -> list[str]:
    place = source.place("agent", "judge")
    if not all(isinstance(each, str) for each in baseline.prompts.values()):
        return [f"{source.place('prompt')}: a rubric is plain text. Put it in a .md file."]
    if not is_variable(field, source.settings.cases.columns):
        return [f"{place}: is the input or the label. Name the field that holds the answer to judge."]
    lacking = [entry for entry in entries if is_empty(entry.case.get(field))]
    if len(lacking) == len(entries):
        return [f'{place}: no case has "{field}". {suggest(field, entries[0].case.fields, "fields")}']
    return [f'{entry.place}: has no "{field}" to judge. Fill it in, or remove the case.' for entry in lacking]


def _check_case(settings: Experiment, case: Case) -> None:
    if settings.agent.kind == "tools" and settings.agent.tools:
        faults_of(case, settings.agent.tools)
        results_of(case, settings.agent.tools)
    if isinstance(case, Conversation) and settings.history == "reference":
        for number, turn in enumerate(case.turns[:-1], 1):
            if not turn.reference:
                raise InputError(f'turn {number}: has no reply for `history: reference`. Give it a "reference".')

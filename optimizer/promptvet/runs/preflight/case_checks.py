"""Checks that the cases hold what the experiment asks of them, and that each can fill the prompt."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from promptvet.cases.fields import Conversation, Simulated, rows_of, steps_of
from promptvet.cases.reading import Entry, is_variable, root, variables
from promptvet.config.files import MAX_REPEATED_ATTEMPTS
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate, PromptText, prompt_texts, syntax_for, texts_of
from promptvet.config.settings import Settings
from promptvet.config.templates import Syntax, TemplateFault, signs_in
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.agents.builtin import faults_of, results_of
from promptvet.evaluation.scoring import Scoring
from promptvet.notices import Notice
from promptvet.runs.experiment import Experiment
from promptvet_metrics import Case
from promptvet_metrics.rubrics import Pairwise
from promptvet_metrics.values import is_empty, one_line


def unfillable(source: Source, baseline: Candidate, entries: Sequence[Entry]) -> list[str]:
    """The user's own agent fills its prompts itself, from whatever it likes."""
    if source.settings.agent.is_own:
        return []
    problems = Problems()
    for each in _texts(source, baseline):
        problems += list(_forbidden(source, each)) or _unfilled(source, each, entries)
    return [*problems, *map(str, _wrong_syntax(source, baseline, [each.case for each in entries]))] if problems else []


def template_warnings(setup: Experiment) -> Iterator[Notice]:
    source, syntax = setup.source, setup.settings.syntax
    yield from _wrong_syntax(source, setup.baseline, setup.cases.all)
    for each in [] if source.settings.agent.is_own else _texts(source, setup.baseline):
        for name, line in syntax.names(each.text).items():
            if not any(_has(case, name, syntax) for case in setup.cases.all):
                yield Notice("warning.never_filled", place=each.place(line), name=name)


def _texts(source: Source, baseline: Candidate) -> Iterator[PromptText]:
    for part, content in baseline.prompts.items():
        yield from prompt_texts(content, source.folder / source.settings.prompt.get(part, Path(part)))


def _forbidden(source: Source, prompt: PromptText) -> Iterator[str]:
    columns, syntax = source.settings.cases.columns, source.settings.syntax
    for name, line in syntax.names(prompt.text).items():
        if syntax.is_input(name) or name == "id":
            continue
        if name == columns.input:
            yield f"{prompt.place(line)}: {_slot(name, syntax)}: is the input column. Write {{{{input}}}}."
        elif (goal := source.settings.goal_field) and root(goal) in (name, root(name)):
            cause = "would show the model the simulated user's goal. Remove the placeholder."
            yield f"{prompt.place(line)}: {_slot(name, syntax)}: {cause}"
        elif not is_variable(name, columns):
            cause = "would show the model what is expected of it. Remove the placeholder."
            yield f"{prompt.place(line)}: {_slot(name, syntax)}: {cause}"


def _unfilled(source: Source, prompt: PromptText, entries: Sequence[Entry]) -> Iterator[str]:
    syntax = source.settings.syntax
    names = syntax.names(prompt.text)
    faults = [(entry, fault) for entry in entries for fault in _faults(prompt.text, names, entry.case, syntax)]
    missing = {fault.missing: fault.line for _, fault in faults if fault.missing}
    absent = [name for name in missing if not any(_has(entry.case, name, syntax) for entry in entries)]
    for name in absent:
        advice = suggest(name, ["input", *variables(entries[0].case, source.settings.cases.columns)], "fields")
        cause = f'the cases have no column "{name}". Add it, or remove the placeholder. {advice}'
        yield f"{prompt.place(missing[name])}: {_slot(name, syntax)}: {cause}"
    for entry, fault in faults:
        if not fault.missing:
            yield f"{entry.place}: cannot fill {prompt.place(fault.line)}: {fault.cause}."
        elif fault.missing not in absent:
            yield f'{entry.place}: has no "{fault.missing}", which the prompt needs. Add it.'


def _faults(text: str, names: dict[str, int], case: Case, syntax: Syntax) -> list[TemplateFault]:
    """Only Jinja can ask whether a field is there, so only by filling it can we tell which ones it needs."""
    if syntax.name != "jinja" and (lacking := [name for name in names if not _has(case, name, syntax)]):
        return [TemplateFault(names[name], "", missing=name) for name in lacking]
    try:
        syntax.fill(text, case)
    except TemplateFault as fault:
        return [fault]
    return []


def _has(case: Case, name: str, syntax: Syntax) -> bool:
    """A field that is there but empty is filled in as nothing."""
    is_path = root(name) != name
    return syntax.is_input(name) or name in ("id", *case.fields) or (is_path and case.get(name) is not None)


def _slot(name: str, syntax: Syntax) -> str:
    return f"{{{name}}}" if syntax.name == "format" else f"{{{{{name}}}}}"


def _wrong_syntax(source: Source, baseline: Candidate, cases: Sequence[Case]) -> Iterator[Notice]:
    """One warning for each file."""
    settings, syntax = source.settings, source.settings.syntax
    if settings.agent.judge or settings.agent.recorded:
        return
    known = {name.casefold() for case in cases for name in variables(case, settings.cases.columns)}
    known |= {"input", settings.cases.columns.input.casefold()}
    # An agent's own slots are no columns, so there it is enough that `str.format` accepts the whole prompt.
    texts = [text for content in baseline.prompts.values() for text in texts_of(content)]
    any_name = settings.agent.is_own and not syntax.name and all(map(syntax_for("format").parses, texts))
    warned = set()
    for each in _texts(source, baseline):
        sign = next(signs_in(each.text, syntax, lambda name: any_name or name.casefold() in known), None)
        if not sign or each.path in warned:
            continue
        warned.add(each.path)
        place = each.place(each.text.partition(sign.written)[0].count("\n") + 1)
        kind = "warning.not_escaped" if settings.agent.is_own else "warning.not_filled"
        yield (Notice(kind, place=place, written=one_line(sign.written), template=sign.template))


def simulation_problems(source: Source, entries: Sequence[Entry]) -> Iterator[str]:
    settings, first = source.settings, entries[0].case
    if not (user := settings.simulated_user):
        return
    if settings.agent.recorded or settings.agent.judge:
        cause = f"a `{settings.agent.kind}` agent cannot hold a conversation"
        yield f"{source.place('simulated_user')}: {cause}. Remove one of them."
    elif not settings.user_model:
        yield f"{source.place('simulated_user', 'model')}: is required, as the experiment has no `model`. Add it."
    place = source.place("simulated_user", "goal")
    if user.goal in ("input", "id", settings.cases.columns.input, settings.cases.columns.id):
        yield f'{place}: "{user.goal}" reaches the agent, and the goal must not. Give the goal a field of its own.'
    elif not any(isinstance(entry.case, Simulated) for entry in entries):
        advice = "Fill it in." if user.goal in first.fields else suggest(user.goal, first.fields, "fields")
        yield f'{place}: no case has "{user.goal}". {advice}'


def goal_warnings(setup: Experiment) -> Iterator[Notice]:
    plain = [case.id for case in setup.cases.all if not isinstance(case, (Simulated, Conversation))]
    if plain and (field := setup.settings.goal_field):
        yield Notice("simulation.no_goal", count=len(plain), field=field, place=setup.cases.locations[plain[0]])


def unscorable_conversations(source: Source, scoring: Scoring) -> Iterator[str]:
    judged = scoring.judged if source.settings.simulated_user else []
    for name in dict.fromkeys(name for name, each in judged if isinstance(each, Pairwise) and not each.takes_value):
        cause = "compares two answers to one input, and a simulated user says other things to each prompt"
        yield f"{source.place('metrics', name)}: `against: baseline` {cause}. Use llm-rubric."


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
    if (repeat := source.settings.run.repeat) > 1 and repeat * len(entries) > MAX_REPEATED_ATTEMPTS:
        cause = f"{repeat:,} attempts at each of {len(entries):,} cases are over {MAX_REPEATED_ATTEMPTS:,} in all"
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


def _check_case(settings: Settings, case: Case) -> None:
    if settings.agent.kind == "tools" and settings.agent.tools:
        faults_of(case, settings.agent.tools)
        results_of(case, settings.agent.tools)
    if isinstance(case, Conversation) and settings.history == "reference":
        for number, turn in enumerate(case.turns[:-1], 1):
            if not turn.reference:
                raise InputError(f'turn {number}: has no reply for `history: reference`. Give it a "reference".')

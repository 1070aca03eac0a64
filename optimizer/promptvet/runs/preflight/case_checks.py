"""Checks that the cases have the fields that the experiment names, and that each case can fill in the prompt.

`loading.py` runs these checks before any model call. A `Source` is the parsed experiment file, and a `CaseEntry` is a
case with its place (file and line). A problem is an error message that gives the place, the cause and the fix:

    <the case's place>: has no "order_id", which the prompt needs. Add it.

Problems are collected, so that the user sees them all at once. Warnings do not stop a run.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from promptvet.cases.fields import Conversation, SimulatedCase, rows_of, steps_of
from promptvet.cases.files import header_key
from promptvet.cases.reading import CaseEntry, is_variable, root, variables
from promptvet.config.files import MAX_REPEATED_ATTEMPTS
from promptvet.config.loading import Source
from promptvet.config.parts import Parts
from promptvet.config.prompts import Candidate, PromptText, all_fields, prompt_texts, syntax_for, texts_of
from promptvet.config.settings import Model, Settings
from promptvet.config.templates import PLAIN, Syntax, TemplateFault, raw_slots, signs_in
from promptvet.errors import InputError, Problems, at, suggest
from promptvet.evaluation.agents.builtin import faults_of, results_of
from promptvet.evaluation.scoring import Scoring
from promptvet.models.routing import is_local
from promptvet.notices import Notice
from promptvet.runs.experiment import Experiment
from promptvet_metrics import Case
from promptvet_metrics.attachments import media_in, with_paths
from promptvet_metrics.records import as_text, fields_in, is_empty, one_line, quote

# An image or a PDF in a text, by its address or in base64. An absolute address in a sentence is only being mentioned,
# and an image in HTML or CSS is part of that code.
_FILE_ENDING = r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|pdf)\b"
_FILE_SIGNS = ("file://", ";base64,", "iVBORw0KGgo", "JVBERi0", "/9j/4")
_FILE_AS_TEXT = re.compile(
    rf"\A\s*file://.{{1,300}}{_FILE_ENDING}\s*\Z|file://(?!/)\S{{1,300}}{_FILE_ENDING}"
    r"""|(?<!=["'])(?<!url\()(?<!url\(["'])data:(?:image/\w+|application/pdf);base64,[\w+/]{40}"""
    r"|(?<!,)(?-i:\b(?:iVBORw0KGgo|JVBERi0)|/9j/4)[\w+/]{60}",
    re.IGNORECASE,
)


def check_fields(source: Source, baseline: Candidate, entries: Sequence[CaseEntry], is_whole: bool = True) -> None:
    """Raises InputError, with every mistake, unless the agent can be run on each case. `is_whole` means all cases."""
    settings = source.settings
    problems = Problems(_missing_columns(source, entries) if is_whole else ())
    for entry in entries:
        with problems.collect(entry.place):
            for row in rows_of(entry.case):
                _check_case(settings, row)
    if settings.agent.judge:
        problems += _judge_agent_problems(source, settings.agent.judge, baseline, entries)
    problems += _attachment_problems(source, baseline, entries)
    problems += _simulated_user_problems(source, entries)
    problems += _argument_problems(source, entries)
    problems += template_problems(source, baseline, entries)
    problems += _raw_slot_problems(source, _variant_texts(source), entries)
    repeat = settings.run.repeat
    if repeat > 1 and repeat * len(entries) > MAX_REPEATED_ATTEMPTS:
        counts = {"repeat": repeat, "cases": len(entries), "limit": MAX_REPEATED_ATTEMPTS}
        problems.append(Notice("setting.too_many_attempts", place=source.place("run", "repeat"), **counts))
    problems.raise_any()


def template_problems(source: Source, candidate: Candidate, entries: Sequence[CaseEntry]) -> list[str]:
    """Returns a problem for each placeholder that would not be filled, or that would leak the answer to the model.

    The user's own agent is not checked, since it fills in its prompts itself, and may use values that no case has.
    """
    if source.settings.agent.is_own:
        return []
    problems = list(_raw_slot_problems(source, _prompt_texts(source, candidate), entries))
    for prompt in _prompt_texts(source, candidate):
        problems += list(_forbidden_placeholders(source, prompt)) or _unfilled_placeholders(source, prompt, entries)
    return problems


def template_warnings(experiment: Experiment) -> Iterator[Notice]:
    """Yields a warning for each placeholder never filled or, for the user's own agent, each sign of another syntax."""
    source = experiment.source
    syntax = experiment.settings.syntax
    cases = experiment.cases.all
    if experiment.settings.agent.is_own:
        yield from _syntax_warnings(source, experiment.baseline, cases)
        return
    for prompt in _prompt_texts(source, experiment.baseline):
        for name, line in syntax.names(prompt.text).items():
            if not any(_has_field(case, name, syntax) for case in cases):
                yield Notice("warning.never_filled", place=prompt.place(line), name=name)


def reads_only_text(model: Model) -> bool:
    """Returns whether a model is known to take no image or PDF. A served model shows that only when it is asked."""
    return is_local(model) or bool(model.command)


def blind_model_problems(source: Source, scoring: Scoring, cases: Iterable[Case], model_place: str) -> Iterator[str]:
    """Yields a problem for each model under test, and each judge, that would be sent a file and cannot read it."""
    settings = source.settings
    places: dict[str, str] = {}
    for case in cases:
        if media_in(case.messages):
            judged = [metric for step in steps_of(case) for metric in scoring.judged_for(step).values()]
            places |= {alias: "judge" for metric in judged for alias in metric.panel(scoring.judge_models)}
            places |= dict.fromkeys(() if settings.agent.is_own else settings.searched_models, "model")
    for alias, key in places.items():
        if reads_only_text(settings.endpoint(alias)):
            yield Notice("attachment.blind", place=model_place if key == "model" else source.place(key), model=alias)


def _attachment_problems(source: Source, baseline: Candidate, entries: Sequence[CaseEntry]) -> Iterator[str]:
    """Yields a problem for each attachment that the agent must not or would not get.

    So it does for a file that would be sent as text, unless the agent is the user's own, which may open it itself.
    """
    settings = source.settings
    attachments, columns = settings.cases.attachments, settings.cases.columns
    agent = settings.agent
    passed = set(fields_in([agent.args, agent.command]))
    # A case's own workspace may hold its files.
    gets_only_those = (agent.args is not None or passed) and not fields_in(agent.workspace)
    for field in attachments:
        if field != columns.input and not is_variable(field, columns):
            yield Notice("attachment.reserved", place=source.place("cases", "attachments"), field=field)
        elif gets_only_those and not {root(field), "messages"} & set(map(root, passed)):
            yield Notice("attachment.not_passed", place=source.place("agent"), field=field)
    if agent.is_own:
        return
    names = dict.fromkeys(["input", *all_fields(baseline.prompts.values(), settings.syntax)])
    for entry in entries:
        for step in steps_of(entry.case):
            for name in names:
                text = as_text(with_paths(step).get(name))
                # Looking for these first is far quicker than the pattern.
                if any(sign in text for sign in _FILE_SIGNS) and (found := _FILE_AS_TEXT.search(text)):
                    yield Notice("attachment.as_text", place=entry.place, field=name, value=quote(found[0], 40))


def argument_fields(settings: Settings) -> list[str]:
    """Returns the fields of a case that the agent's `args`, `command` and `workspace` name."""
    agent = settings.agent
    names = fields_in([agent.args, agent.command, agent.workspace])
    return [name for name in dict.fromkeys(names) if name not in ("input", "messages", "id")]


def _argument_problems(source: Source, entries: Sequence[CaseEntry]) -> Iterator[str]:
    """Yields a problem for each placeholder of the agent that a case cannot fill, or that gives the answer away."""
    settings = source.settings
    place = source.place("agent")
    steps = [(entry, step) for entry in entries for step in steps_of(entry.case)]
    for name in argument_fields(settings):
        lacking = [entry for entry, step in steps if root(name) not in step.fields or step.get(name) is None]
        if name == settings.cases.columns.input:
            yield at(f"{place}: {{{{{name}}}}}", Notice("prompt_error.input_column"))
        elif not is_variable(name, settings.cases.columns) or root(name) == settings.goal_field:
            yield at(f"{place}: {{{{{name}}}}}", Notice("prompt_error.shows_agent_expected"))
        elif len(lacking) == len(steps):
            yield _no_case_has(place, name, entries[0].case)
        else:
            yield from dict.fromkeys(at(entry.place, Notice("case_row.agent_needs", name=name)) for entry in lacking)


def _missing_columns(source: Source, entries: Sequence[CaseEntry]) -> Iterator[str]:
    """Yields a problem for each column that the experiment names and no case has."""
    settings = source.settings
    named: list[tuple[tuple[str, ...], str]] = [(("cases", "slices"), name) for name in settings.cases.slices]
    named += [(("cases", "attachments"), name) for name in settings.cases.attachments]
    if settings.cases.group_by:
        named.append((("cases", "group_by"), settings.cases.group_by))
    if settings.agent.recorded:
        named.append((("agent", "recorded"), settings.agent.recorded))
    for key in settings.cases.columns.model_fields_set:
        named.append((("cases", "columns", key), getattr(settings.cases.columns, key)))

    for keys, name in named:
        if all(step.get(name) is None for entry in entries for step in (entry.case, *steps_of(entry.case))):
            yield _no_case_has(source.place(*keys), name, entries[0].case)


def _no_case_has(place: str, field: str, example: Case) -> str:
    advice = Notice("case_row.fill_it_in") if field in example.fields else suggest(field, example.fields, "fields")
    return at(place, Notice("case_row.in_no_case", name=field, advice=advice))


def _check_case(settings: Settings, case: Case) -> None:
    """Raises InputError if a case's scripted tool results are malformed, or a turn lacks a reference that it needs."""
    if settings.agent.kind == "tools" and settings.agent.tools:
        # These parse the case's `tool_faults` and `tool_results`, and are called only for the errors that they raise.
        faults_of(case, settings.agent.tools)
        results_of(case, settings.agent.tools)
    if isinstance(case, Conversation) and settings.history == "reference":
        for number, turn in enumerate(case.turns[:-1], 1):
            if not turn.reference:
                raise InputError(Notice("case_row.turn_no_reference", number=number))


def _judge_agent_problems(source: Source, field: str, baseline: Candidate, entries: Sequence[CaseEntry]) -> list[str]:
    """Returns the problems of an experiment that tunes a judge: its prompt is a rubric for the answer in `field`."""
    place = source.place("agent", "judge")
    if not all(isinstance(content, str) for content in baseline.prompts.values()):
        return [Notice("prompt_error.rubric_is_text", place=source.place("prompt"))]
    if not is_variable(field, source.settings.cases.columns):
        return [Notice("setting.judged_field", place=place)]
    lacking = [entry for entry in entries if is_empty(entry.case.get(field))]
    if len(lacking) == len(entries):
        advice = suggest(field, entries[0].case.fields, "fields")
        return [Notice("input.no_case_has", place=place, name=field, advice=advice)]
    return [at(entry.place, Notice("case_row.nothing_to_judge", name=field)) for entry in lacking]


def _simulated_user_problems(source: Source, entries: Sequence[CaseEntry]) -> Iterator[str]:
    """Yields the problems with `simulated_user`: it needs a live agent, a model, and a goal hidden from the agent."""
    settings = source.settings
    user = settings.simulated_user
    if not user:
        return
    if settings.agent.recorded or settings.agent.judge:
        yield Notice("setting.no_conversation", place=source.place("simulated_user"), agent=settings.agent.kind)
    elif not settings.user_model:
        yield Notice("setting.user_needs_model", place=source.place("simulated_user", "model"))
    place = source.place("simulated_user", "goal")
    if user.goal in ("input", "id", settings.cases.columns.input, settings.cases.columns.id):
        yield Notice("setting.goal_reaches_agent", place=place, field=user.goal)
    elif not any(isinstance(entry.case, SimulatedCase) for entry in entries):
        yield _no_case_has(place, user.goal, entries[0].case)


def _prompt_texts(source: Source, candidate: Candidate) -> Iterator[PromptText]:
    for name, content in candidate.prompts.items():
        # A baseline from git may have a part that today's experiment lacks.
        if name in source.settings.prompt and source.is_template(name):
            yield from prompt_texts(content, Path(str(source.parts.place(name))))


def _variant_texts(source: Source) -> Iterator[PromptText]:
    for files in source.settings.search.prompts:
        for name, content in Parts(files, source.folder).read(source.objects).items():
            yield from prompt_texts(content, source.folder / files[name])


def _raw_slot_problems(source: Source, prompts: Iterable[PromptText], entries: Sequence[CaseEntry]) -> Iterator[str]:
    """Yields a problem for each slot that names a case's field in another syntax, so the model would get it raw."""
    settings = source.settings
    if settings.agent.is_own:
        return
    # A judge's rubric is never a template of another kind.
    syntax = PLAIN if settings.agent.judge else settings.syntax
    names = _field_names(settings, [entry.case for entry in entries])
    for prompt in prompts:
        for slot in raw_slots(prompt.text, syntax, lambda name: header_key(name) in names):
            field = names[header_key(slot.name)]
            placeholder = _placeholder(field, syntax)
            if settings.agent.judge:
                fix = Notice("prompt_error.write_or_reword", placeholder=placeholder)
            elif slot.template in (None, syntax.name):
                fix = Notice("prompt_error.write_placeholder", placeholder=placeholder)
            else:
                fix = Notice("prompt_error.set_template", template=slot.template, placeholder=placeholder)
            problem = Notice("prompt_error.unfilled", field=field, advice=fix)
            yield at(f"{prompt.place(slot.line)}: {one_line(slot.written)}", problem)


def _field_names(settings: Settings, cases: Sequence[Case]) -> dict[str, str]:
    """Returns the names that a placeholder can use, by their `header_key`."""
    columns = settings.cases.columns
    in_cases = dict.fromkeys(name for case in cases for name in case.fields)
    usable = [root(name) for name in in_cases if is_variable(name, columns) and name != settings.goal_field]
    return {header_key(name): name for name in usable} | {"input": "input", header_key(root(columns.input)): "input"}


def _forbidden_placeholders(source: Source, prompt: PromptText) -> Iterator[str]:
    """Yields a problem for each placeholder that names the raw input column, or a field that the model must not see."""
    settings = source.settings
    goal = settings.goal_field
    for name, line in settings.syntax.names(prompt.text).items():
        if settings.syntax.is_input(name) or name == "id":
            continue
        if name == settings.cases.columns.input:
            problem = Notice("prompt_error.input_column")
        elif goal and root(goal) in (name, root(name)):
            problem = Notice("prompt_error.shows_goal")
        elif not is_variable(name, settings.cases.columns):
            problem = Notice("prompt_error.shows_expected")
        else:
            continue
        yield at(f"{prompt.place(line)}: {_placeholder(name, settings.syntax)}", problem)


def _unfilled_placeholders(source: Source, prompt: PromptText, entries: Sequence[CaseEntry]) -> Iterator[str]:
    """Yields a problem for each case that cannot fill the prompt. A field that all cases lack is reported once."""
    syntax = source.settings.syntax
    lines = syntax.names(prompt.text)
    faults = [(entry, fault) for entry in entries for fault in _template_faults(prompt.text, lines, entry.case, syntax)]
    missing = {fault.missing: fault.line for _, fault in faults if fault.missing}
    in_no_case = [name for name in missing if not any(_has_field(entry.case, name, syntax) for entry in entries)]
    for name in in_no_case:
        advice = suggest(name, ["input", *variables(entries[0].case, source.settings.cases.columns)], "fields")
        cause = Notice("prompt_error.no_column", name=name, advice=advice)
        yield at(f"{prompt.place(missing[name])}: {_placeholder(name, syntax)}", cause)
    for entry, fault in faults:
        if not fault.missing:
            yield at(entry.place, Notice("case_row.cannot_fill", prompt=prompt.place(fault.line), cause=fault.cause))
        elif fault.missing not in in_no_case:
            yield at(entry.place, Notice("case_row.prompt_needs", name=fault.missing))


def _template_faults(text: str, lines: dict[str, int], case: Case, syntax: Syntax) -> list[TemplateFault]:
    """Returns why a case cannot fill a template. `lines` maps each variable in the template to its line number."""
    # A Jinja template can test whether a field exists, so only rendering it shows which fields are required.
    if syntax.name != "jinja":
        lacking = [name for name in lines if not _has_field(case, name, syntax)]
        if lacking:
            return [TemplateFault(lines[name], "", missing=name) for name in lacking]
    try:
        syntax.fill(text, case)
    except TemplateFault as fault:
        return [fault]
    return []


def _has_field(case: Case, name: str, syntax: Syntax) -> bool:
    """Returns whether a case can fill a placeholder. A field that is there but empty is filled in as nothing."""
    is_path = root(name) != name  # such as "order.id"
    return syntax.is_input(name) or name in ("id", *case.fields) or (is_path and case.get(name) is not None)


def _placeholder(name: str, syntax: Syntax) -> str:
    return "{" + name + "}" if syntax.name == "format" else "{{" + name + "}}"


def _syntax_warnings(source: Source, candidate: Candidate, cases: Sequence[Case]) -> Iterator[Notice]:
    """Yields one warning for each prompt file that seems to use another syntax than the `template` setting.

    It is for the user's own agent, which fills in its prompts itself. Text that the search adds would not be escaped.
    """
    settings = source.settings
    syntax = settings.syntax
    if settings.agent.recorded:
        return
    names = _field_names(settings, cases)
    # The agent may fill in names that no case has, so any name in braces is a sign if the whole prompt is a valid
    # `str.format` template.
    texts = [text for content in candidate.prompts.values() for text in texts_of(content)]
    any_name_counts = not syntax.name and all(map(syntax_for("format").parses, texts))

    warned_files = set()
    for prompt in _prompt_texts(source, candidate):
        signs = signs_in(prompt.text, syntax, lambda name: any_name_counts or header_key(name) in names)
        sign = next(signs, None)
        if sign and prompt.path not in warned_files:
            warned_files.add(prompt.path)
            line = prompt.text.partition(sign.written)[0].count("\n") + 1
            yield Notice(
                "warning.not_escaped", place=prompt.place(line), written=one_line(sign.written), template=sign.template
            )

"""Checks that every case can fill the prompt, and that no slot will reach the model unfilled."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from promptvet.cases.reading import Entry, is_variable, root, variables
from promptvet.errors import Problems, suggest
from promptvet.experiment.loading import Source
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import texts_of
from promptvet.prompts.forms import PromptText, prompt_texts
from promptvet.prompts.syntax import Syntax, TemplateFault, syntax_for
from promptvet.prompts.syntax.guessing import signs_in
from promptvet.results.reasons import Reason, reason
from promptvet.runtime.setup import Setup
from promptvet_metrics import Case
from promptvet_metrics.values import one_line


def unfillable(source: Source, baseline: Candidate, entries: Sequence[Entry]) -> list[str]:
    """The user's own agent fills its prompts itself, from whatever it likes."""
    if source.settings.agent.is_own:
        return []
    problems = Problems()
    for each in _texts(source, baseline):
        problems += list(_forbidden(source, each)) or _unfilled(source, each, entries)
    return [*problems, *map(str, _wrong_syntax(source, baseline, [each.case for each in entries]))] if problems else []


def template_warnings(setup: Setup) -> Iterator[Reason]:
    source, syntax = setup.source, setup.settings.syntax
    yield from _wrong_syntax(source, setup.baseline, setup.cases.all)
    for each in [] if source.settings.agent.is_own else _texts(source, setup.baseline):
        for name, line in syntax.names(each.text).items():
            if not any(_has(case, name, syntax) for case in setup.cases.all):
                yield reason("warning.never_filled", place=each.place(line), name=name)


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


def _wrong_syntax(source: Source, baseline: Candidate, cases: Sequence[Case]) -> Iterator[Reason]:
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
        yield (reason(kind, place=place, written=one_line(sign.written), template=sign.template))

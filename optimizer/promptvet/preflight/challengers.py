"""Reads and checks the challengers of a `vet`, before any call."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from promptvet.cases.reading import Entry
from promptvet.errors import InputError, Problems, suggest
from promptvet.preflight.checks import check_metrics, check_models
from promptvet.preflight.prompt_checks import unfillable
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.content import Content
from promptvet.prompts.forms import read_prompt
from promptvet.runtime.forecast import calls_per_case
from promptvet.runtime.setup import Setup


def with_challengers(setup: Setup, own: Candidate, prompts: Sequence[str], models: Sequence[str]) -> Setup:
    """Every prompt on every model. Either defaults to the experiment's `own`."""
    problems, texts = Problems(), {}
    for each in prompts:
        with problems.collect("--prompt"):
            texts[each] = _prompts_with(setup, own, each)
    for alias in models:
        with problems.collect():
            _check_known(setup, alias)
            check_model(setup, replace(own, model=alias), "--model")
    problems.raise_any()
    own_name, challengers = ", ".join(setup.settings.prompt.values()), dict[str, Candidate]()
    if setup.saved and not (models and _may_be_retired(setup, own)):
        challengers[f"{own_name} on {own.model}" if models else own_name] = own
    choices: Sequence[str | None] = [*models] if models else [own.model]
    for name, parts in (texts or {own_name: own.prompts}).items():
        for model in choices:
            if (candidate := Candidate(parts, model, own.params)) not in challengers.values():
                challengers[f"{name} on {model}" if models else name] = candidate
    aliases = [each.model for each in (setup.baseline, *challengers.values()) if each.model]
    search = setup.settings.search.model_copy(update={"models": aliases})
    source = replace(setup.source, settings=setup.settings.model_copy(update={"search": search}))
    check_metrics(source, setup.scoring)
    return replace(setup, challengers=challengers)


def check_model(setup: Setup, candidate: Candidate, place: str) -> None:
    """Raises InputError, about `place`, unless the candidate's model can be sent its parameters."""
    settings = setup.settings.model_copy(update={"model": candidate.model, "params": candidate.params})
    try:
        check_models(replace(setup.source, settings=settings), searching=False)
    except InputError as error:
        raise InputError(*(each.replace(setup.source.place("model"), place) for each in error.problems)) from None


def check_candidate(setup: Setup, candidate: Candidate, files: Mapping[str, str]) -> None:
    """Every case can fill its prompt, and that shows the model nothing of what is expected."""
    source = replace(setup.source, settings=setup.settings.model_copy(update={"prompt": files}))
    entries = [Entry(case, setup.cases.locations[case.id]) for case in setup.cases.all]
    Problems(unfillable(source, candidate, entries)).raise_any()


def check_budget_for_vet(setup: Setup, with_look: bool) -> None:
    called = {each.id for each in setup.challengers.values()} | (set() if setup.saved else {setup.baseline.id})
    scorings = len(called) * len(setup.cases.train) + with_look * (1 if setup.saved else 2) * len(setup.testable)
    per_case = calls_per_case(setup.settings, setup.scoring, setup.cases.train)
    needed = math.ceil(scorings * per_case.usual + per_case.to_judge_refusals(len(setup.cases.train)))
    if (calls := setup.settings.budget.calls) and calls < needed:
        raise InputError(
            f"{setup.source.place('budget', 'calls')}: {calls} calls cannot score every challenger"
            f"{' and confirm one' * with_look}. Set it to at least {needed}."
        )


def _prompts_with(setup: Setup, own: Candidate, option: str) -> dict[str, Content]:
    """`option` is FILE or PART=FILE."""
    part, named, file = option.partition("=")
    if not named or (part not in own.prompts and Path(option).exists()):
        if len(own.prompts) > 1:
            raise InputError(f"write PART={option}, to say which it replaces. The parts are: {', '.join(own.prompts)}.")
        (part,), file = own.prompts, option
    if part not in own.prompts:
        raise InputError(f'there is no part "{part}". {suggest(part, own.prompts, "parts")}')
    content = read_prompt(Path(file), setup.settings.syntax)
    if isinstance(content, str) != isinstance(own.prompts[part], str):
        cause = f"of it and {setup.settings.prompt[part]}, one is text and the other a list of messages"
        raise InputError(f"{file}: {cause}. Give them the same form.")
    candidate = replace(own, prompts=own.prompts | {part: content})
    check_candidate(setup, candidate, setup.settings.prompt | {part: str(Path(file).resolve())})
    return candidate.prompts


def _check_known(setup: Setup, alias: str) -> None:
    """The user's own agent takes any name, so a bare one passes where the experiment's `model` is one too."""
    settings = setup.settings
    takes_bare_names = settings.model and settings.model not in settings.models
    if not alias.strip() or (not takes_bare_names and alias not in settings.models and "/" not in alias):
        advice = f"{suggest(alias, settings.models, 'aliases')} Add it under `models`, or write provider/model."
        raise InputError(f'--model: there is no model "{alias}". {advice}')


def _may_be_retired(setup: Setup, own: Candidate) -> bool:
    saved = setup.saved and setup.saved.origin.model
    return not saved or not own.model or setup.settings.endpoint(own.model).name == saved

"""Reads and checks the candidates that a command line asks to compare, before any model call.

`promptvet vet` tests challengers (prompts or models that the user supplies) against a baseline. Each of the three
public functions serves some options, and `commands/verdicts.py` calls them:

    --prompt FILE, --model ALIAS    read_challengers      the challengers
    --against REVISION              at_revision           the baseline, as it was in git
    --baseline FILE                 read_saved_baseline   the baseline, as scores that were saved earlier
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from promptvet.cases.reading import CaseEntry
from promptvet.config.files import Git, decode, parse_yaml
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate, Content, parse_prompt, read_prompt, same_params
from promptvet.config.settings import AgentSettings, Settings, Tool
from promptvet.errors import InputError, Problems, suggest
from promptvet.evaluation.objectives import BY_SCORE
from promptvet.notices import Notice, Warn, log_warning
from promptvet.results import SavedScores
from promptvet.runs.experiment import Experiment, Plan, SavedBaseline
from promptvet.runs.journal.store import has_journal, open_journal
from promptvet.runs.preflight.case_checks import template_problems
from promptvet.runs.preflight.experiment_checks import check_metrics, model_problems
from promptvet.verdict.baseline_file import BaselineFile, SavedCase, read_baseline_file, read_results, saved_lines
from promptvet.verdict.decision import Claim
from promptvet_metrics.records import as_text, digest
from promptvet_metrics.rubrics import Pairwise

# The settings that are read from a git revision. Baseline and challenger both use today's cases, metrics and agent.
KEYS_FROM_REVISION = ("prompt", "template", "model", "models", "params")
SAVE_AGAIN = "save the old model's scores again, with `eval --split all --save-baseline`"


def read_challengers(
    plan: Plan, current: Candidate, prompts: Sequence[str], models: Sequence[str], warn: Warn = log_warning
) -> dict[str, Candidate]:
    """Returns a challenger for every combination of the `prompts` and the `models`, by display name.

    `current` is the candidate that the experiment's files hold now. Its prompt is used if `prompts` is empty, and its
    model if `models` is. Against saved scores, `current` is a challenger too, unless `models` is given and its own
    model may be retired. Raises InputError with every mistake in either list.
    """
    experiment = plan.experiment
    problems = Problems()
    prompts_by_name = {}
    for option in prompts:
        with problems.collect("--prompt"):
            prompts_by_name[option] = _read_prompt_option(experiment, current, option)
    for alias in models:
        with problems.collect():
            _check_alias(experiment.settings, alias)
            _check_model(experiment, replace(current, model=alias), "--model", warn)
    problems.raise_any()

    def name_for(prompt: str, model: str | None) -> str:
        return Notice("phrase.challenger", prompt=prompt, model=str(model)) if models else prompt

    current_name = ", ".join(experiment.settings.prompt.values())
    model_choices: list[str | None] = [*models] if models else [current.model]
    challengers: dict[str, Candidate] = {}
    if plan.baseline.origin and not (models and _may_be_retired(plan, current)):
        challengers[name_for(current_name, current.model)] = current
    for name, parts in (prompts_by_name or {current_name: current.prompts}).items():
        for model in model_choices:
            candidate = Candidate(parts, model, current.params)
            if candidate not in challengers.values():
                challengers[name_for(name, model)] = candidate

    # A metric may need something of every model under test, such as its price.
    aliases = [candidate.model for candidate in (experiment.baseline, *challengers.values()) if candidate.model]
    search = experiment.settings.search.model_copy(update={"models": aliases})
    check_metrics(_with_settings(experiment.source, search=search), experiment.scoring, warn)
    return challengers


def at_revision(experiment: Experiment, name: str, warn: Warn = log_warning) -> tuple[Experiment, str]:
    """Returns the experiment with its baseline taken from the git revision `name`, and that revision's commit hash.

    If the old baseline's model alias now means another model, or is gone, the old model is added under a new alias,
    "<model name>@<hash>". That alias depends only on the model, and not on the revision, so evidence recorded against a
    winner still applies after further commits.

    Raises InputError if the revision cannot be read, or its baseline cannot be run on today's cases.
    """
    source = experiment.source
    revision = _GitRevision(source.path, name)
    now = experiment.settings
    then = _settings_at(revision, source)
    if then.template != now.template:
        cause = f"`template` has changed since {name}, and both sides must be filled alike"
        raise InputError(f"--against: {cause}. Commit the change of syntax by itself first.")
    if then.prompt.keys() - now.prompt.keys() or (now.agent.is_own and then.prompt.keys() != now.prompt.keys()):
        cause = f"the prompt's parts as of {name} ({', '.join(then.prompt) or 'none'}) are not today's"
        raise InputError(f"--against: {cause}, and today's agent runs both sides. Name a later revision.")

    files = {part: source.folder / file for part, file in then.prompt.items()}
    prompts = {part: parse_prompt(revision.read(file), revision.place(file)) for part, file in files.items()}
    alias = then.model
    if alias and _model_identity(then, alias) != _model_identity(now, alias):
        model = then.endpoint(alias)
        alias = f"{model.name}@{digest(_model_identity(then, alias), 4)}"
        source = _with_settings(source, models=now.models | {alias: model})
    is_reordered = then.params == now.params and not same_params(then.params, now.params)
    key_order = digest(as_text(then.params)) if is_reordered else ""
    tools_then = _tools_at(revision, source)
    tools_now = {} if now.agent.is_own else {tool.name: tool for tool in now.agent.tools}
    baseline = Candidate(prompts, alias, then.params, _earlier_declarations(tools_then, tools_now), key_order)
    schemas_then, schemas_now = (
        {tool.name: tool.parameters for tool in tools.values()} for tools in (tools_then, tools_now)
    )
    if baseline == experiment.baseline and schemas_then != schemas_now:
        cause = f"only the tools have changed since {name}, and today's tools answer both sides"
        raise InputError(f"--against: {cause}. Test that with `eval --baseline`, against scores saved before.")
    experiment = replace(experiment, source=source, baseline=baseline)

    problems = Problems()
    with problems.collect(f"--against {name}"):
        _check_model(experiment, experiment.baseline, "model", warn)
        _check_prompts(experiment, experiment.baseline, now.prompt)
    problems.raise_any()
    return experiment, revision.commit


def read_saved_baseline(experiment: Experiment, claim: Claim, path: Path) -> SavedBaseline:
    """Reads a file of saved scores as the baseline.

    Raises InputError unless the scores are comparable with new ones, and cover at least half of the train cases and
    half of the held-out cases.
    """
    file = read_baseline_file(path)
    _check_comparable(experiment, claim, file, path)
    cases = experiment.cases
    lines = file.without_edited(cases.all, experiment.scoring, cases.identity).lines_for(cases.all)
    why_lacking, fix = "the rest are new, changed or left out", f"Restore the cases, or {SAVE_AGAIN}"
    unverifiable = file.unverifiable(cases.all, experiment.scoring, cases.identity)
    if unverifiable and not _was_saved_on_todays_cases(file, experiment):
        lines = {case_id: line for case_id, line in lines.items() if case_id not in unverifiable}
        why_lacking = "its older format cannot show that the fields which the agent or a metric reads are unchanged"
        fix = f"Please {SAVE_AGAIN}"
    for name, subset in (("train", cases.train), ("held-out", cases.holdout)):
        covered = sum(case.id in lines for case in subset)
        if 2 * covered < len(subset):
            cause = f"has scores for only {covered} of the {len(subset)} {name} cases"
            raise InputError(f"{path}: {cause}; {why_lacking}. {fix}.")
    objective = experiment.scoring.objective
    if any(lines[case.id].lacks_share(case, objective) for case in cases.all if case.id in lines):
        raise InputError(f"{path}: is of an older format, with no {objective.name}. Please {SAVE_AGAIN}.")

    # A git checkout resets a file's modification time, so the earlier of that and the date in the file is used.
    day = min(date.fromtimestamp(path.stat().st_mtime), file.saved_on or date.max)
    origin = SavedScores(file=str(path), model=file.model, saved_on=day.isoformat(), days_old=(date.today() - day).days)
    scores = {case_id: line.model_dump(exclude={"added", "fields"}) for case_id, line in sorted(file.cases.items())}
    # The hash in the name gives different saved scores a different candidate id.
    name = f"{file.model or 'the old model'} (saved scores {digest(scores, 8)})"
    results = read_results(lines, cases.all, experiment.scoring, cases.identity, name)
    return SavedBaseline(results.candidate, results=results, covered=frozenset(lines), file=origin)


def _was_saved_on_todays_cases(file: BaselineFile, experiment: Experiment) -> bool:
    """Returns whether the journal has the run that gave the file's scores, and no case has changed at all since."""

    def scores(lines: Mapping[str, SavedCase]) -> dict[str, object]:
        return {case_id: (line.content, line.score, line.metrics) for case_id, line in lines.items()}

    if not has_journal():
        return False
    versions_of_cases = set()
    with open_journal() as journal:
        for header in journal.headers(["eval"]):
            if header.split == "all" and header.scored_by == file.scored_by:
                evaluation = journal.run(header.id).evaluation
                if evaluation and scores(saved_lines(evaluation, BY_SCORE)) == scores(file.cases):
                    versions_of_cases.add(header.fingerprint["cases"])
    return versions_of_cases == {experiment.fingerprint()["cases"]}


def _tools_at(revision: "_GitRevision", source: Source) -> dict[str, Tool]:
    """Returns the built-in agent's tools as of a revision, by name. They are today's if they cannot be read."""
    agent = source.settings.agent
    if agent.is_own:
        return {}
    written = parse_yaml(revision.read(source.path), revision.place(source.path)).value
    with suppress(ValidationError):
        agent = AgentSettings.model_validate(written.get("agent") or {})
    return {tool.name: tool for tool in agent.tools}


def _earlier_declarations(then: Mapping[str, Tool], today: Mapping[str, Tool]) -> dict[str, dict[str, Any]]:
    """Returns the tools that had another description, or their schema in another order, by name.

    Today's tools answer both sides, so a tool whose schema has changed in any other way is declared as it is today.
    """
    return {
        name: {"description": tool.description, "parameters": tool.parameters}
        for name, tool in then.items()
        if name in today
        and tool.parameters == today[name].parameters
        and not same_params(tool.declared(), today[name].declared())
    }


def _read_prompt_option(experiment: Experiment, current: Candidate, option: str) -> dict[str, Content]:
    """Returns the current prompt's parts, with one replaced as a `--prompt` option says: FILE, or PART=FILE."""
    settings = experiment.settings
    part, equals_sign, file = option.partition("=")
    # A file's own name may contain "=".
    if not equals_sign or (part not in current.prompts and Path(option).exists()):
        if len(current.prompts) > 1:
            parts = ", ".join(current.prompts)
            raise InputError(f"write PART={option}, to say which it replaces. The parts are: {parts}.")
        (part,) = current.prompts
        file = option
    if part not in current.prompts:
        raise InputError(f'there is no part "{part}". {suggest(part, current.prompts, "parts")}')

    content = read_prompt(Path(file), settings.syntax)
    if isinstance(content, str) != isinstance(current.prompts[part], str):
        cause = f"of it and {settings.prompt[part]}, one is text and the other a list of messages"
        raise InputError(f"{file}: {cause}. Give them the same form.")
    candidate = replace(current, prompts=current.prompts | {part: content})
    _check_prompts(experiment, candidate, settings.prompt | {part: str(Path(file).resolve())})
    return candidate.prompts


def _check_prompts(experiment: Experiment, candidate: Candidate, files: Mapping[str, str]) -> None:
    """Raises InputError unless every case can fill the candidate's prompt. `files` names each part's file."""
    entries = [CaseEntry(case, experiment.cases.locations[case.id]) for case in experiment.cases.all]
    Problems(template_problems(_with_settings(experiment.source, prompt=files), candidate, entries)).raise_any()


def _check_alias(settings: Settings, alias: str) -> None:
    """Raises InputError unless a `--model` is an alias or has a provider."""
    # The user's own agent accepts any model name. So if `model` is not an alias, `--model` need not be one either.
    takes_bare_names = settings.model and settings.model not in settings.models
    is_known = takes_bare_names or alias in settings.models or "/" in alias
    if not alias.strip() or not is_known:
        advice = f"{suggest(alias, settings.models, 'aliases')} Add it under `models`, or write provider/model."
        raise InputError(f'--model: there is no model "{alias}". {advice}')


def _check_model(experiment: Experiment, candidate: Candidate, place: str, warn: Warn) -> None:
    """Raises InputError unless the candidate's model can be called with its parameters. Errors start with `place`."""
    source = _with_settings(experiment.source, model=candidate.model, params=candidate.params)
    model_problems(source, place, searching=False, warn=warn).raise_any()


def _with_settings(source: Source, **changes: Any) -> Source:
    return replace(source, settings=source.settings.model_copy(update=changes))


def _may_be_retired(plan: Plan, current: Candidate) -> bool:
    """Returns whether the saved scores may come from the experiment's current model.

    Scores are saved to outlast a model, so in that case the model may no longer answer.
    """
    saved_model = plan.baseline.origin and plan.baseline.origin.model
    if not saved_model or not current.model:
        return True
    return plan.experiment.settings.model_name(current.model) == saved_model


class _GitRevision:
    """Reads files from one commit of the experiment's repository. Raises InputError if `name` is not a revision."""

    def __init__(self, experiment: Path, name: str) -> None:
        self._name = name
        why = f"{experiment} is in no git repository. Commit it, or give the other version with `--prompt`"
        self._root = Path(Git(experiment.resolve().parent, "--against").text("rev-parse", "--show-toplevel", why=why))
        self._git = Git(self._root, "--against")
        why = f'there is no revision "{name}". Name a branch, tag or commit that this clone has fetched'
        self.commit = self._git.text("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", why=why)

    def read(self, path: Path) -> str:
        """Returns a file's text as of this commit. Raises InputError if the commit does not have it."""
        # Only the folder is resolved. The file may be a symlink, now or in the commit, and git follows the old link.
        absolute = path.parent.resolve() / path.name
        root = self._root.resolve()
        if not absolute.is_relative_to(root):
            raise InputError(f"--against: {path} is outside the git repository {root}. Move it in, and commit it.")
        entry = f"{self.commit}:{absolute.relative_to(root).as_posix()}\n"
        header, _, content = self._git.run("cat-file", "--batch", "--follow-symlinks", text=entry).partition(b"\n")
        # For a file, git prints "<hash> blob <size>", and then the content and one extra newline.
        if header.split()[-2:-1] != [b"blob"]:
            raise InputError(f"--against: {path} is not in git as of {self._name}. Name a revision that has it.")
        return decode(content[:-1], self.place(path))

    def place(self, path: Path) -> Path:
        """Returns the name of a file in this commit for error messages, such as "main:prompt.md"."""
        return Path(f"{self._name}:{path}")


def _settings_at(revision: _GitRevision, source: Source) -> Settings:
    """Returns the settings at a revision, of which only `KEYS_FROM_REVISION` are read."""
    place = revision.place(source.path)
    written = parse_yaml(revision.read(source.path), place).value
    keys = {key: written[key] for key in KEYS_FROM_REVISION if key in written} if isinstance(written, dict) else {}
    try:
        # `Settings` requires these two keys, so they get dummy values.
        settings = Settings.model_validate(keys | {"cases": "not read", "metrics": {}})
    except ValidationError as error:
        raise InputError(f"{place}: its `{error.errors()[0]['loc'][0]}` is not valid. Name another revision.") from None
    if not settings.prompt or not (settings.model or source.settings.agent.is_own):
        raise InputError(f"{place}: lacks a `prompt` or a `model`. Name another revision.")
    return settings


def _model_identity(settings: Settings, alias: str) -> dict[str, Any]:
    return settings.endpoint(alias).model_dump(include={"name", "base_url", "command"})


def _check_comparable(experiment: Experiment, claim: Claim, file: BaselineFile, path: Path) -> None:
    """Raises InputError unless saved scores mean the same as new ones, and hold all that the verdict needs."""
    if changed := file.changed_parts(experiment.fingerprint()):
        cause = f"{' and '.join(changed)} changed since it was saved."
        if "judge" in changed:
            cause += " With no `judge`, the experiment's `model` judges."
        raise InputError(f"{path}: {cause} Undo that, or {SAVE_AGAIN}.")
    if claim.needs_saving:
        raise InputError(f"{path}: holds no costs, so `goal: cost` cannot be tested against it. Add `--no-worse`.")
    for name, metric in experiment.scoring.judged:
        if isinstance(metric, Pairwise) and metric.against == "baseline":
            cause = f"needs the baseline's answers, and {path} holds only scores"
            raise InputError(f"{experiment.source.place('metrics', name)}: {cause}. Leave out `--baseline`.")

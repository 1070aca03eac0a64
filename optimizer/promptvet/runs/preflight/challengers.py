"""Reads and checks the two sides of a `vet`: its challengers, and a baseline from a git revision."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from promptvet.cases.reading import Entry
from promptvet.config.files import Git, decode, parse_yaml
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate, Content, parse_prompt, read_prompt
from promptvet.config.settings import Settings
from promptvet.errors import InputError, Problems, suggest
from promptvet.hashing import digest
from promptvet.notices import Notice
from promptvet.results import SavedScores
from promptvet.runs.experiment import Experiment, Plan, SavedBaseline
from promptvet.runs.preflight.case_checks import unfillable
from promptvet.runs.preflight.model_checks import check_metrics, check_models
from promptvet.verdict.baseline_file import BaselineFile, read_baseline_file, read_results
from promptvet.verdict.decision import Claim
from promptvet_metrics.rubrics import Pairwise


def read_challengers(plan: Plan, own: Candidate, prompts: Sequence[str], models: Sequence[str]) -> dict[str, Candidate]:
    """Returns every prompt on every model, by name. Either defaults to the experiment's `own`."""
    setup = plan.experiment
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
    if plan.baseline.origin and not (models and _may_be_retired(plan, own)):
        challengers[Notice("phrase.challenger", prompt=own_name, model=str(own.model)) if models else own_name] = own
    choices: Sequence[str | None] = [*models] if models else [own.model]
    for name, parts in (texts or {own_name: own.prompts}).items():
        for model in choices:
            if (candidate := Candidate(parts, model, own.params)) not in challengers.values():
                challengers[Notice("phrase.challenger", prompt=name, model=str(model)) if models else name] = candidate
    aliases = [each.model for each in (setup.baseline, *challengers.values()) if each.model]
    search = setup.settings.search.model_copy(update={"models": aliases})
    source = replace(setup.source, settings=setup.settings.model_copy(update={"search": search}))
    check_metrics(source, setup.scoring)
    return challengers


def check_model(setup: Experiment, candidate: Candidate, place: str) -> None:
    """Raises InputError, about `place`, unless the candidate's model can be sent its parameters."""
    settings = setup.settings.model_copy(update={"model": candidate.model, "params": candidate.params})
    try:
        check_models(replace(setup.source, settings=settings), searching=False)
    except InputError as error:
        raise InputError(*(each.replace(setup.source.place("model"), place) for each in error.problems)) from None


def check_candidate(setup: Experiment, candidate: Candidate, files: Mapping[str, str]) -> None:
    """Every case can fill its prompt, and that shows the model nothing of what is expected."""
    source = replace(setup.source, settings=setup.settings.model_copy(update={"prompt": files}))
    entries = [Entry(case, setup.cases.locations[case.id]) for case in setup.cases.all]
    Problems(unfillable(source, candidate, entries)).raise_any()


def _prompts_with(setup: Experiment, own: Candidate, option: str) -> dict[str, Content]:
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


def _check_known(setup: Experiment, alias: str) -> None:
    """The user's own agent takes any name, so a bare one passes where the experiment's `model` is one too."""
    settings = setup.settings
    takes_bare_names = settings.model and settings.model not in settings.models
    if not alias.strip() or (not takes_bare_names and alias not in settings.models and "/" not in alias):
        advice = f"{suggest(alias, settings.models, 'aliases')} Add it under `models`, or write provider/model."
        raise InputError(f'--model: there is no model "{alias}". {advice}')


def _may_be_retired(plan: Plan, own: Candidate) -> bool:
    """Returns whether the saved scores may be of the experiment's own model, which then may no longer answer."""
    saved = plan.baseline.origin and plan.baseline.origin.model
    return not saved or not own.model or plan.experiment.settings.endpoint(own.model).name == saved


OPTION = "--against"
SAVE_AGAIN = "save the old model's scores again, with `eval --split all --save-baseline`"
# The cases, the metrics and the agent are today's, for both sides.
READ_FROM_REVISION = ("prompt", "template", "model", "models", "params")


class Revision:
    def __init__(self, experiment: Path, name: str) -> None:
        """Raises InputError unless `name` is a commit of the repository that holds the experiment."""
        self._name = name
        why = f"{experiment} is in no git repository. Commit it, or give the other version with `--prompt`"
        self._top = Path(Git(experiment.resolve().parent, OPTION).text("rev-parse", "--show-toplevel", why=why))
        self._git = Git(self._top, OPTION)
        why = f'there is no revision "{name}". Name a branch, tag or commit that this clone has fetched'
        self.commit = self._git.text("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}", why=why)

    def read(self, path: Path) -> str:
        # The file itself may be a link, today or then, and git follows it as it was.
        inner = path.parent.resolve() / path.name
        if not inner.is_relative_to(top := self._top.resolve()):
            raise InputError(f"{OPTION}: {path} is outside the git repository {top}. Move it in, and commit it.")
        entry = f"{self.commit}:{inner.relative_to(top).as_posix()}\n"
        header, _, content = self._git.run("cat-file", "--batch", "--follow-symlinks", text=entry).partition(b"\n")
        if header.split()[-2:-1] != [b"blob"]:
            raise InputError(f"{OPTION}: {path} is not in git as of {self._name}. Name a revision that has it.")
        return decode(content[:-1], self.place(path))

    def place(self, path: Path) -> Path:
        return Path(f"{self._name}:{path}")


def at_revision(setup: Experiment, name: str) -> tuple[Experiment, str]:
    """Returns the experiment with the baseline that it had at a git revision, and that commit.

    A model whose alias has since been given to another, or removed, is added under an alias of its own. That is the
    same at every revision, so what was seen against a winner stands after further commits.
    """
    source, now = setup.source, setup.settings
    revision = Revision(source.path, name)
    then = _settings_at(revision, source)
    if then.template != now.template:
        cause = f"`template` has changed since {name}, and both sides must be filled alike"
        raise InputError(f"{OPTION}: {cause}. Commit the change of syntax by itself first.")
    if then.prompt.keys() - now.prompt.keys() or (now.agent.is_own and then.prompt.keys() != now.prompt.keys()):
        cause = f"the prompt's parts as of {name} ({', '.join(then.prompt) or 'none'}) are not today's"
        raise InputError(f"{OPTION}: {cause}, and today's agent runs both sides. Name a later revision.")
    files = {part: source.folder / file for part, file in then.prompt.items()}
    prompts = {part: parse_prompt(revision.read(file), revision.place(file)) for part, file in files.items()}
    alias = then.model
    if alias and _identity(then, alias) != _identity(now, alias):
        model, alias = then.endpoint(alias), f"{then.endpoint(alias).name}@{digest(_identity(then, alias), 4)}"
        source = replace(source, settings=now.model_copy(update={"models": now.models | {alias: model}}))
    setup = replace(setup, source=source, baseline=Candidate(prompts, alias, then.params))
    problems = Problems()
    with problems.collect(f"{OPTION} {name}"):
        check_model(setup, setup.baseline, "model")
        check_candidate(setup, setup.baseline, now.prompt)
    problems.raise_any()
    return setup, revision.commit


def _settings_at(revision: Revision, source: Source) -> Settings:
    place = revision.place(source.path)
    written = parse_yaml(revision.read(source.path), place).value
    keys = {key: written[key] for key in READ_FROM_REVISION if key in written} if isinstance(written, dict) else {}
    try:
        then = Settings.model_validate(keys | {"cases": "not read", "metrics": {}})
    except ValidationError as error:
        raise InputError(f"{place}: its `{error.errors()[0]['loc'][0]}` is not valid. Name another revision.") from None
    if not then.prompt or not (then.model or source.settings.agent.is_own):
        raise InputError(f"{place}: lacks a `prompt` or a `model`. Name another revision.")
    return then


def _identity(settings: Settings, alias: str) -> dict[str, Any]:
    return settings.endpoint(alias).model_dump(include={"name", "base_url", "command"})


def read_saved_baseline(experiment: Experiment, claim: Claim, path: Path) -> SavedBaseline:
    """Reads saved scores as a baseline. Raises InputError unless they cover most train and most held-out cases."""
    file = read_baseline_file(path)
    _check_comparable(experiment, claim, file, path)
    cases, objective = experiment.cases, experiment.scoring.objective
    lines = file.lines_for(cases.all)
    for name, side in (("train", cases.train), ("held-out", cases.holdout)):
        covered = sum(case.id in lines for case in side)
        if 2 * covered < len(side):
            cause = (
                f"has scores for only {covered} of the {len(side)} {name} cases; the rest are new, changed or left out"
            )
            raise InputError(f"{path}: {cause}. Restore the cases, or {SAVE_AGAIN}.")
    if any(lines[case.id].lacks_share(case, objective) for case in cases.all if case.id in lines):
        raise InputError(f"{path}: is of an older format, with no {objective.name}. Please {SAVE_AGAIN}.")

    # A checkout makes a file look new, so its time counts only if that is the earlier.
    day = min(date.fromtimestamp(path.stat().st_mtime), file.saved_on or date.max)
    origin = SavedScores(file=str(path), model=file.model, saved_on=day.isoformat(), days_old=(date.today() - day).days)
    scores = digest({case_id: line.model_dump(exclude={"added"}) for case_id, line in sorted(file.cases.items())}, 8)
    name = f"{file.model or 'the old model'} (saved scores {scores})"
    results = read_results(lines, cases.all, experiment.scoring, cases.identity, name)
    return SavedBaseline(results.candidate, results=results, covered=frozenset(lines), file=origin)


def _check_comparable(experiment: Experiment, claim: Claim, file: BaselineFile, path: Path) -> None:
    if changed := file.changed_parts(experiment.fingerprint()):
        judge = " With no `judge`, the experiment's `model` judges." if "judge" in changed else ""
        raise InputError(
            f"{path}: {' and '.join(changed)} changed since it was saved.{judge} Undo that, or {SAVE_AGAIN}."
        )
    if claim.needs_saving:
        raise InputError(f"{path}: holds no costs, so `goal: cost` cannot be tested against it. Add `--no-worse`.")
    for name, metric in experiment.scoring.judged:
        if isinstance(metric, Pairwise) and metric.against == "baseline":
            cause = f"needs the baseline's answers, and {path} holds only scores"
            raise InputError(f"{experiment.source.place('metrics', name)}: {cause}. Leave out `--baseline`.")

"""`--against REF`: the prompt, model and parameters as of a git revision become the baseline."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from promptvet.errors import InputError, Problems
from promptvet.experiment.loading import Source
from promptvet.experiment.schema import Experiment
from promptvet.files.git import Git
from promptvet.files.text import decode
from promptvet.files.yaml import parse_yaml
from promptvet.hashing import digest
from promptvet.preflight.challengers import check_candidate, check_model
from promptvet.prompts.candidate import Candidate
from promptvet.prompts.forms import parse_prompt
from promptvet.runtime.setup import Setup

OPTION = "--against"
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


def with_revision(setup: Setup, name: str) -> Setup:
    """A model whose alias has since been given to another, or removed, is added under an alias of its own.

    That is the same at every revision, so what was seen against a winner stands after further commits.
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
    setup = replace(setup, source=source, baseline=Candidate(prompts, alias, then.params), against=revision.commit)
    problems = Problems()
    with problems.collect(f"{OPTION} {name}"):
        check_model(setup, setup.baseline, "model")
        check_candidate(setup, setup.baseline, now.prompt)
    problems.raise_any()
    return setup


def _settings_at(revision: Revision, source: Source) -> Experiment:
    place = revision.place(source.path)
    written = parse_yaml(revision.read(source.path), place).value
    keys = {key: written[key] for key in READ_FROM_REVISION if key in written} if isinstance(written, dict) else {}
    try:
        then = Experiment.model_validate(keys | {"cases": "not read", "metrics": {}})
    except ValidationError as error:
        raise InputError(f"{place}: its `{error.errors()[0]['loc'][0]}` is not valid. Name another revision.") from None
    if not then.prompt or not (then.model or source.settings.agent.is_own):
        raise InputError(f"{place}: lacks a `prompt` or a `model`. Name another revision.")
    return then


def _identity(settings: Experiment, alias: str) -> dict[str, Any]:
    return settings.endpoint(alias).model_dump(include={"name", "base_url", "command"})

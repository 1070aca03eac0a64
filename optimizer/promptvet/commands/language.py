"""Which language a command shows its result in."""

import os
from contextlib import suppress
from os import PathLike
from pathlib import Path

from promptvet.errors import InputError, PromptvetError
from promptvet.files.text import read_text
from promptvet.files.yaml import parse_yaml
from promptvet.journal.store import open_journal
from promptvet.results.wording import LANGUAGES, Language

VARIABLE = "PROMPTVET_LANG"


def choose_language(lang: str | None, experiment: str | PathLike[str] | None = None) -> Language:
    """The first that is given of `lang`, PROMPTVET_LANG and the experiment's `lang` key. Otherwise English."""
    place, name = ("--lang", lang) if lang else (VARIABLE, os.environ.get(VARIABLE))
    if name and name not in LANGUAGES:
        raise InputError(f'{place}: there is no language "{name}". Give {" or ".join(LANGUAGES)}.')
    if not name and experiment:
        name = _written_in(Path(experiment))
    return next((each for each in LANGUAGES if each == name), "en")


def experiment_of(run: str | None) -> str | None:
    """The experiment file of this run, or of the latest. None if there is no such run."""
    with suppress(PromptvetError), open_journal(create=False) as journal:
        return journal.run(run, most_cases=0).experiment if run else next(iter(journal.experiments()), None)
    return None


def python_metrics_of(run: str) -> list[str]:
    """The metrics of a stored run whose reasons are the user's own words."""
    with open_journal(create=False) as journal:
        return journal.run(run, most_cases=0).python_metrics


def _written_in(experiment: Path) -> str | None:
    # A stored run can outlive its file, and a command that needs the file says itself what is wrong with it.
    with suppress(InputError):
        keys = parse_yaml(read_text(experiment), experiment).value
        return keys.get("lang") if isinstance(keys, dict) else None
    return None

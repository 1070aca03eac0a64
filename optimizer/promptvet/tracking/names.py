"""What the experiment and the prompt are called in MLflow. Databricks has rules of its own for both."""

import re
from contextlib import suppress
from pathlib import Path

from promptvet.errors import InputError
from promptvet.experiment.loading import read_source
from promptvet.experiment.schema import TrackingSettings
from promptvet.hashing import digest
from promptvet.journal.records import Run

EXPERIMENT_ADVICE = "Set it to a path in your workspace, such as /Shared/support-router"
PROMPT_ADVICE = "Set it to catalog.schema.name, such as main.default.support_router"


def chosen_names(run: Run) -> TrackingSettings:
    """From the experiment's file as it is now, so that a name can be put right after the run. None, if it is gone."""
    with suppress(InputError):
        return read_source(Path(run.experiment), {}).settings.tracking
    return TrackingSettings()


def experiment_name(run: Run) -> str:
    return chosen_names(run).experiment or run.name


def is_databricks(uri: str) -> bool:
    return uri == "databricks" or uri.startswith("databricks:")


def experiment_problem(uri: str, name: str) -> str | None:
    if is_databricks(uri) and not name.startswith("/"):
        return f'Databricks needs a path for the experiment, and "{name}" is none. {EXPERIMENT_ADVICE}.'
    return None


def prompt_problem(uri: str, name: str | None) -> str | None:
    if is_databricks(uri) and not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", name or "", re.ASCII):
        return f"Databricks needs a name of three parts for the prompt, in letters, digits, _ and -. {PROMPT_ADVICE}."
    return None


def prompt_name(uri: str, name: str, part: str) -> str:
    """The registry allows few characters. A changed name gets a hash, to stay distinct."""
    if is_databricks(uri):
        # A dot would make a fourth part.
        slug = re.sub(r"[^a-zA-Z0-9_]+", "_", part).strip("_")
        return name if part == "main" else f"{name}_{slug if slug == part else slug + digest(part, 6)}"
    name = name if part == "main" else f"{name}.{part}"
    slug = re.sub(r"[^a-zA-Z0-9_.-]+", "-", name).strip("-")[:200]
    return slug if slug == name else f"{slug or 'prompt'}-{digest(name, 6)}"

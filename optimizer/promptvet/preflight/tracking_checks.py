"""Checks where an experiment's runs will go in MLflow."""

import logging
import os

from promptvet.errors import InputError
from promptvet.experiment.loading import Source
from promptvet.results.reasons import reason
from promptvet.tracking.names import experiment_problem, prompt_problem

log = logging.getLogger(__name__)


def check_tracking(source: Source, searching: bool) -> None:
    """Only `export` needs the prompt's name, so a search goes on without one."""
    tracking = source.settings.tracking
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI", "")
    problems = {
        "experiment": experiment_problem(uri, tracking.experiment or source.name),
        "prompt": tracking.prompt and prompt_problem(uri, tracking.prompt),
    }
    if found := [f"{source.place('tracking', key)}: {problem}" for key, problem in problems.items() if problem]:
        raise InputError(*found)
    if searching and (problem := prompt_problem(uri, tracking.prompt)):
        log.warning(reason("warning.cannot_register", place=source.place("tracking", "prompt"), problem=problem))

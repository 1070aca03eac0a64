"""An exported winner as versions in MLflow's prompt registry."""

import re

import mlflow

from promptvet.hashing import digest
from promptvet.journal.records import Run
from promptvet.results import OptimizeResult


def prompt_name(experiment: str, part: str) -> str:
    """The registry allows few characters. A changed name gets a hash, to stay distinct."""
    name = experiment if part == "main" else f"{experiment}.{part}"
    slug = re.sub(r"[^a-zA-Z0-9_.-]+", "-", name).strip("-")[:200]
    return slug if slug == name else f"{slug or 'prompt'}-{digest(name, 6)}"


def register_winner(run: Run, mlflow_run: str) -> None:
    """A part that is the latest version already is only linked."""
    assert isinstance(run.result, OptimizeResult) and run.result.winner
    for part, content in run.result.winner.prompts.items():
        name = prompt_name(run.name, part)
        version = mlflow.genai.load_prompt(f"prompts:/{name}@latest", allow_missing=True, cache_ttl_seconds=0)
        if not version or version.template != content:
            tags = {"promptvet.run": run.id, "promptvet.verdict": run.result.verdict}
            version = mlflow.genai.register_prompt(name, content, run.result.reasons[0], tags)
        mlflow.MlflowClient().link_prompt_version_to_run(mlflow_run, version)

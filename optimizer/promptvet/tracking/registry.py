"""An exported winner as versions in MLflow's prompt registry."""

from typing import Any

import mlflow

from promptvet.journal.records import Run
from promptvet.results import OptimizeResult
from promptvet.tracking.names import is_databricks, prompt_name


def register_winner(run: Run, mlflow_run: str, name: str) -> None:
    """A part that is the latest version already is only linked."""
    assert isinstance(run.result, OptimizeResult) and run.result.winner
    on_databricks = is_databricks(run.tracking_uri)
    # Unity Catalog reserves the dot in a tag's key.
    prefix = "promptvet_" if on_databricks else "promptvet."
    for part, content in run.result.winner.prompts.items():
        own_name = prompt_name(run.tracking_uri, name, part)
        version = _latest_in_catalog(own_name) if on_databricks else _latest(own_name)
        if not version or version.template != content:
            tags = {f"{prefix}run": run.id, f"{prefix}verdict": run.result.verdict}
            version = mlflow.genai.register_prompt(own_name, content, run.result.reasons[0], tags)
        mlflow.MlflowClient().link_prompt_version_to_run(mlflow_run, version)


def _latest(name: str) -> Any:
    return mlflow.genai.load_prompt(f"prompts:/{name}@latest", allow_missing=True, cache_ttl_seconds=0)


def _latest_in_catalog(name: str) -> Any:
    """MLflow passes `latest` on to Unity Catalog as an ordinary alias, which nobody has set."""
    client = mlflow.MlflowClient()
    numbers = [int(each.version) for each in client.search_prompt_versions(name)] if client.get_prompt(name) else []
    return client.get_prompt_version(name, max(numbers)) if numbers else None

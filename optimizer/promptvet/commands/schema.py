"""`schema`: help for editing an experiment."""

from typing import Any

from promptvet.experiment.json_schema import json_schema


def schema() -> dict[str, Any]:
    """The experiment file's JSON Schema."""
    return json_schema()

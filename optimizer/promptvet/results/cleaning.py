"""What `clean` returns."""

from typing import Literal

from promptvet.results import Record


class Cleaned(Record, frozen=True):
    """How many cached `replies` and `evals` were removed, or in a `dry_run` would be. Sizes include MLflow's."""

    format: Literal[1] = 1
    folder: str
    dry_run: bool
    replies: int
    evals: int
    bytes_before: int
    bytes_after: int
    mlflow_bytes: int

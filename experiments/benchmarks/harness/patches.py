"""Takes MLflow out of promptvet, as it would take CPU from what is measured.

Run as a program, this is promptvet's command line without MLflow.
"""

from unittest.mock import patch

from promptvet.cli import main


def without_mlflow():
    """Returns a context in which no run is written to MLflow."""
    return patch("promptvet.runs.session.Mirror")


if __name__ == "__main__":
    # `export` starts the copy from the launcher.
    with without_mlflow(), patch("promptvet.runs.tracking.launcher.Mirror"):
        main()

"""Takes parts out of promptvet: MLflow, which would take CPU from what is measured, and parts of the search.

Run as a program, this is promptvet's command line without MLflow. Its first argument is an ablation, or is empty.
"""

import re
import sys
from contextlib import ExitStack
from unittest.mock import patch

from promptvet.cli import main

# The ablation that takes nothing out, which the others are compared with.
WHOLE = "whole"
PASSING_CASE = re.compile(r"<case \d+ passes>.*?</case>\n?", re.DOTALL)


def without_mlflow():
    """Returns a context in which no run is written to MLflow."""
    return patch("promptvet.runs.session.Mirror")


def _without_passing_cases():
    # Imported here, so that a command that needs no search does not load it.
    from promptvet.search.proposers.briefing import CaseEvidence

    groups = CaseEvidence.groups

    def failures_only(*arguments, **keywords):
        return [PASSING_CASE.sub("", group).strip() for group in groups(*arguments, **keywords)]

    return patch.object(CaseEvidence, "groups", failures_only)


def _without_history():
    return patch("promptvet.search.proposers.rewriting.history", return_value="")


def _without_second_chance():
    return patch("promptvet.search.strategies.native.SECOND_CHANCE_CALLS", 0)


# Each returns a context in which the search lacks that part.
ABLATIONS = {
    WHOLE: ExitStack,
    "no-passing-cases": _without_passing_cases,
    "no-history": _without_history,
    "no-second-chance": _without_second_chance,
}

if __name__ == "__main__":
    ablation = ABLATIONS[sys.argv.pop(1) or WHOLE]
    with without_mlflow(), ablation():
        main()

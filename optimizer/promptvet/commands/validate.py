"""`validate`: checks everything before a run, and says what the experiment can cost and show."""

from dataclasses import asdict
from os import PathLike

from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet.results import Validation
from promptvet.runs.preflight import ping as pinging
from promptvet.runs.preflight.estimate import expected_cost, prices_of
from promptvet.runs.preflight.loading import load
from promptvet.runs.preflight.outlook import check_can_optimize, outlook_for
from promptvet.runs.setup import Experiment


def validate(experiment: str | PathLike[str], *, ping: bool = False) -> Validation:
    """Raises InputError for a mistake. What stops only `optimize`, such as a small budget, shows in `ready_for`.

    It calls no model, except with `ping`. That raises EvaluationError if one fails.
    """
    setup = load(experiment, searching=True)
    more = {**asdict(expected_cost(setup)), "prices": prices_of(setup), "pings": pinging.ping(setup) if ping else []}
    outlook = outlook_for(setup).model_copy(update=more)
    try:
        check_can_optimize(setup)
    except InputError as error:
        warnings = [Notice("warning.cannot_optimize", error=str(error)), *outlook.warnings]
        return outlook.model_copy(update={"ready_for": "eval" if _is_for_eval(setup) else None, "warnings": warnings})
    return outlook


def _is_for_eval(setup: Experiment) -> bool:
    """Whether the experiment, as it is written, has no search in mind."""
    return bool(setup.settings.agent.recorded) or not setup.baseline.prompts or setup.settings.cases.holdout == 0

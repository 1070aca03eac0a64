"""`validate`: checks everything before a run, and says what the experiment can cost and show."""

from dataclasses import asdict
from os import PathLike

from promptvet.errors import InputError
from promptvet.preflight import ping as pinging
from promptvet.preflight.cost import prices_of
from promptvet.preflight.expected import expected_cost
from promptvet.preflight.loading import load
from promptvet.preflight.outlook import check_can_optimize, outlook_for
from promptvet.results import Validation
from promptvet.results.reasons import english
from promptvet.runtime.setup import Setup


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
        warnings = [english("warning.cannot_optimize", error=str(error)), *outlook.warnings]
        return outlook.model_copy(update={"ready_for": "eval" if _is_for_eval(setup) else None, "warnings": warnings})
    return outlook


def _is_for_eval(setup: Setup) -> bool:
    """Whether the experiment, as it is written, has no search in mind."""
    return bool(setup.settings.agent.recorded) or not setup.baseline.prompts or setup.settings.cases.holdout == 0

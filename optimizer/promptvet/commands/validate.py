"""`validate`: checks everything without a model call, and says what the experiment can cost and show."""

from os import PathLike

from promptvet.errors import InputError
from promptvet.preflight.loading import load
from promptvet.preflight.outlook import check_can_optimize, outlook_for
from promptvet.results import Validation
from promptvet.runtime.setup import Setup


def validate(experiment: str | PathLike[str]) -> Validation:
    """Raises InputError for a mistake. What stops only `optimize`, such as a small budget, shows in `ready_for`."""
    setup = load(experiment, searching=True)
    outlook = outlook_for(setup)
    try:
        check_can_optimize(setup)
    except InputError as error:
        warnings = [f"`optimize` cannot run: {error}", *outlook.warnings]
        return outlook.model_copy(update={"ready_for": "eval" if _is_for_eval(setup) else None, "warnings": warnings})
    return outlook


def _is_for_eval(setup: Setup) -> bool:
    """Whether the experiment, as it is written, has no search in mind."""
    return bool(setup.settings.agent.recorded) or not setup.baseline.prompts or setup.settings.cases.holdout == 0

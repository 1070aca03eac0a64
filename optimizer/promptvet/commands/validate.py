"""`validate`: checks everything without a model call, and says what the experiment can cost and show."""

from os import PathLike

from promptvet.errors import InputError
from promptvet.preflight.loading import load
from promptvet.preflight.outlook import check_can_optimize, outlook_for
from promptvet.results import Validation


def validate(experiment: str | PathLike[str]) -> Validation:
    """Raises InputError for a mistake. What stops only `optimize`, such as a small budget, is a warning."""
    setup = load(experiment, searching=True)
    outlook = outlook_for(setup)
    try:
        check_can_optimize(setup)
    except InputError as error:
        return outlook.model_copy(update={"warnings": [f"`optimize` cannot run: {error}", *outlook.warnings]})
    return outlook

"""`agent.state`: the world that the tools read and change. Each attempt at a case has its own."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from promptvet.agents.functions import Raised, call_in_time
from promptvet.cases.reading import variables
from promptvet.errors import CaseError
from promptvet.experiment.loading import Source
from promptvet_metrics import Case
from promptvet_metrics.custom import load_function, locate
from promptvet_metrics.objects import NotJson, as_plain


@dataclass
class State:
    value: dict[str, Any]

    def copy(self) -> "State":
        try:
            return State(deepcopy(self.value))
        except TypeError as error:
            raise CaseError(f"the state cannot be copied ({error}). Keep files and connections out of it") from None

    def as_json(self) -> Any:
        """A copy, which later calls of the tools leave as it is."""
        try:
            return as_plain(self.value, otherwise=str)
        except NotJson as error:
            raise CaseError(f"the state {error}") from None


class FreshState:
    def __init__(self, reference: str, source: Source) -> None:
        """Raises ValueError if the function cannot be loaded."""
        self._who = f"`agent.state` ({reference})"
        self._function = load_function(*locate(reference, source.folder))
        self._settings = source.settings

    def __call__(self, case: Case) -> State:
        """Raises CaseError."""
        given, seconds = deepcopy(variables(case, self._settings.cases.columns)), self._settings.run.timeout_s
        try:
            state: State = call_in_time(partial(self._function, given), seconds, self._who, self._own_copy)
        except Raised as error:
            raise CaseError(f"{self._who} raised {error}") from None
        except TimeoutError:
            raise CaseError(f"{self._who} timed out: no state in {seconds:g} s (`run.timeout_s`)") from None
        return state

    def _own_copy(self, value: Any) -> State:
        """The function may hand every attempt the same dict, or parts of one."""
        if not isinstance(value, dict):
            raise CaseError(f"{self._who} returned {value!r:.100}. Return a dict")
        return State(value).copy()


def fresh_state_for(source: Source) -> FreshState | None:
    return FreshState(reference, source) if (reference := source.settings.agent.state) else None

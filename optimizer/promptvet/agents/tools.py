"""The built-in agent's tools: functions, canned results, and the faults that a case asks for."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptvet.agents.functions import Raised, call_in_time
from promptvet.agents.state import State
from promptvet.errors import CaseError, InputError, suggest
from promptvet.experiment.agent import Tool
from promptvet.files.limits import MOST_REPLY_BYTES, too_large
from promptvet_metrics import Case
from promptvet_metrics.custom import load_function, locate
from promptvet_metrics.objects import NotJson, as_plain
from promptvet_metrics.schemas import schema_validator
from promptvet_metrics.tools.calls import Call
from promptvet_metrics.tools.conduct import objection
from promptvet_metrics.tools.matching import Expected
from promptvet_metrics.values import as_text, from_cell, is_empty

FAULTS = {"timeout": {"error": "the call timed out"}, "error": {"error": "the service failed"}, "empty": "", "ok": None}


def faults_of(case: Case, tools: Sequence[Tool]) -> dict[str, Any]:
    """For each tool, one fault for every call, or a list with one for each of its first calls."""
    faults = _by_tool(case, "tool_faults", tools)
    for name, each in faults.items():
        if any(str(fault) not in FAULTS for fault in (each if isinstance(each, list) else [each])):
            raise InputError(f"tool_faults.{name}: unknown fault. Write one of, or a list of: {', '.join(FAULTS)}.")
    return faults


def results_of(case: Case, tools: Sequence[Tool]) -> dict[str, Any]:
    return _by_tool(case, "tool_results", tools)


def _by_tool(case: Case, field: str, tools: Sequence[Tool]) -> dict[str, Any]:
    if is_empty(value := from_cell(case.get(field))):
        return {}
    if not isinstance(value, dict):
        raise InputError(f'{field}: must be keyed by tool. Write it as {{"{tools[0].name}": …}}.')
    names = [tool.name for tool in tools]
    if unknown := [name for name in value if name not in names]:
        raise InputError(f'{field}: there is no tool "{unknown[0]}". {suggest(unknown[0], names, "tools")}')
    return value


class Toolbox:
    def __init__(self, tools: Sequence[Tool], folder: Path, timeout_seconds: float) -> None:
        """Raises ValueError if a tool's function cannot be loaded."""
        self.tools = tools
        self._timeout_seconds = timeout_seconds
        self._validators = {tool.name: schema_validator(tool.parameters) for tool in tools}
        self._functions = {tool.name: load_function(*locate(tool.python, folder)) for tool in tools if tool.python}

    def answer(self, call: Call, case: Case, earlier: int, state: State | None = None) -> str:
        """What the model is told, even if the tool fails. `earlier` counts this tool's valid calls so far."""
        result = self._result(call, case, earlier, state)
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        if len(content := text.encode(errors="replace")) > MOST_REPLY_BYTES:
            raise too_large(f'the result of the tool "{call.name}"')
        return content.decode()

    def is_valid(self, call: Call) -> bool:
        return not objection(call, self._validators)

    def _result(self, call: Call, case: Case, earlier: int, state: State | None) -> Any:
        if wrong := objection(call, self._validators):
            return {"error": wrong}
        fault = faults_of(case, self.tools).get(call.name, "ok")
        if isinstance(fault, list):
            fault = fault[earlier] if earlier < len(fault) else "ok"
        if fault != "ok":
            return FAULTS[fault]
        if call.name in (own := results_of(case, self.tools)):
            return own[call.name]
        if call.name in self._functions:
            return self._call(call.name, call.args, state)
        tool = next(each for each in self.tools if each.name == call.name)
        canned = [each.result for each in tool.results if Expected(call.name, each.args).accepts(call, "subset")]
        return canned[0] if canned else tool.result

    def _call(self, name: str, args: Mapping[str, Any], state: State | None) -> Any:
        def read(result: Any) -> Any:
            try:
                return as_plain(result, otherwise=str)
            except NotJson as error:
                raise CaseError(f'the result of the tool "{name}" {error}') from None

        function = self._functions[name]
        own = {"state": state.value} if state and _state_parameter(function) else {}
        try:
            return call_in_time(lambda: function(**{**args, **own}), self._timeout_seconds, f'the tool "{name}"', read)
        except Raised as error:
            return {"error": str(error)}
        except TimeoutError:
            return FAULTS["timeout"]

    def check_state(self, has_state: bool) -> None:
        """Raises ValueError unless each function's `state` comes from exactly one of the model and `agent.state`."""
        for tool in self.tools:
            if not (tool.python and (parameter := _state_parameter(self._functions[tool.name]))):
                continue
            if has_state and "state" in tool.parameters.get("properties", {}):
                raise ValueError(f'"{tool.name}" has a parameter `state`, which `agent.state` would replace. Rename it')
            if not has_state and parameter.default is parameter.empty and '"state"' not in as_text(tool.parameters):
                raise ValueError(
                    f'{tool.python} takes `state`, and nothing gives it. Add `agent.state: "world.py:fresh"`'
                )


def _state_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    # A function that is written in C may have no signature.
    with suppress(ValueError):
        return inspect.signature(function).parameters.get("state")
    return None

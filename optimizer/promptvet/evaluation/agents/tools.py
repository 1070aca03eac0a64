"""The built-in agent's tools: functions, canned results, and the faults that a case asks for."""

import inspect
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

from promptvet.config.agent_settings import Tool
from promptvet.config.files import MOST_REPLY_BYTES, too_large
from promptvet.errors import CaseError, InputError, suggest
from promptvet.evaluation.agents.protocol import State
from promptvet_metrics import Case, custom
from promptvet_metrics.custom import NotJson, as_plain, load_function, locate
from promptvet_metrics.structure import schema_validator
from promptvet_metrics.tools.calls import ExpectedCall, ToolCall
from promptvet_metrics.tools.metrics import objection
from promptvet_metrics.values import as_text, from_cell, is_empty


class Raised(Exception):
    """The function raised an exception. The message is its type and text."""


def call_in_time(call: Callable[[], Any], timeout_seconds: float, who: str, read: Callable[[Any], Any]) -> Any:
    """Returns what `read` makes of the result. Raises Raised, TimeoutError, or the CaseError that `read` raises.

    The call has a thread of its own, which is left behind if it hangs. An async call that hangs is cancelled.
    """
    outcome: Future[Any] = Future()
    awaiting: list[custom.PendingCall] = []

    def run() -> None:
        try:
            if inspect.isawaitable(result := call()):
                awaiting.append(custom.PendingCall(result))
                result = awaiting[0].outcome.result()
            outcome.set_result(read(result))
        except CaseError as error:
            outcome.set_exception(error)
        except custom.USER_FAULTS as error:
            outcome.set_exception(Raised(f"{type(error).__name__}: {error}"))

    threading.Thread(target=run, daemon=True).start()
    try:
        return outcome.result(timeout_seconds)
    except TimeoutError:
        for each in awaiting:
            each.cancel()
            if not each.began:
                raise CaseError(
                    f"{who} could not start, as an async tool or metric blocks the event loop. "
                    "In that function, await what is slow, or make it a plain `def`"
                ) from None
        raise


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

    def answer(self, call: ToolCall, case: Case, earlier: int, state: State | None = None) -> str:
        """What the model is told, even if the tool fails. `earlier` counts this tool's valid calls so far."""
        result = self._result(call, case, earlier, state)
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        if len(content := text.encode(errors="replace")) > MOST_REPLY_BYTES:
            raise too_large(f'the result of the tool "{call.name}"')
        return content.decode()

    def is_valid(self, call: ToolCall) -> bool:
        return not objection(call, self._validators)

    def _result(self, call: ToolCall, case: Case, earlier: int, state: State | None) -> Any:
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
        canned = [each.result for each in tool.results if ExpectedCall(call.name, each.args).accepts(call, "subset")]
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

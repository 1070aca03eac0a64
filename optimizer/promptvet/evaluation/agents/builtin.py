"""The built-in agents: the prompt sent to the model, in a loop with its tools or as a judge's rubric."""

import inspect
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from promptvet.cases.fields import Conversation
from promptvet.config.agent_settings import Tool
from promptvet.config.files import MOST_REPLY_BYTES, too_large
from promptvet.config.prompts import Candidate, render, text_of
from promptvet.config.templates import PLAIN, Syntax
from promptvet.errors import CaseError, InputError, suggest
from promptvet.evaluation.agents.protocol import Raised, State, call_in_time, combined
from promptvet.hashing import digest
from promptvet.models.backend import OWN
from promptvet.models.gateway import Gateway
from promptvet_metrics import Case, Judges, Question, Transcript, build_metric
from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.custom import NotJson, as_plain, load_function, locate
from promptvet_metrics.records import Message
from promptvet_metrics.structure import schema_validator
from promptvet_metrics.tool_calls import ExpectedCall, ToolCall, calls_in
from promptvet_metrics.tool_metrics import objection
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


@dataclass(frozen=True)
class BuiltinAgent:
    gateway: Gateway
    toolbox: Toolbox
    max_steps: int
    syntax: Syntax = PLAIN
    # What a provider needs back holds its thinking, so it stays out of transcripts. A later turn finds it here.
    _own_messages: dict[str, Any] = field(default_factory=dict)

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """At the step limit, the answer is whatever the model last said, flagged as cut short."""
        assert candidate.model
        tools = self._declared(candidate, case)
        (prompt,) = [content for part, content in candidate.prompts.items() if part not in tools]
        opening = to_openai_where_known(render(prompt, case, self.syntax))
        params = candidate.params | ({"tools": list(tools.values())} if tools else {})
        owner = [candidate.id, case.id, attempt]
        history = self._with_own(opening, owner)
        added: list[Message] = []
        replies, calls = [], []
        used = Counter(call.name for call in (calls_in(case.messages) if isinstance(case, Conversation) else []))
        for _ in range(self.max_steps):
            messages = [_sendable(each) for each in history + added]
            replies.append(reply := self.gateway.chat(candidate.model, messages, params, role="agent", attempt=attempt))
            said = {"role": "assistant", "content": reply.output}
            added.append({**reply.messages[0], "content": reply.output or None} if reply.messages else said)
            if not (calls := calls_in(added[-1:]) if tools else []):
                break
            for call in calls:
                content = self.toolbox.answer(call, case, used[call.name], state)
                added.append({"role": "tool", "tool_call_id": call.id, "content": content})
                used[call.name] += self.toolbox.is_valid(call)
            params = unforced(params)
        if isinstance(case, Conversation):
            self._keep_own(opening, added, owner)
        data = {"called": [call.name for call in calls_in(added)]} if tools else {}
        transcript = combined(replies)
        return replace(transcript, messages=_plain(added), data=data, truncated=transcript.truncated or bool(calls))

    def _keep_own(self, opening: list[Message], added: list[Message], owner: list[Any]) -> None:
        for count, message in enumerate(added, 1):
            if OWN in message:
                self._own_messages[digest([owner, opening + _plain(added[:count])])] = message[OWN]

    def _with_own(self, opening: list[Message], owner: list[Any]) -> list[Message]:
        return [
            {**message, OWN: own}
            if message.get("tool_calls") and (own := self._own_messages.get(digest([owner, opening[:count]])))
            else message
            for count, message in enumerate(opening, 1)
        ]

    def _declared(self, candidate: Candidate, case: Case) -> dict[str, Any]:
        """A prompt part with a tool's name is that tool's description."""
        names = candidate.prompts.keys() & {tool.name for tool in self.toolbox.tools}
        parts = {name: self.syntax.fill(text_of(candidate.prompts[name]), case).strip() for name in names}
        return {tool.name: tool.declared(parts.get(tool.name)) for tool in self.toolbox.tools}

    def close(self) -> None:
        pass


def _plain(messages: list[Message]) -> list[Message]:
    return [{name: value for name, value in each.items() if name != OWN} for each in messages]


def unforced(params: dict[str, Any]) -> dict[str, Any]:
    """A model that must call a tool at every step could never answer."""
    match params:
        case {"tool_choice": "required" | "any" | {"type": "function" | "tool" | "any"}}:
            return params | {"tool_choice": "auto"}
        case {"tool_choice": {"allowed_tools": dict(allowed)} as choice}:
            return params | {"tool_choice": choice | {"allowed_tools": allowed | {"mode": "auto"}}}
        case {"toolConfig": {"functionCallingConfig": {"mode": "ANY"}}} | {
            "tool_config": {"function_calling_config": {"mode": "ANY"}}
        }:
            return {name: value for name, value in params.items() if name not in ("toolConfig", "tool_config")}
    return params


def _sendable(message: Message) -> Message:
    """Servers refuse a history with malformed arguments in it, so those go back as an empty object."""
    if not message.get("tool_calls"):
        return message
    calls = [
        each
        if isinstance(from_cell(each.get("function", {}).get("arguments", "{}")), dict)
        else {**each, "function": {**each["function"], "arguments": "{}"}}
        for each in message["tool_calls"]
    ]
    return {**message, "tool_calls": calls}


@dataclass(frozen=True)
class JudgeAgent:
    """It sends exactly what `llm-rubric` will send with the exported rubric."""

    gateway: Gateway
    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        assert candidate.model
        (rubric,) = candidate.prompts.values()
        params, replies = self.gateway.own_params(candidate.model) | candidate.params, []

        def ask(question: Question) -> Transcript:
            replies.append(self.gateway.ask_judge(question, params, role="agent"))
            return replies[-1]

        metric = build_metric({"type": "llm-rubric", "value": text_of(rubric)})
        answer = Transcript(as_text(case.get(self.field)))
        if not (score := metric.score(case, answer, Judges(ask, [candidate.model]), attempt)):
            raise CaseError("the case leaves empty a field that the rubric names")
        verdict = "pass" if score.value else "fail"
        return replace(combined(replies), output=verdict, data={"reason": score.reason})

    def close(self) -> None:
        pass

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
from promptvet.config.files import MAX_REPLY_BYTES, too_large
from promptvet.config.prompts import Candidate, render, text_of
from promptvet.config.settings import Tool
from promptvet.config.templates import PLAIN, Syntax
from promptvet.errors import CaseError, InputError, suggest
from promptvet.evaluation.agents.protocol import FunctionRaised, State, call_in_time, combined
from promptvet.hashing import digest
from promptvet.models.backend import PROVIDER_DATA
from promptvet.models.gateway import Gateway
from promptvet_metrics import Case, Judges, Question, Transcript, build_metric
from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.custom import NotJson, as_plain, load_function, locate
from promptvet_metrics.records import Message
from promptvet_metrics.schemas import schema_validator
from promptvet_metrics.tool_calls import ExpectedCall, ToolCall, calls_in
from promptvet_metrics.tool_metrics import objection
from promptvet_metrics.values import as_text, from_cell, is_empty

FAULTS = {"timeout": {"error": "the call timed out"}, "error": {"error": "the service failed"}, "empty": "", "ok": None}
"""The faults that a case's `tool_faults` can ask for, with what the model is told in place of the tool's result."""


@dataclass(frozen=True)
class BuiltinAgent:
    """An agent that sends the prompt to the model, and answers its tool calls until it stops or `max_steps` is up."""

    gateway: Gateway
    toolbox: "Toolbox"
    max_steps: int
    syntax: Syntax = PLAIN
    # What a provider needs back holds its thinking, so it stays out of transcripts. A later turn finds it here.
    _provider_data: dict[str, Any] = field(default_factory=dict)

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Runs the tool loop. At the step limit, the answer is whatever the model last said, flagged as cut short."""
        assert candidate.model
        tools = self._declarations(candidate, case)
        (prompt,) = [content for part, content in candidate.prompts.items() if part not in tools]
        opening = to_openai_where_known(render(prompt, case, self.syntax))
        params = candidate.params | {"tools": list(tools.values())} if tools else dict(candidate.params)
        attempt_id = [candidate.id, case.id, attempt]
        history = self._with_provider_data(opening, attempt_id)
        earlier_calls = calls_in(case.messages) if isinstance(case, Conversation) else []
        call_counts = Counter(call.name for call in earlier_calls)

        added: list[Message] = []
        replies: list[Transcript] = []
        calls: list[ToolCall] = []
        for _ in range(self.max_steps):
            messages = [_sendable(message) for message in history + added]
            reply = self.gateway.chat(candidate.model, messages, params, role="agent", attempt=attempt)
            replies.append(reply)
            added.append(_as_message(reply))
            calls = calls_in(added[-1:]) if tools else []
            if not calls:
                break
            for call in calls:
                content = self.toolbox.answer(call, case, call_counts[call.name], state)
                added.append({"role": "tool", "tool_call_id": call.id, "content": content})
                if self.toolbox.is_valid(call):
                    call_counts[call.name] += 1
            params = unforced(params)

        if isinstance(case, Conversation):
            self._keep_provider_data(opening, added, attempt_id)
        transcript = combined(replies)
        return replace(
            transcript,
            messages=_without_provider_data(added),
            data={"called": [call.name for call in calls_in(added)]} if tools else {},
            truncated=transcript.truncated or bool(calls),
        )

    def close(self) -> None:
        """Does nothing, as the gateway owns the connections."""

    def _declarations(self, candidate: Candidate, case: Case) -> dict[str, Any]:
        """Returns each tool as the model is told of it. A prompt part with a tool's name is that tool's description."""
        names = candidate.prompts.keys() & {tool.name for tool in self.toolbox.tools}
        descriptions = {name: self.syntax.fill(text_of(candidate.prompts[name]), case).strip() for name in names}
        return {tool.name: tool.declared(descriptions.get(tool.name)) for tool in self.toolbox.tools}

    def _keep_provider_data(self, opening: list[Message], added: list[Message], attempt_id: list[Any]) -> None:
        """Remembers each new message's provider data, under the conversation up to and including that message."""
        for count, message in enumerate(added, 1):
            if PROVIDER_DATA in message:
                key = digest([attempt_id, opening + _without_provider_data(added[:count])])
                self._provider_data[key] = message[PROVIDER_DATA]

    def _with_provider_data(self, opening: list[Message], attempt_id: list[Any]) -> list[Message]:
        """Returns the conversation so far, with the provider data that its earlier turns left."""
        history = []
        for count, message in enumerate(opening, 1):
            kept = message.get("tool_calls") and self._provider_data.get(digest([attempt_id, opening[:count]]))
            history.append({**message, PROVIDER_DATA: kept} if kept else message)
        return history


def unforced(params: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters without any demand for a tool call, which at every step would never allow an answer."""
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


def _as_message(reply: Transcript) -> Message:
    if reply.messages:
        return {**reply.messages[0], "content": reply.output or None}
    return {"role": "assistant", "content": reply.output}


def _without_provider_data(messages: list[Message]) -> list[Message]:
    return [{name: value for name, value in message.items() if name != PROVIDER_DATA} for message in messages]


def _sendable(message: Message) -> Message:
    """Returns the message with any malformed arguments as an empty object, since servers refuse a history with them."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = from_cell(call.get("function", {}).get("arguments", "{}"))
        if isinstance(arguments, dict):
            calls.append(call)
        else:
            calls.append({**call, "function": {**call["function"], "arguments": "{}"}})
    return {**message, "tool_calls": calls}


class Toolbox:
    """The built-in agent's tools.

    A valid call gets the first of these that there is: a fault that the case asks for, a result that the case gives,
    the result of the tool's function, or one of the tool's canned results.
    """

    def __init__(self, tools: Sequence[Tool], folder: Path, timeout_seconds: float) -> None:
        """Raises ValueError if a tool's function cannot be loaded."""
        self.tools = tools
        self._timeout_seconds = timeout_seconds
        self._validators = {tool.name: schema_validator(tool.parameters) for tool in tools}
        self._functions = {tool.name: load_function(*locate(tool.python, folder)) for tool in tools if tool.python}

    def answer(self, call: ToolCall, case: Case, earlier: int, state: State | None = None) -> str:
        """Returns what the model is told, even if the tool fails. `earlier` counts this tool's valid calls so far.

        Raises CaseError if the result is too large, or has no JSON form.
        """
        result = self._result(call, case, earlier, state)
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
        content = text.encode(errors="replace")
        if len(content) > MAX_REPLY_BYTES:
            raise too_large(f'the result of the tool "{call.name}"')
        return content.decode()

    def is_valid(self, call: ToolCall) -> bool:
        """Returns whether the call names a tool, with arguments that fit its schema."""
        return not objection(call, self._validators)

    def check_state(self, has_state: bool) -> None:
        """Raises ValueError unless each function's `state` comes from exactly one of the model and `agent.state`."""
        for tool in self.tools:
            parameter = _state_parameter(self._functions[tool.name]) if tool.python else None
            if not parameter:
                continue
            if has_state and "state" in tool.parameters.get("properties", {}):
                raise ValueError(f'"{tool.name}" has a parameter `state`, which `agent.state` would replace. Rename it')
            if not has_state and parameter.default is parameter.empty and '"state"' not in as_text(tool.parameters):
                raise ValueError(
                    f'{tool.python} takes `state`, and nothing gives it. Add `agent.state: "world.py:fresh"`'
                )

    def _result(self, call: ToolCall, case: Case, earlier: int, state: State | None) -> Any:
        if problem := objection(call, self._validators):
            return {"error": problem}
        fault = faults_of(case, self.tools).get(call.name, "ok")
        if isinstance(fault, list):
            fault = fault[earlier] if earlier < len(fault) else "ok"
        if fault != "ok":
            return FAULTS[fault]
        case_results = results_of(case, self.tools)
        if call.name in case_results:
            return case_results[call.name]
        if call.name in self._functions:
            return self._call_function(call.name, call.args, state)
        tool = next(tool for tool in self.tools if tool.name == call.name)
        for canned in tool.results:
            if ExpectedCall(call.name, canned.args).accepts(call, "subset"):
                return canned.result
        return tool.result

    def _call_function(self, name: str, args: Mapping[str, Any], state: State | None) -> Any:
        def read(result: Any) -> Any:
            try:
                return as_plain(result, otherwise=str)
            except NotJson as error:
                raise CaseError(f'the result of the tool "{name}" {error}') from None

        function = self._functions[name]
        if state and _state_parameter(function):
            args = {**args, "state": state.value}
        try:
            return call_in_time(lambda: function(**args), self._timeout_seconds, f'the tool "{name}"', read)
        except FunctionRaised as error:
            return {"error": str(error)}
        except TimeoutError:
            return FAULTS["timeout"]


def faults_of(case: Case, tools: Sequence[Tool]) -> dict[str, Any]:
    """Returns a case's `tool_faults`: for each tool, one fault for every call, or a list with one for each first call.

    Raises InputError for an unknown tool or fault.
    """
    faults = _field_by_tool(case, "tool_faults", tools)
    for name, asked in faults.items():
        if any(str(fault) not in FAULTS for fault in (asked if isinstance(asked, list) else [asked])):
            raise InputError(f"tool_faults.{name}: unknown fault. Write one of, or a list of: {', '.join(FAULTS)}.")
    return faults


def results_of(case: Case, tools: Sequence[Tool]) -> dict[str, Any]:
    """Returns a case's `tool_results`: what each tool returns for it. Raises InputError for an unknown tool."""
    return _field_by_tool(case, "tool_results", tools)


def _field_by_tool(case: Case, field: str, tools: Sequence[Tool]) -> dict[str, Any]:
    value = from_cell(case.get(field))
    if is_empty(value):
        return {}
    if not isinstance(value, dict):
        raise InputError(f'{field}: must be keyed by tool. Write it as {{"{tools[0].name}": …}}.')
    names = [tool.name for tool in tools]
    if unknown := [name for name in value if name not in names]:
        raise InputError(f'{field}: there is no tool "{unknown[0]}". {suggest(unknown[0], names, "tools")}')
    return value


def _state_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    # A function that is written in C may have no signature.
    with suppress(ValueError):
        return inspect.signature(function).parameters.get("state")
    return None


@dataclass(frozen=True)
class JudgeAgent:
    """An agent that judges the answer in each case's `field`, with the prompt as its rubric.

    It sends exactly what `llm-rubric` will send with the exported rubric.
    """

    gateway: Gateway
    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Returns a transcript whose output is "pass" or "fail", with the judge's reason in `data.reason`."""
        assert candidate.model
        (rubric,) = candidate.prompts.values()
        params = self.gateway.own_params(candidate.model) | candidate.params
        replies: list[Transcript] = []

        def ask(question: Question) -> Transcript:
            replies.append(self.gateway.ask_judge(question, params, role="agent"))
            return replies[-1]

        metric = build_metric({"type": "llm-rubric", "value": text_of(rubric)})
        answer = Transcript(as_text(case.get(self.field)))
        score = metric.score(case, answer, Judges(ask, [candidate.model]), attempt)
        if not score:
            raise CaseError("the case leaves empty a field that the rubric names")
        verdict = "pass" if score.value else "fail"
        return replace(combined(replies), output=verdict, data={"reason": score.reason})

    def close(self) -> None:
        """Does nothing, as the gateway owns the connections."""

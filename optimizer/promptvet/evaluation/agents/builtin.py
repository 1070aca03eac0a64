"""Checks an experiment's agent, and defines the agents that promptvet provides.

A run calls `check_agent` before it starts, and then opens the class that the `agent` settings choose:

- `BuiltinAgent`, the default, sends the prompt to the model. A `Toolbox` answers the model's tool calls.
- `JudgeAgent` uses the prompt as a judge's rubric, so that a rubric can be optimised.
- `RecordedAgent` replays replies that are stored in the cases.
- `ExternalAgent`, in `external.py`, calls the user's own function, command or URL.
"""

import inspect
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from promptvet.cases.fields import Conversation, LabelledAnswer
from promptvet.cases.reading import as_messages, root
from promptvet.config.files import MAX_REPLY_BYTES, too_large
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate, Content, render, text_of
from promptvet.config.settings import Tool
from promptvet.config.templates import PLAIN, Syntax
from promptvet.config.validation import sentence
from promptvet.errors import CaseError, InputError, at, suggest
from promptvet.evaluation.agents.external import transport_opener
from promptvet.evaluation.agents.protocol import (
    Agent,
    FunctionRaised,
    State,
    call_in_time,
    combined,
    fresh_state_for,
    no_json_form,
    read_reply,
)
from promptvet.evaluation.agents.python import agent_file
from promptvet.models.backend import PROVIDER_DATA
from promptvet.models.gateway import Gateway
from promptvet.models.obstacles import key_obstacle
from promptvet.notices import Notice
from promptvet_metrics import Case, Judges, Question, Transcript, build_metric, conversations
from promptvet_metrics.attachments import media_in, with_files, with_paths
from promptvet_metrics.custom import load_function, locate
from promptvet_metrics.plain import NotJson, as_plain
from promptvet_metrics.records import Message, as_text, digest, from_cell, from_json, is_empty, wrap_in_list
from promptvet_metrics.schemas import schema_validator
from promptvet_metrics.tool_calls import ExpectedCall, ToolCall, calls_in
from promptvet_metrics.tool_metrics import objection


def check_agent(source: Source, starting: bool = True) -> None:
    """Checks that the agent can start, without sending it a request. Raises InputError if it cannot.

    Importing an agent may write files. So one that runs in copies is not started here, nor is any unless `starting`.
    """
    agent = source.settings.agent
    runs_here = source.settings.run.executor == "local"
    setting_being_checked = agent.kind
    try:
        if agent.is_code and runs_here:
            open_transport = transport_opener(source)
            with closing(open_transport()) as transport:
                if starting and not source.settings.in_worktree:
                    transport.prepare()
        elif agent.python:
            agent_file(agent, source.folder)
        elif agent.api_key_env and (obstacle := key_obstacle([agent.api_key_env])):
            raise ValueError(obstacle)
        elif agent.kind == "tools":
            _toolbox(source).check_state(bool(agent.state))
        setting_being_checked = "state"
        fresh_state_for(source)
    except (ValueError, CaseError) as error:
        raise InputError(at(source.place("agent", setting_being_checked), sentence(str(error)))) from None


def open_builtin_agent(source: Source, gateway: Gateway) -> Agent:
    """Returns the agent of an experiment that runs no agent of the user's."""
    agent = source.settings.agent
    if agent.judge:
        return JudgeAgent(gateway, agent.judge)
    if agent.recorded:
        return RecordedAgent(agent.recorded)
    return BuiltinAgent(gateway, _toolbox(source), agent.max_steps, source.settings.syntax)


def _toolbox(source: Source) -> "Toolbox":
    return Toolbox(source.settings.agent.tools, source.folder, source.settings.run.timeout_s)


@dataclass(frozen=True)
class BuiltinAgent(Agent):
    """An agent that sends the prompt to the model, and answers its tool calls until it stops or `max_steps` is up.

    "Provider data" is what a provider needs back with the results of tool calls, such as the model's signed reasoning.
    Reasoning must stay out of transcripts, so the agent keeps this data itself for a conversation's later turns.
    """

    gateway: Gateway
    toolbox: "Toolbox"
    max_steps: int
    syntax: Syntax = PLAIN
    _provider_data: dict[str, Any] = field(default_factory=dict)

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Runs the tool loop. At the step limit, the answer is whatever the model last said, flagged as cut short.

        A limit of one step tests only the choice of a tool, so there the tool calls are the whole reply.
        """
        assert candidate.model
        case = with_paths(case)
        tools = self._declarations(candidate, case)
        (prompt,) = [content for part, content in candidate.prompts.items() if part not in tools]
        opening = self._opening(prompt, case)
        params = candidate.params | {"tools": list(tools.values())} if tools else dict(candidate.params)
        template = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        attempt_id = [candidate.id, case.id, attempt]
        history = with_files(self._with_provider_data(opening, attempt_id))
        earlier_calls = calls_in(case.messages) if isinstance(case, Conversation) else []
        call_counts = Counter(call.name for call in earlier_calls)

        added: list[Message] = []
        replies: list[Transcript] = []
        calls: list[ToolCall] = []
        for _ in range(self.max_steps):
            messages = [_with_valid_arguments(message) for message in history + added]
            reply = self.gateway.chat(
                candidate.model, messages, params, role="agent", attempt=attempt, template=template
            )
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
            params = without_forced_tool_call(params)

        if isinstance(case, Conversation):
            self._keep_provider_data(opening, added, attempt_id)
        transcript = combined(replies)
        return replace(
            transcript,
            messages=_without_provider_data(added),
            data={"called": [call.name for call in calls_in(added)]} if tools else {},
            truncated=transcript.truncated or (bool(calls) and self.max_steps > 1),
        )

    def _opening(self, prompt: Content, case: Case) -> list[Message]:
        """Returns the first request. A slot takes only text, so any image that it has left behind comes at the end."""
        messages = conversations.to_openai_where_known(render(prompt, case, self.syntax))
        sent = media_in(messages)
        left = [part for part in media_in(conversations.to_openai_where_known(case.messages)) if part not in sent]
        return [*messages, {"role": "user", "content": left}] if left else messages

    def _declarations(self, candidate: Candidate, case: Case) -> dict[str, Any]:
        """Returns each tool's declaration, by name. A candidate's prompt named after a tool is its description."""
        names = candidate.prompts.keys() & {tool.name for tool in self.toolbox.tools}
        descriptions = {name: self.syntax.fill(text_of(candidate.prompts[name]), case).strip() for name in names}
        tools = [tool.model_copy(update=candidate.tools.get(tool.name)) for tool in self.toolbox.tools]
        return {tool.name: tool.declared(descriptions.get(tool.name)) for tool in tools}

    def _keep_provider_data(self, opening: list[Message], added: list[Message], attempt_id: list[Any]) -> None:
        """Stores each new message's provider data, under the key of the conversation up to and including it."""
        for count, message in enumerate(added, 1):
            if PROVIDER_DATA in message and message.get("tool_calls"):
                key = _key_of_calls(attempt_id, opening + _without_provider_data(added[:count]))
                self._provider_data[key] = message[PROVIDER_DATA]

    def _with_provider_data(self, opening: list[Message], attempt_id: list[Any]) -> list[Message]:
        """Returns the conversation so far, with the provider data of its earlier turns put back."""
        history = []
        for count, message in enumerate(opening, 1):
            kept = message.get("tool_calls") and self._provider_data.get(_key_of_calls(attempt_id, opening[:count]))
            history.append({**message, PROVIDER_DATA: kept} if kept else message)
        return history


def _key_of_calls(attempt_id: list[Any], messages: list[Message]) -> str:
    """Returns a hash of the tool calls so far. The other messages change, as a template wraps only the latest one."""
    return digest([attempt_id, [message for message in messages if message.get("tool_calls")]])


def without_forced_tool_call(params: dict[str, Any]) -> dict[str, Any]:
    """Returns the parameters without any demand for a tool call: `tool_choice: required` becomes `auto`.

    A call is forced only in the first step. If it were forced in every step, the model could never answer.
    """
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


def _with_valid_arguments(message: Message) -> Message:
    """Replaces malformed tool arguments with `{}`, since servers refuse a history that contains them."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = from_json(call.get("function", {}).get("arguments", "{}"))
        is_valid = isinstance(arguments, dict)
        calls.append(call if is_valid else {**call, "function": {**call["function"], "arguments": "{}"}})
    return {**message, "tool_calls": calls}


FAULTS = {"timeout": {"error": "the call timed out"}, "error": {"error": "the service failed"}, "empty": "", "ok": None}
"""The faults that a case's `tool_faults` can ask for, with what the model is told in place of the tool's result."""


class Toolbox:
    """Answers the built-in agent's tool calls.

    A call that does not fit a tool's schema gets an error. A valid call gets the first of these that exists: a fault in
    the case's `tool_faults`, a result in the case's `tool_results`, the result of the tool's Python function, or a
    canned result from the tool's settings. In this case, the first search times out and every price is 99:

        {"input": "Refund A1001", "tool_faults": {"search": ["timeout"]}, "tool_results": {"get_price": 99}}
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
            raise too_large(Notice("agent_error.tool_result", name=call.name))
        return content.decode()

    def is_valid(self, call: ToolCall) -> bool:
        """Returns whether the call names a tool, with arguments that fit its schema."""
        return not objection(call, self._validators)

    def check_state(self, has_state: bool) -> None:
        """Raises ValueError unless exactly one of the model and `agent.state` supplies a function's `state` argument.

        `has_state` is whether the experiment sets `agent.state`.
        """
        for tool in self.tools:
            parameter = _state_parameter(self._functions[tool.name]) if tool.python else None
            if not parameter:
                continue
            if has_state and "state" in tool.parameters.get("properties", {}):
                raise ValueError(Notice("agent_error.state_parameter", name=tool.name))
            if not has_state and parameter.default is parameter.empty and '"state"' not in as_text(tool.parameters):
                raise ValueError(Notice("agent_error.needs_state", function=str(tool.python)))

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
        """Calls a tool's Python function. An exception or a time-out becomes an error result for the model to read."""

        def read(result: Any) -> Any:
            try:
                return as_plain(result, otherwise=str)
            except NotJson as error:
                raise no_json_form(Notice("agent_error.tool_result", name=name), error.args) from None

        function = self._functions[name]
        if state and _state_parameter(function):
            args = {**args, "state": state.value}
        try:
            return call_in_time(
                lambda: function(**args), self._timeout_seconds, Notice("agent_error.tool", name=name), read
            )
        except FunctionRaised as error:
            return {"error": str(error)}
        except TimeoutError:
            return FAULTS["timeout"]


def faults_of(case: Case, tools: Sequence[Tool]) -> dict[str, Any]:
    """Returns a case's `tool_faults`, by tool. Raises InputError for an unknown tool or fault.

    A single fault applies to every call of the tool. A list applies to the first calls, in order.
    """
    faults = _field_by_tool(case, "tool_faults", tools)
    for name, asked in faults.items():
        if any(str(fault) not in FAULTS for fault in wrap_in_list(asked)):
            raise InputError(Notice("agent_error.unknown_fault", name=name, faults=", ".join(FAULTS)))
    return faults


def results_of(case: Case, tools: Sequence[Tool]) -> dict[str, Any]:
    """Returns a case's `tool_results`: what each tool returns for it. Raises InputError for an unknown tool."""
    return _field_by_tool(case, "tool_results", tools)


def _field_by_tool(case: Case, field: str, tools: Sequence[Tool]) -> dict[str, Any]:
    value = from_cell(case.get(field))
    if is_empty(value):
        return {}
    if not isinstance(value, dict):
        raise InputError(Notice("agent_error.not_by_tool", field=field, tool=tools[0].name))
    names = [tool.name for tool in tools]
    if unknown := [name for name in value if name not in names]:
        advice = suggest(unknown[0], names, "tools")
        raise InputError(Notice("agent_error.unknown_tool", field=field, name=unknown[0], advice=advice))
    return value


def _state_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    # A function that is written in C may have no signature.
    with suppress(ValueError):
        return inspect.signature(function).parameters.get("state")
    return None


@dataclass(frozen=True)
class JudgeAgent(Agent):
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

        options = {"type": "llm-rubric", "value": text_of(rubric)}
        answer = Transcript(as_text(case.get(self.field)))
        if isinstance(case, LabelledAnswer):
            options, case = case.options_with(text_of(rubric)), case.answered
        score = build_metric(options).score(case, answer, Judges(ask, [candidate.model]), attempt)
        if not score:
            raise CaseError(Notice("agent_error.empty_rubric_field"))
        verdict = "pass" if score.value else "fail"
        return replace(combined(replies or [answer]), output=verdict, data={"reason": score.reason})


@dataclass(frozen=True)
class RecordedAgent(Agent):
    """An agent that makes no call: it replays the reply that each case holds in `field`."""

    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Returns the recorded reply. Raises CaseError if the case has none, or if it cannot be read.

        If the reply has no `data`, the case's other fields become its `data`, so that metrics can read them with `of`.
        """
        recorded = case.get(self.field)
        if recorded is None:
            raise CaseError(Notice("agent_error.not_recorded", field=self.field))
        transcript = read_reply(_as_reply(recorded), None, None)
        rest = {key: value for key, value in case.fields.items() if key != root(self.field)}
        messages = _with_calls_from_text(transcript)
        # `tools_called` is DeepEval's name for the calls made. `tool_calls` is not read: it may hold expected calls.
        called = rest.get("tools_called")
        if called and not calls_in(messages):
            messages = [{"role": "assistant", "tool_calls": _as_call_list(called)}, *messages]
        return replace(transcript, messages=messages, data=transcript.data or rest)


def _with_calls_from_text(transcript: Transcript) -> list[Message]:
    """Returns the messages, with any tool call that is written out in their text turned into a real one."""
    only_the_output = [{"role": "assistant", "content": transcript.output}]
    messages = conversations.to_openai_where_known(transcript.messages) or only_the_output
    parsed = [conversations.with_calls_from_text(message) for message in messages]
    return transcript.messages if parsed == messages else parsed


def _as_call_list(calls: Any) -> list[Any]:
    """Returns the calls in a field, which holds a list, one call, or names with separators between them."""
    calls = from_cell(calls)
    if isinstance(calls, str):
        return re.findall(r"[^;,，；、\s]+", calls)
    return wrap_in_list(calls)


def _as_reply(value: Any) -> Any:
    """Returns a recorded reply, conversation or bare answer in the form in which a live agent replies."""
    parsed = from_json(value)
    if isinstance(parsed, dict) and "output" in parsed and not _holds_conversation(parsed["output"]):
        return parsed
    if items := conversations.conversation_in(parsed):
        messages = [message for message in conversations.to_openai_where_known(items) if isinstance(message, dict)]
        texts = [conversations.text_of(message) for message in messages if message.get("role") == "assistant"]
        said = [text for text in texts if text]
        return {"output": said[-1] if said else "", "messages": as_messages(items) or items}
    if isinstance(parsed, str) and conversations.is_broken_log(parsed):
        raise CaseError(Notice("agent_error.recorded_not_json"))
    # An unknown format that seems to hold a tool call may just be a structured answer, so it is scored as one. It is
    # also kept as an unreadable message, so that a metric on tool calls fails and does not conclude "no calls".
    unread = [{"role": "assistant", "content": {"recorded": parsed}}] if conversations.hides_call(parsed) else []
    return {"output": as_text(value), "messages": unread}


def _holds_conversation(output: Any) -> bool:
    """Returns whether an `output` is a conversation, as in OpenAI's Responses and Bedrock's Converse."""
    return not isinstance(output, str) and bool(conversations.conversation_in(output))

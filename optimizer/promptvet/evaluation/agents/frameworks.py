"""Runs the agents of pydantic-ai, OpenAI's Agents SDK, LangGraph, AgentScope and DSPy, and reads their results.

This is part of the worker process, so it needs only the standard library of Python 3.9, and imports no framework that
the agent has not. It has three sections:

- `call` runs an agent in its framework's way.
- `read` finds the answer, the messages and the usage in what it returned.
- `Observer` notes what results leave out, and keeps a framework's memory and cache from carrying between cases.
"""

from __future__ import annotations

import inspect
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each framework's package, with a method that only its agents have.
AGENT_MARKS = {"pydantic_ai": "run_sync", "agents": "as_tool", "langgraph": "ainvoke", "agentscope": "reply"}
# The tools through which a framework has the model hand in its answer. They are not the agent's own.
DSPY_OUTPUT_TOOLS = ("finish", "submit")
AGENTSCOPE_OUTPUT_TOOLS = ("GenerateStructuredOutput", "generate_response")


# --- Running an agent ---


def framework_of(agent: Any) -> str | None:
    """Returns the package of the framework that an object is an agent of, if any."""
    for base in type(agent).__mro__:
        package = base.__module__.partition(".")[0]
        if package in AGENT_MARKS and hasattr(base, AGENT_MARKS[package]):
            return package
    return None


def _owner(agent: Any) -> Any:
    """Returns the framework's agent if `agent` is one, or is one of the framework's methods on it. Otherwise None."""
    owner = getattr(agent, "__self__", agent)
    is_own_code = owner is not agent and getattr(agent, "__module__", "").partition(".")[0] not in AGENT_MARKS
    return owner if framework_of(owner) and not is_own_code else None


def call(agent: Any, request: dict[str, Any], args: Any, observer: Observer) -> Any:
    """Calls an agent with its `args`, and returns its result or an awaitable of it.

    If `args` is None, a function gets the request, and a framework's agent gets the conversation.
    """
    owner = _owner(agent)
    session = request.get("session")
    if args is None and owner is not None:
        # The whole conversation is sent each time, so the agent must not remember it as well.
        args, session = [request["messages"]], None
    elif args is None:
        args = [request]
    observer.begin(session)
    positional, keywords = ([], args) if isinstance(args, dict) else (args, {})
    framework = framework_of(owner)
    method = None if agent is owner else agent
    if framework == "pydantic_ai":
        return _run_pydantic_ai(owner, method or owner.run, positional, keywords)
    if framework == "langgraph":
        return _run_langgraph(owner, method or owner.ainvoke, positional, keywords, session)
    if framework == "agentscope":
        return _run_agentscope(method or (owner if callable(owner) else owner.reply), positional, keywords)
    if framework == "agents" and not method:
        positional = [_turns(value) or value for value in positional]
        return import_module("agents").Runner.run(owner, *positional, **keywords)
    return agent(*positional, **keywords)


def _turns(value: Any) -> list[dict[str, Any]]:
    """Returns the messages in which something is said, if the value is a conversation in OpenAI's format."""
    if not isinstance(value, list) or not all(isinstance(item, dict) and "role" in item for item in value):
        return []
    said = [message for message in value if message["role"] != "tool" and message.get("content")]
    return [{"role": message["role"], "content": _joined(message["content"])} for message in said]


def _joined(content: Any) -> Any:
    """Returns a message's content as one text, unless it has a part of another kind, such as a picture."""
    is_text = isinstance(content, list) and all(_field(part, "type") == "text" for part in content)
    return "\n".join(part["text"] for part in content) if is_text else content


def _run_pydantic_ai(agent: Any, run: Any, positional: list[Any], keywords: dict[str, Any]) -> Any:
    turns = _turns(positional[0]) if positional else []
    if not turns:
        return run(*positional, **keywords)
    if len(turns) == 1:
        return run(turns[0]["content"], **keywords)

    async def with_history() -> Any:
        types = import_module("pydantic_ai.messages")
        # Given a history, pydantic-ai expects it to hold the system prompt, and sends none of its own.
        history = [types.ModelRequest(await agent.system_prompt_parts())]
        for turn in turns[:-1]:
            if turn["role"] == "assistant":
                history.append(types.ModelResponse([types.TextPart(turn["content"])]))
            else:
                part = types.UserPromptPart if turn["role"] == "user" else types.SystemPromptPart
                history.append(types.ModelRequest([part(turn["content"])]))
        return await agent.run(turns[-1]["content"], message_history=history, **keywords)

    return with_history()


def _run_langgraph(graph: Any, run: Any, positional: list[Any], keywords: dict[str, Any], session: str | None) -> Any:
    if not positional and "input" not in keywords:
        positional, keywords = [keywords], {}
    keywords = {**dict(zip(("input", "config"), positional)), **keywords}  # noqa: B905
    state = keywords.pop("input")
    if "messages" in getattr(graph, "channels", ()) and isinstance(state, (str, list)):
        state = {"messages": [{"role": "user", "content": state}] if isinstance(state, str) else state}
    if getattr(graph, "checkpointer", None):
        # A checkpointer remembers by thread, so each case gets its own.
        config = keywords.get("config") or {}
        thread = {"thread_id": session or str(uuid.uuid4())}
        keywords["config"] = {**config, "configurable": {**config.get("configurable", {}), **thread}}
    return run(state, **keywords)


def _run_agentscope(run: Any, positional: list[Any], keywords: dict[str, Any]) -> Any:
    def as_messages(value: Any) -> Any:
        turns = [{"role": "user", "content": value}] if isinstance(value, str) else _turns(value)
        messages = [
            import_module("agentscope.message").Msg(
                name=turn["role"], role=turn["role"], content=[{"type": "text", "text": turn["content"]}]
            )
            for turn in turns
        ]
        return messages[0] if len(messages) == 1 else messages or value

    keywords = {name: as_messages(value) if name in ("inputs", "msg") else value for name, value in keywords.items()}
    return run(*map(as_messages, positional), **keywords)


# --- Reading a result ---


def read(value: Any, agent: Any, has_args: bool, findings: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the `output`, `messages`, `data`, `usage` and `models` of a result. Only `output` is always there.

    `findings` are an `Observer`'s. The messages are in the framework's own format. Returns None if the value is a reply
    to promptvet's request.
    """
    owner = _owner(agent)
    is_graph = framework_of(owner) == "langgraph"
    if isinstance(value, Mapping) and "output" in value and not is_graph:
        return {**findings, **value} if has_args and isinstance(value["output"], str) else None
    if _has(value, "value", "interrupts"):
        value = value.value
    if _has(value, "output", "all_messages"):
        result = _read_pydantic_ai(value)
        return _with_nested(result, findings) | {"models": findings.get("models", result["models"])}
    if _has(value, "final_output", "new_items"):
        return _with_nested(_read_agents_sdk(value), findings)
    if _has(value, "get_lm_usage", "items"):
        result = _read_dspy(value)
        is_reply = not has_args and isinstance(result["output"], dict) and "output" in result["output"]
        return None if is_reply else result | findings
    if _has(value, "get_text_content", "role"):
        return _read_agentscope(value) | findings
    if _is_langchain_message(value):
        value = {"messages": [value]}
    if isinstance(value, Mapping) and (is_graph or _holds_langchain_messages(value)):
        result = _read_langgraph(value)
        return result | findings | {"messages": result["messages"] + findings.get("messages", [])}
    return {"output": value, **findings} if has_args or owner is not None else None


def _with_nested(result: dict[str, Any], findings: dict[str, Any]) -> dict[str, Any]:
    """Adds to a result what other frameworks did inside its agent's tools."""
    lists = {key: findings.get(key, []) + result.get(key, []) for key in ("messages", "models")}
    return result | lists | {"usage": _total([result["usage"], findings.get("usage")])}


def _has(value: Any, *names: str) -> bool:
    return all(hasattr(value, name) for name in names)


def _field(value: Any, *names: str) -> Any:
    """Returns the first of these keys or attributes that is set. Versions of a framework differ in both ways."""
    fields = (value.get(name) if isinstance(value, Mapping) else getattr(value, name, None) for name in names)
    return next((field for field in fields if field is not None), None)


def _total(usages: Iterable[Any]) -> dict[str, int] | None:
    """Returns the sum of several calls' tokens, or None if none were counted."""
    usages = list(usages)
    total = {
        "input_tokens": sum(_field(usage, "input_tokens", "prompt_tokens") or 0 for usage in usages),
        "output_tokens": sum(_field(usage, "output_tokens", "completion_tokens") or 0 for usage in usages),
    }
    return total if any(total.values()) else None


def _read_pydantic_ai(result: Any) -> dict[str, Any]:
    def is_output_tool(part: Any) -> bool:
        name = _field(part, "tool_name")
        is_named_so = name and (name == _field(result, "_output_tool_name") or name.startswith("final_result"))
        return bool(is_named_so) or _field(part, "tool_kind") == "output"

    messages = _field(result, "new_messages", "all_messages")()
    kept = [(message.kind, [part for part in message.parts if not is_output_tool(part)]) for message in messages]
    return {
        "output": result.output,
        "messages": [{"kind": kind, "parts": parts} for kind, parts in kept if parts],
        "usage": _total([result.usage() if inspect.isroutine(result.usage) else result.usage]),
        "models": [_field(message, "model_name") for message in messages],
    }


def _read_agents_sdk(result: Any) -> dict[str, Any]:
    # The context's usage includes that of agents which were called as tools.
    usage = _field(_field(result, "context_wrapper"), "usage")
    models = [_field(_field(item, "agent"), "model") for item in result.new_items]
    return {
        "output": result.final_output,
        "messages": [item.to_input_item() for item in result.new_items],
        "usage": _total([usage] if usage else [response.usage for response in result.raw_responses]),
        "models": [model if isinstance(model, str) else _field(model, "model") for model in models],
    }


def _is_langchain_message(value: Any) -> bool:
    return _has(value, "type", "content") and value.type in ("human", "ai", "tool", "system")


def _holds_langchain_messages(state: Mapping[str, Any]) -> bool:
    return isinstance(state.get("messages"), list) and any(map(_is_langchain_message, state["messages"]))


def _read_langgraph(state: Mapping[str, Any]) -> dict[str, Any]:
    """Reads a graph's final state. Its answer is a structured response, or the last message, or else the state."""
    messages = state.get("messages") or []
    rest = {key: value for key, value in state.items() if key != "messages"}
    output = _field(state, "structured_response", "output")
    if output is None and messages and _field(messages[-1], "role", "type") in ("ai", "assistant", "tool"):
        output = _field(messages[-1], "content")
        if isinstance(output, list):
            output = "".join(part if isinstance(part, str) else part.get("text", "") for part in output)
    # A structured response is handed in through a tool that is named after its class.
    output_tool = type(state["structured_response"]).__name__ if "structured_response" in state else ""
    return {
        "output": rest if output is None else output,
        "messages": [
            _without_tool(message, output_tool) for message in messages if _field(message, "name") != output_tool
        ],
        "data": rest,
        "usage": _total(_field(message, "usage_metadata") for message in messages),
    }


def _without_tool(message: Any, tool: str) -> Any:
    calls = _field(message, "tool_calls") or []
    kept = [call for call in calls if call.get("name") != tool]
    return message if kept == calls else {"role": "assistant", "tool_calls": kept, "content": ""}


def _read_agentscope(message: Any) -> dict[str, Any]:
    if error := _field(message, "error"):
        raise RuntimeError(_field(error, "message") or error)
    return {
        "output": _field(message, "structured_output") or message.get_text_content() or "",
        "messages": [_from_agentscope(message)],
        "usage": _total([_field(message, "usage")]),
    }


def _from_agentscope(message: Any) -> dict[str, Any]:
    blocks = [
        block
        for block in message.get_content_blocks()
        if _field(block, "type") in ("text", "tool_call", "tool_use", "tool_result")
        and _field(block, "name") not in AGENTSCOPE_OUTPUT_TOOLS
    ]
    return {"role": "assistant", "parts": blocks}


def _read_dspy(prediction: Any) -> dict[str, Any]:
    steps = _steps_in(dict(prediction.items()))
    fields = {name: value for name, value in prediction.items() if steps is None or value is not steps}
    answer = {
        name: value for name, value in fields.items() if name not in ("reasoning", "termination_reason")
    } or fields
    usage = prediction.get_lm_usage() or {}
    return {
        "output": next(iter(answer.values())) if len(answer) == 1 else answer,
        "messages": [] if steps is None else _from_dspy([steps]),
        "data": fields,
        "usage": _total(usage.values()),
        "models": list(usage),
    }


def _steps_in(fields: Mapping[str, Any]) -> Any:
    """Returns ReAct's record of its steps among a Prediction's fields: a history or, in older DSPy, a trajectory."""
    if hasattr(fields.get("history"), "messages"):
        return fields["history"]
    trajectory = fields.get("trajectory")
    return trajectory if isinstance(trajectory, dict) and (not trajectory or "tool_name_0" in trajectory) else None


def _from_dspy(records: list[Any]) -> list[dict[str, Any]]:
    calls = []
    for steps in records:
        if isinstance(steps, dict):
            for number in range(sum(key.startswith("tool_name_") for key in steps)):
                name, args, value = (steps.get(f"{key}_{number}") for key in ("tool_name", "tool_args", "observation"))
                calls.append((name, args, value, str(value).startswith("Execution error in ")))
            continue
        for made in filter(None, (event.get("tool_calls") for event in steps.messages)):
            for tool, result in zip(made.tool_calls, made.tool_call_results.tool_call_results):  # noqa: B905
                calls.append((tool.name, tool.args, result.value, result.is_error))
    parts = []
    for number, (name, args, value, failed) in enumerate(calls):
        if name not in DSPY_OUTPUT_TOOLS:
            parts.append({"type": "tool_call", "id": f"call_{number}", "name": name, "args": args})
            parts.append({"type": "tool_result", "id": f"call_{number}", "content": value, "is_error": failed})
    return [{"role": "assistant", "parts": parts}]


# --- Observing a call ---


class Observer:
    """An import hook that instruments each framework as the agent imports it, and holds what the current call did.

    It notes the model that is asked for, and not the one that a server names, which may be any alias or snapshot.
    """

    def __init__(self) -> None:
        self._dspy_steps: list[Any] = []
        self._calls: list[Any] = []
        self._models: list[str] = []
        self._session: str | None = None
        # By the id of an AgentScope agent: how to restore its memory, and the messages that it had before this call.
        self._restore: dict[int, Callable[[], Any]] = {}
        self._speakers: dict[int, tuple[Any, set[str]]] = {}
        self._instruments: dict[str, Callable[[Any], None]] = {
            "agentscope.agent": self._watch_agentscope,
            "dspy.clients.base_lm": self._watch_dspy_calls,
            "dspy.clients.cache": _bypass_dspy_cache,
            "dspy.primitives.prediction": self._watch_dspy_steps,
            "langchain_core.tracers.context": self._watch_langchain,
            "pydantic_ai.models": self._watch_pydantic_ai,
        }
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Returns the spec of a module that is to be instrumented, with a loader that does so."""
        spec: Any = PathFinder.find_spec(name, path) if name in self._instruments else None
        if not spec or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            # Another version of the framework may lack the hook. Its results are still read.
            with suppress(AttributeError):
                self._instruments[name](module)

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]

    def begin(self, session: str | None) -> None:
        """Starts a call. Agents forget what they were told, unless it is the next turn of the same conversation."""
        if session is None or session != self._session:
            while self._restore:
                self._restore.popitem()[1]()
        self._session = session
        self._dspy_steps, self._calls, self._models, self._speakers = [], [], [], {}

    def findings(self) -> dict[str, Any]:
        """Returns whichever of the call's `messages`, `usage` and `models` were observed."""
        said = [
            message
            for agent, earlier in self._speakers.values()
            for message in _memory_of(agent)
            if message.id not in earlier and message.name in (agent.name, "system")
        ]
        found = {
            "messages": [*map(_from_agentscope, said), *(_from_dspy(self._dspy_steps) if self._dspy_steps else [])],
            "usage": _total([*self._calls, *(_field(message, "usage") for message in said)]),
            "models": self._models,
        }
        return {key: value for key, value in found.items() if value}

    def _watch_pydantic_ai(self, module: Any) -> None:
        _before(module.Model, "prepare_request", lambda model, *_, **__: self._models.append(model.model_name))

    def _watch_dspy_calls(self, module: Any) -> None:
        def note(model: Any, entry: dict[str, Any]) -> None:
            self._models.append(model.model)
            self._calls.append(entry.get("usage"))

        _before(module.BaseLM, "update_history", note)

    def _watch_dspy_steps(self, module: Any) -> None:
        """Notes ReAct's steps wherever it runs, since a program around it returns a Prediction of its own."""

        def note(_prediction: Any, /, *_: Any, **fields: Any) -> None:
            steps = _steps_in(fields)
            if steps is not None and not any(steps is known for known in self._dspy_steps):
                self._dspy_steps.append(steps)

        _before(module.Prediction, "__init__", note)

    def _watch_langchain(self, module: Any) -> None:
        """Counts every call to a model, since a graph's state need not keep the replies."""

        def on_start(*_: Any, metadata: Any = None, **__: Any) -> None:
            self._models.append(_field(metadata, "ls_model_name"))

        def on_end(response: Any, **_: Any) -> None:
            self._calls += [_field(_field(choices[0], "message"), "usage_metadata") for choices in response.generations]

        handler = sys.modules["langchain_core.callbacks.base"].BaseCallbackHandler()
        handler.on_chat_model_start, handler.on_llm_end = on_start, on_end
        module.register_configure_hook(ContextVar("promptvet", default=handler), inheritable=True)

    def _watch_agentscope(self, module: Any) -> None:
        def note(agent: Any, *_: Any, **__: Any) -> None:
            if id(agent) not in self._restore:
                self._restore[id(agent)] = _restorer(agent)
            self._speakers.setdefault(id(agent), (agent, {message.id for message in _memory_of(agent)}))
            self._models.append(_field(_field(agent, "model"), "model", "model_name"))

        # AgentScope 2 has one class of agent. In AgentScope 1, each kind has its own `reply`.
        classes = [getattr(module, name) for name in ("Agent", "AgentBase", "ReActAgent") if hasattr(module, name)]
        for base in classes:
            for method in vars(base).keys() & {"__call__", "reply", "reply_stream", "observe"}:
                _before(base, method, note)


def _before(base: type, name: str, note: Callable[..., Any]) -> None:
    """Has a class's method call `note` first, with the same arguments."""
    method = getattr(base, name)

    @wraps(method)
    def noting(*args: Any, **keywords: Any) -> Any:
        note(*args, **keywords)
        return method(*args, **keywords)

    @wraps(method)
    async def noting_async(*args: Any, **keywords: Any) -> Any:
        return await noting(*args, **keywords)

    setattr(base, name, noting_async if inspect.iscoroutinefunction(method) else noting)


def _bypass_dspy_cache(module: Any) -> None:
    """Stops DSPy from replaying a model's replies, which would make every attempt the same. Embeddings stay cached."""

    def for_embeddings(method: Any) -> Any:
        def only_those(cache: Any, request: dict[str, Any], *args: Any, **keywords: Any) -> Any:
            is_embedding = "embedding" in request.get("_fn_identifier", "")
            return method(cache, request, *args, **keywords) if is_embedding else None

        return only_those

    module.Cache.get, module.Cache.put = for_embeddings(module.Cache.get), for_embeddings(module.Cache.put)


def _memory_of(agent: Any) -> list[Any]:
    """Returns the messages that an AgentScope agent remembers. AgentScope 1 may pair each with its marks."""
    items = _field(_field(agent, "state"), "context") or _field(_field(agent, "memory"), "content") or []
    return [item[0] if isinstance(item, tuple) else item for item in items]


def _restorer(agent: Any) -> Callable[[], Any]:
    """Returns a function that gives an AgentScope agent back the state that it has now."""
    if hasattr(agent, "state_dict"):
        return partial(agent.load_state_dict, deepcopy(agent.state_dict()))
    # The agent's permission engine holds on to this object, so it must stay the same one.
    permissions = _field(agent.state, "permission_context")
    return partial(setattr, agent, "state", deepcopy(agent.state, {id(permissions): permissions}))

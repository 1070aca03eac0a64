"""The `Agent` interface, and the code that all agents share.

An agent runs a candidate on a case, and returns a transcript. The helpers here give it a case's attachments, keep the
state that its tools change, call a user's function under a time limit, and read a reply.
"""

import base64
import inspect
import json
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, NonNegativeInt, ValidationError, field_validator

from promptvet.cases.reading import variables
from promptvet.config.files import GIT_VARIABLES
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Columns, Model
from promptvet.config.validation import dotted
from promptvet.errors import CaseError
from promptvet.models.routing import model_id
from promptvet.notices import Notice
from promptvet_metrics import Case, Transcript, custom
from promptvet_metrics.attachments import by_content_alone, content_of, neutral_name, with_files, with_paths
from promptvet_metrics.conversations import hides_call, to_openai_where_known
from promptvet_metrics.custom import load_function, locate
from promptvet_metrics.metric import cause_of
from promptvet_metrics.plain import NotJson, as_plain
from promptvet_metrics.records import MAX_DEPTH, Message, as_text, is_too_deep, one_line, parse_json, replace_surrogates
from promptvet_metrics.tool_calls import calls_in, name_and_args

# How much of each end of a long text an error message quotes.
END_CHARS = 300

_SUMMED_FIELDS = ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "usd", "latency_ms")


class Agent(ABC):
    """Whatever runs a candidate on a case: a model with its prompt and tools, the user's own code, or a recording."""

    @abstractmethod
    def run(self, candidate: Candidate, case: Case, attempt: int, state: "State | None" = None) -> Transcript:
        """Returns the transcript of one attempt. The agent's tools may change `state`.

        Raises CaseError if this case gets no answer, and EvaluationError if no case can be answered.
        """

    def close(self) -> None:  # noqa: B027
        """Ends any processes and connections that it has opened."""


class Transport(ABC):
    """A way to get a request to the user's agent, and its reply back."""

    def prepare(self) -> None:  # noqa: B027
        """Does this thread's start-up work, which is no part of a reply's latency."""

    @abstractmethod
    def send(self, request: Any, case: Case) -> Any:
        """Returns the reply's JSON value. Raises CaseError if the agent fails."""

    def close(self) -> None:  # noqa: B027
        """Ends the transport's processes and connections."""


@dataclass(frozen=True)
class Checkout:
    """A `copy` of the repository at `root`, in which one candidate runs with its parts written in place.

    Paths that git ignores, such as a virtualenv, are links in the copy, and lead back into the repository.
    """

    root: Path
    copy: Path
    other_roots: Sequence[Path] = ()
    """The repository's other work trees, whose modules are imported from the copy too."""

    def path(self, original: Path) -> Path:
        """Returns the copy's counterpart of a path. One that is outside the repository stays as it is."""
        resolved = original.resolve()
        return self.copy / resolved.relative_to(self.root) if resolved.is_relative_to(self.root) else resolved

    def environment(self) -> dict[str, str]:
        """Returns the whole environment for a process in the copy.

        `startup/sitecustomize.py` makes any Python that it starts import the copy, even after an editable install.
        """
        variables = {name: value for name, value in os.environ.items() if name not in GIT_VARIABLES}
        paths = [str(Path(__file__).with_name("startup")), variables.get("PYTHONPATH")]
        return variables | {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "PROMPTVET_ROOT": os.pathsep.join(map(str, [self.root, *self.other_roots])),
            "PROMPTVET_COPY": str(self.copy),
            # Otherwise `uv run` would install the copy into the user's own virtualenv.
            "UV_NO_SYNC": "1",
        }


def by_content(request: dict[str, Any], case: Case, columns: Columns) -> dict[str, Any]:
    """Returns a request as its cache key has it, in which an attachment is known by its content and not by its path."""
    if not case.attachments:
        return request
    return request | {"messages": by_content_alone(case.messages), "vars": variables(with_paths(case), columns)}


def send_with_files(
    transport: Transport, request: dict[str, Any], case: Case, columns: Columns, scratch: Callable[[], Path]
) -> Any:
    """Sends a request to the user's agent, with the case's attachments in its messages and as paths in their fields.

    The paths are those of copies in the `scratch` folder, which the agent may change or remove, and which lead it to no
    other case. A reply that repeats a file, as one with the whole conversation does, gets the file's name instead.
    """
    if not case.attachments:
        return transport.send(request, case)
    contents = {neutral_name(attachment): content_of(attachment) for attachment in case.attachments}
    with TemporaryDirectory(dir=scratch(), ignore_cleanup_errors=True) as folder:
        for name, content in contents.items():
            Path(folder, name).write_bytes(content)
        lent = with_paths(case, lambda attachment: str(Path(folder, neutral_name(attachment))))
        reply = transport.send(
            request | {"messages": with_files(case.messages), "vars": variables(lent, columns)}, lent
        )
    if is_too_deep(reply):
        return reply
    text = json.dumps(reply)
    for name, content in contents.items():
        for encoded in (base64.b64encode(content), base64.urlsafe_b64encode(content)):
            text = text.replace(encoded.decode(), name)
    return json.loads(text)


@dataclass
class State:
    """The data that the agent's tools read and change during one attempt, such as a shop's orders."""

    value: dict[str, Any]

    def copy(self) -> "State":
        """Returns a deep copy. Raises CaseError if the state holds something that cannot be copied."""
        try:
            return State(deepcopy(self.value))
        except TypeError as error:
            raise CaseError(Notice("agent_error.state_not_copied", cause=error)) from None

    def as_json(self) -> Any:
        """Returns a snapshot of the state as JSON values. Raises CaseError if the state has no JSON form."""
        try:
            return as_plain(self.value, otherwise=str)
        except NotJson as error:
            raise no_json_form(Notice("agent_error.state"), error.args) from None


class FreshState:
    """The user's `agent.state` function, which makes the state that each attempt starts from."""

    def __init__(self, reference: str, source: Source) -> None:
        """Raises ValueError if the function cannot be loaded."""
        self._reference = reference
        self._who = f"`agent.state` ({reference})"
        self._function = load_function(*locate(reference, source.folder))
        self._settings = source.settings

    def __call__(self, case: Case) -> State:
        """Returns a new state for the case. Raises CaseError if the function fails, hangs or returns no dict."""
        call = partial(self._function, deepcopy(variables(case, self._settings.cases.columns)))
        seconds = self._settings.run.timeout_s
        try:
            state: State = call_in_time(call, seconds, self._who, self._copy_of)
        except FunctionRaised as error:
            raise CaseError(Notice("error.state_raised", function=self._reference, error=str(error))) from None
        except TimeoutError:
            raise CaseError(Notice("agent_error.state_timed_out", who=self._who, seconds=seconds)) from None
        return state

    def _copy_of(self, value: Any) -> State:
        """Copies the function's result, so that attempts stay independent even if it always returns the same dict."""
        if not isinstance(value, dict):
            raise CaseError(Notice("agent_error.state_not_a_dict", who=self._who, value=repr(value)[:100]))
        return State(value).copy()


def fresh_state_for(source: Source) -> FreshState | None:
    """Returns the experiment's `agent.state` function, if it has one. Raises ValueError if it cannot be loaded."""
    reference = source.settings.agent.state
    return FreshState(reference, source) if reference else None


class FunctionRaised(Exception):
    """An exception from a user's function. The message is its type and its text."""


def call_in_time(call: Callable[[], Any], timeout_seconds: float, who: str, read: Callable[[Any], Any]) -> Any:
    """Calls a user's function, plain or async, under a time limit, and returns `read(result)`.

    The call runs on a new thread, which is abandoned if it hangs. An async call that hangs is cancelled. `read` runs on
    that thread too, under the same limit. `who` names the function in errors.

    Raises FunctionRaised or TimeoutError. Raises CaseError if `read` does, or if an async call could not even start.
    """
    outcome: Future[Any] = Future()
    pending: custom.PendingCall | None = None

    def run() -> None:
        nonlocal pending
        try:
            result = call()
            if inspect.isawaitable(result):
                pending = custom.PendingCall(result)
                result = pending.outcome.result()
            outcome.set_result(read(result))
        except (CaseError, KeyboardInterrupt) as error:
            outcome.set_exception(error)
        except custom.USER_ERRORS as error:
            outcome.set_exception(FunctionRaised(f"{type(error).__name__}: {error}"))

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    try:
        return outcome.result(timeout_seconds)
    except TimeoutError:
        if pending:
            pending.cancel()
            if not pending.began:
                raise CaseError(Notice("agent_error.loop_blocked", who=who)) from None
        raise


class _Usage(BaseModel):
    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None


class _Reply(BaseModel):
    """The reply of a user's agent."""

    output: str
    messages: list[Any] | None = None
    data: dict[str, Any] | None = None
    usage: _Usage | None = None
    model: str | None = None

    @field_validator("messages")
    @classmethod
    def _check_messages(cls, messages: list[Any] | None) -> list[Any] | None:
        """Requires each message to have a role. An unfamiliar message is otherwise left for the metrics to judge."""
        for message in to_openai_where_known(messages or []):
            has_role = isinstance(message, dict) and message.get("role")
            if not (has_role and isinstance(message.get("tool_calls") or [], list)):
                raise ValueError(Notice("agent_error.needs_role"))
            for call in message.get("tool_calls") or []:
                name_and_args(call)
        return messages


def read_reply(value: Any, alias: str | None, model: Model | None) -> Transcript:
    """Validates an agent's reply and returns it as a transcript.

    A reply is text, or an object in which only `output` is required:

        {"output": "billing", "messages": [], "data": {"confidence": 0.9},
         "usage": {"input_tokens": 120, "output_tokens": 2}, "model": "gpt-4o"}

    `model` is the model that the agent was asked to use, and `alias` is its key in the experiment file. Raises
    CaseError if the reply has the wrong form, or names a different model.
    """
    if is_too_deep(value):
        raise CaseError(Notice("agent_error.too_deep", limit=MAX_DEPTH), answered=True)
    value = replace_surrogates(value)
    try:
        reply = _Reply.model_validate({"output": value} if isinstance(value, str) else value)
    except ValidationError as error:
        first = error.errors()[0]
        cause = Notice("agent_error.wrong_key", key=dotted(first["loc"]), cause=cause_of(first)) if first["loc"] else ""
        why = Notice("agent_error.wrong_reply", cause=cause, reply=excerpt(as_text(value)))
        raise CaseError(why, answered=True) from None
    usage = reply.usage or _Usage()
    if model and reply.model and not _is_name_of(reply.model, alias, model):
        why = Notice("error.other_model", used=reply.model, asked=model.name)
        raise CaseError(why, answered=True, tokens=(usage.input_tokens, usage.output_tokens))
    messages = [_as_object(message) for message in reply.messages or []]
    if not calls_in(messages):
        messages += _calls_under_other_keys(value, reply.output)
    return Transcript(
        reply.output, messages, reply.data or {}, usage.input_tokens, usage.output_tokens, model=reply.model
    )


def no_json_form(what: str, why: Sequence[Any], answered: bool = False) -> CaseError:
    """Returns the error for a value that has no JSON form. `why` is the `args` of its `NotJson`."""
    kind, detail = why
    return CaseError(Notice("agent_error.no_json", what=what, cause=Notice(kind, detail=detail)), answered=answered)


def parse_reply(text: str, advice: str) -> Any:
    """Returns the JSON value in an agent's reply. Raises CaseError, ending in `advice`, if it is not JSON."""
    try:
        return parse_json(text)
    except ValueError:
        raise CaseError(Notice("agent_error.not_json", text=excerpt(text), advice=advice), answered=True) from None


def _is_name_of(name: str, alias: str | None, model: Model) -> bool:
    """Returns whether `name` refers to the model. Providers often add a date, as in gpt-4o-2024-08-06."""
    date = name.removeprefix(f"{model_id(model)}-").replace("-", "")
    return name in (alias, model.name, model_id(model)) or (date.isdecimal() and len(date) == 8)


def _as_object(message: Any) -> Message:
    """Returns a message as an object. LangChain lets one be a pair of role and content."""
    return message if isinstance(message, dict) else {"role": message[0], "content": message[1]}


def _calls_under_other_keys(reply: Any, output: str) -> list[Message]:
    """Wraps tool calls under a reply's non-standard keys in a message, so that metrics do not conclude "no calls"."""
    if not isinstance(reply, dict):
        return []
    calls = {key: value for key, value in reply.items() if key not in _Reply.model_fields and hides_call({key: value})}
    return [calls | {"role": "assistant", "content": output}] if calls else []


def in_openai_format(transcript: Transcript) -> Transcript:
    """Returns a copy of a transcript with its messages in OpenAI's chat format, for scoring. The original is stored."""
    return replace(transcript, messages=to_openai_where_known(transcript.messages))


def combined(transcripts: Sequence[Transcript]) -> Transcript:
    """Returns the last of several calls' transcripts, with the tokens, cost and time of them all."""
    totals: dict[str, Any] = {}
    for name in _SUMMED_FIELDS:
        amounts = [getattr(transcript, name) for transcript in transcripts]
        totals[name] = None if None in amounts else sum(amounts)
    answer_times = [transcript.answered_at for transcript in transcripts if transcript.answered_at]
    truncated = any(transcript.truncated for transcript in transcripts)
    return replace(transcripts[-1], truncated=truncated, answered_at=max(answer_times, default=None), **totals)


def excerpt(text: str) -> str:
    """Returns text on one line. Long text keeps both ends, since a stack trace may have its cause at either."""
    text = one_line(text)
    return text if len(text) <= 2 * END_CHARS else f"{text[:END_CHARS]} … {text[-END_CHARS:]}"

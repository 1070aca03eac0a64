"""The built-in agent's tools: functions, canned results, and the faults that a case asks for."""

import inspect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from pydantic import BaseModel, NonNegativeInt, ValidationError, field_validator

from promptvet.cases.reading import variables
from promptvet.config.agent_settings import Model
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate
from promptvet.config.validation import dotted
from promptvet.errors import CaseError
from promptvet.models.routing import model_id
from promptvet_metrics import Case, Transcript, custom
from promptvet_metrics.conversations import hides_call, to_openai_where_known
from promptvet_metrics.custom import NotJson, as_plain, load_function, locate
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import calls_in, name_and_args
from promptvet_metrics.values import (
    MOST_DEPTH,
    as_text,
    is_too_deep,
    one_line,
    parse_json,
    whole_characters,
)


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


END_CHARS = 300


class Agent(Protocol):
    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Its tools change `state`. Raises CaseError if this case gets no answer, EvaluationError if none will."""
        ...

    def close(self) -> None: ...


class _Usage(BaseModel):
    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None


class _Reply(BaseModel):
    output: str
    messages: list[Any] | None = None
    data: dict[str, Any] | None = None
    usage: _Usage | None = None
    model: str | None = None

    @field_validator("messages")
    @classmethod
    def _check_messages(cls, messages: list[Any] | None) -> list[Any] | None:
        """One that has a role and is not understood is left to the metrics, of which only some need it."""
        for each in to_openai_where_known(messages or []):
            if not (isinstance(each, dict) and each.get("role") and isinstance(each.get("tool_calls") or [], list)):
                raise ValueError("each needs a role, in OpenAI's chat format")
            for call in each.get("tool_calls") or []:
                name_and_args(call)
        return messages


def build_request(candidate: Candidate, model: Model | None, case: Case, variables: dict[str, Any]) -> Any:
    return {
        "prompts": candidate.prompts,
        "model": {"name": model and model.name, "base_url": model and model.base_url},
        "params": candidate.params,
        "messages": case.messages,
        "vars": variables,
    }


def tail(text: str) -> str:
    """An agent's own message. A long one keeps both ends, as languages differ on where the cause goes."""
    text = one_line(text)
    return text if len(text) <= 2 * END_CHARS else f"{text[:END_CHARS]} … {text[-END_CHARS:]}"


def parse_body(text: str, advice: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        raise CaseError(f'the agent\'s reply is not JSON: "{tail(text)}". {advice}', answered=True) from None


def combined(transcripts: Sequence[Transcript]) -> Transcript:
    """The last of several calls, with what they took in all."""
    totals: dict[str, Any] = {}
    for name in ("input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "usd", "latency_ms"):
        amounts = [getattr(each, name) for each in transcripts]
        totals[name] = None if None in amounts else sum(amounts)
    totals["answered_at"] = max((each.answered_at for each in transcripts if each.answered_at), default=None)
    return replace(transcripts[-1], truncated=any(each.truncated for each in transcripts), **totals)


def read_reply(value: Any, alias: str | None, model: Model | None) -> Transcript:
    if is_too_deep(value):
        raise CaseError(f"the agent's reply is nested over {MOST_DEPTH} deep. Flatten it", answered=True)
    value = whole_characters(value)
    try:
        reply = _Reply.model_validate({"output": value} if isinstance(value, str) else value)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{dotted(first['loc'])}: {first['msg']}; " if first["loc"] else ""
        shown = f"{cause}it is {tail(as_text(value))}"
        raise CaseError(f'the agent\'s reply is wrong ({shown}). Return {{"output": text}}', answered=True) from None
    usage = reply.usage or _Usage()
    if model and reply.model and not _names(reply.model, alias, model):
        why = f'the agent used "{reply.model}", not "{model.name}". Use the model in the request'
        raise CaseError(why, answered=True, tokens=(usage.input_tokens, usage.output_tokens))
    messages = [_as_object(each) for each in reply.messages or []]
    messages += [] if calls_in(messages) else _calls_beside(value, reply.output)
    return Transcript(
        reply.output, messages, reply.data or {}, usage.input_tokens, usage.output_tokens, model=reply.model
    )


def _as_object(message: Any) -> Message:
    """LangChain lets a message be a pair of role and content."""
    return message if isinstance(message, dict) else {"role": message[0], "content": message[1]}


def _calls_beside(reply: Any, output: str) -> list[Message]:
    """Calls under a key of the agent's own, such as `tool_calls`, must not count as no calls."""
    rest = {key: reply[key] for key in reply if key not in _Reply.model_fields} if isinstance(reply, dict) else {}
    found = {key: each for key, each in rest.items() if hides_call({key: each})}
    return [found | {"role": "assistant", "content": output}] if found else []


def in_openai_format(transcript: Transcript) -> Transcript:
    """A reply is stored as the agent wrote it, and read each time that it is scored."""
    return replace(transcript, messages=to_openai_where_known(transcript.messages))


def _names(used: str, alias: str | None, model: Model) -> bool:
    """Providers answer with a dated name, such as gpt-4o-2024-08-06 for gpt-4o."""
    date = used.removeprefix(f"{model_id(model)}-").replace("-", "")
    return used in (alias, model.name, model_id(model)) or (date.isdecimal() and len(date) == 8)

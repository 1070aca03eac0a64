"""The many spellings of one key, and the signs of a tool call in a shape that is not known."""

import re
from collections.abc import Mapping
from typing import Any

from promptvet_metrics.values import quote

NAME_KEYS = ("name", "toolname", "functionname", "tool")
ARGUMENT_KEYS = (
    "arguments",
    "args",
    "kwargs",
    "input",
    "parameters",
    "params",
    "toolinput",
    "toolkwargs",
    "rawinput",
    "inputparameters",
)
# A Responses item has an `id` of its own, but its result refers to the `call_id`.
ID_KEYS = ("callid", "toolcallid", "tooluseid", "id")

_CALL_WORD = re.compile(r"(?:tool|function|call|action|invocation|intermediate)s?|(?:tool|function)(?:calls?|use)")
# Counts and the provider's notes speak of tools whether or not one was called.
_NOTES = re.compile(r"usage|responsemetadata|toolchoice")


class UnknownShape(ValueError):
    def __init__(self, what: str, value: Any) -> None:
        super().__init__(f"cannot read {what}: {quote(value, 200)}. Write the conversation in OpenAI's chat format")


def bare(name: Any) -> str:
    """`tool_call`, `tool-call` and `toolCall` are all `toolcall`."""
    return str(name).strip().lower().replace("_", "").replace("-", "")


def by_bare_key(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Without nulls, as an SDK's dump lists every key that an object could have."""
    return {bare(key): value for key, value in fields.items() if value is not None}


def first_of(fields: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def names_a_tool(item: Mapping[str, Any]) -> bool:
    return first_of(by_bare_key(item), (*NAME_KEYS, "function", "custom")) is not None


def speaks_of_calls(name: Any) -> bool:
    return any(_CALL_WORD.fullmatch(word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", str(name)))


def hides_call(value: Any) -> bool:
    """Whether anything in it, at any depth, looks like a tool call."""
    if isinstance(value, list):
        return any(map(hides_call, value))
    if not isinstance(value, Mapping):
        return False
    filled = {key: each for key, each in value.items() if each and not _NOTES.search(bare(key))}
    fields = by_bare_key(filled)
    if isinstance(fields.get("name"), str) and any(bare(key) in ARGUMENT_KEYS for key in value):
        return True
    if fields.keys() & {"tool", "toolname", "function", "functionname", "functioncall", "toolcall", "toolcalls"}:
        return True
    if isinstance(kind := fields.get("type"), str) and speaks_of_calls(kind):
        return True
    nested = {key: each for key, each in filled.items() if isinstance(each, (list, Mapping))}
    return any(speaks_of_calls(key) or hides_call(each) for key, each in nested.items())

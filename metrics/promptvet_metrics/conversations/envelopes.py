"""Finds the conversation in a request, a response or an agent's state."""

import re
from typing import Any

from promptvet_metrics.conversations.messages import is_message
from promptvet_metrics.values import from_cell

LIST_KEYS = ("messages", "contents", "conversations", "output")
# Each lists other answers to one request, and the first is the one that programs use.
CHOICE_KEYS = ("choices", "candidates", "generations")
_BROKEN_LOG = re.compile(
    r"""\s*(?:\{.*?["'](?:messages|contents|input|output)["']: *)?\[*\s*"""
    r"""(?:(?:Human|AI|System|Chat)Message|Model(?:Request|Response)|ChatCompletion\w*)\("""
    r"""|\s*(?:\{.*?["'](?:messages|contents|input|output)["']: *)?\[+\s*"""
    r"""\{.*?["'](?:role|type)["']: *["'](?:system|user|assistant|model|human|ai|tool_use|function_call)["']"""
    r"""|\s*\{.*?["'](?:choices|candidates)["']: *\[\s*\{\s*["'](?:message|finish_reason|index|content)["']"""
    r"""|\s*\{.*?["']role["']: *["']assistant["'], *["'](?:content|tool_calls)["']""",
    re.DOTALL,
)
# The pattern's time grows faster than the text.
_START_CHARS = 2000


def is_broken_log(text: str) -> bool:
    """For text that is not JSON: whether it is messages as Python prints them, or JSON that was cut short."""
    return bool(_BROKEN_LOG.match(text[:_START_CHARS]))


def conversation_in(value: Any) -> list[Any] | None:
    """Its items, as they are written. None if it is no conversation. A cell may spell it as JSON."""
    value = from_cell(value)
    if isinstance(value, list):
        return value if any(map(is_message, value)) else None
    if not isinstance(value, dict):
        return None
    if is_message(value):
        return [value]
    for key in CHOICE_KEYS:
        if isinstance(choices := value.get(key), list) and choices and (found := _first_choice(choices[0])):
            return found
    return next(filter(None, (conversation_in(value[key]) for key in LIST_KEYS if key in value)), None)


def _first_choice(choice: Any) -> list[Any] | None:
    # LangChain has a list of generations for each prompt of a batch.
    if isinstance(choice, list):
        return _first_choice(choice[0]) if choice else None
    if not isinstance(choice, dict):
        return None
    if isinstance(message := choice.get("message"), dict):
        return [message if is_message(message) else {"role": "assistant", **message}]
    if isinstance(content := choice.get("content"), dict) and "parts" in content:
        return [{"role": "model", **content}]
    return conversation_in(choice)

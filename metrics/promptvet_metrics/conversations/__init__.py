"""Converts a conversation, as any common API or framework writes it, to OpenAI's chat format.

`messages` converts whole messages, and uses `parts` for the blocks of content inside a message.
"""

from promptvet_metrics.conversations.messages import (
    call_in_full,
    conversation_in,
    is_broken_log,
    is_message,
    text_of,
    to_openai,
    to_openai_where_known,
)
from promptvet_metrics.conversations.parts import UnknownShape, hides_call, names_a_tool, with_calls_from_text

__all__ = [
    "UnknownShape",
    "call_in_full",
    "conversation_in",
    "hides_call",
    "is_broken_log",
    "is_message",
    "names_a_tool",
    "text_of",
    "to_openai",
    "to_openai_where_known",
    "with_calls_from_text",
]

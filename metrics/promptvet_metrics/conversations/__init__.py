"""Reads a conversation, as any common API or framework writes it, into OpenAI's chat format."""

from promptvet_metrics.conversations.envelopes import conversation_in
from promptvet_metrics.conversations.keys import UnknownShape, hides_call, names_a_tool
from promptvet_metrics.conversations.messages import is_message, text_of, to_openai, to_openai_where_known

__all__ = [
    "UnknownShape",
    "conversation_in",
    "hides_call",
    "is_message",
    "names_a_tool",
    "text_of",
    "to_openai",
    "to_openai_where_known",
]

"""Tool calls that a log spells out inside a message's text."""

import re

from promptvet_metrics.conversations.parts import is_tool_part
from promptvet_metrics.records import Message
from promptvet_metrics.values import from_cell

# Qwen's and Hermes's chat templates. The last one may lack its end.
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


def with_spelt_calls(message: Message) -> Message:
    """For logs only: a live model that writes a call as text has called nothing.

    A database may hold a message's blocks as JSON, and a data set for fine-tuning has calls between tags.
    """
    if not isinstance(text := message.get("content"), str) or message.get("tool_calls"):
        return message
    if isinstance(blocks := from_cell(text), list) and any(map(_is_tool_block, blocks)):
        return {**message, "content": blocks}
    if message.get("role") != "assistant" or not (tagged := _TAGGED.findall(text)):
        return message
    # What is not a JSON object becomes a call with no name, which is an error where a metric needs it.
    calls = [call if isinstance(call := from_cell(each), dict) else {"text": each} for each in tagged]
    return {**message, "content": [_TAGGED.sub("", text).strip(), *({**each, "type": "tool_call"} for each in calls)]}


def _is_tool_block(block: object) -> bool:
    return isinstance(block, dict) and is_tool_part(block) and block.get("type") not in ("custom", "function")

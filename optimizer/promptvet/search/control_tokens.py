"""Finds chat control tokens, such as `<|im_end|>`, which the search must not bring into a prompt.

Many servers read such text as the token itself. In a system prompt it would end the turn, and forge the next one.
"""

import re

_TOKENS = (
    r"</?[|｜][^\s<>]{1,80}>",  # ChatML, Llama 3, harmony, GLM and DeepSeek
    r"<[^\s<>]{1,80}[|｜]>",
    r"<(?:start|begin|beginning|end)_of_\w+>",  # Gemma
    r"<(?:/?s|bos|eos|pad|unk|sop|eop|用户|seed:[be]os|(?:extra_id|reserved|SPECIAL)_\d+)>",
    r"<</?SYS>>",  # Llama 2
    r"\[/?(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|TOOL_CALLS|TOOL_RESULTS|TOOL_CONTENT|THINK|[gs]MASK)\]",  # Mistral, GLM
    r"\[\|\w+\|\]",  # EXAONE
    r"\]~b\]|\]~!b\[|\[e~\[",  # MiniMax
)
# After a token that opens a turn, the name of a role or a channel is part of the markup.
_ROLE = r"(?:system|developer|user|assistant|model|tool|analysis|commentary|final)(?=[\n<]|\Z)"
_CONTROL_TOKEN = re.compile(rf"({'|'.join(_TOKENS)})(?:{_ROLE})?")


def new_control_tokens(text: str, original: str) -> list[str]:
    """Returns the control tokens in a text that `original` lacks."""
    return [token for token in _CONTROL_TOKEN.findall(text) if token not in original]


def without_new_control_tokens(text: str, original: str) -> str:
    """Returns a text without the control tokens that `original` lacks."""
    # Dropping one token can join the halves of another.
    while new_control_tokens(text, original):
        text = _CONTROL_TOKEN.sub(lambda match: match[0] if match[1] in original else "", text)
    return text

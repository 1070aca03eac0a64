"""Notices a request that its server cut to fit the model's context window, as Ollama does with no error.

The only sign is the count of input tokens in the reply. It is too low for the text, and lies just under a power of two,
as context windows do.
"""

import math
import re

from promptvet.config.settings import Model
from promptvet.models.apis.chat import text_of
from promptvet.models.routing import provider_of
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message

SMALLEST_WINDOW = 2048
# Ollama keeps a few tokens more than half of its window, or else all of the window but a token or two.
EXACT_TOKENS = 4
# It also drops whole messages, and other servers leave room for the reply.
NEAR_SHARE = 1 / 16
# Tokenizers make at least about one token of each word, of three digits, and of two Chinese characters.
_TOKEN = re.compile(r"[A-Za-z]+|\d{1,3}|[㐀-鿿]{1,2}|[^\W\d_]+")
MARGIN = 0.9


def was_cut(model: Model, messages: list[Message], reply: Transcript) -> bool:
    """Returns whether the reply shows that the model read only a part of these messages."""
    read = reply.input_tokens or 0
    provider = provider_of(model) if read >= SMALLEST_WINDOW / 2 else None
    # A hosted provider refuses a request that is too long.
    if not provider or provider.key_variables or provider.is_cloud:
        return False
    window = max(SMALLEST_WINDOW, 2 ** round(math.log2(read)))
    is_ollama = model.name.startswith("ollama") or ":11434" in provider.url
    if not is_ollama and not window * (1 - NEAR_SHARE) <= read <= window + EXACT_TOKENS:
        return False
    text = "\n".join(map(text_of, messages))
    fewest = len(_TOKEN.findall(text))
    if abs(read - window) <= EXACT_TOKENS:
        return fewest > read or (is_ollama and read in (window - 1, window, window + 2))
    # Some gateways count no tokens, and report one for every four characters.
    return MARGIN * (fewest if is_ollama else min(fewest, len(text) / 4)) > read

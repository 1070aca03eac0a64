"""A Sentence Transformers model, run in this process."""

import logging
from functools import cache
from typing import Any

from sentence_transformers import SentenceTransformer
from transformers.utils.logging import disable_progress_bar

from promptvet.errors import EvaluationError
from promptvet.models.apis.protocol import warn_once
from promptvet.models.backend import Embeddings
from promptvet.models.local_chat import processor
from promptvet.notices import Notice

log = logging.getLogger(__name__)


def local_embedder(name: str) -> "LocalEmbedder":
    with processor:
        return _loaded(name)


@cache
def _loaded(name: str) -> "LocalEmbedder":
    log.info(Notice("warning.loading", model=name))
    disable_progress_bar()
    try:
        return LocalEmbedder(name, SentenceTransformer(name, device="cpu"))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise EvaluationError(f"cannot be loaded: {cause} Give a Sentence Transformers model or its folder.") from None


class LocalEmbedder:
    def __init__(self, name: str, model: Any) -> None:
        self._name = name
        self._model = model

    def embed(self, texts: list[str], params: dict[str, Any]) -> Embeddings:
        with processor:
            counts = [len(each) for each in self._model.tokenizer(texts, verbose=False)["input_ids"]]
            vectors = self._model.encode(texts, show_progress_bar=False)
        if max(counts) > (most := self._model.max_seq_length):
            warn_once(Notice("embedder.text_cut", model=self._name, tokens=most))
        return Embeddings.of(vectors, len(texts), sum(min(each, most) for each in counts))

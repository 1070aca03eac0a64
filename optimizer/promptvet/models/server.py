"""The back end for models on an OpenAI-compatible server, which is most providers and every `base_url`.

`routing` builds a `Server` for each such model, and the gateway calls it once for each try. Its requests are as the
user wrote them, but for the quirks that `providers` lists.
"""

from typing import Any
from urllib.parse import urlsplit

import numpy as np

from promptvet.errors import CaseError
from promptvet.models import error_classes
from promptvet.models.apis import chat
from promptvet.models.backend import MALFORMED, STREAMED, Backend, Embeddings, Json
from promptvet.models.http import Http, Response, bearer
from promptvet.models.providers import CHAT_PATH, Endpoint
from promptvet.notices import Notice
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message, parse_json

# DashScope embeds no more in one request.
MAX_EMBEDDED_TEXTS = 10


class Server:
    """The back end for a chat or embedding model on an OpenAI-compatible server.

    A model's name does not tell whether it needs the Responses API or streaming. So the first request is an ordinary
    one. If the server's error asks for either feature, that request is sent again with it, and so are all later ones.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._http = Http(endpoint.provider.url, endpoint.key, endpoint.timeout_seconds, endpoint.headers)
        self._streams = False
        self._wants_responses = False
        self._responses: Backend | None = None

    def complete(self, messages: list[Message], params: Json, attempt: int) -> Transcript:
        """Makes one try. Raises Transient, CaseError or EvaluationError, as `error_classes` decides."""
        if self._wants_responses or self._endpoint.provider.needs_responses(params):
            return self._responses_api().complete(messages, params, attempt)
        request = self.request(messages, params)
        response = self._post(CHAT_PATH, request)
        if error_classes.wants_responses(response.status, response.text):
            self._wants_responses = True
        elif error_classes.wants_stream(response.status, response.text) and not request.get("stream"):
            self._streams = True
        elif error_classes.wants_higher_limit(response.status, response.text):
            return Transcript("", truncated=True)
        else:
            body = self._read(response, request)
            with error_classes.reading(response, self._http.without_secrets):
                reply = chat.parse_reply(body)
            return reply.transcript(chat.NAME)
        return self.complete(messages, params, attempt)

    def request(self, messages: list[Message], params: Json) -> Json:
        """Returns the body that would be sent."""
        provider, model_id = self._endpoint.provider, self._endpoint.model_id
        params = provider.params(model_id, params)
        try:
            if provider.requires_user_message:
                messages = chat.ensure_user_message(messages)
            return chat.build_request(model_id, messages, params | STREAMED if self._streams else params)
        except MALFORMED as error:
            raise CaseError(Notice("error.not_chat_format", cause=repr(error))) from None

    def embed(self, texts: list[str], params: Json) -> Embeddings:
        """Makes one try for the texts' vectors. Raises as `complete` does."""
        starts = range(0, len(texts), MAX_EMBEDDED_TEXTS)
        batches = [self._embed_batch(texts[start : start + MAX_EMBEDDED_TEXTS], params) for start in starts]
        counts = [batch.input_tokens or 0 for batch in batches]
        return Embeddings(np.vstack([batch.directions for batch in batches]), sum(counts) if all(counts) else None)

    def close(self) -> None:
        """Closes its connections."""
        self._http.close()

    def _embed_batch(self, texts: list[str], params: Json) -> Embeddings:
        request = {**params, "model": self._endpoint.model_id, "input": texts}
        response = self._post("/embeddings", request)
        body = self._read(response, request)
        with error_classes.reading(response, self._http.without_secrets):
            items = sorted(body["data"], key=lambda item: item.get("index") or 0)
            usage = body.get("usage") or {}
            tokens = usage.get("prompt_tokens") or usage.get("total_tokens")
            return Embeddings.of([item["embedding"] for item in items], len(texts), tokens and int(tokens))

    def _responses_api(self) -> Backend:
        if not self._responses:
            from promptvet.models.apis.native import NativeModel

            self._responses = NativeModel(self._endpoint.for_responses(), self._http)
        return self._responses

    def _post(self, path: str, request: Json) -> Response:
        address, key = urlsplit(self._endpoint.provider.url), self._endpoint.key
        headers = bearer(key)
        if address.query and key:
            # A query (`?api-version=…`) indicates Azure's older API, which takes the key in this header.
            headers["api-key"] = key
        # The user may have given the whole endpoint as the base URL.
        root = address.path.rstrip("/").removesuffix(CHAT_PATH)
        return self._http.post_to(address._replace(path=root + path).geturl(), headers, request)

    def _read(self, response: Response, request: Json) -> Any:
        parse = chat.join_stream if chat.is_stream(response.text) else parse_json
        return error_classes.read_body(response, request, self._endpoint.origin, self._http.without_secrets, parse)

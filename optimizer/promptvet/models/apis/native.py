"""The back end for a provider's own API: Anthropic's, Gemini's, Bedrock's, Vertex's, or OpenAI's Responses.

pydantic-ai and the provider's SDK write the request and read the reply, but send nothing themselves. They hand each
request to promptvet's `Http`, so that proxies, limits, the masking of secrets and the meaning of errors are the same on
every route.
"""

import asyncio
import json
import warnings
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import ModelResponse

from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models import error_classes
from promptvet.models.apis import chat, conversion, history, sdks
from promptvet.models.backend import MALFORMED, PROVIDER_DATA, Json, merged
from promptvet.models.http import Http, Response
from promptvet.models.providers import Endpoint
from promptvet.notices import Notice
from promptvet_metrics import Transcript
from promptvet_metrics.records import Message, as_text

# promptvet has its own warning for each parameter that the library leaves out.
warnings.filterwarnings("ignore", module=r"pydantic_ai\.(models|direct)|google\.genai|anthropic\.|promptvet\.models")

_HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class _Exchange:
    """What one call sent and got. If `response` is set beforehand, that is the reply, and nothing is sent.

    `vendor_fields` are added to the request's body. `failure` keeps what promptvet raised, which an SDK would wrap.
    """

    vendor_fields: Json = field(default_factory=dict)
    response: Response | None = None
    is_offline: bool = False
    request: Json | None = None
    failure: Exception | None = None


_exchange: ContextVar[_Exchange] = ContextVar("exchange")


class NativeModel:
    """The back end for a model on its provider's own API. With `signs_in` false, it can only build requests."""

    def __init__(self, endpoint: Endpoint, http: Http | None = None, signs_in: bool = True) -> None:
        self._endpoint = endpoint
        self._model = sdks.open_model(endpoint, self._send, signs_in)
        self._http = http or Http(self._model.base_url or "", endpoint.key, endpoint.timeout_seconds, endpoint.headers)

    def complete(self, messages: list[Message], params: Json, attempt: int) -> Transcript:
        """Makes one try. Raises Transient, CaseError or EvaluationError, as `error_classes` decides."""
        exchange = _Exchange()
        response = self._ask([self._migrated(message) for message in messages], params, exchange)
        return conversion.to_reply(response).transcript(history.NAME)

    def request(self, messages: list[Message], params: Json) -> Json:
        """Returns the body that would be sent. Raises EvaluationError if the model cannot take the parameters."""
        exchange = _Exchange(response=Response(500, "", None), is_offline=True)
        with suppress(Transient):
            self._ask(messages, params, exchange)
        return exchange.request or {}

    def close(self) -> None:
        """Closes its connections."""
        self._http.close()

    def _ask(self, messages: list[Message], params: Json, exchange: _Exchange) -> ModelResponse:
        try:
            request = conversion.to_request(self._endpoint, chat.ensure_user_message(messages), params)
        except MALFORMED as error:
            raise CaseError(Notice("error.not_chat_format", cause=repr(error))) from None
        exchange.vendor_fields = request.vendor_fields

        async def ask() -> ModelResponse:
            _exchange.set(exchange)
            return await model_request(
                self._model,
                request.messages,
                model_settings=request.settings,
                model_request_parameters=request.parameters,
                instrument=False,
            )

        try:
            return self._run(ask())
        except Exception as error:
            raise self._failure(error, exchange) from None

    def _failure(self, error: Exception, exchange: _Exchange) -> Exception:
        """Returns promptvet's exception for one from the library or the SDK."""
        if exchange.failure:
            return exchange.failure
        if exchange.response and exchange.request:
            return error_classes.malformed(exchange.response, self._http.without_secrets)
        # Nothing was sent, so the parameters or the sign-in are at fault, and every case would fail alike.
        if isinstance(error, (UserError, *MALFORMED)):
            return EvaluationError(Notice("error.parameters", cause=str(error)))
        return error if isinstance(error, (EvaluationError, Transient)) else sdks.sign_in_failure(error)

    def _send(self, url: str, headers: Mapping[str, str], content: bytes) -> Response:
        """Posts a request that an SDK has written. The SDK gets an error's response too, as it may have a remedy."""
        exchange = _exchange.get()
        exchange.failure = None
        exchange.request = request = json.loads(content)
        if exchange.vendor_fields or history.VENDOR_PART.encode() in content:
            request = history.with_vendor_parts(request)
            tools = request.get("tools", []) + exchange.vendor_fields.get("tools", [])
            exchange.request = request = merged(request, exchange.vendor_fields | ({"tools": tools} if tools else {}))
            content = json.dumps(request).encode()
        try:
            if not (exchange.is_offline and exchange.response):
                exchange.response = None
                exchange.response = self._http.post_to(url, headers, content)
            body = error_classes.read_body(
                exchange.response, request, self._endpoint.origin, self._http.without_secrets
            )
        except (Transient, CaseError, EvaluationError) as error:
            exchange.failure = error
            if not exchange.response or exchange.response.is_success:
                raise
            return exchange.response
        return replace(exchange.response, text=as_text(_for_the_sdk(body)))

    def _migrated(self, message: Message) -> Message:
        """Returns a message with tool calls in today's form, if an earlier release cached it.

        That release kept the reply's content as the provider wrote it, so the library reads it as if it had just come.
        """
        match message.get(PROVIDER_DATA):
            case {"anthropic": blocks}:
                body = {"content": blocks}
            case {"gemini": parts}:
                body = {"candidates": [{"content": {"parts": parts}}]}
            case {"responses": items}:
                body = {"output": items}
            case _:
                return message
        exchange = _Exchange(response=Response(200, as_text(body), None), is_offline=True)
        ids = [call["id"] for call in message["tool_calls"]]
        response = self._ask(_HELLO, {}, exchange)
        for call, call_id in zip(response.tool_calls, ids, strict=True):
            call.tool_call_id = call_id
        return message | {PROVIDER_DATA: {history.NAME: history.to_provider_data(response)}}

    def _run(self, coroutine: Coroutine[Any, Any, ModelResponse]) -> ModelResponse:
        """Runs a coroutine in a new event loop, on another thread if this one has a loop, as in a notebook."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return asyncio.run(coroutine)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(asyncio.run, coroutine).result()


def _for_the_sdk(body: Any) -> Any:
    """Adds the fields that the library requires in a reply, and that gateways which imitate an API leave out.

    It also removes the token with which Google's SDK would continue a reply, in requests that the budget never saw.
    """
    match body:
        case {"candidates": [dict(candidate), *_]}:
            candidate.pop("continuationToken", None)
        case {"content": list()} | {"output": dict()}:
            return {"usage": {}} | body
        case {"output": list(items)}:
            for part in (part for item in items if item["type"] == "message" for part in item["content"]):
                part.setdefault("annotations", [])
    return body

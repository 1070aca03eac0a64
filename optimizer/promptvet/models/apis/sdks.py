"""Opens pydantic-ai's model for each provider's own API, on an SDK that neither retries nor sends anything itself.

Each SDK is imported only when it is used, as one can take seconds. Bedrock and Vertex use their cloud's own sign-in,
unless the model has a key.
"""

import io
import os
import threading
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx2
import urllib3
from pydantic_ai.models import Model
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.settings import ModelSettings

from promptvet.errors import EvaluationError, Transient
from promptvet.models.http import Response, bearer
from promptvet.models.providers import Endpoint
from promptvet.notices import Notice

Send = Callable[[str, Mapping[str, str], bytes], Response]
"""Posts a request, given as its URL, headers and body."""

# What an SDK is given in place of a key, a project or credentials that it requires and does not need.
NO_KEY = "none"
GOOGLE_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# The library refuses a schema for a model that it does not know. The provider is the better judge of that.
_PROFILE = ModelProfile(supports_json_schema_output=True)
# Gemini and OpenAI get a schema as the user wrote it. The library would take out titles and formats.
_EXACT_SCHEMAS = ModelProfile(json_schema_transformer=None)
_UNSENT_HEADERS = (
    # `Http` sets these, and each API below adds the real key.
    *("host", "content-length", "connection", "accept-encoding", "authorization"),
    # These come from OpenAI's variables, which are not meant for every server.
    *("openai-organization", "openai-project"),
)


def open_model(endpoint: Endpoint, send: Send, signs_in: bool) -> Model:
    """Returns the library's model for an endpoint. Without `signs_in`, it looks for no cloud's credentials."""
    match endpoint.provider.api:
        case "anthropic":
            return _anthropic(endpoint, send)
        case "gemini":
            return _gemini(endpoint, send)
        case "bedrock":
            return _bedrock(endpoint, send, signs_in)
        case "vertex":
            return _vertex(endpoint, send, signs_in)
    return _responses(endpoint, send)


def sign_in_failure(error: Exception) -> EvaluationError:
    """Returns the error for credentials that a cloud's SDK could not find or use."""
    return EvaluationError(Notice("error.sign_in", cause=str(error)))


def _anthropic(endpoint: Endpoint, send: Send) -> Model:
    from anthropic import AsyncAnthropic

    def post(url: str, headers: Mapping[str, str], content: bytes) -> Response:
        """The SDK adds "/v1/messages", and the provider's address already has its version."""
        url = url.removesuffix("/v1/messages") + "/messages"
        return send(_with_query(url, endpoint), {**headers, "x-api-key": endpoint.key or NO_KEY}, content)

    root = _root(endpoint).removesuffix("/messages")
    return _claude(endpoint, AsyncAnthropic(api_key=NO_KEY, base_url=root, **_options(post)))


def _claude(endpoint: Endpoint, client: Any) -> Model:
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    # The SDK's own version of the API takes no `temperature` for any model.
    settings = ModelSettings(extra_headers={"anthropic-version": "2023-06-01"})
    if endpoint.provider.api == "vertex":
        settings["extra_body"] = {"anthropic_version": "vertex-2023-10-16"}
    provider = AnthropicProvider(anthropic_client=client)
    return AnthropicModel(endpoint.model_id, provider=provider, profile=_PROFILE, settings=settings)


def _responses(endpoint: Endpoint, send: Send) -> Model:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def with_key(url: str, headers: Mapping[str, str], content: bytes) -> Response:
        return send(_with_query(url, endpoint), {**headers, **bearer(endpoint.key)}, content)

    client = AsyncOpenAI(api_key=NO_KEY, base_url=_root(endpoint), **_options(with_key))
    return OpenAIResponsesModel(
        endpoint.model_id, provider=OpenAIProvider(openai_client=client), profile=_EXACT_SCHEMAS
    )


def _gemini(endpoint: Endpoint, send: Send) -> Model:
    from google.genai import Client
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    def with_query(url: str, headers: Mapping[str, str], content: bytes) -> Response:
        return send(_with_query(url, endpoint), headers, content)

    options: Any = {"base_url": _root(endpoint), "api_version": "", "httpx_async_client": _client(with_query)}
    client = Client(vertexai=False, api_key=endpoint.key or NO_KEY, http_options=options)
    return GoogleModel(
        endpoint.model_id.removeprefix("models/"), provider=GoogleProvider(client=client), profile=_EXACT_SCHEMAS
    )


def _vertex(endpoint: Endpoint, send: Send, signs_in: bool) -> Model:
    """Opens Claude or Gemini on Vertex. The SDK gets no real token, as `_GoogleSignIn` adds one to each request."""
    from google.genai import Client
    from google.oauth2.credentials import Credentials
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google_cloud import GoogleCloudProvider

    sign_in = _GoogleSignIn(endpoint.key if signs_in else NO_KEY)
    project = _variable("VERTEXAI_PROJECT", "GOOGLE_CLOUD_PROJECT") or sign_in.project
    if signs_in and not project:
        raise EvaluationError(Notice("error.no_project"))
    project = project or NO_KEY
    location = _variable("VERTEXAI_LOCATION", "GOOGLE_CLOUD_LOCATION") or "global"
    root = _root(endpoint) or None

    def signed(url: str, headers: Mapping[str, str], content: bytes) -> Response:
        return send(url, {**headers, **sign_in.headers()}, content)

    if endpoint.is_claude:
        from anthropic import AsyncAnthropicVertex

        place: Any = {"project_id": project, "region": location, "base_url": root}
        return _claude(endpoint, AsyncAnthropicVertex(access_token=NO_KEY, **place, **_options(signed)))
    options: Any = {"base_url": root, "api_version": "" if root else "v1", "httpx_async_client": _client(signed)}
    unsigned = Credentials(NO_KEY)  # type: ignore[no-untyped-call]
    client = Client(vertexai=True, project=project, location=location, credentials=unsigned, http_options=options)
    return GoogleModel(endpoint.model_id, provider=GoogleCloudProvider(client=client), profile=_EXACT_SCHEMAS)


class _GoogleSignIn:
    """An access token, or else Google's Application Default Credentials, which are refreshed as they expire."""

    def __init__(self, token: str | None) -> None:
        import google.auth
        from google.auth.exceptions import GoogleAuthError

        self._token = token
        self._lock = threading.Lock()
        self._credentials: Any = None
        self.project: str | None = None
        try:
            if not token:
                self._credentials, self.project = google.auth.default(GOOGLE_SCOPES)
        except GoogleAuthError as error:
            raise sign_in_failure(error) from None

    def headers(self) -> dict[str, str]:
        """Returns the headers that sign a request in."""
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.auth.transport.requests import Request

        headers = bearer(self._token)
        credentials = self._credentials
        if credentials:
            with self._lock:
                try:
                    if not credentials.valid:
                        credentials.refresh(Request())
                except TransportError as error:
                    raise Transient(str(error), unreachable=True) from None
                except GoogleAuthError as error:
                    raise sign_in_failure(error) from None
                credentials.apply(headers)
        return headers


def _bedrock(endpoint: Endpoint, send: Send, signs_in: bool) -> Model:
    from botocore.awsrequest import AWSResponse
    from botocore.exceptions import BotoCoreError
    from pydantic_ai.exceptions import UserError
    from pydantic_ai.models.bedrock import BedrockConverseModel
    from pydantic_ai.providers.bedrock import BedrockProvider

    def post(request: Any, **details: Any) -> Any:
        """Sends the signed request. Botocore retries a response, and never an exception that it does not know."""
        headers = {
            name: value.decode() if isinstance(value, bytes) else value for name, value in request.headers.items()
        }
        response = send(request.url, headers, request.body)
        if not response.is_success:
            raise RuntimeError(response.text)
        body = urllib3.HTTPResponse(io.BytesIO(response.text.encode()), preload_content=False)
        return AWSResponse(request.url, response.status, {}, body)

    options: Any = {
        "api_key": endpoint.key,
        "region_name": _variable("AWS_REGION", "AWS_REGION_NAME"),
        "base_url": _root(endpoint) or None,
    }
    if not signs_in:
        options |= {"api_key": None, "aws_access_key_id": NO_KEY, "aws_secret_access_key": NO_KEY}
    try:
        provider = BedrockProvider(**options)
    except UserError:
        raise EvaluationError(Notice("error.no_region")) from None
    except BotoCoreError as error:
        raise sign_in_failure(error) from None
    provider.client.meta.events.register("before-send", post)
    return BedrockConverseModel(endpoint.model_id, provider=provider)


def _options(send: Send) -> dict[str, Any]:
    """Returns the arguments that Anthropic's and OpenAI's clients share. `Http` keeps the real time limit."""
    return {"http_client": _client(send), "max_retries": 0, "timeout": 24 * 3600}


def _client(send: Send) -> httpx2.AsyncClient:
    """Returns a client whose requests go to `send`, without the SDK's query. Each call has its event loop to itself."""

    def post(request: httpx2.Request) -> httpx2.Response:
        headers = {name: value for name, value in request.headers.items() if name not in _UNSENT_HEADERS}
        response = send(str(request.url).partition("?")[0], headers, request.content)
        content = response.text.encode()
        return httpx2.Response(response.status, headers={"content-type": "application/json"}, content=content)

    return httpx2.AsyncClient(transport=httpx2.MockTransport(post), trust_env=False)


def _root(endpoint: Endpoint) -> str:
    return endpoint.provider.url.partition("?")[0].rstrip("/")


def _with_query(url: str, endpoint: Endpoint) -> str:
    query = urlsplit(endpoint.provider.url).query
    return f"{url}?{query}" if query else url


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)

"""Picks the back end for a model's settings, with its address, its id and its key.

A back end is the object that sends a model its requests. The gateway opens back ends through `Connections`:

    command: [./ask.sh]                       ->  a program (`CommandModel`)
    name: my-model, base_url: http://gpu/v1   ->  an OpenAI-compatible server (`Server`)
    name: local/Qwen/Qwen3-0.6B               ->  a Hugging Face model in this process (`LocalModel`)
    name: openai/gpt-4o                       ->  a provider that serves OpenAI's chat API (`Server`)
    name: anthropic/claude-opus-5             ->  a provider with an API of its own (`NativeModel`)

`obstacles` checks those settings before a run.
"""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from promptvet.config.settings import Model, RunSettings
from promptvet.errors import EvaluationError, suggest
from promptvet.models import providers
from promptvet.models.backend import Backend, Embedder
from promptvet.models.command import CommandModel, program_hashes
from promptvet.models.providers import Endpoint, Provider
from promptvet.models.server import Server
from promptvet.notices import Notice, Warn

if TYPE_CHECKING:
    from promptvet.models.apis.native import NativeModel

# A reasoning model can think for minutes, and a reply that is given up on is still billed.
DEFAULT_TIMEOUT_SECONDS = 600
LOCAL_PREFIX = "local/"
# With a `base_url`, these prefixes only name the kind of server, and are removed from the model's id. Any other prefix
# is part of the id, as in "deepseek/deepseek-chat" at a gateway, unless the address is that provider's own.
SERVER_PREFIXES = (
    "openai",
    "hosted_vllm",
    "vllm",
    "sglang",
    "ollama",
    "ollama_chat",
    "lm_studio",
    "dashscope",
    "moonshot",
    "volcengine",
    "zai",
    "zhipu",
    "zhipuai",
)

_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
_OTHER_MAKERS = re.compile(r"qwen|qwq|deepseek|doubao|glm|kimi|minimax|llama|mistral|gemma", re.IGNORECASE)
HEADER_VARIABLE = re.compile(r"\$\{(\w+)\}")


class Connections:
    """Opens the back end for each model, and closes them all at the end."""

    def __init__(self, run: RunSettings, warn: Warn) -> None:
        self._timeout_seconds = run.timeout_s if "timeout_s" in run.model_fields_set else DEFAULT_TIMEOUT_SECONDS
        self._warn = warn
        self._opened: list[Server | NativeModel | CommandModel] = []

    def connect(self, model: Model, folder: Path = Path(), isolated: bool = False) -> Backend:
        """Returns a chat model's back end. Raises EvaluationError if there is none.

        A command's files are in `folder`. It also runs there, unless it is `isolated`.
        """
        if model.command:
            command = CommandModel(model, folder, model.timeout_s or self._timeout_seconds, self._warn, isolated)
            self._opened.append(command)
            return command
        if is_local(model):
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from promptvet.models.local import local_model

            return local_model(model_id(model))
        backend = open_backend(self._endpoint(model))
        self._opened.append(backend)
        return backend

    def connect_embedder(self, model: Model) -> Embedder:
        """Returns an embedding model's back end. Raises EvaluationError if there is none."""
        if is_local(model):
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from promptvet.models.local import LocalEmbedder

            return LocalEmbedder(model_id(model))
        server = Server(self._endpoint(model))
        self._opened.append(server)
        return server

    def close(self) -> None:
        """Closes every connection, and ends every command that is still running."""
        for backend in self._opened:
            backend.close()

    def _endpoint(self, model: Model) -> Endpoint:
        endpoint = endpoint_of(model)
        if not endpoint:
            raise EvaluationError(address_obstacle(model))
        timeout_seconds = model.timeout_s or self._timeout_seconds
        return replace(
            endpoint, key=key_in(key_variables(model)), timeout_seconds=timeout_seconds, headers=_headers(model)
        )


def open_backend(endpoint: Endpoint, signs_in: bool = True) -> "Server | NativeModel":
    """Returns the back end for an endpoint's API. Without `signs_in`, it can only build requests."""
    if endpoint.provider.api == "chat":
        return Server(endpoint)
    from promptvet.models.apis.native import NativeModel

    return NativeModel(endpoint, signs_in=signs_in)


def endpoint_of(model: Model) -> Endpoint | None:
    """Returns the model at its provider, without its key. None if it has no provider."""
    provider = provider_of(model)
    return Endpoint(model.name, model_id(model), provider) if provider else None


def is_local(model: Model) -> bool:
    """Returns whether the model runs in this process."""
    return model.name.startswith(LOCAL_PREFIX) and not model.base_url and not model.command


def provider_of(model: Model) -> Provider | None:
    """Returns the model's provider. None for a local model, a command, and a name with no provider's prefix."""
    if model.command:
        return None
    if model.base_url:
        return compatible_server(model.base_url)
    provider = providers.find_provider(prefix_of(model))
    if provider and prefix_of(model) == "azure":
        return replace(provider, url=providers.azure_url(provider.url, model_id(model)))
    if provider and prefix_of(model) == "openai" and _OTHER_MAKERS.search(model_id(model)):
        # OPENAI_API_BASE leads to some other server, which may ignore OpenAI's name for the limit.
        return replace(provider, limit_param=None)
    return provider


def endpoint_identity(model: Model, folder: Path) -> list[Any]:
    """Returns what decides who answers a model's requests, as JSON. `folder` is the experiment's.

    That is its name and its address, which is None for a provider's usual one. A `command` adds its words and a hash of
    each file that it names. The result is the same wherever the project is. Hash it, since an address may hold a key.
    """
    return [model.name, model.base_url or redirected_url(model), *model.command, *program_hashes(model.command, folder)]


def redirected_url(model: Model) -> str | None:
    """Returns the URL that the environment gives the model in place of its provider's usual one, or None."""
    provider = provider_of(model)
    if not provider or model.base_url:
        return None
    usual = providers.PROVIDERS[providers.OTHER_SPELLINGS.get(prefix_of(model), prefix_of(model))]
    return None if provider.url == usual.url else provider.url


def compatible_server(base_url: str) -> Provider:
    """Returns a provider for the OpenAI-compatible server at `base_url`.

    Requests are sent as the user wrote them, except to OpenAI's own hosts, whose quirks are known.
    """
    if (urlsplit(base_url).hostname or "").endswith(_OPENAI_HOSTS):
        return replace(providers.PROVIDERS["openai"], url=base_url, key_variables=())
    return Provider(base_url, limit_param=None, requires_user_message=False)


def model_id(model: Model) -> str:
    """Returns the name that the provider or server knows the model by: "gpt-4o" for "openai/gpt-4o"."""
    if model.command:
        return model.name
    prefix, _, rest = model.name.partition("/")
    if not rest:
        # "my-model" has no prefix to remove.
        return model.name
    if model.base_url and prefix not in SERVER_PREFIXES and not _is_own_host(prefix, model.base_url):
        # On the user's own server, all of "Qwen/Qwen3-8B" is the id.
        return model.name
    # The prefix only chose the back end, as in "openai/gpt-4o", or in "vllm/my-model" with a `base_url`.
    return rest


def _is_own_host(prefix: str, url: str) -> bool:
    """Returns whether an address is of the provider that a prefix names, as api.moonshot.cn is for "moonshotai"."""
    return prefix in ("deepseek", "minimax", "moonshotai", "mistral") and f".{prefix.removesuffix('ai')}" in (
        urlsplit(url).hostname or ""
    )


def address_obstacle(model: Model) -> str | None:
    """Returns why the model's name and the environment give no usable URL, or None if they give one."""
    prefix = prefix_of(model)
    provider = provider_of(model)
    if not provider:
        suggestion = suggest(prefix, providers.PROVIDERS, "providers")
        return Notice("model.no_provider", prefix=prefix, suggestion=suggestion)
    if model.name == f"{prefix}/":
        return Notice("model.no_id", name=model.name)
    if not provider.url and not providers.address_variable(prefix):
        # A cloud's SDK finds the address. Each of Azure's customers has a different one.
        return None if provider.is_cloud else Notice("model.no_azure_address")
    if not model.base_url and not _is_url(provider.url):
        return Notice("model.no_url", variable=str(providers.address_variable(prefix)))
    return None


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.password
    except ValueError:
        return False


def prefix_of(model: Model) -> str:
    """Returns the start of the model's name: "openai" for "openai/gpt-4o"."""
    return model.name.partition("/")[0]


def key_variables(model: Model) -> list[str]:
    """Returns the environment variables that may hold the model's API key, in order of preference."""
    if model.api_key_env:
        return [model.api_key_env]
    # A `base_url` has no key variables, so a provider's usual key is never sent to some other server.
    provider = provider_of(model)
    return list(provider.key_variables) if provider else []


def key_in(variables: list[str]) -> str | None:
    """Returns the value of the first of these environment variables that is not blank, or None."""
    for name in variables:
        if key := os.environ.get(name, "").strip():
            return key
    return None


def _headers(model: Model) -> dict[str, str]:
    """Returns the model's headers, with each `${VARIABLE}` filled in from the environment."""
    return {
        name: HEADER_VARIABLE.sub(lambda match: key_in([match[1]]) or "", value)
        for name, value in model.headers.items()
    }

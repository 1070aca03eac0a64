"""Picks the back end for a model's settings, and checks those settings before a run.

A back end is the object that sends a model its requests. The gateway opens back ends through `Connections`:

    command: [./ask.sh]                       ->  a program (`CommandModel`)
    name: my-model, base_url: http://gpu/v1   ->  an OpenAI-compatible server (`Server`)
    name: local/Qwen/Qwen3-0.6B               ->  a Hugging Face model in this process (`LocalModel`)
    name: openai/gpt-4o                       ->  the provider that the prefix names (`Server`)

The second half of the file finds obstacles: mistakes that would make the first call fail, such as a missing API key.
Each obstacle is a message that includes its fix. Finding them sends no request.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from promptvet.config.settings import Model, RunSettings
from promptvet.errors import EvaluationError, suggest
from promptvet.models import providers
from promptvet.models.apis import chat
from promptvet.models.backend import MALFORMED, Backend, Embedder, Json, max_tokens
from promptvet.models.command import CommandModel, program_hashes
from promptvet.models.server import Http, Provider, Server
from promptvet.notices import Warn

# A reasoning model can think for minutes, and a reply that is given up on is still billed.
DEFAULT_TIMEOUT_SECONDS = 600
LOCAL_PREFIX = "local/"
LOCAL_PARAMS = (
    "temperature",
    "top_p",
    "top_k",
    "max_tokens",
    "max_completion_tokens",
    "stop",
    "seed",
    "chat_template_kwargs",
)
# With a `base_url`, these prefixes only mean "OpenAI-compatible", and are removed from the model's id. Any other prefix
# is part of the id.
SERVER_PREFIXES = ("openai", "hosted_vllm", "vllm", "sglang", "ollama", "ollama_chat", "lm_studio", "dashscope")

_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
# Arguments of OpenAI's SDK, which a provider would ignore in a request, with what to write instead.
_SDK_ARGUMENTS = {"extra_body": "Put its keys directly in `params`.", "extra_headers": "Use the model's `headers`."}
_NEEDS_LOCAL = "a local model needs the `local` extra. In promptvet's folder, run: pip install '.[local]'"
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class Connections:
    """Opens the back end for each model, and closes them all at the end."""

    def __init__(self, run: RunSettings, warn: Warn) -> None:
        self._timeout_seconds = run.timeout_s if "timeout_s" in run.model_fields_set else DEFAULT_TIMEOUT_SECONDS
        self._warn = warn
        self._opened: list[Server | CommandModel] = []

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
        return self._open_server(model)

    def connect_embedder(self, model: Model) -> Embedder:
        """Returns an embedding model's back end. Raises EvaluationError if there is none."""
        if is_local(model):
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from promptvet.models.local import LocalEmbedder

            return LocalEmbedder(model_id(model))
        return self._open_server(model)

    def close(self) -> None:
        """Closes every connection, and ends every command that is still running."""
        for backend in self._opened:
            backend.close()

    def _open_server(self, model: Model) -> Server:
        provider = provider_of(model)
        if not provider:
            raise EvaluationError(_address_obstacle(model))
        key = _key(_key_variables(model))
        http = Http(provider.url, key, model.timeout_s or self._timeout_seconds, _headers(model))
        server = Server(model.name, model_id(model), provider, http, key, self._warn)
        self._opened.append(server)
        return server


def is_local(model: Model) -> bool:
    """Returns whether the model runs in this process."""
    return model.name.startswith(LOCAL_PREFIX) and not model.base_url and not model.command


def provider_of(model: Model) -> Provider | None:
    """Returns the model's provider. None for a local model, a command, and a name with no provider's prefix."""
    if model.command:
        return None
    if model.base_url:
        return compatible_server(model.base_url)
    provider = providers.find_provider(_prefix(model))
    if provider and _prefix(model) == "azure":
        return replace(provider, url=providers.azure_url(provider.url, model_id(model)))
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
    usual = providers.PROVIDERS[providers.OTHER_SPELLINGS.get(_prefix(model), _prefix(model))]
    return None if provider.url == usual.url else provider.url


def compatible_server(base_url: str) -> Provider:
    """Returns a provider for the OpenAI-compatible server at `base_url`.

    Requests are sent as the user wrote them, with one exception: on OpenAI's own hosts `max_tokens` is renamed, since
    OpenAI's reasoning models refuse that name.
    """
    is_openai = (urlsplit(base_url).hostname or "").endswith(_OPENAI_HOSTS)
    limit_param = providers.PROVIDERS["openai"].limit_param if is_openai else None
    return Provider(base_url, limit_param=limit_param, requires_user_message=False)


def model_id(model: Model) -> str:
    """Returns the name that the provider or server knows the model by: "gpt-4o" for "openai/gpt-4o"."""
    if model.command:
        return model.name
    prefix, _, rest = model.name.partition("/")
    if not rest:
        # "my-model" has no prefix to remove.
        return model.name
    if model.base_url and prefix not in SERVER_PREFIXES:
        # On the user's own server, all of "Qwen/Qwen3-8B" is the id.
        return model.name
    # The prefix only chose the back end, as in "openai/gpt-4o", or in "vllm/my-model" with a `base_url`.
    return rest


def output_limit(model: Model, params: Json) -> int | None:
    """Returns the most output tokens, thinking included, that a request allows. None if it sets no limit."""
    provider = provider_of(model)
    return provider.api.output_limit(model_id(model), params) if provider else max_tokens(params)


def obstacles(model: Model, params: Json, warn: Warn) -> Iterator[str]:
    """Yields whatever would stop the first call to a chat model, each with its fix.

    A parameter that would only be dropped or changed is no obstacle, and goes to `warn`.
    """
    if is_local(model):
        yield from _local_obstacles(params)
        return
    if obstacle := _address_obstacle(model):
        yield obstacle
        return
    if obstacle := key_obstacle(_key_variables(model)):
        yield obstacle
    for header in model.headers.values():
        for variable in _VARIABLE.findall(header):
            if obstacle := key_obstacle([variable]):
                yield obstacle
    if not model.base_url and (provider := provider_of(model)):
        yield from _param_obstacles(provider, model_id(model), params, warn)


def embedder_obstacles(model: Model, warn: Warn) -> Iterator[str]:
    """Yields whatever would stop the first call to an embedding model, each with its fix."""
    provider = provider_of(model)
    if model.command:
        yield "a `command` model writes text, and gives no vectors. Name an embedding model."
    elif is_local(model):
        if not find_spec("sentence_transformers"):
            yield _NEEDS_LOCAL
        if model.params:
            yield "a local embedder takes no `params`. Remove them."
    elif provider and provider.api is not chat:
        yield f"{_prefix(model)}/ has no OpenAI-style /embeddings. Give the `base_url` of a server that does."
    else:
        yield from obstacles(model, {}, warn)


def key_obstacle(variables: list[str]) -> str | None:
    """Returns a message if none of these environment variables is set, or if the key has an impossible character."""
    key = _key(variables)
    if variables and not key:
        return f"the environment variable {variables[0]} is not set. Set it to the API key: export {variables[0]}=…"
    if key and not (key.isascii() and key.isprintable()):
        name = next(name for name in variables if _key([name]))
        return f"{name} holds a character that no API key has. Copy the key again."
    return None


def _local_obstacles(params: Json) -> Iterator[str]:
    if not (find_spec("torch") and find_spec("transformers")):
        yield _NEEDS_LOCAL
    for name in params:
        if name == "tools":
            yield "a local model cannot call tools. Serve one with vLLM or Ollama, and give its `base_url`."
        elif name not in LOCAL_PARAMS:
            yield f'a local model has no parameter "{name}". It takes: {", ".join(LOCAL_PARAMS)}.'


def _param_obstacles(provider: Provider, model_id: str, params: Json, warn: Warn) -> Iterator[str]:
    """Builds a request without sending it, and yields what is wrong with its parameters."""
    for name in sorted(params.keys() & _SDK_ARGUMENTS):
        yield f'"{name}" is an argument of OpenAI\'s SDK, not a parameter. {_SDK_ARGUMENTS[name]}'
    try:
        messages = [{"role": "user", "content": "Hello"}]
        provider.api.build_request(model_id, messages, provider.params(model_id, params, warn), warn)
    except EvaluationError as error:
        yield str(error)
    except MALFORMED:
        yield "a parameter has the wrong form. Write `tools` and the rest as OpenAI's chat API takes them."


def _address_obstacle(model: Model) -> str | None:
    """Returns why the model's name and the environment give no usable URL, or None if they give one."""
    prefix = _prefix(model)
    provider = provider_of(model)
    if not provider:
        if prefix in providers.ADVICE:
            return f"{prefix}/ is not supported: {providers.ADVICE[prefix]}"
        suggestion = suggest(prefix, providers.PROVIDERS, "providers")
        return f'there is no provider "{prefix}". {suggestion} Any other OpenAI-compatible server takes a `base_url`.'
    if model.name == f"{prefix}/":
        return f'"{model.name}" names no model. Add its id after the slash.'
    if not provider.url and not providers.address_variable(prefix):
        # Azure is the only provider with no built-in URL, since each of its customers has a different one.
        return "AZURE_API_BASE is not set. Set it to your resource's address: https://RESOURCE.openai.azure.com"
    if not model.base_url and not _is_url(provider.url):
        return f"{providers.address_variable(prefix)} is not a URL. Write it as https://host/v1, with no password."
    return None


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.password
    except ValueError:
        return False


def _prefix(model: Model) -> str:
    return model.name.partition("/")[0]


def _key_variables(model: Model) -> list[str]:
    """Returns the environment variables that may hold the model's API key, in order of preference."""
    if model.api_key_env:
        return [model.api_key_env]
    # A `base_url` has no key variables, so a provider's usual key is never sent to some other server.
    provider = provider_of(model)
    return list(provider.key_variables) if provider else []


def _key(variables: list[str]) -> str | None:
    """Returns the value of the first of these environment variables that is not blank, or None."""
    for name in variables:
        if key := os.environ.get(name, "").strip():
            return key
    return None


def _headers(model: Model) -> dict[str, str]:
    """Returns the model's headers, with each `${VARIABLE}` filled in from the environment."""
    return {name: _VARIABLE.sub(lambda match: _key([match[1]]) or "", value) for name, value in model.headers.items()}

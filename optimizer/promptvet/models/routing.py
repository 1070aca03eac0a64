"""How a model's name and `base_url` decide the way to reach it."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from promptvet.config.agent_settings import Model
from promptvet.config.settings import RunSettings
from promptvet.errors import EvaluationError, suggest
from promptvet.models import providers
from promptvet.models.apis import chat
from promptvet.models.apis.protocol import MALFORMED
from promptvet.models.backend import Backend, Embedder, max_tokens
from promptvet.models.command import CommandModel
from promptvet.models.providers import Provider
from promptvet.models.server import Http, Server

# A reasoning model can think for minutes, and a reply that is given up on is still billed.
USUAL_TIMEOUT_SECONDS = 600
LOCAL = "local/"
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
# With `base_url`, these only say "OpenAI-compatible". Any other prefix is part of the model's id.
SERVER_PREFIXES = ("openai", "hosted_vllm", "vllm", "sglang", "ollama", "ollama_chat", "lm_studio", "dashscope")
# Arguments of OpenAI's SDK, which a provider would ignore in a request.
_SDK_ARGUMENTS = {"extra_body": "Put its keys directly in `params`.", "extra_headers": "Use the model's `headers`."}
_NEEDS_LOCAL = "a local model needs the `local` extra. In promptvet's folder, run: pip install '.[local]'"
_VARIABLE = re.compile(r"\$\{(\w+)\}")


def is_local(model: Model) -> bool:
    return model.name.startswith(LOCAL) and not model.base_url and not model.command


def provider_of(model: Model) -> Provider | None:
    """None for a local model, a command, and a name that starts with no provider's."""
    if model.command:
        return None
    if model.base_url:
        return providers.any_server(model.base_url)
    provider = providers.find_provider(_prefix(model))
    if provider and _prefix(model) == "azure":
        return replace(provider, url=providers.azure_url(provider.url, model_id(model)))
    return provider


def _prefix(model: Model) -> str:
    return model.name.partition("/")[0]


def model_id(model: Model) -> str:
    """The name that the provider or server itself knows the model by."""
    if model.command:
        return model.name
    prefix, _, rest = model.name.partition("/")
    return rest if rest and (prefix in SERVER_PREFIXES or not model.base_url) else model.name


def output_limit(model: Model, params: dict[str, Any]) -> int | None:
    """The most output tokens that a request with these parameters allows, thinking included. None if it sets none."""
    provider = provider_of(model)
    return provider.api.output_limit(model_id(model), params) if provider else max_tokens(params)


def _key_variables(model: Model) -> list[str]:
    if model.api_key_env:
        return [model.api_key_env]
    # A provider's usual key is never sent to some other server.
    return list(provider.key_variables) if (provider := provider_of(model)) else []


def _key(variables: list[str]) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)


def key_obstacle(variables: list[str]) -> str | None:
    if variables and not _key(variables):
        return f"the environment variable {variables[0]} is not set. Set it to the API key: export {variables[0]}=…"
    if (key := _key(variables)) and not (key.isascii() and key.isprintable()):
        return f"{variables[0]} holds a character that no API key has. Copy the key again."
    return None


def obstacles(model: Model, params: dict[str, Any]) -> Iterator[str]:
    """Whatever would stop the first call, each with its fix."""
    if is_local(model):
        if not (find_spec("torch") and find_spec("transformers")):
            yield _NEEDS_LOCAL
        for name in params:
            if name == "tools":
                yield "a local model cannot call tools. Serve one with vLLM or Ollama, and give its `base_url`."
            elif name not in LOCAL_PARAMS:
                yield f'a local model has no parameter "{name}". It takes: {", ".join(LOCAL_PARAMS)}.'
    elif obstacle := _address_obstacle(model):
        yield obstacle
    else:
        in_headers = [[name] for value in model.headers.values() for name in _VARIABLE.findall(value)]
        yield from filter(None, map(key_obstacle, [_key_variables(model), *in_headers]))
        if not model.base_url and (provider := provider_of(model)):
            yield from _param_obstacles(provider, model_id(model), params)


def embedder_obstacles(model: Model) -> Iterator[str]:
    if model.command:
        yield "a `command` model writes text, and gives no vectors. Name an embedding model."
    elif is_local(model):
        yield from [] if find_spec("sentence_transformers") else [_NEEDS_LOCAL]
        yield from ["a local embedder takes no `params`. Remove them."] if model.params else []
    elif (provider := provider_of(model)) and provider.api is not chat:
        yield f"{_prefix(model)}/ has no OpenAI-style /embeddings. Give the `base_url` of a server that does."
    else:
        yield from obstacles(model, {})


def _param_obstacles(provider: Provider, model_id: str, params: dict[str, Any]) -> Iterator[str]:
    for name in sorted(params.keys() & _SDK_ARGUMENTS):
        yield f'"{name}" is an argument of OpenAI\'s SDK, not a parameter. {_SDK_ARGUMENTS[name]}'
    try:
        provider.api.write(model_id, [{"role": "user", "content": "Hello"}], provider.params(model_id, params))
    except EvaluationError as error:
        yield str(error)
    except MALFORMED:
        yield "a parameter has the wrong form. Write `tools` and the rest as OpenAI's chat API takes them."


def _address_obstacle(model: Model) -> str | None:
    prefix, provider = _prefix(model), provider_of(model)
    if not provider:
        names = suggest(prefix, providers.PROVIDERS, "providers")
        usual = f'there is no provider "{prefix}". {names} Any other OpenAI-compatible server takes a `base_url`.'
        return f"{prefix}/ is not supported: {advice}" if (advice := providers.ADVICE.get(prefix)) else usual
    if model.name == f"{prefix}/":
        return f'"{model.name}" names no model. Add its id after the slash.'
    if not provider.url:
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


def _headers(model: Model) -> dict[str, str]:
    return {name: _VARIABLE.sub(lambda found: _key([found[1]]) or "", value) for name, value in model.headers.items()}


class Connections:
    def __init__(self, run: RunSettings) -> None:
        self._timeout_seconds = run.timeout_s if "timeout_s" in run.model_fields_set else USUAL_TIMEOUT_SECONDS
        self._servers: list[Server | CommandModel] = []

    def connect(self, model: Model, folder: Path = Path()) -> Backend:
        """A command runs in `folder`."""
        if model.command:
            self._servers.append(command := CommandModel(model, folder, model.timeout_s or self._timeout_seconds))
            return command
        if is_local(model):
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from promptvet.models.local_chat import local_model

            return local_model(model_id(model))
        return self._server(model)

    def connect_embedder(self, model: Model) -> Embedder:
        if is_local(model):
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from promptvet.models.local_embedder import local_embedder

            return local_embedder(model_id(model))
        return self._server(model)

    def _server(self, model: Model) -> Server:
        if not (provider := provider_of(model)):
            raise EvaluationError(_address_obstacle(model))
        key = _key(_key_variables(model))
        http = Http(provider.url, key, model.timeout_s or self._timeout_seconds, _headers(model))
        self._servers.append(server := Server(model.name, model_id(model), provider, http, key))
        return server

    def close(self) -> None:
        for server in self._servers:
            server.close()

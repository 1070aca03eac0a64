"""How a model's name and `base_url` decide the way to reach it. Imports no backend until it is used."""

import os
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import Any

from promptvet.experiment.models import Model
from promptvet.experiment.run import RunSettings
from promptvet.models.backend import Backend, max_tokens
from promptvet.models.server import Server

# A reasoning model can think for minutes, and a reply that is given up on is still billed.
USUAL_TIMEOUT_SECONDS = 600
LOCAL = "local/"
LOCAL_PARAMS = ("temperature", "top_p", "top_k", "max_tokens", "max_completion_tokens", "stop", "seed")
DASHSCOPE_URL = "https://dashscope.aliyuncs.com/compatible-mode/v1"
# With `base_url`, these only say "OpenAI-compatible". Any other prefix is part of the model's id.
SERVER_PREFIXES = ("openai", "hosted_vllm", "vllm", "sglang", "ollama", "ollama_chat", "lm_studio", "dashscope")
# Known here so that a missing key is caught without importing DSPy.
USUAL_KEYS = {
    provider: [f"{provider.upper()}_API_KEY"]
    for provider in ("openai", "anthropic", "dashscope", "deepseek", "groq", "openrouter", "together", "xai", "zai")
} | {"gemini": ["GEMINI_API_KEY", "GOOGLE_API_KEY"], "moonshotai": ["MOONSHOTAI_API_KEY", "MOONSHOT_API_KEY"]}


def is_local(model: Model) -> bool:
    return model.name.startswith(LOCAL) and not model.base_url


def server_url(model: Model) -> str | None:
    return model.base_url or (DASHSCOPE_URL if model.name.startswith("dashscope/") else None)


def model_id(model: Model) -> str:
    """The name that the provider or server itself knows the model by."""
    prefix, _, rest = model.name.partition("/")
    return rest if rest and (prefix in SERVER_PREFIXES or not model.base_url) else model.name


def output_limit(model: Model, params: dict[str, Any]) -> int | None:
    """The most output tokens that a request with these parameters allows, thinking included. None if it sets none."""
    return max_tokens(params)


def _key_variables(model: Model) -> list[str]:
    if model.api_key_env:
        return [model.api_key_env]
    # A provider's usual key is never sent to some other server.
    return [] if model.base_url else USUAL_KEYS.get(model.name.partition("/")[0], [])


def _key(variables: list[str]) -> str | None:
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)


def key_obstacle(variables: list[str]) -> str | None:
    if variables and not _key(variables):
        return f"the environment variable {variables[0]} is not set. Set it to the API key: export {variables[0]}=…"
    if (key := _key(variables)) and not (key.isascii() and key.isprintable()):
        return f"{variables[0]} holds a character that no API key has. Copy the key again."
    return None


def obstacles(model: Model, params: Iterable[str]) -> Iterator[str]:
    """Whatever would stop the first call, each with its fix."""
    if is_local(model):
        if not (find_spec("torch") and find_spec("transformers")):
            yield "a local model needs the `local` extra. In promptvet's folder, run: pip install '.[local]'"
        for name in params:
            if name == "tools":
                yield "a local model cannot call tools. Serve one with vLLM or Ollama, and give its `base_url`."
            elif name not in LOCAL_PARAMS:
                yield f'a local model has no parameter "{name}". It takes: {", ".join(LOCAL_PARAMS)}.'
    elif obstacle := key_obstacle(_key_variables(model)):
        yield obstacle


class Connections:
    def __init__(self, run: RunSettings) -> None:
        self._timeout_seconds = run.timeout_s if "timeout_s" in run.model_fields_set else USUAL_TIMEOUT_SECONDS
        self._servers: list[Server] = []

    def connect(self, model: Model) -> Backend:
        if url := server_url(model):
            self._servers.append(Server(url, model_id(model), _key(_key_variables(model)), self._timeout_seconds))
            return self._servers[-1]
        if is_local(model):
            os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
            from promptvet.models.local.engine import local_model

            return local_model(model_id(model))
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        from promptvet.models.provider import Provider

        return Provider(model.name, _key(_key_variables(model)), self._timeout_seconds)

    def close(self) -> None:
        for server in self._servers:
            server.close()

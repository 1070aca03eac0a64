"""Finds obstacles: mistakes in a model's settings that would make its first call fail, such as a missing API key.

Each obstacle is a message that includes its fix. Finding them sends no request. To learn what becomes of a parameter,
the model's back end builds a request with it and one without it, and the two are compared.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from promptvet.config.settings import Model
from promptvet.errors import CaseError, EvaluationError
from promptvet.models import providers
from promptvet.models.backend import Json, without_nulls
from promptvet.models.providers import Endpoint
from promptvet.models.routing import (
    HEADER_VARIABLE,
    address_obstacle,
    endpoint_of,
    is_local,
    key_in,
    key_variables,
    open_backend,
    prefix_of,
    provider_of,
)
from promptvet.notices import Notice, Warn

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
# The parameters that some model lacks. Each is warned of if it is not sent.
_OPTIONAL_PARAMS = (
    *(*providers.SAMPLING_PARAMS, "top_k", "seed", "stop", "logprobs", "top_logprobs"),
    *("reasoning_effort", "verbosity", "store", "prompt_cache_key", "user"),
)
_HELLO = [{"role": "user", "content": "Hello"}]


def ignores(model: Model, choices: Sequence[Json]) -> bool:
    """Returns whether the model is sent the same request with each of these sets of parameters."""
    endpoint = endpoint_of(model)
    if not endpoint:
        return False
    try:
        first, *others = _requests(endpoint, choices)
    except (CaseError, EvaluationError):
        return False
    return all(request == first for request in others)


def obstacles(model: Model, params: Json, warn: Warn) -> Iterator[str]:
    """Yields whatever would stop the first call to a chat model, each with its fix.

    A parameter that would only be dropped or changed is no obstacle, and goes to `warn`.
    """
    if is_local(model):
        yield from _local_obstacles(params)
        return
    if obstacle := address_obstacle(model):
        yield obstacle
        return
    endpoint = endpoint_of(model)
    assert endpoint
    variables = key_variables(model)
    has_sign_in = endpoint.provider.is_cloud and not model.api_key_env and not key_in(variables)
    if not has_sign_in and (obstacle := key_obstacle(variables)):
        yield obstacle
    for header in model.headers.values():
        for variable in HEADER_VARIABLE.findall(header):
            if obstacle := key_obstacle([variable]):
                yield obstacle
    if endpoint.provider.api == "bedrock" and not find_spec("boto3"):
        yield Notice("model.needs_extra", extra="bedrock")
    elif not model.base_url or endpoint.provider.is_openai:
        yield from _param_obstacles(endpoint, params, warn)


def embedder_obstacles(model: Model, warn: Warn) -> Iterator[str]:
    """Yields whatever would stop the first call to an embedding model, each with its fix."""
    provider = provider_of(model)
    if model.command:
        yield Notice("model.command_embeds")
    elif is_local(model):
        if not find_spec("sentence_transformers"):
            yield Notice("model.needs_extra", extra="local")
        if model.params:
            yield Notice("model.embedder_params")
    elif provider and provider.api != "chat":
        yield Notice("model.no_embeddings", prefix=prefix_of(model))
    else:
        yield from obstacles(model, {}, warn)


def key_obstacle(variables: list[str]) -> str | None:
    """Returns a message if none of these environment variables is set, or if the key has an impossible character."""
    key = key_in(variables)
    if variables and not key:
        return Notice("model.no_key", variable=variables[0])
    if key and not (key.isascii() and key.isprintable()):
        name = next(name for name in variables if key_in([name]))
        return Notice("model.damaged_key", variable=name)
    return None


def _local_obstacles(params: Json) -> Iterator[str]:
    if not (find_spec("torch") and find_spec("transformers")):
        yield Notice("model.needs_extra", extra="local")
    for name in params:
        if name == "tools":
            yield Notice("model.local_tools")
        elif name not in LOCAL_PARAMS:
            yield Notice("model.local_parameter", name=name, names=", ".join(LOCAL_PARAMS))


def _param_obstacles(endpoint: Endpoint, params: Json, warn: Warn) -> Iterator[str]:
    """Yields what is wrong with the parameters, and warns of those that the model is not sent as they are."""
    # These are arguments of OpenAI's SDK, which a provider would ignore in a request.
    if "extra_body" in params:
        yield Notice("model.extra_body")
    if "extra_headers" in params:
        yield Notice("model.extra_headers")
    params = without_nulls(params)
    # A parameter that makes no difference to the request is not sent as it is.
    changes: list[tuple[str, Any]] = [(name, None) for name in _OPTIONAL_PARAMS if params.get(name, "none") != "none"]
    if params.get("reasoning_effort") == "none":
        changes += [("reasoning_effort", "minimal"), ("reasoning_effort", "low")]
    if isinstance(params.get("temperature"), (int, float)) and params["temperature"] > 1:
        changes += [("temperature", 1)]
    try:
        sent, *others = _requests(endpoint, [params, *(params | {name: value} for name, value in changes)])
    except (CaseError, EvaluationError) as error:
        yield Notice("model.parameter_form") if isinstance(error, CaseError) else str(error)
        return
    same = [change for change, other in zip(changes, others, strict=True) if other == sent]
    for name, value in dict(reversed(same)).items():
        if value is None:
            warn(Notice("warning.unknown_parameter", model=endpoint.model_id, name=name))
        else:
            warn(Notice("warning.nearest_value", model=endpoint.model_id, name=name, value=str(params[name])))


def _requests(endpoint: Endpoint, choices: Sequence[Json]) -> list[Json]:
    """Builds a request with each set of parameters, and sends none."""
    if endpoint.provider.needs_responses(choices[0]):
        endpoint = endpoint.for_responses()
    with closing(open_backend(endpoint, signs_in=False)) as backend:
        return [backend.request(_HELLO, without_nulls(params)) for params in choices]

"""The table of model providers, with their quirks, and how environment variables override their addresses.

A model's name starts with its provider's prefix: "groq/llama-3.3-70b" is served by `PROVIDERS["groq"]`. `routing` looks
providers up here. Users write parameters as OpenAI's chat API takes them. For a provider with an API of its own,
pydantic-ai translates them. For the others, `Provider.params` makes the few changes that are needed.
"""

import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal
from urllib.parse import urlsplit

from promptvet.models.backend import LIMIT_PARAMS, STREAMED, Json, without_nulls

CHAT_PATH = "/chat/completions"
SAMPLING_PARAMS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "logit_bias")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# Chat Completions has none of these, so a request with one goes to the Responses API.
_RESPONSES_PARAMS = ("reasoning", "text", "max_output_tokens", "include")


@dataclass(frozen=True)
class Provider:
    """A service that hosts models: its address, and how it departs from OpenAI's chat API.

    Attributes:
        url: The base URL. It is empty if it depends on the customer.
        key_variables: The environment variables that may hold the API key, in order of preference.
        api: The wire format. The attributes below apply only to "chat".
        limit_param: The provider's name for `max_tokens`, or None to send the limit as the user wrote it.
        unknown_params: Parameters that the provider refuses or ignores, which are dropped.
        translate: Given the model's id, rewrites any other parameters that the provider spells differently.
        profile: The function in pydantic-ai that knows what each of the provider's models can do.
        samples_while_thinking: Whether a model that is thinking takes `temperature` and the like.
        is_openai: Whether the provider also serves OpenAI's Responses API.
        requires_user_message: Whether the provider refuses a request that has only system messages.
    """

    url: str
    key_variables: tuple[str, ...] = ()
    api: Literal["chat", "responses", "anthropic", "gemini", "bedrock", "vertex"] = "chat"
    limit_param: str | None = "max_tokens"
    unknown_params: tuple[str, ...] = ()
    translate: Callable[[str, Json], Json] | None = None
    profile: str | None = None
    samples_while_thinking: bool = True
    is_openai: bool = False
    requires_user_message: bool = True

    @property
    def is_cloud(self) -> bool:
        """Whether the provider has a sign-in of its own, and so needs no key, and finds its address by a region."""
        return self.api in ("bedrock", "vertex")

    def needs_responses(self, params: Json) -> bool:
        """Returns whether only OpenAI's Responses API takes these parameters."""
        return self.is_openai and any(name in params for name in _RESPONSES_PARAMS)

    def params(self, model_id: str, params: Json) -> Json:
        """Returns the parameters as this provider's chat API takes them for a model."""
        params = {name: value for name, value in params.items() if name not in self.unknown_params}
        limits = [params[name] for name in LIMIT_PARAMS if params.get(name) is not None]
        if self.limit_param and limits:
            params = without_nulls(params, drop=LIMIT_PARAMS) | {self.limit_param: limits[0]}
        may_refuse = {"reasoning_effort", *(() if self.samples_while_thinking else SAMPLING_PARAMS)}
        if self.profile and params.keys() & may_refuse:
            params = self._as_thinking_allows(_model_profile(self.profile, model_id), params)
        return self.translate(model_id, params) if self.translate else params

    def _as_thinking_allows(self, profile: Json, params: Json) -> Json:
        """Moves `reasoning_effort` to the nearest level that the model has, and drops the sampling that it refuses."""
        effort, always = params.get("reasoning_effort"), profile.get("thinking_always_enabled")
        known = profile.get("openai_reasoning_efforts") or profile.get("grok_reasoning_efforts") or ()
        if levels := [level for level in EFFORTS if level in known] if effort in EFFORTS else []:
            effort = next((level for level in levels if EFFORTS.index(level) >= EFFORTS.index(effort)), levels[-1])
        elif effort == "none" and always:
            effort = "low" if any(value for name, value in profile.items() if name.endswith("_effort")) else None
        thinks = always or (effort != "none" if effort else profile.get("thinking_enabled_by_default"))
        is_fixed = thinks and profile.get("supports_thinking") and params.get("thinking") != {"type": "disabled"}
        refused = SAMPLING_PARAMS if is_fixed and not self.samples_while_thinking else ()
        return without_nulls(params | {"reasoning_effort": effort}, drop=refused)


@dataclass(frozen=True)
class Endpoint:
    """One model at its provider, with all that a request to it needs. `name` is as the user wrote it."""

    name: str
    model_id: str
    provider: Provider
    key: str | None = None
    timeout_seconds: float = 1
    headers: Mapping[str, str] = field(default_factory=dict)

    @property
    def origin(self) -> str:
        """The model's name and its provider's URL, by which a provider behind a `base_url` is recognised."""
        return f"{self.name} {self.provider.url}"

    @property
    def is_claude(self) -> bool:
        """Whether the model is Claude, on any provider."""
        return "claude" in self.model_id

    def for_responses(self) -> "Endpoint":
        """Returns the same model on the Responses API. Azure has that on its v1 API, and not under a deployment."""
        url = self.provider.url.replace(CHAT_PATH, "")
        model_id = self.model_id
        if dated := re.match(r"(.*/openai)/deployments/([^/?]+)", url):
            url, model_id = f"{dated[1]}/v1", dated[2]
        return replace(self, model_id=model_id, provider=replace(self.provider, url=url, api="responses"))


@cache
def _model_profile(function: str, model_id: str) -> Json:
    return dict(pkgutil.resolve_name(f"pydantic_ai.{function}")(model_id) or {})


def _thinking_switch(model_id: str, params: Json) -> Json:
    """Adds a `thinking` field, since at these providers `reasoning_effort` alone does not turn thinking on or off."""
    effort = params.get("reasoning_effort")
    if effort == "none":
        return {"thinking": {"type": "disabled"}} | without_nulls(params, drop=["reasoning_effort"])
    if effort:
        return {"thinking": {"type": "enabled"}} | params
    return params


def _openai_params(model_id: str, params: Json) -> Json:
    """Drops `reasoning_effort` for the models from before reasoning, which refuse even "none"."""
    return without_nulls(params, drop=["reasoning_effort"]) if re.match(r"gpt-[34]", model_id) else params


def _kimi_params(model_id: str, params: Json) -> Json:
    """Rewrites `reasoning_effort: none` as Kimi's switch. Since K2.5, Kimi refuses any sampling but its own."""
    if re.match(r"kimi-k(2\.[5-9]|[3-9])", model_id):
        params = without_nulls(params, drop=SAMPLING_PARAMS)
    return _thinking_switch(model_id, params) if params.get("reasoning_effort") == "none" else params


def _openrouter_params(model_id: str, params: Json) -> Json:
    """Rewrites `reasoning_effort: low` as OpenRouter's `reasoning: {effort: low}`."""
    if effort := params.get("reasoning_effort"):
        return {"reasoning": {"effort": effort}} | without_nulls(params, drop=["reasoning_effort"])
    return params


def _qwen_params(model_id: str, params: Json) -> Json:
    """Rewrites `reasoning_effort: none` as Qwen's switch. Streams if that is on, as some models think only then."""
    if params.get("reasoning_effort") == "none":
        switch = {} if re.search(r"thinking|qwq|qvq|-r1", model_id) else {"enable_thinking": False}
        params = switch | without_nulls(params, drop=["reasoning_effort"])
    return params | STREAMED if params.get("enable_thinking") else params


def _mistral_params(model_id: str, params: Json) -> Json:
    """Renames `seed` to Mistral's `random_seed`."""
    return {"random_seed" if name == "seed" else name: value for name, value in params.items()}


_OPENAI = Provider(
    url="https://api.openai.com/v1",
    key_variables=("OPENAI_API_KEY",),
    limit_param="max_completion_tokens",
    unknown_params=("top_k",),
    translate=_openai_params,
    profile="profiles.openai:openai_model_profile",
    samples_while_thinking=False,
    is_openai=True,
    requires_user_message=False,
)
_ZAI = Provider(
    "https://api.z.ai/api/paas/v4",
    ("ZAI_API_KEY",),
    translate=_thinking_switch,
    profile="profiles.zai:zai_model_profile",
)
# Each entry starts with the base URL and the environment variables that may hold the API key. `Provider` explains the
# other arguments.
PROVIDERS = {
    "anthropic": Provider("https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), api="anthropic"),
    # Each Azure customer has a different URL, which comes from the environment.
    "azure": replace(_OPENAI, url="", key_variables=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY")),
    "bedrock": Provider("", ("AWS_BEARER_TOKEN_BEDROCK",), api="bedrock"),
    "cerebras": Provider("https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",), limit_param="max_completion_tokens"),
    "crusoe": Provider("https://api.inference.crusoecloud.com/v1", ("CRUSOE_API_KEY",)),
    "dashscope": Provider(
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
        limit_param=None,  # Send the token limit under whichever name the user wrote.
        translate=_qwen_params,
    ),
    "deepinfra": Provider("https://api.deepinfra.com/v1/openai", ("DEEPINFRA_API_KEY",)),
    "deepseek": Provider(
        "https://api.deepseek.com",
        ("DEEPSEEK_API_KEY",),
        translate=_thinking_switch,
        profile="providers.deepseek:DeepSeekProvider.model_profile",
        samples_while_thinking=False,
    ),
    "fireworks": Provider("https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY",)),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta", ("GEMINI_API_KEY", "GOOGLE_API_KEY"), api="gemini"
    ),
    "groq": Provider(
        "https://api.groq.com/openai/v1",
        ("GROQ_API_KEY",),
        unknown_params=("top_k",),
        profile="profiles.groq:groq_model_profile",
    ),
    "huggingface": Provider("https://router.huggingface.co/v1", ("HF_TOKEN", "HUGGINGFACE_API_KEY")),
    "minimax": Provider(
        "https://api.minimax.io/v1",
        ("MINIMAX_API_KEY",),
        limit_param=None,
        unknown_params=("presence_penalty", "frequency_penalty", "logit_bias"),
        translate=_thinking_switch,
        profile="profiles.minimax:minimax_model_profile",
    ),
    "mistral": Provider("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), translate=_mistral_params),
    "moonshotai": Provider(
        "https://api.moonshot.ai/v1",
        ("MOONSHOTAI_API_KEY", "MOONSHOT_API_KEY"),
        limit_param="max_completion_tokens",
        translate=_kimi_params,
        profile="providers.moonshotai:MoonshotAIProvider.model_profile",
    ),
    "ollama": Provider("http://localhost:11434/v1"),
    "openai": _OPENAI,
    "openrouter": Provider("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), translate=_openrouter_params),
    "parasail": Provider("https://api.parasail.io/v1", ("PARASAIL_API_KEY",)),
    "sglang": Provider("http://localhost:30000/v1"),
    "together": Provider("https://api.together.ai/v1", ("TOGETHER_API_KEY",)),
    "vertex_ai": Provider("", api="vertex"),
    "vllm": Provider("http://localhost:8000/v1"),
    "volcengine": Provider(
        "https://ark.cn-beijing.volces.com/api/v3",
        ("ARK_API_KEY", "VOLCENGINE_API_KEY"),
        limit_param=None,  # Only `max_completion_tokens` covers the thinking.
        translate=_thinking_switch,
    ),
    "xai": Provider("https://api.x.ai/v1", ("XAI_API_KEY",), profile="profiles.grok:grok_model_profile"),
    "zai": _ZAI,
    "zhipu": replace(
        _ZAI, url="https://open.bigmodel.cn/api/paas/v4", key_variables=("ZHIPUAI_API_KEY", "ZHIPU_API_KEY")
    ),
}
# The prefixes that DSPy and LiteLLM use for the same providers.
OTHER_SPELLINGS = {
    "fireworks_ai": "fireworks",
    "hosted_vllm": "vllm",
    "moonshot": "moonshotai",
    "ollama_chat": "ollama",
    "together_ai": "together",
    "vertex": "vertex_ai",
    "zhipuai": "zhipu",
}
# Users often give these providers' addresses as a bare host, so this path is appended.
_USUAL_PATHS = {"anthropic": "/v1", "gemini": "/v1beta", "ollama": "/v1", "azure": "/openai/v1", "vertex_ai": "/v1"}
# The variables that a provider's own SDK reads its address from.
_OWN_VARIABLES = {
    "azure": ["AZURE_OPENAI_ENDPOINT"],
    "bedrock": ["AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_ENDPOINT_URL"],
    "vertex_ai": ["VERTEXAI_API_BASE", "GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL"],
}


def find_provider(prefix: str) -> Provider | None:
    """Returns the provider that a prefix names, or None. An environment variable can override the provider's URL.

    Example: with OLLAMA_API_BASE=http://gpu:11434, the URL of "ollama" becomes http://gpu:11434/v1.
    """
    name = OTHER_SPELLINGS.get(prefix, prefix)
    provider = PROVIDERS.get(name)
    variable = address_variable(prefix)
    if not provider or not variable:
        return provider
    url = os.environ[variable].strip().rstrip("/")
    # The only slashes in a bare host's URL are the two in "://".
    has_no_path = url.count("/") == 2 and "?" not in url
    # Providers that imitate Anthropic's API publish addresses for Anthropic's SDK, which appends "/v1" itself.
    has_no_version = name == "anthropic" and url.endswith("/anthropic")
    if has_no_path or has_no_version:
        url += _USUAL_PATHS.get(name, "")
    return replace(provider, url=url)


def address_variable(prefix: str) -> str | None:
    """Returns the name of the environment variable that overrides this provider's URL, or None if none is set."""
    name = OTHER_SPELLINGS.get(prefix, prefix)
    spellings = [prefix, name, *(other for other, usual in OTHER_SPELLINGS.items() if usual == name)]
    variables = [f"{spelling.upper()}_{ending}" for spelling in spellings for ending in ("API_BASE", "BASE_URL")]
    variables += _OWN_VARIABLES.get(name, [])
    return next((variable for variable in variables if os.environ.get(variable, "").strip()), None)


def azure_url(url: str, deployment: str) -> str:
    """Returns the base URL for an Azure deployment, or "" if the environment gives no address.

    AZURE_API_VERSION is added as a query. A date, such as 2024-10-21, selects Azure's older API, which also has the
    deployment in its path: https://HOST/openai/deployments/NAME?api-version=2024-10-21.
    """
    if not url and (resource := os.environ.get("AZURE_OPENAI_RESOURCE")):
        url = f"https://{resource}.openai.azure.com/openai/v1"
    version = os.environ.get("AZURE_API_VERSION", "").strip()
    if not url or not version or urlsplit(url).query:
        return url
    is_date = version[0].isdecimal()  # Other versions are words, such as "preview".
    if is_date and url.endswith("/openai/v1"):
        url = f"{url.removesuffix('/v1')}/deployments/{deployment}"
    return f"{url}?api-version={version}"

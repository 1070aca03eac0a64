"""The table of model providers, and how environment variables override their addresses.

A model's name starts with its provider's prefix: "groq/llama-3.3-70b" is served by `PROVIDERS["groq"]`. `routing` looks
providers up here. Users write parameters as OpenAI's chat API takes them, so a provider that spells a parameter
differently has a `translate` function, which rewrites the parameters before each request.
"""

import os
from dataclasses import replace
from urllib.parse import urlsplit

from promptvet.models.apis import anthropic, gemini
from promptvet.models.apis.chat import STREAMED
from promptvet.models.backend import Json, without_nulls
from promptvet.models.server import Provider


def _thinking_switch(params: Json) -> Json:
    """Adds a `thinking` field, since `reasoning_effort` alone does not turn DeepSeek's or Z.ai's thinking on or off."""
    effort = params.get("reasoning_effort")
    if effort == "none":
        return {"thinking": {"type": "disabled"}} | without_nulls(params, drop=["reasoning_effort"])
    if effort:
        return {"thinking": {"type": "enabled"}} | params
    return params


def _kimi_params(params: Json) -> Json:
    """Rewrites `reasoning_effort: none` as Kimi's switch that turns thinking off. Other efforts pass through."""
    return _thinking_switch(params) if params.get("reasoning_effort") == "none" else params


def _openrouter_params(params: Json) -> Json:
    """Rewrites `reasoning_effort: low` as OpenRouter's `reasoning: {effort: low}`."""
    if effort := params.get("reasoning_effort"):
        return {"reasoning": {"effort": effort}} | without_nulls(params, drop=["reasoning_effort"])
    return params


def _qwen_params(params: Json) -> Json:
    """Asks for a streamed reply when `enable_thinking` is set, since some Qwen models think only when streaming."""
    return params | STREAMED if params.get("enable_thinking") else params


def _mistral_params(params: Json) -> Json:
    """Renames `seed` to Mistral's `random_seed`."""
    return {"random_seed" if name == "seed" else name: value for name, value in params.items()}


_OPENAI = Provider(
    url="https://api.openai.com/v1",
    key_variables=("OPENAI_API_KEY",),
    limit_param="max_completion_tokens",
    unknown_params=("top_k",),
    is_openai=True,
    requires_user_message=False,
)
# Each entry starts with the base URL and the environment variables that may hold the API key. `Provider` explains the
# other arguments.
PROVIDERS = {
    "anthropic": Provider("https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), api=anthropic),
    # Each Azure customer has a different URL, which comes from the environment.
    "azure": replace(_OPENAI, url="", key_variables=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY")),
    "cerebras": Provider("https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",), limit_param="max_completion_tokens"),
    "crusoe": Provider("https://api.inference.crusoecloud.com/v1", ("CRUSOE_API_KEY",)),
    "dashscope": Provider(
        "https://dashscope.aliyuncs.com/compatible-mode/v1",
        ("DASHSCOPE_API_KEY",),
        limit_param=None,  # Send the token limit under whichever name the user wrote.
        translate=_qwen_params,
    ),
    "deepinfra": Provider("https://api.deepinfra.com/v1/openai", ("DEEPINFRA_API_KEY",)),
    "deepseek": Provider("https://api.deepseek.com", ("DEEPSEEK_API_KEY",), translate=_thinking_switch),
    "fireworks": Provider("https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY",)),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta", ("GEMINI_API_KEY", "GOOGLE_API_KEY"), api=gemini
    ),
    "groq": Provider("https://api.groq.com/openai/v1", ("GROQ_API_KEY",), unknown_params=("top_k",)),
    "huggingface": Provider("https://router.huggingface.co/v1", ("HF_TOKEN", "HUGGINGFACE_API_KEY")),
    "mistral": Provider("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), translate=_mistral_params),
    "moonshotai": Provider(
        "https://api.moonshot.ai/v1",
        ("MOONSHOTAI_API_KEY", "MOONSHOT_API_KEY"),
        limit_param="max_completion_tokens",
        translate=_kimi_params,
    ),
    "ollama": Provider("http://localhost:11434/v1"),
    "openai": _OPENAI,
    "openrouter": Provider("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), translate=_openrouter_params),
    "parasail": Provider("https://api.parasail.io/v1", ("PARASAIL_API_KEY",)),
    "sglang": Provider("http://localhost:30000/v1"),
    "together": Provider("https://api.together.ai/v1", ("TOGETHER_API_KEY",)),
    "vllm": Provider("http://localhost:8000/v1"),
    "xai": Provider("https://api.x.ai/v1", ("XAI_API_KEY",)),
    "zai": Provider("https://api.z.ai/api/paas/v4", ("ZAI_API_KEY",), translate=_thinking_switch),
}
# The prefixes that DSPy and LiteLLM use for the same providers.
OTHER_SPELLINGS = {
    "fireworks_ai": "fireworks",
    "hosted_vllm": "vllm",
    "moonshot": "moonshotai",
    "ollama_chat": "ollama",
    "together_ai": "together",
}
# Users often give these providers' addresses as a bare host, so this path is appended.
_USUAL_PATHS = {"anthropic": "/v1", "gemini": "/v1beta", "ollama": "/v1", "azure": "/openai/v1"}
_NO_CLOUD_SIGN_IN = "promptvet does not use a cloud's own sign-in. Give the model's id as `name`, with base_url:"
# What to write instead of a prefix that is not supported.
ADVICE = {
    "bedrock": f"{_NO_CLOUD_SIGN_IN} https://bedrock-runtime.REGION.amazonaws.com/openai/v1 and api_key_env: "
    "AWS_BEARER_TOKEN_BEDROCK. For Claude, write anthropic/MODEL with that `api_key_env`, and set ANTHROPIC_API_BASE "
    "to https://bedrock-mantle.REGION.api.aws/anthropic/v1.",
    "vertex_ai": f"{_NO_CLOUD_SIGN_IN} https://aiplatform.googleapis.com/v1/projects/PROJECT/locations/global/"
    "endpoints/openapi and an access token's variable in `api_key_env`. Or write gemini/MODEL, with a Gemini API key.",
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
    if name == "azure":
        variables.append("AZURE_OPENAI_ENDPOINT")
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

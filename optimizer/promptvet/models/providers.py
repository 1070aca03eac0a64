"""The providers that a model's name can start with, and what each wants done differently."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from promptvet.models.apis import anthropic, chat, gemini, responses
from promptvet.models.apis.chat import STREAMED
from promptvet.models.apis.protocol import LIMIT_PARAMS, Api, Json, given, without_unknown


def _as_written(params: Json) -> Json:
    return params


@dataclass(frozen=True)
class Provider:
    """`limit_param` is its name for `max_tokens`. One that `needs_a_question` refuses a lone system message."""

    url: str
    key_variables: tuple[str, ...] = ()
    api: Api = chat
    limit_param: str | None = "max_tokens"
    unknown_params: tuple[str, ...] = ()
    respell: Callable[[Json], Json] = _as_written
    is_openai: bool = False
    needs_a_question: bool = True

    def params(self, model_id: str, params: Json) -> Json:
        params = without_unknown(params, self.unknown_params, model_id)
        limits = [params[name] for name in LIMIT_PARAMS if params.get(name) is not None]
        if self.limit_param and limits:
            params = given(params, but=LIMIT_PARAMS) | {self.limit_param: limits[0]}
        return self.respell(params)


def _thinking_switch(params: Json) -> Json:
    """An effort alone neither starts nor stops the thinking of DeepSeek's and Z.ai's models."""
    if (effort := params.get("reasoning_effort")) == "none":
        return {"thinking": {"type": "disabled"}} | given(params, but=["reasoning_effort"])
    return {"thinking": {"type": "enabled"}} | params if effort else params


def _kimi(params: Json) -> Json:
    return _thinking_switch(params) if params.get("reasoning_effort") == "none" else params


def _openrouter(params: Json) -> Json:
    effort = params.get("reasoning_effort")
    return {"reasoning": {"effort": effort}} | given(params, but=["reasoning_effort"]) if effort else params


def _qwen(params: Json) -> Json:
    return params | STREAMED if params.get("enable_thinking") else params


def _mistral(params: Json) -> Json:
    return {"random_seed" if name == "seed" else name: value for name, value in params.items()}


_OPENAI = Provider(
    "https://api.openai.com/v1",
    ("OPENAI_API_KEY",),
    limit_param="max_completion_tokens",
    unknown_params=("top_k",),
    is_openai=True,
    needs_a_question=False,
)
PROVIDERS = {
    "anthropic": Provider("https://api.anthropic.com/v1", ("ANTHROPIC_API_KEY",), anthropic),
    "azure": replace(_OPENAI, url="", key_variables=("AZURE_OPENAI_API_KEY", "AZURE_API_KEY")),
    "cerebras": Provider("https://api.cerebras.ai/v1", ("CEREBRAS_API_KEY",), limit_param="max_completion_tokens"),
    "crusoe": Provider("https://api.inference.crusoecloud.com/v1", ("CRUSOE_API_KEY",)),
    "dashscope": Provider(
        "https://dashscope.aliyuncs.com/compatible-mode/v1", ("DASHSCOPE_API_KEY",), limit_param=None, respell=_qwen
    ),
    "deepinfra": Provider("https://api.deepinfra.com/v1/openai", ("DEEPINFRA_API_KEY",)),
    "deepseek": Provider("https://api.deepseek.com", ("DEEPSEEK_API_KEY",), respell=_thinking_switch),
    "fireworks": Provider("https://api.fireworks.ai/inference/v1", ("FIREWORKS_API_KEY",)),
    "gemini": Provider(
        "https://generativelanguage.googleapis.com/v1beta", ("GEMINI_API_KEY", "GOOGLE_API_KEY"), gemini
    ),
    "groq": Provider("https://api.groq.com/openai/v1", ("GROQ_API_KEY",), unknown_params=("top_k",)),
    "huggingface": Provider("https://router.huggingface.co/v1", ("HF_TOKEN", "HUGGINGFACE_API_KEY")),
    "mistral": Provider("https://api.mistral.ai/v1", ("MISTRAL_API_KEY",), respell=_mistral),
    "moonshotai": Provider(
        "https://api.moonshot.ai/v1",
        ("MOONSHOTAI_API_KEY", "MOONSHOT_API_KEY"),
        limit_param="max_completion_tokens",
        respell=_kimi,
    ),
    "ollama": Provider("http://localhost:11434/v1"),
    "openai": _OPENAI,
    "openrouter": Provider("https://openrouter.ai/api/v1", ("OPENROUTER_API_KEY",), respell=_openrouter),
    "parasail": Provider("https://api.parasail.io/v1", ("PARASAIL_API_KEY",)),
    "sglang": Provider("http://localhost:30000/v1"),
    "together": Provider("https://api.together.ai/v1", ("TOGETHER_API_KEY",)),
    "vllm": Provider("http://localhost:8000/v1"),
    "xai": Provider("https://api.x.ai/v1", ("XAI_API_KEY",)),
    "zai": Provider("https://api.z.ai/api/paas/v4", ("ZAI_API_KEY",), respell=_thinking_switch),
}
# As DSPy and LiteLLM spell them.
OTHER_SPELLINGS = {
    "fireworks_ai": "fireworks",
    "hosted_vllm": "vllm",
    "moonshot": "moonshotai",
    "ollama_chat": "ollama",
    "together_ai": "together",
}
# The address of each is often given without its path.
_USUAL_PATHS = {"anthropic": "/v1", "gemini": "/v1beta", "ollama": "/v1", "azure": "/openai/v1"}
_SIGNED_ELSEWHERE = "promptvet does not use a cloud's own sign-in. Give the model's id as `name`, with base_url:"
ADVICE = {
    "bedrock": f"{_SIGNED_ELSEWHERE} https://bedrock-runtime.REGION.amazonaws.com/openai/v1 and api_key_env: "
    "AWS_BEARER_TOKEN_BEDROCK. For Claude, write anthropic/MODEL with that `api_key_env`, and set ANTHROPIC_API_BASE "
    "to https://bedrock-mantle.REGION.api.aws/anthropic/v1.",
    "vertex_ai": f"{_SIGNED_ELSEWHERE} https://aiplatform.googleapis.com/v1/projects/PROJECT/locations/global/"
    "endpoints/openapi and an access token's variable in `api_key_env`. Or write gemini/MODEL, with a Gemini API key.",
}


def any_server(base_url: str) -> Provider:
    """Requests go as written, except to OpenAI's own hosts, whose reasoning models refuse `max_tokens`."""
    is_openai = (urlsplit(base_url).hostname or "").endswith(("api.openai.com", ".openai.azure.com"))
    return Provider(base_url, limit_param=_OPENAI.limit_param if is_openai else None, needs_a_question=False)


def find_provider(prefix: str) -> Provider | None:
    """At the address that the environment gives it, if any."""
    name = OTHER_SPELLINGS.get(prefix, prefix)
    if not (provider := _registered(prefix) or PROVIDERS.get(name)):
        return None
    if not (variable := address_variable(prefix)):
        return provider
    url = os.environ[variable].strip().rstrip("/")
    # Other providers publish their addresses for Claude's API as Anthropic's SDK takes them, without the version.
    is_bare = (url.count("/") == 2 and "?" not in url) or (name == "anthropic" and url.endswith("/anthropic"))
    return replace(provider, url=url + _USUAL_PATHS.get(name, "") if is_bare else url)


def address_variable(prefix: str) -> str | None:
    """The variable that is set to replace this provider's address."""
    name = OTHER_SPELLINGS.get(prefix, prefix)
    spellings = [prefix, name, *(other for other, usual in OTHER_SPELLINGS.items() if usual == name)]
    variables = [f"{each.upper()}_{ending}" for each in spellings for ending in ("API_BASE", "BASE_URL")]
    variables += ["AZURE_OPENAI_ENDPOINT"] if name == "azure" else []
    return next((each for each in variables if os.environ.get(each, "").strip()), None)


def azure_url(url: str, deployment: str) -> str:
    """With AZURE_API_VERSION, the dated API, whose address holds the deployment."""
    if not url and (resource := os.environ.get("AZURE_OPENAI_RESOURCE")):
        url = f"https://{resource}.openai.azure.com/openai/v1"
    version = os.environ.get("AZURE_API_VERSION", "").strip()
    if not url or not version or urlsplit(url).query:
        return url
    if version[0].isdecimal() and url.endswith("/openai/v1"):
        url = f"{url.removesuffix('/v1')}/deployments/{deployment}"
    return f"{url}?api-version={version}"


def _registered(prefix: str) -> Provider | None:
    """One that the user's program declared with `dspy.lm15.register_provider`, for which it has imported DSPy."""
    apis: dict[str, Api] = {"openai-chat": chat, "openai-responses": responses, "anthropic": anthropic}
    declared = sys.modules["dspy.lm15"].registered_providers() if "dspy.lm15" in sys.modules else ()
    for each in (binding.definition for binding in declared):
        if prefix.replace("_", "-") in each.spellings:
            return Provider(each.access.base_url, tuple(each.access.env_keys), apis[each.dialect], limit_param=None)
    return None

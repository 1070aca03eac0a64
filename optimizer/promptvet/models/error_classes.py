"""Decides what a reply or an error means, for every provider.

It is an answer, one case's error (CaseError), worth another try (Transient), or the end of the run (EvaluationError).
The status decides first. The words only tell apart the things that providers send with the same status.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models.apis.protocol import Reply
from promptvet_metrics.values import as_text, one_line, parse_json

SHOWN_CHARS = 400
# Fields of an error that quote the case or the model. A customer's "insufficient funds" is not the account's.
_QUOTING_FIELDS = ("flagged_input", "failed_generation", "input")


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


# How a reply ended.
_CUT_SHORT = _any_of("length", r"max_(output_)?tokens", "context_window")
_BLOCKED = _any_of("content_filter", "refusal", "safety", "sensitive", "recitation", "blocklist", "prohibited",
                   "spii", "armor", "guardrail", "^language$")  # fmt: skip
_MODELS_FAULT = _any_of("malformed", "unexpected_tool", "too_many_tool", "missing_thought", "pause_turn", "other$")
_SERVERS_FAULT = _any_of("error", "abort", "insufficient_system", "failed", "cancel", "timeout", "incomplete",
                         "in_progress", "queued", "overloaded")  # fmt: skip

# What an error says.
_BAD_KEY = _any_of(r"API key (not valid|expired)", r"(incorrect|invalid)[ _]api[ _-]key")
_NO_CREDIT = _any_of(
    r"credit balance|insufficient[ _](account )?(balance|credits|funds)|balance is insufficient|arrear",
    r"billing_(hard_limit|not_active|error)|exceeded_current_quota|free allocated quota|FreeTierOnly",
    r"specified (workspace )?API usage limits|spend(ing)? (limit|cap)|credits are depleted|余额不足|欠费|额度已用",
)
# OpenAI says this of spent credit, and DashScope of its limit on tokens a minute.
_QUOTA = _any_of("insufficient_quota")
_DASHSCOPE = _any_of(r"dashscope|qwen|qwq|aliyun|alibabacloud|allocated quota|Throttling\.")
_DAILY_LIMIT = _any_of(r"per[ _-]?day|daily (limit|quota)|limit: 0\b")
_ABOVE_ANY_MINUTE = _any_of("request too large")
_OVERLOADED = _any_of("overloaded")
_MODERATED = _any_of(
    r"moderation|flagged|content[ _](filter|policy|management)|usage (policy|guidelines)|invalid_prompt",
    r"data_?inspection|inappropriate|sensitive ?content|new_sensitive|exists risk|high risk|SAFETY_CHECK|敏感|不安全",
)
_TOO_LONG = _any_of(
    r"context[ _](length|window|size|limit)|too[ _]long|input (length|token)|token limit|too many tokens",
    r"maximum (prompt|model|sequence) length|max_model_len|exceeds? (the )?max(imum)? length|reduce the length|超长",
)
_BAD_GENERATION = _any_of("tool_use_failed|json_validate_failed|output_parse_failed|failed_generation")
_IN_THE_MESSAGES = _any_of(r"\b(messages|contents|input)(\[|\.)\d", r'"(messages|input)"\s*[,}\]]', "'messages'")
_NO_MODEL = _any_of(
    r"model_not_found|model\b.{0,80}(not exist|not found|decommissioned)|(invalid|unknown) model",
    r"not a valid model|模型不存在",
)
_NO_ACCESS = _any_of(r"location is not supported|unsupported_country|organization .{0,30}(disabled|verified)")
_NO_SYSTEM_ROLE = _any_of(
    r"does not support '(system|developer)'|system (role|message)s? (is |are )?not supported",
    r"developer instruction is not enabled",
)
_BAD_PARAMETER = _any_of(
    r"(unsupported|unknown|unrecognized|unexpected)[ _](request )?(param|value|field|name|argument|keyword)",
    r"extra inputs are not permitted|invalid schema for|does not support (tools|function|thinking)|tool.choice",
)
_WANTS_RESPONSES = _any_of(r"v1/responses|responses (api|endpoint)")
_WANTS_STREAM = _any_of(r"only supports? stream|non-stream|stream(ing)? (mode )?(is required|must be)")
_WAIT = re.compile(r'(?:retryDelay"\s*:\s*"|(?:try again|retry) (?:in|after) )(?:(\d+)m(?!s))?(\d+(?:\.\d+)?) ?(ms|s)')
# The status that an error inside a 200 would have had, where it names none.
_STATUS_BY_WORDS = {
    429: _any_of(r"rate.?limit|too many requests|throttl|resource.exhausted|quota"),
    401: _any_of(r"authenticat|unauthorized|permission", _BAD_KEY.pattern),
    400: _any_of(r"invalid|bad.?request", *(each.pattern for each in (_TOO_LONG, _NO_MODEL, _BAD_PARAMETER))),
}


def check_reply(reply: Reply) -> None:
    """Raises unless the reply is the model's answer. One that is not is still billed."""
    finish, usage = reply.finish or "", reply.usage
    tokens = usage.input_tokens, usage.output_tokens
    parts: dict[str, Any] = {
        "cache_tokens": (usage.cached_input_tokens, usage.cache_write_tokens),
        "reasoning_tokens": usage.reasoning_tokens,
    }
    if reply.refusal or _BLOCKED.search(finish):
        why = reply.refusal or finish.replace("_", " ")
        raise CaseError(f"the model refused: {why}", answered=True, tokens=tokens, **parts)
    if _MODELS_FAULT.search(finish):
        raise CaseError(f"the model ended the reply with: {finish}", answered=True, tokens=tokens, **parts)
    if _SERVERS_FAULT.search(finish) or not (finish or reply.text or reply.calls):
        why = f"the server ended the reply with: {finish}" if finish else "the reply is blank, and has no ending"
        raise Transient(why, tokens=tokens if any(tokens) else None, **parts)


def is_cut_short(reply: Reply) -> bool:
    return bool(_CUT_SHORT.search(reply.finish or ""))


def status_within(body: Any) -> int | None:
    """The status of an error that came with HTTP 200. None if the body holds no error."""
    if not (error := _error_in(body)):
        return None
    code = str(error.get("code") or error.get("status") or "") if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    text = as_text(_without_quotes(error))
    return next((status for status, words in _STATUS_BY_WORDS.items() if words.search(text)), 500)


def _error_in(body: Any) -> Any:
    match body:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]} if error:
            return error
        case {"base_resp": {"status_code": code} as error} if code:
            return error
        case {"object": "error"} | {"success": False}:
            return body
    return None


def wants_responses(status: int, body: str) -> bool:
    return status in (400, 404) and bool(_WANTS_RESPONSES.search(body))


def wants_stream(status: int, body: str) -> bool:
    return status == 400 and bool(_WANTS_STREAM.search(body))


def failure(
    status: int, body: str, retry_after: float | None = None, params: Collection[str] = (), origin: str = ""
) -> Exception:
    """The error that a failed request calls for. `params` names its parameters, and `origin` its model and host."""
    body, message = _readable(body)
    cause = f"HTTP {status}: {one_line(message)[:SHOWN_CHARS]}"
    is_throttle = status == 429 and _DASHSCOPE.search(f"{origin} {body}")
    if status == 402 or _NO_CREDIT.search(body) or (_QUOTA.search(body) and not is_throttle):
        return EvaluationError(f"the account's quota is spent ({cause}). Top it up.")
    if status == 429:
        return _throttle(body, cause, retry_after)
    if status != 401 and status <= 500 and _MODERATED.search(body):
        return CaseError(f"the provider's moderation refused the request ({cause})")
    if status in (408, 409, 498, 499) or status >= 500:
        return Transient(cause, retry_after, throttled=status == 529 or bool(_OVERLOADED.search(body)))
    if status in (401, 403) or _BAD_KEY.search(body):
        return EvaluationError(f"the API key was refused ({cause}). Check the variable named in `api_key_env`.")
    if status in (404, 405, 410) or status < 400 or _NO_MODEL.search(message):
        return EvaluationError(f"no such model or address ({cause}). Check `name` and `base_url`.")
    if _NO_ACCESS.search(body):
        return EvaluationError(f"the account may not use this model ({cause}). Choose another, or ask the provider.")
    if _NO_SYSTEM_ROLE.search(message):
        return EvaluationError(f"it takes no system message ({cause}). Put the prompt in a user message.")
    if status != 413 and _blames_a_parameter(body, message, params):
        return EvaluationError(f"a parameter was refused ({cause}). Change or remove it in `params`.")
    return CaseError(f"the request was rejected ({cause})")


def _throttle(body: str, cause: str, retry_after: float | None) -> Exception:
    if _ABOVE_ANY_MINUTE.search(body):
        return CaseError(f"the request is larger than the account's limit for a minute ({cause})")
    if retry_after is None and (found := _WAIT.search(body)):
        retry_after = 60 * int(found[1] or 0) + float(found[2]) / (1000 if found[3] == "ms" else 1)
    if _DAILY_LIMIT.search(body):
        return EvaluationError(f"the account's quota for the day is spent ({cause}). Wait, or have it raised.")
    return Transient(cause, retry_after, throttled=True)


def _blames_a_parameter(body: str, message: str, params: Collection[str]) -> bool:
    """Every case is sent the same parameters. An error about a prompt's length often names one too."""
    if _TOO_LONG.search(message) or _BAD_GENERATION.search(body) or _IN_THE_MESSAGES.search(body):
        return False
    words = {_bare(word) for word in re.findall(r"\w+", message, re.ASCII)}
    return bool(_BAD_PARAMETER.search(body) or words & set(map(_bare, params)))


def _bare(name: str) -> str:
    return name.replace("_", "").lower()


def _without_quotes(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: "…" if name in _QUOTING_FIELDS else _without_quotes(each) for name, each in value.items()}
    return [_without_quotes(each) for each in value] if isinstance(value, list) else value


def _readable(body: str) -> tuple[str, str]:
    """The body with its JSON escapes undone, and the part of it that is written for people."""
    with suppress(ValueError):
        value = _without_quotes(parse_json(body))
        # Gemini's OpenAI-compatible address wraps its errors in a list.
        value = value[0] if isinstance(value, list) and value else value
        match _error_in(value) or value:
            case {"metadata": {"raw": raw}}:
                return as_text(value), as_text(raw)
            case {"message": str(message)} as error:
                marks = ", ".join(str(error[name]) for name in ("code", "param") if isinstance(error.get(name), str))
                return as_text(value), f"{message} [{marks}]" if marks else message
        return as_text(value), as_text(value)
    return body, body

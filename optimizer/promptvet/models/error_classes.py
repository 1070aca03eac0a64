"""Turns a provider's HTTP error into the exception that decides what the run does next.

A back end gives each response to `read_body`, which calls `failure` for a failed request.
The HTTP status decides first. The error's text only tells apart the different failures that providers send with the
same status. For example:

    429 "Rate limit reached"          ->  Transient: the request is retried
    429 "insufficient_quota"          ->  EvaluationError: the run stops
    400 "context length exceeded"     ->  CaseError: this case fails, and the run goes on
    400 "Unsupported parameter: seed" ->  EvaluationError, as every case would fail in the same way
"""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models.backend import MALFORMED, Json, error_in
from promptvet.models.http import Response
from promptvet.notices import Notice
from promptvet_metrics.records import as_text, one_line, parse_json, replace_surrogates

SHOWN_CHARS = 400
# The fields of a request body that are content and not parameters, and the fields that hold more parameters.
_NOT_PARAMS = ("model", "messages", "input", "contents", "system", "systemInstruction")
_NESTING_PARAMS = (
    *("generationConfig", "thinkingConfig", "output_config", "reasoning"),
    *("inferenceConfig", "additionalModelRequestFields"),
)
# Fields of an error that quote the case's input or the model's output. They are ignored, or a test case about
# "insufficient funds" would look like a billing error.
_QUOTING_FIELDS = ("flagged_input", "failed_generation", "input")


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_BAD_KEY = _any_of(r"API key (not valid|expired)", r"(incorrect|invalid)[ _]api[ _-]key")
_NO_CREDIT = _any_of(
    r"credit balance|insufficient[ _](account )?(balance|credits|funds)|balance is insufficient|arrear",
    r"billing_(hard_limit|not_active|error)|exceeded_current_quota|free allocated quota|FreeTierOnly",
    r"specified (workspace )?API usage limits|spend(ing)? (limit|cap)|credits are depleted|余额不足|欠费|额度已用",
)
# OpenAI sends this code when credit is spent, but DashScope sends it for a per-minute token limit.
_QUOTA = _any_of("insufficient_quota")
_DASHSCOPE = _any_of(r"dashscope|qwen|qwq|aliyun|alibabacloud|allocated quota|Throttling\.")
_DAILY_LIMIT = _any_of(r"per[ _-]?day|daily (limit|quota)|limit: 0\b")
_OVER_MINUTE_LIMIT = _any_of("request too large")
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
# Matches an error that points into the request's messages, such as "messages[2].content".
_IN_THE_MESSAGES = _any_of(r"\b(messages|contents|input)(\[|\.)\d", r'"(messages|input)"\s*[,}\]]', "'messages'")
_NO_MODEL = _any_of(
    r"model_not_found|model\b.{0,80}(not exist|not found|decommissioned)|(invalid|unknown) model",
    r"not a valid model|model identifier is invalid|模型不存在",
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
_WANTS_HIGHER_LIMIT = _any_of(r"try again with (a )?higher max_")
_FILES = r"(?<![\w-])(images?|image_url|multi-?modal|pdfs?|file input)(?![\w-])"
_READS_NO_FILES = _any_of(
    rf"{_FILES}.{{0,60}}(support|not allowed)", rf"(support|accept|unknown variant|required for|not a).{{0,30}}{_FILES}"
)
_WANTS_RESPONSES = _any_of(r"v1/responses|responses (api|endpoint)")
_WANTS_STREAM = _any_of(r"only supports? stream|non-stream|stream(ing)? (mode )?(is required|must be)")
# Matches "try again in 1m30s", "retry after 20ms" or Gemini's `retryDelay`. The groups are minutes, amount and unit.
_WAIT = re.compile(r'(?:retryDelay"\s*:\s*"|(?:try again|retry) (?:in|after) )(?:(\d+)m(?!s))?(\d+(?:\.\d+)?) ?(ms|s)')
# For an error in the body of an HTTP 200 that has no code: the status that its text implies.
_STATUS_BY_WORDS = {
    429: _any_of(r"rate.?limit|too many requests|throttl|resource.exhausted|quota"),
    401: _any_of(r"authenticat|unauthorized|not authorized|permission|login fail", _BAD_KEY.pattern),
    400: _any_of(r"invalid|bad.?request", *(words.pattern for words in (_TOO_LONG, _NO_MODEL, _BAD_PARAMETER))),
}


def read_body(
    response: Response, request: Json, origin: str, hide: Callable[[str], str], parse: Callable[[str], Any] = parse_json
) -> Any:
    """Returns a response's parsed body, or raises its `failure`. Some servers send an error with the status 200.

    `hide` masks the secrets in a text.
    """
    status, text = response.status, response.text
    if response.is_success:
        with reading(response, hide):
            body = parse(text)
        if not (error := error_in(body)):
            # Half of a surrogate pair cannot be encoded as UTF-8. Only a JSON escape such as \ud83d can produce one.
            return replace_surrogates(body) if "\\ud" in text.lower() else body
        status, text = implied_status(error), hide(as_text(body))
    raise failure(status, text, response.retry_after, [*_param_names(request)], origin)


@contextmanager
def reading(response: Response, hide: Callable[[str], str]) -> Iterator[None]:
    """Turns a body of the wrong shape into a transient error."""
    try:
        yield
    except MALFORMED:
        raise malformed(response, hide) from None


def malformed(response: Response, hide: Callable[[str], str]) -> Transient:
    """Returns the error for a body of the wrong shape. One that counts tokens was billed, so it is paid for."""
    message = Notice("error.malformed", body=repr(hide(response.text)[: SHOWN_CHARS // 2]))
    return Transient(message, tokens=(None, None) if '"usage' in response.text else None)


def implied_status(error: Any) -> int:
    """Returns the status that fits an error that came in the body of an HTTP 200."""
    code = str(error.get("code") or error.get("status") or "") if isinstance(error, dict) else ""
    if re.fullmatch(r"[45]\d\d", code):
        return int(code)
    text = as_text(_without_quotes(error))
    return next((status for status, words in _STATUS_BY_WORDS.items() if words.search(text)), 500)


def wants_responses(status: int, body: str) -> bool:
    """Returns whether an error says that the model is served only through the Responses API."""
    return status in (400, 404) and bool(_WANTS_RESPONSES.search(body))


def wants_higher_limit(status: int, body: str) -> bool:
    """Returns whether an error says that the model used up its limit on output tokens before it wrote anything."""
    return status == 400 and bool(_WANTS_HIGHER_LIMIT.search(body))


def wants_stream(status: int, body: str) -> bool:
    """Returns whether an error says that the model only streams its replies."""
    return status == 400 and bool(_WANTS_STREAM.search(body))


def failure(
    status: int, body: str, retry_after: float | None = None, params: Collection[str] = (), origin: str = ""
) -> Exception:
    """Returns the exception for a failed request. The first rule that matches wins.

    `params` are the names of the request's parameters, which the error may blame. `origin` is the model's name and the
    provider's URL, by which DashScope is recognised.
    """
    body, message = _body_and_message(body)
    cause = f"HTTP {status}: {one_line(message)[:SHOWN_CHARS]}"
    is_dashscope_throttle = status == 429 and _DASHSCOPE.search(f"{origin} {body}")
    if status == 402 or _NO_CREDIT.search(body) or (_QUOTA.search(body) and not is_dashscope_throttle):
        return EvaluationError(Notice("call.no_credit", cause=cause))
    if status == 429:
        return _rate_limit_error(body, cause, retry_after)
    if status != 401 and status <= 500 and _MODERATED.search(body):
        return CaseError(Notice("error.moderated", cause=cause))
    # Servers give this any status. It must not stop the run, since a proposer is then asked without the files.
    if status not in (401, 403) and _READS_NO_FILES.search(message):
        return CaseError(Notice("error.rejected", cause=cause))
    # Time-out, conflict, out of capacity (Groq) and cancelled. 529 is Anthropic's "overloaded".
    if status in (408, 409, 498, 499) or status >= 500:
        return Transient(cause, retry_after, throttled=status == 529 or bool(_OVERLOADED.search(body)))
    if status in (401, 403) or _BAD_KEY.search(body):
        return EvaluationError(Notice("call.bad_key", cause=cause))
    if status in (404, 405, 410) or status < 400 or _NO_MODEL.search(message):
        return EvaluationError(Notice("call.no_model", cause=cause))
    if _NO_ACCESS.search(body):
        return EvaluationError(Notice("call.no_access", cause=cause))
    if _NO_SYSTEM_ROLE.search(message):
        return EvaluationError(Notice("call.no_system_role", cause=cause))
    # 413 means that this one request is too large, whichever parameter the error names.
    if status != 413 and _blames_a_parameter(body, message, params):
        return EvaluationError(Notice("call.bad_parameter", cause=cause))
    return CaseError(Notice("error.rejected", cause=cause))


def _rate_limit_error(body: str, cause: str, retry_after: float | None) -> Exception:
    """Returns the exception for a 429. It is transient unless a short wait cannot help."""
    if _OVER_MINUTE_LIMIT.search(body):
        return CaseError(Notice("error.too_large", cause=cause))
    if _DAILY_LIMIT.search(body):
        return EvaluationError(Notice("call.daily_limit", cause=cause))
    return Transient(cause, _wait_seconds_in(body) if retry_after is None else retry_after, throttled=True)


def _wait_seconds_in(body: str) -> float | None:
    """Returns the pause that an error's text asks for, as in "try again in 1m30s"."""
    match = _WAIT.search(body)
    if not match:
        return None
    minutes, amount, unit = match.groups()
    seconds = float(amount) / 1000 if unit == "ms" else float(amount)
    return 60 * int(minutes or 0) + seconds


def _blames_a_parameter(body: str, message: str, params: Collection[str]) -> bool:
    """Returns whether the error is about a parameter, and so would recur on every case.

    An error about one prompt's length or content often names a parameter too, so those are ruled out first.
    """
    if _TOO_LONG.search(message) or _BAD_GENERATION.search(body) or _IN_THE_MESSAGES.search(body):
        return False
    words = {_normalised(word) for word in re.findall(r"\w+", message, re.ASCII)}
    return bool(_BAD_PARAMETER.search(body) or words & set(map(_normalised, params)))


def _param_names(request: Json) -> Iterator[str]:
    """Yields the names of a request's parameters, nested ones too, so that an error that blames one is recognised."""
    for name, value in request.items():
        if name not in _NOT_PARAMS:
            yield name
        if name in _NESTING_PARAMS and isinstance(value, dict):
            yield from _param_names(value)


def _normalised(name: str) -> str:
    """Returns a form of a parameter's name in which `top_k` and `topK` are equal."""
    return name.replace("_", "").lower()


def _without_quotes(value: Any) -> Any:
    """Returns an error without the fields that quote the case or the model."""
    if isinstance(value, dict):
        return {name: "…" if name in _QUOTING_FIELDS else _without_quotes(item) for name, item in value.items()}
    return [_without_quotes(item) for item in value] if isinstance(value, list) else value


def _body_and_message(body: str) -> tuple[str, str]:
    """Returns the whole body, unescaped and without `_QUOTING_FIELDS`, and the error message in it."""
    with suppress(ValueError):
        value = _without_quotes(parse_json(body))
        # Gemini's OpenAI-compatible address wraps its errors in a list.
        if isinstance(value, list) and value:
            value = value[0]
        match error_in(value) or value:
            # OpenRouter passes on the error of the provider behind it.
            case {"metadata": {"raw": raw}}:
                return as_text(value), as_text(raw)
            case {"message": str(message)} as error:
                labels = ", ".join(str(error[name]) for name in ("code", "param") if isinstance(error.get(name), str))
                return as_text(value), f"{message} [{labels}]" if labels else message
        return as_text(value), as_text(value)
    return body, body

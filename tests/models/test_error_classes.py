"""Errors in their providers' words."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from promptvet.errors import CaseError, EvaluationError, Transient
from promptvet.models.backend import error_in
from promptvet.models.error_classes import failure, implied_status

PARAMS = ["temperature", "max_tokens", "tools", "response_format", "thinking"]
BILLING = "You exceeded your current quota, please check your plan and billing details."


def classified(status, message, /, origin="", **fields):
    return failure(status, json.dumps({"error": {"message": message, **fields}}), params=PARAMS, origin=origin)


@pytest.mark.parametrize(
    "error",
    [
        classified(429, "Would exceed 30,000 input tokens per minute. Reduce the prompt length or the maximum tokens."),
        classified(429, BILLING, status="RESOURCE_EXHAUSTED", details=[{"quotaId": "InputTokensPerModelPerMinute"}]),
        classified(429, BILLING, "dashscope/deepseek-v3", code="insufficient_quota"),
        classified(429, f"{BILLING} See https://help.aliyun.com/error-code#token-limit", code="insufficient_quota"),
        classified(429, "Allocated quota exceeded, please increase your quota limit.", code="insufficient_quota"),
        classified(429, "Too many tokens, please wait before trying again."),
        classified(429, "您当前使用该API的并发数过高，请降低并发", code="1302"),
        classified(529, "Overloaded", type="overloaded_error"),
    ],
    ids=str,
)  # fmt: skip
def test_a_throttle_is_one_though_it_speaks_of_tokens_or_quota(error):
    assert isinstance(error, Transient)
    assert error.throttled


@pytest.mark.parametrize(
    "error",
    [
        classified(429, BILLING, "openai/gpt-5", code="insufficient_quota"),
        classified(429, "Free allocated quota exceeded.", "dashscope/qwen-plus"),
        classified(429, BILLING, details=[{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]),
        classified(429, "余额不足或无可用资源包,请充值。", code="1113"),
        classified(429, "Your account is suspended", type="exceeded_current_quota_error"),
        classified(400, "Access denied, please make sure your account is in good standing.", code="Arrearage"),
        classified(400, "Your credit balance is too low to access the Anthropic API."),
        classified(403, "Sorry, your account balance is insufficient"),
        classified(402, "Insufficient Balance"),
    ],
    ids=str,
)
def test_spent_credit_stops_the_run(error):
    assert isinstance(error, EvaluationError)
    assert "is spent" in str(error)


@pytest.mark.parametrize(
    "error",
    [
        classified(400, "Unsupported value: 'temperature' does not support 0 with this model.", param="temperature"),
        classified(400, "invalid temperature: only 1 is allowed for this model"),
        classified(400, "Unrecognized request argument supplied: top_a"),
        classified(400, "Range of max_tokens should be [1, 8192]"),
        classified(400, 'Invalid JSON payload received. Unknown name "topA": Cannot find field.'),
        classified(400, "Invalid schema for function 'look': schema must be an object.", param="tools[0].function"),
        classified(400, "temperature参数非法：限制数值范围(0,1]"),
        classified(400, "Provider returned error", metadata={"raw": "`temperature` is deprecated for this model."}),
        failure(422, '{"detail": [{"loc": ["body", "top_a"], "msg": "Extra inputs are not permitted"}]}'),
    ],
    ids=str,
)
def test_a_refused_parameter_stops_the_run(error):
    assert isinstance(error, EvaluationError)
    assert "a parameter was refused" in str(error)


@pytest.mark.parametrize(
    "error",
    [
        classified(400, "prompt is too long: 210000 tokens > 200000 maximum"),
        classified(400, "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000"),
        classified(400, "'max_tokens' is too large: 500. This model's maximum context length is 4096 tokens."),
        classified(400, "The input token count (1200000) exceeds the maximum number of tokens allowed."),
        classified(400, "Invalid 'tools[0].function.description': string too long."),
        classified(400, "'messages' must contain the word 'json' to use 'response_format'.", param="messages"),
        classified(400, "messages.1.content.0.type: Expected `thinking`, but found `text`."),
        classified(400, "attempted to call tool 'x' which was not in request.tools", code="tool_use_failed"),
        classified(400, "Input data may contain inappropriate content.", code="data_inspection_failed"),
        classified(400, "Content Exists Risk"),
        classified(403, "Content violates usage guidelines."),
        classified(500, "input new_sensitive (1026)"),
        classified(429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 45000."),
        classified(413, "Payload too big"),
        classified(403, "Your input was flagged.", metadata={"flagged_input": "余额不足, said my bank"}),
        classified(400, "Failed to call a function.", failed_generation="Sorry, you have insufficient funds."),
        failure(422, '{"detail": [{"msg": "Input should be a string", "input": ["Why is my API key not valid?"]}]}'),
    ],
    ids=str,
)
def test_what_is_wrong_with_one_request_is_that_cases_error(error):
    assert isinstance(error, CaseError)


@pytest.mark.parametrize(
    "words",
    [
        "Unsupported value: 'messages[0].role' does not support 'system' with this model.",
        "Developer instruction is not enabled for models/gemma-3-27b-it",
        "System role not supported",
    ],
)
def test_a_model_that_takes_no_system_message_stops_the_run(words):
    error = classified(400, words)
    assert isinstance(error, EvaluationError)
    assert "user message" in str(error)


@pytest.mark.parametrize(
    ("words", "seconds"),
    [("Please try again in 1m2.5s.", 62.5), ("Please try again in 250ms.", 0.25), ("Please retry after 6 seconds.", 6)],
)
def test_a_wait_is_read_from_the_message_if_no_header_gives_one(words, seconds):
    assert classified(429, words).retry_after == seconds


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"error": {"code": 429, "message": "Provider returned error"}}, 429),
        ({"error": {"type": "authentication_error"}}, 401),
        ({"error": "something broke"}, 500),
        ({"choices": [{"message": {"content": "half"}, "error": {"code": 502}}]}, 502),
        ({"base_resp": {"status_code": 1002, "status_msg": "rate limit exceeded"}}, 429),
        ({"base_resp": {"status_code": 0}, "error": None, "choices": [{}]}, None),
    ],
)
def test_an_error_inside_a_200_has_the_status_that_it_describes(body, status):
    error = error_in(body)
    assert (implied_status(error) if error else None) == status


KEYS = st.sampled_from(["error", "message", "code", "param", "metadata", "raw", "choices", "base_resp"])
BODIES = st.recursive(st.none() | st.integers() | st.text(), lambda each: st.lists(each) | st.dictionaries(KEYS, each))


@given(st.integers(300, 599), BODIES)
def test_any_error_body_is_classified(status, body):
    assert isinstance(failure(status, json.dumps(body)), (CaseError, EvaluationError, Transient))

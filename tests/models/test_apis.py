"""How each API spells a request, and what is read from its replies."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.wires import HELLO, streamed_reply
from promptvet.errors import CaseError, EvaluationError
from promptvet.models.apis import anthropic, chat, gemini, responses
from promptvet.models.backend import PROVIDER_DATA
from support import tool_call

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "additionalProperties": False}
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}
PARAMS = {"max_tokens": 50, "top_p": 0.9, "tools": [TOOL], "tool_choice": "required", "response_format": FORMAT}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [tool_call("look", {"city": "Paris"}, id="a")]},
    {"role": "tool", "tool_call_id": "a", "content": "Sunny"},
]
PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}]


def write(api, model_id, messages, params):
    return api.build_request(model_id, messages, params, warn=lambda warning: None)


def chat_body(message, usage=None, **choice):
    return {"choices": [{"message": message, "finish_reason": "stop", **choice}], "usage": usage}


def test_a_request_to_anthropic():
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {"city": "Paris"}}
    assert write(anthropic, "claude-opus-5", HISTORY, PARAMS | {"stop": "END"}) == {
        "model": "claude-opus-5",
        "system": "Be brief.",
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
            {"role": "assistant", "content": [call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Sunny"}]},
        ],
        "max_tokens": 50,
        "top_p": 0.9,
        "stop_sequences": ["END"],
        "tools": [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}],
        "tool_choice": {"type": "any"},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}},
    }


def test_a_request_to_gemini():
    call = {"functionCall": {"name": "look", "args": {"city": "Paris"}}, "thoughtSignature": gemini.NO_SIGNATURE}
    assert write(gemini, "gemini-3-pro", HISTORY, PARAMS | {"stop": "END"}) == {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Weather?"}]},
            {"role": "model", "parts": [call]},
            {"role": "user", "parts": [{"functionResponse": {"name": "look", "response": {"output": "Sunny"}}}]},
        ],
        "generationConfig": {
            "maxOutputTokens": 50,
            "topP": 0.9,
            "stopSequences": ["END"],
            "responseMimeType": "application/json",
            "responseJsonSchema": SCHEMA,
        },
        "tools": [
            {"functionDeclarations": [{"name": "look", "description": "Looks.", "parametersJsonSchema": SCHEMA}]}
        ],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
    }


def test_a_request_to_responses():
    assert write(responses, "gpt-5.6", HISTORY, PARAMS | {"reasoning_effort": "low"}) == {
        "model": "gpt-5.6",
        "input": [
            *HISTORY[:2],
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"city": "Paris"}'},
            {"type": "function_call_output", "call_id": "a", "output": "Sunny"},
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 50,
        "top_p": 0.9,
        "reasoning": {"effort": "low"},
        "tools": [{"type": "function", "name": "look", "description": "Looks.", "parameters": SCHEMA, "strict": False}],
        "tool_choice": "required",
        "text": {"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}},
    }


def test_a_picture_reaches_each_api_in_its_own_form():
    source = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
    assert write(anthropic, "m", PICTURE, {})["messages"][0]["content"] == [{"type": "image", "source": source}]
    inline = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    assert write(gemini, "m", PICTURE, {})["contents"][0]["parts"] == [inline]
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    assert write(responses, "m", PICTURE, {})["input"][0]["content"] == [image]


def test_geminis_own_parameters_go_where_it_reads_them():
    safety = [{"category": "HARM_CATEGORY_HATE_SPEECH", "threshold": "OFF"}]
    params = {"safety_settings": safety, "thinking_config": {"thinkingBudget": 9}, "generation_config": {"top_k": 3}}
    request = write(gemini, "gemini-2.5-pro", HELLO, params)
    assert request["safetySettings"] == safety
    assert request["generationConfig"] == {"thinkingConfig": {"thinkingBudget": 9}, "topK": 3}


@pytest.mark.parametrize(
    ("model", "thinking"),
    [("gemini-2.5-flash", {"thinkingBudget": 2048}), ("gemini-3-flash-preview", {"thinkingLevel": "low"})],
)
def test_an_effort_is_spelt_for_each_generation_of_gemini(model, thinking):
    assert write(gemini, model, HELLO, {"reasoning_effort": "low"})["generationConfig"]["thinkingConfig"] == thinking


@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("claude-3-7-sonnet-latest", "enabled"),
        ("claude-sonnet-4-20250514", "enabled"),
        ("claude-haiku-4-5-20251001", "enabled"),
        ("claude-opus-4-6", "adaptive"),
        ("claude-opus-5", "adaptive"),
    ],
)
def test_an_effort_is_spelt_for_each_generation_of_claude(model, kind):
    assert write(anthropic, model, HELLO, {"reasoning_effort": "low"})["thinking"]["type"] == kind


@pytest.mark.parametrize(
    ("params", "limit"),
    [
        ({}, 32_000),
        ({"max_tokens": 100, "reasoning_effort": "high"}, 16_484),
        ({"max_tokens": 4096, "thinking": {"type": "enabled", "budget_tokens": 3000}}, 4096),
        ({"max_tokens": 100, "thinking": {"type": "enabled", "budget_tokens": 3000}}, 3100),
    ],
)
def test_claudes_limit_leaves_room_for_its_thinking(params, limit):
    assert write(anthropic, "claude-sonnet-4-5", HELLO, params)["max_tokens"] == limit


def test_claude_cannot_be_asked_for_json_without_a_schema():
    with pytest.raises(EvaluationError, match="json_schema"):
        write(anthropic, "claude-opus-5", HELLO, {"response_format": {"type": "json_object"}})


def test_a_blank_text_block_does_not_go_back_to_claude():
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    said = HISTORY[2] | {PROVIDER_DATA: {"anthropic": [{"type": "text", "text": "\n\n"}, call]}}
    assert write(anthropic, "m", [*HELLO, said], {})["messages"][1]["content"] == [call]


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.encrypted", "data": "abc"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
        {"content": "<think>Hm.</think>"},
        {"tool_calls": [tool_call("look") | {"extra_content": {"google": {"thought_signature": "abc"}}}]},
    ],
    ids=["OpenRouter", "Mistral", "MiniMax", "Gemini"],
)
def test_each_chat_providers_thinking_goes_back_as_it_came(fields):
    plain = {"role": "assistant", "content": None, "tool_calls": [tool_call("look")]}
    reply = chat.parse_reply(chat_body(plain | fields | {"refusal": None, "annotations": []}))
    assert write(chat, "m", [plain | {PROVIDER_DATA: {"chat": reply.provider_data}}], {})["messages"] == [
        plain | fields
    ]


@pytest.mark.parametrize(
    "thinking",
    [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "thinking", "text": "Hm."},
        {"type": "reasoning", "text": "Hm."},
        {"type": "text", "text": "Hm.", "thought": True},
    ],
)
def test_thinking_that_comes_as_a_content_part_is_not_the_answer(thinking):
    assert chat.parse_reply(chat_body({"content": [thinking, {"type": "text", "text": "billing"}]})).text == "billing"


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (chat, chat_body({"content": None, "refusal": "I cannot."})),
        (chat, chat_body({"content": [{"type": "refusal", "refusal": "I cannot."}]})),
        (chat, chat_body({"content": ""}, finish_reason="sensitive")),
        (chat, chat_body({"content": ""}, native_finish_reason="MALFORMED_FUNCTION_CALL")),
        (responses, {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "I cannot."}]}]}),
        (gemini, {"promptFeedback": {"blockReason": "OTHER"}}),
        (gemini, {"candidates": [{"finishReason": "RECITATION"}]}),
        (gemini, {"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]}),
    ],
)
def test_a_refusal_is_never_an_empty_answer(api, body):
    with pytest.raises(CaseError):
        api.parse_reply(body).check()


@pytest.mark.parametrize(
    "usage", [{"total_tokens": 115}, {"completion_tokens_details": {"reasoning_tokens": 100}}], ids=["total", "details"]
)
def test_thinking_that_is_billed_outside_completion_tokens_is_counted(usage):
    body = chat_body({"content": "hi"}, {"prompt_tokens": 10, "completion_tokens": 5} | usage)
    assert chat.parse_reply(body).usage.output_tokens == 105


def test_claudes_input_includes_what_its_cache_read_and_wrote():
    counts = {"input_tokens": 3, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    usage = anthropic.parse_reply({"content": [], "usage": counts}).usage
    assert (usage.input_tokens, usage.cached_input_tokens, usage.cache_write_tokens) == (123, 100, 20)


@given(st.text(), st.lists(st.sampled_from(["look", "ask"]), max_size=3))
def test_a_stream_joins_into_its_text_and_calls(text, names):
    reply = chat.parse_reply(chat.join_stream(streamed_reply(text, names, None)))
    assert reply.text == text
    assert [(call.name, call.arguments) for call in reply.calls] == [(name, "{}") for name in names]


def test_a_stream_that_breaks_off_is_no_answer():
    with pytest.raises(ValueError, match="no end"):
        chat.join_stream('data: {"choices": [{"delta": {"content": "bill"}}]}\n\n')

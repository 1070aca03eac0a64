"""A model that is named by its provider: its address, its key, and what `validate` says of it."""

from contextlib import closing

import pytest

from models.wires import HELLO, USE_RESPONSES, answer_on_any_api, by_address, by_name, complete
from promptvet.config.settings import Model, RunSettings
from promptvet.errors import CaseError
from promptvet.models.obstacles import key_obstacle, obstacles
from promptvet.models.providers import OTHER_SPELLINGS, PROVIDERS, find_provider
from promptvet.models.routing import Connections, compatible_server, model_id
from promptvet.models.token_bounds import output_limit
from support import Raw, calling, completion, tool_call

CHAT_PREFIXES = sorted({*PROVIDERS, *OTHER_SPELLINGS} - {"anthropic", "bedrock", "gemini", "vertex", "vertex_ai"})


@pytest.mark.parametrize("prefix", CHAT_PREFIXES)
def test_a_variable_replaces_each_providers_address(sent, prefix):
    request = sent(f"{prefix}/team/model:7b")
    assert request.path == "/v1/chat/completions"
    assert request["model"] == "team/model:7b"


@pytest.mark.parametrize(
    ("name", "path", "header"),
    [
        ("anthropic/claude-opus-5", "/v1/messages", "x-api-key"),
        ("gemini/gemini-3-pro", "/v1beta/models/gemini-3-pro:generateContent", "x-goog-api-key"),
        ("azure/my-deployment", "/openai/v1/chat/completions", "Authorization"),
    ],
)
def test_an_address_without_a_path_gets_the_providers_own(server, monkeypatch, name, path, header):
    model, server.script = by_name(name, server, monkeypatch), answer_on_any_api
    monkeypatch.setenv(f"{name.partition('/')[0].upper()}_API_BASE", server.url.removesuffix("v1"))
    complete(model)
    assert server.requests[0].path == path
    assert server.requests[0].headers[header].endswith("the-providers-key")


def test_azure_takes_an_api_version_from_the_environment(server, monkeypatch):
    model, server.script = by_name("azure/mine", server, monkeypatch), answer_on_any_api
    monkeypatch.setenv("AZURE_API_BASE", server.url.removesuffix("/v1"))
    monkeypatch.setenv("AZURE_API_VERSION", "2024-10-21")
    complete(model)
    assert server.requests[0].path == "/openai/deployments/mine/chat/completions?api-version=2024-10-21"
    assert server.requests[0].headers["api-key"] == "the-providers-key"


def test_a_base_url_may_hold_an_api_version(server):
    server.script = answer_on_any_api
    complete({"name": "mine", "base_url": f"{server.url}?api-version=2024-10-21"})
    assert server.requests[0].path == "/v1/chat/completions?api-version=2024-10-21"


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("openai/gpt-5", {"max_tokens": 9, "top_k": 3}, {"max_completion_tokens": 9}),
        ("mistral/large", {"max_completion_tokens": 9, "seed": 1}, {"max_tokens": 9, "random_seed": 1}),
        ("deepseek/deepseek-v4", {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ("zai/glm-5", {"reasoning_effort": "high"}, {"thinking": {"type": "enabled"}, "reasoning_effort": "high"}),
        ("zhipu/glm-5", {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ("volcengine/doubao-seed-2-0-pro", {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ("volcengine/doubao-seed-2-0-pro", {"max_completion_tokens": 9}, {"max_completion_tokens": 9}),
        ("dashscope/qwen3.5-plus", {"reasoning_effort": "none"}, {"enable_thinking": False}),
        # These always think.
        ("openai/gpt-5", {"reasoning_effort": "none"}, {"reasoning_effort": "minimal"}),
        ("openai/o3", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        ("xai/grok-4.5", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        ("zai/glm-5.3", {"reasoning_effort": "none"}, {"thinking": {"type": "enabled"}, "reasoning_effort": "low"}),
        ("groq/openai/gpt-oss-120b", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        ("minimax/MiniMax-M2.5", {"reasoning_effort": "none"}, {}),
        ("moonshot/kimi-k2-thinking", {"reasoning_effort": "none"}, {}),
        ("openai/gpt-4o", {"reasoning_effort": "none", "temperature": 0}, {"temperature": 0}),
        # These refuse or ignore a temperature, at least while they think.
        ("openai/gpt-5", {"temperature": 0, "top_p": 0.5}, {}),
        ("openai/gpt-5.5", {"temperature": 0}, {}),
        (
            "openai/gpt-5.5",
            {"temperature": 0, "reasoning_effort": "none"},
            {"temperature": 0, "reasoning_effort": "none"},
        ),
        ("moonshot/kimi-k2.5", {"temperature": 0}, {}),
        ("deepseek/deepseek-reasoner", {"temperature": 0}, {}),
        ("deepseek/deepseek-chat", {"temperature": 0}, {"temperature": 0}),
        ("openrouter/a/b", {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}),
        ("openrouter/a/b", {"reasoning": {"max_tokens": 99}}, {"reasoning": {"max_tokens": 99}}),
    ],
)
def test_parameters_are_spelt_as_each_provider_reads_them(sent, name, params, expected):
    request = sent(name, **params)
    assert {key: request[key] for key in request.keys() - {"model", "messages"}} == expected


def test_qwens_thinking_is_streamed_with_its_usage(sent):
    request = sent("dashscope/qwen3-32b", enable_thinking=True)
    assert request["stream"]
    assert request["stream_options"] == {"include_usage": True}


def test_a_parameter_that_only_responses_has_is_sent_there(sent):
    assert sent("openai/gpt-5", reasoning={"effort": "low"}).path == "/v1/responses"


@pytest.mark.parametrize("name", ["anthropic/claude-opus-5", "gemini/gemini-3-pro", "mistral/large"])
@pytest.mark.parametrize(
    "messages", [[{"role": "system", "content": "Hello"}], [{"role": "system", "content": " "}, *HELLO]], ids=str
)
def test_a_lone_or_empty_system_message_leaves_just_a_question(sent, name, messages):
    assert sent(name, messages) == sent(name, HELLO)


@pytest.mark.parametrize(("name", "blank"), [("deepseek/deepseek-reasoner", ""), ("moonshotai/kimi-k2.5", " ")])
def test_a_history_with_a_tool_call_has_the_reasoning_field_that_the_model_demands(sent, name, blank):
    turn = [{"role": "assistant", "tool_calls": [tool_call("look")]}, {"role": "assistant", "content": "Hi"}]
    messages = sent(name, [*HELLO, *turn, *HELLO])["messages"]
    assert [each.get("reasoning_content") for each in messages] == [None, blank, blank, None]


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://api.openai.com/v1", "max_completion_tokens"),
        ("https://mine.openai.azure.com/openai/v1", "max_completion_tokens"),
        ("http://localhost:8000/v1", "max_tokens"),
    ],
)
def test_a_base_url_of_openais_own_gets_the_limit_in_its_words(url, name):
    assert compatible_server(url).params("gpt-5", {"max_tokens": 9}) == {name: 9}


def test_an_address_for_anthropics_sdk_gets_its_version(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_BASE", "https://example.com/api/anthropic/")
    assert find_provider("anthropic").url == "https://example.com/api/anthropic/v1"


@pytest.mark.parametrize(("is_marked", "output"), [(True, "billing"), (False, "<thought>Hm.</thought>billing")])
def test_a_thought_block_is_thinking_only_where_gemini_marks_it(server, is_marked, output):
    reply = completion("<thought>Hm.</thought>billing")
    reply.body["choices"][0]["message"]["extra_content"] = {"google": {"thought": is_marked}}
    server.script = lambda request: reply
    assert complete(by_address("gemini-3-pro", server)).output == output


@pytest.mark.parametrize(
    ("name", "params", "path"),
    [
        ("anthropic/claude-sonnet-4-5", {"max_tokens": 9, "reasoning_effort": "high"}, ["max_tokens"]),
        ("anthropic/claude-opus-5", {}, ["max_tokens"]),
        ("gemini/gemini-3-pro", {"max_output_tokens": 99}, ["generationConfig", "maxOutputTokens"]),
        ("gemini/m", {"max_tokens": 9, "generationConfig": {"maxOutputTokens": 99}},
         ["generationConfig", "maxOutputTokens"]),
        ("openai/gpt-5", {"max_tokens": 9, "max_output_tokens": 99}, ["max_output_tokens"]),
        ("openai/gpt-5", {"max_tokens": 9}, ["max_completion_tokens"]),
    ],
)  # fmt: skip
def test_the_output_limit_is_the_one_that_is_sent(sent, name, params, path):
    value = sent(name, **params)
    for key in path:
        value = value[key]
    assert output_limit(Model(name=name), params) == value


def test_qwens_output_limit_includes_its_thinking_budget():
    assert output_limit(Model(name="dashscope/qwen3"), {"max_tokens": 9, "thinking_budget": 500}) == 509


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("volcengine/doubao-seed-2-0-pro", "ARK_API_KEY"),
        ("antropic/claude-opus-5", 'Did you mean "anthropic"?'),
        ("Qwen/Qwen3-8B", "base_url"),
        ("mistral/large", "MISTRAL_API_KEY"),
        ("openai/", "names no model"),
    ],
)
def test_validate_says_what_to_write_for_a_model_that_cannot_be_reached(project, monkeypatch, name, advice):
    monkeypatch.delenv("MISTRAL_API_KEY", raising=False)
    project.configure(model=name, models=None)
    assert advice in " ".join(project.refuses(command="validate").split())


@pytest.mark.parametrize("address", ["localhost:8000", "http://host:port/v1", "https://me:secret@host/v1"])
def test_a_variable_that_is_no_address_is_named(monkeypatch, address):
    monkeypatch.setenv("MISTRAL_API_BASE", address)
    (obstacle,) = obstacles(Model(name="mistral/large"), {}, print)
    assert obstacle.startswith("MISTRAL_API_BASE is not a URL")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"headers": {"X Team": "a"}}, "header's name"),
        ({"headers": {"Content-Length": "1"}}, "sets itself"),
        ({"headers": {"X-Team": "搜索"}}, "ASCII"),
        ({"headers": {"X-Team": "a\nb"}}, "ASCII"),
        ({"headers": {"X-Key": "${NOT_SET_ANYWHERE}"}}, "NOT_SET_ANYWHERE is not set"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"base_url": "http://127.0.0.1:1/v1?api-version=1&key=abc"}, "query"),
    ],
)
def test_validate_refuses_a_model_that_could_not_be_sent_to(project, settings, words):
    project.configure(models={"main": project.model("main") | settings})
    project.refuses(words, command="validate")


@pytest.mark.parametrize(
    ("name", "params", "words"),
    [
        ("dashscope/qwen3", {"extra_body": {"enable_thinking": False}}, "directly in `params`"),
        ("deepseek/deepseek-v4", {"extra_headers": {"X-Team": "search"}}, "model's `headers`"),
        ("anthropic/claude-opus-5", {"response_format": {"type": "json_object"}}, "only with a schema"),
        ("gemini/gemini-3-pro", {"tools": [{"function": "look"}]}, "wrong form"),
    ],
)
def test_validate_refuses_a_parameter_that_cannot_take_effect(project, server, monkeypatch, name, params, words):
    project.configure(models={"main": by_name(name, server, monkeypatch)}, params=params)
    assert words in " ".join(project.refuses(command="validate").split())


def test_a_header_replaces_the_one_that_carries_the_key(server, monkeypatch):
    server.script = answer_on_any_api
    complete(by_name("mistral/large", server, monkeypatch) | {"headers": {"authorization": "Token abc"}})
    assert server.requests[0].headers.get_all("Authorization") == ["Token abc"]


def test_malformed_arguments_are_left_as_the_model_sent_them(server):
    server.script = lambda request: calling(tool_call("look", "{oops"))
    (message,) = complete(by_address("m", server)).messages
    assert message["tool_calls"][0]["function"]["arguments"] == "{oops"


def test_a_blocked_reply_reports_the_input_that_was_cached(server, monkeypatch):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300, "output_tokens": 4}
    server.script = lambda request: Raw(body={"content": [], "stop_reason": "refusal", "usage": usage})
    with pytest.raises(CaseError) as raised:
        complete(by_name("anthropic/claude-opus-5", server, monkeypatch))
    assert raised.value.tokens == (321, 4)
    assert raised.value.cache_tokens == (20, 300)


def test_a_damaged_key_is_blamed_on_the_variable_that_holds_it(monkeypatch):
    monkeypatch.delenv("FIRST_KEY", raising=False)
    monkeypatch.setenv("SECOND_KEY", "sk-\u200bcopied")
    assert key_obstacle(["FIRST_KEY", "SECOND_KEY"]).startswith("SECOND_KEY ")


@pytest.mark.parametrize("where", ["variables", "base_url"])
def test_azures_dated_api_has_its_responses_outside_the_deployment(server, monkeypatch, where):
    host = server.url.removesuffix("/v1")
    model = by_name("azure/mine", server, monkeypatch)
    monkeypatch.setenv("AZURE_API_BASE", host)
    monkeypatch.setenv("AZURE_API_VERSION", "2024-10-21")
    if where == "base_url":
        url = f"{host}/openai/deployments/mine?api-version=2024-10-21"
        model = {"name": "gpt-5.6", "base_url": url, "api_key_env": "AZURE_API_KEY"}
    server.script = lambda request: USE_RESPONSES if "/chat/" in request.path else answer_on_any_api(request)
    assert complete(model).output == "hi"
    assert (server.requests[-1].path, server.requests[-1]["model"]) == ("/openai/v1/responses", "mine")
    assert server.keys[-1] == "Bearer the-providers-key"


def test_the_responses_api_of_a_base_url_gets_nothing_from_openais_variables(server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    server.script = lambda request: USE_RESPONSES if "/chat/" in request.path else answer_on_any_api(request)
    complete(by_address("m", server))
    assert server.keys == [None, None]
    assert "private" not in str(server.requests[-1].headers)


@pytest.mark.parametrize(
    ("name", "url", "sent_id"),
    [
        ("zai/glm-5", "https://open.bigmodel.cn/api/paas/v4", "glm-5"),
        ("moonshot/kimi-k2.5", "http://127.0.0.1:8000/v1", "kimi-k2.5"),
        ("moonshotai/kimi-k2.5", "https://api.moonshot.cn/v1", "kimi-k2.5"),
        ("minimax/MiniMax-M2", "https://api.minimaxi.com/v1", "MiniMax-M2"),
        ("deepseek/deepseek-chat", "https://api.deepseek.com", "deepseek-chat"),
        ("deepseek/deepseek-chat", "https://openrouter.ai/api/v1", "deepseek/deepseek-chat"),
        ("moonshotai/Kimi-K2", "http://127.0.0.1:8000/v1", "moonshotai/Kimi-K2"),
        ("openai/zai/glm-5", "http://127.0.0.1:8000/v1", "zai/glm-5"),
    ],
)
def test_a_prefix_leaves_the_id_where_it_names_the_server(name, url, sent_id):
    assert model_id(Model(name=name, base_url=url)) == sent_id


@pytest.mark.parametrize(
    ("name", "params", "warnings"),
    [
        ("anthropic/claude-opus-5", {"temperature": 0, "seed": 1}, ["unknown_parameter"] * 2),
        ("anthropic/claude-sonnet-4-6", {"temperature": 0, "stop": "END", "max_tokens": 9}, []),
        ("anthropic/claude-sonnet-4-6", {"temperature": 1.5}, ["nearest_value"]),
        ("gemini/gemini-3-pro", {"reasoning_effort": "none"}, ["nearest_value"]),
        ("gemini/gemini-2.5-flash-lite", {"reasoning_effort": "none", "top_k": 3}, []),
        ("openai/gpt-5", {"temperature": 0, "reasoning_effort": "none"}, ["unknown_parameter", "nearest_value"]),
        ("openai/gpt-4.1", {"temperature": 2, "seed": 1}, []),
    ],
)
def test_a_parameter_that_is_not_sent_as_written_is_warned_of(server, monkeypatch, name, params, warnings):
    given = []
    assert not list(obstacles(Model(**by_name(name, server, monkeypatch)), params, given.append))
    assert sorted(warning.kind for warning in given) == sorted(f"warning.{kind}" for kind in warnings)
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "searched", "is_refused"),
    [
        ("anthropic/claude-opus-5", {"temperature": [0, 0.7]}, True),
        ("anthropic/claude-sonnet-4-6", {"seed": [1, 2]}, True),
        ("openai/gpt-5.5", {"temperature": {"low": 0, "high": 1}}, True),
        ("openai/gpt-5.5", {"temperature": [0, 1], "reasoning_effort": ["none", "low"]}, False),
        ("anthropic/claude-sonnet-4-6", {"temperature": [0, 0.7]}, False),
    ],
)
def test_a_search_over_a_parameter_that_the_model_is_never_sent_is_refused(
    project, server, monkeypatch, name, searched, is_refused
):
    project.configure(models={"main": by_name(name, server, monkeypatch)}, search={"params": searched})
    ran = project.run("validate", "experiment.yaml")
    assert (ran.code, "only noise" in " ".join(ran.err.split())) == (2 * is_refused, is_refused)


def test_a_dozen_texts_are_embedded_ten_at_a_time(server, monkeypatch):
    def script(request):
        if len(request["input"]) > 10:
            return Raw(400, "batch size is invalid, it should not be larger than 10.")
        data = [{"index": n, "embedding": [1, int(text)]} for n, text in enumerate(request["input"])]
        return Raw(body={"data": data[::-1], "usage": {"total_tokens": len(data)}})

    server.script = script
    model = Model(**by_name("dashscope/text-embedding-v4", server, monkeypatch))
    with closing(Connections(RunSettings(), print)) as connections:
        embeddings = connections.connect_embedder(model).embed([str(n) for n in range(12)], {})
    assert [round(row[1] / row[0]) for row in embeddings.directions] == list(range(12))
    assert embeddings.input_tokens == 12

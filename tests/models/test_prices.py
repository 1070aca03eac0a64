import subprocess
import sys
from datetime import datetime

import pytest

from promptvet.config.settings import Model
from promptvet.models import price_list
from promptvet.models.price_list import list_rates
from promptvet.models.prices import Receipt, cap_obstacle, priced, pricing_of
from promptvet_metrics import Transcript
from support import completion

MILLION = 1_000_000
SONNET = Model(name="anthropic/claude-sonnet-4-5")
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}


def usage(sent=0, written=0, **parts):
    return Transcript("", input_tokens=sent, output_tokens=written, **parts)


@pytest.mark.parametrize(
    "name",
    [
        "openai/gpt-4o-mini",
        "anthropic/claude-haiku-4-5",
        "gemini/gemini-2.5-pro",
        "deepseek/deepseek-reasoner",
        "dashscope/qwen-plus",
        "dashscope/qwen3-max",
        "moonshotai/kimi-k2.5",
        "moonshot/kimi-k2.5",
        "zai/glm-4.6",
        "zhipu/glm-5",
        "minimax/MiniMax-M2.5",
        "volcengine/doubao-seed-2-0-pro-260215",
        "azure/gpt-4o",
        "bedrock/us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "vertex_ai/claude-sonnet-4-5@20250929",
        "vertex/gemini-2.5-pro",
        "cerebras/gpt-oss-120b",
        "crusoe/deepseek-ai/DeepSeek-R1-0528",
        "deepinfra/deepseek-ai/DeepSeek-V3.2",
        "fireworks_ai/accounts/fireworks/models/gpt-oss-120b",
        "groq/openai/gpt-oss-120b",
        "huggingface/openai/gpt-oss-120b:groq",
        "mistral/mistral-large-latest",
        "openrouter/anthropic/claude-haiku-4.5",
        "together/openai/gpt-oss-120b",
        "xai/grok-4.3",
    ],
)
def test_a_providers_model_has_a_list_price(name):
    tariff = pricing_of(Model(name=name))
    assert tariff.source == "table"
    assert 0 < tariff.tiers[0].input < tariff.tiers[0].output < 100


@pytest.mark.parametrize(
    "model",
    [
        {"name": "openai/gpt-4o-mini", "base_url": "http://localhost:8000/v1"},
        {"name": "openai/gpt-4o-mini", "command": ["llm"]},
        {"name": "openai/gpt-4o-mini-of-my-own"},
        {"name": "groq/gpt-4o-mini"},
        {"name": "ollama/llama3"},
        {"name": "azure/model-router"},
        {"name": "gpt-4o-mini"},
        {"name": "anthropic/claude-haiku-4-5-pro"},
        {"name": "anthropic/claude-opus-4-10"},
        {"name": "gemini/gemini-3.8-flash-ultra-preview"},
        {"name": "bedrock/eu.amazon.nova-pro-v1:0"},
        {"name": "openrouter/openrouter/auto"},
        {"name": "openai/whisper-1"},
        {"name": "huggingface/openai/gpt-oss-120b"},
    ],
)
def test_no_price_is_guessed(model):
    assert pricing_of(Model(**model)) is None


def test_the_users_price_wins_and_covers_cached_input_unless_that_is_given():
    cached = usage(MILLION, cached_input_tokens=MILLION)
    plain = pricing_of(Model(name="openai/gpt-4o-mini", price={"input": 7, "output": 9}))
    whole = pricing_of(Model(name="m", price={"input": 7, "output": 9, "cached_input": 0}))
    assert (plain.source, plain.of(cached), whole.of(cached)) == ("experiment", 7, 0)


def test_claude_charges_more_for_a_write_than_a_price_that_names_none():
    model = Model(name=SONNET.name, price={"input": 4, "output": 9})
    written = usage(MILLION, cache_write_tokens=MILLION)
    assert (pricing_of(model).of(written), pricing_of(model, HOUR).of(written)) == (5, 8)


def test_a_receipt_has_the_bill_and_its_reply_the_cost_without_the_prompt_cache():
    reply = usage(70_000, cached_input_tokens=40_000, cache_write_tokens=20_000)
    receipt = priced(Receipt("run", "agent", "main", reply, 9), pricing_of(SONNET))
    assert (receipt.usd, receipt.reply.usd) == pytest.approx((0.03 + 0.012 + 0.075, 0.21))


def test_the_worst_case_is_that_all_input_is_written_to_the_cache():
    marked = [{"role": "user", "content": [{"type": "text", "text": "x", **HOUR}]}]
    pricings = pricing_of(SONNET), pricing_of(SONNET, HOUR), pricing_of(SONNET, {}, marked)
    assert [pricing.most(100_000, 0) for pricing in pricings] == [0.375, 0.6, 0.6]


def test_a_reply_with_thinking_has_the_thinking_price():
    model = Model(name="dashscope/qwen-plus")
    plain, asked = pricing_of(model), pricing_of(model, {"enable_thinking": True})
    assert (plain.of(usage(0, MILLION)), plain.of(usage(0, MILLION, reasoning_tokens=9))) == (1.2, 4)
    assert plain.most(0, MILLION) == asked.of(usage(0, MILLION)) == 4


@pytest.mark.parametrize(
    ("name", "limit", "rates"), [(SONNET.name, 200_000, (15, 22.5)), ("zhipu/glm-5", 32_000, (2.483, 3.034))]
)
def test_a_long_request_has_the_higher_price(name, limit, rates):
    pricing = pricing_of(Model(name=name))
    for sent, rate in zip((limit, limit + 1), rates, strict=True):
        assert pricing.of(usage(sent, MILLION)) - pricing.of(usage(sent)) == pytest.approx(rate)


@pytest.mark.parametrize("hour", [2, 12])
def test_a_price_that_depends_on_the_hour_is_taken_at_its_peak(hour, monkeypatch):
    class Clock(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2027, 1, 4, hour, tzinfo=zone)

    monkeypatch.setattr(price_list, "datetime", Clock)
    assert list_rates.__wrapped__("deepseek/deepseek-v4-pro")[0].output == 3.96


@pytest.mark.parametrize(
    ("name", "params", "environment", "output"),
    [
        ("openai/gpt-5", {"service_tier": "auto"}, {}, 10),
        ("openai/gpt-5", {"service_tier": "priority"}, {}, 20),
        ("openai/gpt-5", {"service_tier": "flex"}, {}, 5),
        ("openai/gpt-4o-mini", {"service_tier": "flex"}, {}, 0.6),
        ("openai/gpt-5", {}, {"OPENAI_BASE_URL": "https://eu.api.openai.com/v1"}, 11),
        ("anthropic/claude-opus-5", {"speed": "fast"}, {}, 50),
        ("anthropic/claude-opus-5", {"speed": "fast", "inference_geo": "us"}, {}, 55),
        ("anthropic/claude-opus-5", {"inference_geo": "global"}, {}, 25),
        ("bedrock/global.anthropic.claude-opus-5", {}, {}, 25),
        ("bedrock/eu.anthropic.claude-opus-5", {}, {}, 27.5),
        ("vertex_ai/claude-opus-5", {}, {"GOOGLE_CLOUD_LOCATION": "global"}, 25),
        ("vertex_ai/claude-opus-5", {}, {"GOOGLE_CLOUD_LOCATION": "us-east5"}, 27.5),
    ],
)
def test_a_level_of_service_and_a_region_have_their_price(name, params, environment, output, monkeypatch):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    assert pricing_of(Model(name=name), params).of(usage(0, MILLION)) == pytest.approx(output)
    assert cap_obstacle(Model(name=name), params) is None


@pytest.mark.parametrize(
    ("name", "params", "kind"),
    [
        ("openai/gpt-5", {"service_tier": "scale"}, "unpriced_level"),
        ("azure/gpt-5", {"service_tier": "priority"}, "unpriced_level"),
        ("anthropic/claude-opus-4-6", {"speed": "fast"}, "unpriced_level"),
        ("bedrock/global.anthropic.claude-opus-5", {"serviceTier": {"type": "priority"}}, "unpriced_level"),
        (SONNET.name, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "unbounded"),
        ("dashscope/qwen-plus", {"enable_search": True}, "unbounded"),
        ("openai/gpt-4o-mini-search-preview", {}, "unbounded"),
        ("parasail/any", {}, "unpriced"),
    ],
)
def test_no_cap_is_promised_where_the_price_is_unknown(name, params, kind):
    assert cap_obstacle(Model(name=name), params).kind == f"budget.{kind}"


def test_a_cap_is_refused_for_a_value_that_only_the_search_would_send(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_BASE", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    search = {"params": {"service_tier": ["default", "scale"]}}
    project.configure(models={"main": "openai/gpt-5"}, budget={"usd": 1}, search=search)
    project.refuses("`service_tier`", "`budget.usd`")


def test_no_reply_of_any_listed_model_costs_more_than_its_worst_case():
    from genai_prices.data import providers

    models = {provider.id: provider.models for provider in providers}
    names = [f"{ours}/{model.id}" for ours, theirs in price_list._LIBRARY_IDS.items() for model in models[theirs]]
    tariffs = list(filter(None, (pricing_of(Model(name=name)) for name in [*names, *price_list._own_list()])))
    assert len(tariffs) > 1000
    for tariff in tariffs:
        for reply in (usage(300_000, 9, reasoning_tokens=1), usage(900, 9, cache_write_tokens=900)):
            assert tariff.of(reply) <= tariff.most(reply.input_tokens, 9) * (1 + 1e-9)


def test_a_run_is_priced_as_billed_and_says_by_which_price(project, server, monkeypatch):
    monkeypatch.setenv("DASHSCOPE_API_BASE", server.url)
    monkeypatch.setenv("DASHSCOPE_API_KEY", "key")
    reply = completion("x", input_tokens=1000, output_tokens=500)
    reply.body["usage"]["completion_tokens_details"] = {"reasoning_tokens": 490}
    server.script = lambda request: reply
    project.configure(models={"main": "dashscope/qwen-turbo"}, budget={"usd": 1})
    spent = project.eval("--sample", 1).json["spent"]
    billed = (1000 * 0.05 + 500 * 0.5) / MILLION
    assert (spent["usd"], spent["shares"][0]["price_source"]) == (pytest.approx(billed), "table")
    assert "(list price)" in project.run("show").out


def test_the_library_is_imported_only_for_a_model_that_needs_it():
    code = """
import sys
import promptvet.cli.app
from promptvet.config.settings import Model
from promptvet.models import prices
prices.pricing_of(Model(name="openai/gpt-4o", price={"input": 1, "output": 1}))
prices.pricing_of(Model(name="openai/gpt-4o", base_url="http://localhost/v1"))
prices.pricing_of(Model(name="local/tiny"))
assert "genai_prices" not in sys.modules
assert prices.pricing_of(Model(name="openai/gpt-4o")) and "dspy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)

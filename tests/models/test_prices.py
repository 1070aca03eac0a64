import subprocess
import sys

import pytest

from promptvet.config.settings import Model
from promptvet.models import prices
from promptvet.models.prices import _from_row, pricing_of
from promptvet_metrics import Transcript
from support import completion

ROW = {"input_cost_per_token": 2e-6, "output_cost_per_token": 10e-6}
MILLION = 1_000_000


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
    ],
)
def test_no_price_is_guessed(model):
    assert pricing_of(Model(**model)) is None


def test_the_users_price_wins_and_covers_cached_input_unless_that_is_given():
    cached = usage(MILLION, cached_input_tokens=MILLION)
    plain = pricing_of(Model(name="openai/gpt-4o-mini", price={"input": 7, "output": 9}))
    whole = pricing_of(Model(name="m", price={"input": 7, "output": 9, "cached_input": 0}))
    assert (plain.source, plain.of(cached), whole.of(cached)) == ("experiment", 7, 0)


def test_input_read_from_the_cache_and_written_to_it_has_its_own_price():
    tariff = _from_row(ROW | {"cache_read_input_token_cost": 0.2e-6, "cache_creation_input_token_cost": 2.5e-6})
    reply = usage(7 * MILLION, cached_input_tokens=4 * MILLION, cache_write_tokens=2 * MILLION)
    assert tariff.of(reply) == pytest.approx(2 + 4 * 0.2 + 2 * 2.5)


def test_a_reply_with_thinking_has_the_thinking_price():
    tariff = _from_row(ROW | {"output_cost_per_reasoning_token": 40e-6})
    assert (tariff.of(usage(0, MILLION)), tariff.of(usage(0, MILLION, reasoning_tokens=9))) == (10, 40)


@pytest.mark.parametrize(
    "row",
    [
        ROW | {"input_cost_per_token_above_200k_tokens": 4e-6, "output_cost_per_token_above_200k_tokens": 20e-6},
        {
            "tiered_pricing": [
                ROW | {"range": [0, 200_000]},
                {"input_cost_per_token": 4e-6, "output_cost_per_token": 20e-6, "range": [200_000, MILLION]},
            ]
        },
    ],
)
def test_a_long_request_has_the_higher_price(row):
    tariff = _from_row(row)
    assert tariff.of(usage(200_000, MILLION)) == pytest.approx(0.4 + 10)
    assert tariff.of(usage(250_000, MILLION)) == pytest.approx(1 + 20)


def test_no_reply_of_any_listed_model_costs_more_than_its_worst_case():
    rows = [row for row in prices._table().values() if row.get("mode") == "chat"]
    tariffs = list(filter(None, map(_from_row, rows)))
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
    row, spent = prices._row("dashscope/qwen-turbo"), project.eval("--sample", 1).json["spent"]
    billed = 1000 * row["input_cost_per_token"] + 500 * row["output_cost_per_reasoning_token"]
    assert (spent["usd"], spent["shares"][0]["price_source"]) == (pytest.approx(billed), "table")
    assert "(list price)" in project.run("show").out


def test_the_table_is_read_only_for_a_model_that_needs_it_and_without_importing_dspy():
    code = """
import sys
from promptvet.config.settings import Model
from promptvet.models import prices
prices.pricing_of(Model(name="openai/gpt-4o", price={"input": 1, "output": 1}))
prices.pricing_of(Model(name="openai/gpt-4o", base_url="http://localhost/v1"))
prices.pricing_of(Model(name="local/tiny"))
assert not prices._table.cache_info().currsize
assert prices.pricing_of(Model(name="openai/gpt-4o")) and "dspy" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)

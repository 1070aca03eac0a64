"""Real exchanges with providers. A later step's request shows what the provider accepted back."""

import base64
import json
import re
from itertools import pairwise

import pytest

from models.wires import by_address, by_name, complete
from promptvet.errors import CaseError, EvaluationError
from promptvet.models.backend import without_thinking
from promptvet.models.providers import PROVIDERS
from support import ROOT, Raw, public_rows

EXCHANGES = "provider-replies/exchanges.jsonl"
PREFIXES = {
    "api.anthropic.com": "anthropic",
    "api.cerebras.ai": "cerebras",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.inference.crusoecloud.com": "crusoe",
    "api.mistral.ai": "mistral",
    "api.openai.com": "openai",
    "api.z.ai": "zai",
    "generativelanguage.googleapis.com": "gemini",
    "localhost": "ollama",
    "ollama.com": "ollama",
    "openrouter.ai": "openrouter",
    "router.huggingface.co": "huggingface",
}


def replays(wanted):
    exchanges = public_rows(EXCHANGES) if (ROOT.parent / "shared" / "data" / EXCHANGES).exists() else []
    return [
        pytest.param(each, by_url, id=f"{each['id']} by {'address' if by_url else 'name'}")
        for each in filter(wanted, exchanges)
        for by_url in (False, True)[: 1 + (each["api"] == "chat")]
    ]


def reach(exchange, by_url, server, monkeypatch):
    name = exchange["steps"][0]["request"].get("model") or exchange["path"].split("/")[-1].split(":")[0]
    return by_address(name, server) if by_url else by_name(f"{PREFIXES[exchange['host']]}/{name}", server, monkeypatch)


def replay(model, server, step):
    server.script = lambda request: Raw(step["status"], step["reply"])
    return without_thinking(complete(model))


def pieces(api, reply):
    if api == "gemini":
        return reply["candidates"][0]["content"].get("parts", [])
    return reply["content"] if api == "anthropic" else [reply["choices"][0]["message"]]


def recorded_text(api, reply):
    if api != "chat":
        return "".join(each.get("text", "") for each in pieces(api, reply) if not each.get("thought"))
    content = pieces(api, reply)[0].get("content") or ""
    return content.partition("</think>")[2].lstrip() if content.startswith("<think>") else content


def recorded_calls(api, reply):
    if api == "chat":
        functions = [call["function"] for call in pieces(api, reply)[0].get("tool_calls") or []]
        return [(each["name"], json.loads(each.get("arguments", "{}"))) for each in functions]
    if api == "anthropic":
        return [(each["name"], each["input"]) for each in pieces(api, reply) if "input" in each]
    return [(call["name"], call["args"]) for each in pieces(api, reply) if (call := each.get("functionCall"))]


def recorded_usage(api, reply):
    """Input, output and cached tokens. The output is what the provider's own total leaves, where it gives one."""
    if api == "gemini":
        usage = reply["usageMetadata"]
        return usage["promptTokenCount"], usage["totalTokenCount"] - usage["promptTokenCount"], 0
    usage = reply["usage"]
    if api == "anthropic":
        return usage["input_tokens"], usage["output_tokens"], usage["cache_read_input_tokens"]
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return usage["prompt_tokens"], usage["total_tokens"] - usage["prompt_tokens"], cached


def is_blocked(exchange):
    return '"finishReason": "SAFETY"' in json.dumps(exchange)


def is_refused(exchange):
    return exchange["steps"][0]["status"] != 200


def is_answered(exchange):
    return not is_blocked(exchange) and not is_refused(exchange)


def tool_steps(exchange):
    return [pair for pair in pairwise(exchange["steps"]) if recorded_calls(exchange["api"], pair[0]["reply"])]


@pytest.mark.parametrize(("exchange", "by_url"), replays(is_answered))
def test_each_reply_gives_its_text_calls_and_usage(exchange, by_url, server, monkeypatch):
    model, api = reach(exchange, by_url, server, monkeypatch), exchange["api"]
    for step in exchange["steps"]:
        got, reply = replay(model, server, step), step["reply"]
        calls = [call["function"] for message in got.messages for call in message["tool_calls"]]
        assert got.output == recorded_text(api, reply)
        assert [(each["name"], json.loads(each["arguments"])) for each in calls] == recorded_calls(api, reply)
        assert (got.input_tokens, got.output_tokens, got.cached_input_tokens or 0) == recorded_usage(api, reply)
        assert got.truncated == any(f'eason": "{end}"' in json.dumps(reply) for end in ("length", "MAX_TOKENS"))


@pytest.mark.parametrize(("exchange", "by_url"), replays(is_blocked))
def test_a_blocked_reply_is_a_paid_error(exchange, by_url, server, monkeypatch):
    (step,) = exchange["steps"]
    with pytest.raises(CaseError, match="refused") as raised:
        replay(reach(exchange, by_url, server, monkeypatch), server, step)
    assert raised.value.answered
    assert raised.value.tokens == recorded_usage(exchange["api"], step["reply"])[:2]


@pytest.mark.parametrize(("exchange", "by_url"), replays(is_refused))
def test_a_refused_model_or_parameter_stops_the_run_in_the_providers_words(exchange, by_url, server, monkeypatch):
    (step,) = exchange["steps"]
    params = {name: value for name, value in step["request"].items() if name not in ("model", "messages", "stream")}
    server.script = lambda request: Raw(step["status"], step["reply"])
    with pytest.raises(EvaluationError) as raised:
        complete(reach(exchange, by_url, server, monkeypatch), **params)
    assert step["reply"]["error"]["message"] in str(raised.value)


def comparable(value, api):
    """Without what the recording's client or the library adds, and with Gemini's signatures in one base64 alphabet."""
    if isinstance(value, list):
        return [comparable(each, api) for each in value]
    if not isinstance(value, dict):
        return value
    if value.get("type") == "tool_result" and isinstance(value["content"], list):
        value = value | {"content": value["content"][0]["text"]}
    if value.get("thoughtSignature") == base64.b64encode(b"skip_thought_signature_validator").decode():
        value = value | {"thoughtSignature": None}
    ignored = ("is_error", "id", "response") if api == "gemini" else ("is_error",)
    return {
        name: each.replace("-", "+").replace("_", "/") if name == "thoughtSignature" else comparable(each, api)
        for name, each in value.items()
        if each is not None and name not in ignored
    }


def recorded_results(api, turns, count):
    if api == "chat":
        return [each["content"] for each in turns[1 : 1 + count]]
    if api == "anthropic":
        return [each["content"] for each in turns[1]["content"]]
    return [json.dumps(each["functionResponse"]["response"]) for each in turns[1]["parts"]]


@pytest.mark.parametrize(("exchange", "by_url"), replays(lambda each: is_answered(each) and tool_steps(each)))
def test_the_follow_up_to_a_tool_call_is_what_the_provider_accepted(exchange, by_url, server, monkeypatch):
    model, api = reach(exchange, by_url, server, monkeypatch), exchange["api"]
    turns = "contents" if api == "gemini" else "messages"
    for step, following in tool_steps(exchange):
        got = replay(model, server, step)
        said = got.messages[0] | {"content": got.output or None}
        accepted = following["request"][turns][len(step["request"][turns]) :]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": result}
            for call, result in zip(
                said["tool_calls"], recorded_results(api, accepted, len(said["tool_calls"])), strict=True
            )
        ]
        complete(model, [{"role": "user", "content": "Go"}, said, *results])
        count = 1 + len(results) if api == "chat" else 2
        assert comparable(server.requests[-1][turns][1:], api) == comparable(accepted[:count], api)


def test_the_manual_says_of_each_provider_whether_it_is_replayed():
    lists = re.findall(r"^- Tested .*", (ROOT / "docs" / "models.md").read_text("utf-8"), re.M)
    replayed, mocked = (set(re.findall(r"`(\w+)/`", line)) for line in lists)
    assert (replayed, mocked) == (set(PREFIXES.values()), PROVIDERS.keys() - replayed)

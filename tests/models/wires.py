"""Each way to reach a model over HTTP, and how its provider spells a reply."""

import json
from dataclasses import dataclass

from promptvet.config.settings import Model, RunSettings
from promptvet.models.routing import Connections
from promptvet.notices import log_warning
from support import Raw

HELLO = [{"role": "user", "content": "Hello"}]
SIGNATURE = "c2lnbmVkIHRoaW5raW5n"
THINKING = "The user wants billing, or does she?"
USE_RESPONSES = Raw(
    400,
    {"error": {"message": "Function tools are not supported in /v1/chat/completions. Please use /v1/responses."}},
)


def chat_reply(text, calls, finish):
    message = {"role": "assistant", "content": text, "reasoning_content": f"{THINKING} {SIGNATURE}", "refusal": None}
    message["tool_calls"] = [
        {"index": n, "id": f"id{n}", "type": "function", "function": {"name": name, "arguments": "{}"}}
        for n, name in enumerate(calls)
    ]
    usage = {"prompt_tokens": 10, "completion_tokens": 7}
    return {"choices": [{"message": message, "finish_reason": finish or "stop"}], "usage": usage}


def streamed_reply(text, calls, finish):
    deltas = [{"reasoning_content": f"{THINKING} "}, {"reasoning_content": SIGNATURE, "content": None}]
    deltas += [{"content": letter} for letter in text]
    for n, name in enumerate(calls):
        deltas.append({"tool_calls": [{"index": n, "id": f"id{n}", "function": {"name": name, "arguments": "{"}}]})
        deltas.append({"tool_calls": [{"index": n, "id": "", "function": {"name": "", "arguments": "}"}}]})
    chunks = [{"choices": [{"delta": each, "finish_reason": None}]} for each in deltas]
    chunks.append({"choices": [{"delta": {}, "finish_reason": finish or "stop"}]})
    chunks.append({"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 7}})
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}\r\n\r\n" for each in chunks) + "data: [DONE]\r\n\r\n"


def responses_reply(text, calls, finish):
    summary = [{"type": "summary_text", "text": THINKING}]
    output = [{"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": SIGNATURE}]
    output += [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]
    output += [
        {"type": "function_call", "call_id": f"id{n}", "name": name, "arguments": "{}"} for n, name in enumerate(calls)
    ]
    ending = {"status": "incomplete", "incomplete_details": {"reason": finish}} if finish else {"status": "completed"}
    return {"output": output, "error": None, "usage": {"input_tokens": 10, "output_tokens": 7}, **ending}


def anthropic_reply(text, calls, finish):
    blocks = [{"type": "thinking", "thinking": THINKING, "signature": SIGNATURE}, {"type": "text", "text": text}]
    blocks += [{"type": "tool_use", "id": f"id{n}", "name": name, "input": {}} for n, name in enumerate(calls)]
    return {"content": blocks, "stop_reason": finish or "end_turn", "usage": {"input_tokens": 10, "output_tokens": 7}}


def gemini_reply(text, calls, finish):
    parts = [{"text": THINKING, "thought": True}, {"text": text}]
    parts += [{"functionCall": {"name": name, "args": {}}, "thoughtSignature": SIGNATURE} for name in calls]
    usage = {"promptTokenCount": 10, "candidatesTokenCount": 2, "thoughtsTokenCount": 5}
    return {"candidates": [{"content": {"parts": parts}, "finishReason": finish or "STOP"}], "usageMetadata": usage}


def bedrock_reply(text, calls, finish):
    blocks = [{"reasoningContent": {"reasoningText": {"text": THINKING, "signature": SIGNATURE}}}, {"text": text}]
    blocks += [{"toolUse": {"toolUseId": f"id{n}", "name": name, "input": {}}} for n, name in enumerate(calls)]
    return {
        "output": {"message": {"role": "assistant", "content": blocks}},
        "stopReason": finish or "end_turn",
        "usage": {"inputTokens": 10, "outputTokens": 7, "totalTokens": 17},
    }


@dataclass(frozen=True)
class Route:
    """Every reply thinks, signs its thinking, and is billed 10 tokens in and 7 out."""

    name: str
    spell: object
    cut_short: str = "length"
    blocked: str = "content_filter"

    def reply(self, text="", calls=(), finish=None):
        return Raw(body=self.spell(text, calls, finish))

    def serve(self, server, monkeypatch, script):
        """The model's settings. `script` gets the requests that the provider would not turn away."""

        def provider(request):
            if self.spell is responses_reply and not request.path.endswith("/responses"):
                return USE_RESPONSES
            if self.spell is streamed_reply and not request.get("stream"):
                return Raw(400, {"error": {"message": "This model only support stream mode, please enable it."}})
            return script(request)

        server.script = provider
        return by_name(self.name, server, monkeypatch) if "/" in self.name else by_address(self.name, server)


ROUTES = {
    "base_url": Route("served", chat_reply),
    "provider": Route("deepseek/deepseek-reasoner", chat_reply),
    "stream": Route("dashscope/qwq-plus", streamed_reply),
    "responses": Route("openai/gpt-5.6", responses_reply, cut_short="max_output_tokens"),
    "anthropic": Route("anthropic/claude-opus-5", anthropic_reply, "max_tokens", "refusal"),
    "gemini": Route("gemini/gemini-3-pro", gemini_reply, "MAX_TOKENS", "SAFETY"),
    "bedrock": Route("bedrock/us.anthropic.claude-sonnet-4-6", bedrock_reply, "max_tokens", "guardrail_intervened"),
    "claude on vertex": Route("vertex_ai/claude-opus-5", anthropic_reply, "max_tokens", "refusal"),
    "gemini on vertex": Route("vertex_ai/gemini-3-pro", gemini_reply, "MAX_TOKENS", "SAFETY"),
}


def by_name(name, server, monkeypatch):
    prefix = name.partition("/")[0].upper()
    monkeypatch.setenv(f"{prefix}_API_BASE", server.url)
    monkeypatch.setenv(f"{prefix}_API_KEY", "the-providers-key")
    # With these, no cloud's SDK looks anywhere for credentials.
    if prefix == "BEDROCK":
        for variable, value in {
            "REGION": "us-east-1",
            "ACCESS_KEY_ID": "made-up",
            "SECRET_ACCESS_KEY": "made-up",
        }.items():
            monkeypatch.setenv(f"AWS_{variable}", value)
    if prefix.startswith("VERTEX"):
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "made-up")
        return {"name": name, "api_key_env": f"{prefix}_API_KEY"}
    return {"name": name}


def by_address(name, server):
    return {"name": name, "base_url": server.url}


def answer_on_any_api(request):
    routes = {"messages": "anthropic", "rawPredict": "anthropic", "Content": "gemini", "responses": "responses"}
    routes["converse"] = "bedrock"
    return ROUTES[next((name for end, name in routes.items() if request.path.endswith(end)), "base_url")].reply("hi")


def complete(model, messages=HELLO, **params):
    """One try, with no gateway."""
    connections = Connections(RunSettings(), log_warning)
    try:
        return connections.connect(Model(**model)).complete(messages, params, 0)
    finally:
        connections.close()

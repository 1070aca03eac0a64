"""One exchange in many shapes: the user asks, the model calls `refund`, and then answers."""

import json

from support import ROOT, tool_call

TRACES = ROOT / "tests" / "importing" / "traces"
QUESTION, ARGUMENTS, RESULT, ANSWER = "订单A1能退吗？", {"order": "A1"}, "退了129元", "已退款。"
ASKS, ANSWERS = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
CALL = {"name": "refund", "arguments": json.dumps(ARGUMENTS)}
INVOCATION = {"state": "result", "toolCallId": "1", "toolName": "refund", "args": ARGUMENTS, "result": RESULT}


def rows_of(name):
    return [json.loads(line) for line in (TRACES / f"{name}.jsonl").read_text("utf-8").splitlines()]


def exchange(key, roles, text, call, result):
    parts = [text(QUESTION), call, result, text(ANSWER)]
    return [{"role": role, key: [part]} for role, part in zip(roles.split(), parts, strict=True)]


# What the real libraries wrote. Gemini's SDK wraps a result in an object, so that shape is written out below.
RECORDED = {row["shape"]: row["messages"] for row in rows_of("conversations") + rows_of("conversations-vercel")}
RECORDED["gemini"][2]["parts"][0]["function_response"]["response"] = RESULT
SHAPES = RECORDED | {
    "openai": [
        ASKS,
        {"role": "assistant", "content": None, "tool_calls": [tool_call("refund", ARGUMENTS)]},
        {"role": "tool", "tool_call_id": "1", "content": RESULT},
        ANSWERS,
    ],
    "openai-legacy": [
        ASKS,
        {"role": "assistant", "content": None, "function_call": CALL},
        {"role": "function", "name": "refund", "content": RESULT},
        ANSWERS,
    ],
    "gemini-rest": exchange(
        "parts",
        "user model user model",
        lambda text: {"text": text},
        {"functionCall": {"name": "refund", "args": ARGUMENTS}, "thoughtSignature": "s"},
        {"functionResponse": {"name": "refund", "response": RESULT}},
    ),
    "bedrock": exchange(
        "content",
        "user assistant user assistant",
        lambda text: {"text": text},
        {"toolUse": {"toolUseId": "1", "name": "refund", "input": ARGUMENTS}},
        {"toolResult": {"toolUseId": "1", "content": [{"text": RESULT}], "status": "success"}},
    ),
    "opentelemetry": exchange(
        "parts",
        "user assistant tool assistant",
        lambda text: {"type": "text", "content": text},
        {"type": "tool_call", "id": "1", "name": "refund", "arguments": ARGUMENTS},
        {"type": "tool_call_response", "id": "1", "response": RESULT},
    ),
    "vercel-4": [ASKS, {**ANSWERS, "toolInvocations": [INVOCATION]}],
    "vercel-4-parts": [
        ASKS,
        {
            **ANSWERS,
            "toolInvocations": [INVOCATION],
            "parts": [{"type": "tool-invocation", "toolInvocation": INVOCATION}, {"type": "text", "text": ANSWER}],
        },
    ],
    "langchain-legacy": [
        ["human", QUESTION],
        {"type": "ai", "content": "", "additional_kwargs": {"function_call": CALL}},
        {"type": "function", "name": "refund", "content": RESULT},
        {"type": "AIMessageChunk", "content": ANSWER},
    ],
    "sharegpt": [
        {"from": "human", "value": QUESTION},
        {"from": "function_call", "value": json.dumps({"name": "refund", "arguments": ARGUMENTS})},
        {"from": "observation", "value": RESULT},
        {"from": "gpt", "value": ANSWER},
    ],
}
UNKNOWN = {
    "part": {"role": "assistant", "content": [{"type": "invoke", "target": "refund"}]},
    "untyped part": {"role": "model", "parts": [{"invoke": "refund"}]},
    "key": {"role": "assistant", "content": "ok", "actions": ["refund"]},
    "nested key": {"role": "assistant", "content": "ok", "log": [{"name": "refund", "arguments": {}}]},
    "content": {"role": "assistant", "content": {"tool": "refund"}},
    "no content": {"role": "assistant", "did": "refund"},
    "role": {"role": "action", "content": "refund(A1)"},
    "result alone": {"role": "tool", "content": RESULT},
}

"""The one exchange that `record.py` traces, as each provider's API would answer it."""

import json
from http.server import BaseHTTPRequestHandler

SYSTEM, QUESTION, ANSWER, OTHER_ANSWER = "你是客服。", "订单A1能退吗？", "已退款。", "不能退。"
ARGUMENTS, RESULT = {"order": "A1"}, "退了129元"


class Server(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode(errors="replace")
        request = json.loads(text) if text.startswith("{") else {}
        calls = "tools" in request and RESULT not in json.dumps(request, ensure_ascii=False)
        routes = {"completions": chat_reply, "responses": responses_reply, "messages": anthropic_reply}
        body = json.dumps(routes.get(self.path.split("/")[-1], gemini_reply)(request, calls)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def chat_reply(request, calls):
    call = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": json.dumps(ARGUMENTS)}}
    texts = [ANSWER, OTHER_ANSWER][: request.get("n") or 1]
    said = [{"content": None, "tool_calls": [call]}] if calls else [{"content": each} for each in texts]
    choices = [
        {"index": index, "message": {"role": "assistant", **each}, "finish_reason": "tool_calls" if calls else "stop"}
        for index, each in enumerate(said)
    ]
    usage = {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12}
    return {
        "id": f"r{calls:d}",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": choices,
        "usage": usage,
    }


def responses_reply(request, calls):
    call = {"type": "function_call", "id": "f1", "call_id": "c1", "name": "refund", "arguments": json.dumps(ARGUMENTS)}
    text = {"type": "output_text", "text": ANSWER, "annotations": []}
    answer = {"type": "message", "id": "m1", "role": "assistant", "status": "completed", "content": [text]}
    thinking = {"type": "reasoning", "id": f"t{calls:d}", "summary": [{"type": "summary_text", "text": "想想"}]}
    return {
        "id": f"r{calls:d}",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "status": "completed",
        "output": [thinking, call if calls else answer],
    }


def anthropic_reply(request, calls):
    call = {"type": "tool_use", "id": "c1", "name": "refund", "input": ARGUMENTS}
    content = [
        {"type": "thinking", "thinking": "想想", "signature": "s"},
        call if calls else {"type": "text", "text": ANSWER},
    ]
    usage = {"input_tokens": 9, "output_tokens": 3}
    return {
        "id": "r",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": content,
        "stop_reason": "tool_use" if calls else "end_turn",
        "usage": usage,
    }


def gemini_reply(request, calls):
    part = {"functionCall": {"name": "refund", "args": ARGUMENTS}} if calls else {"text": ANSWER}
    content = {"role": "model", "parts": [{"text": "想想", "thought": True}, part]}
    return {"candidates": [{"content": content, "finishReason": "STOP"}]}

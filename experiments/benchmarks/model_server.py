"""Serves local models on loopback, with thinking off, so that many runs share one copy. Every reply is recorded."""

import argparse
import json
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from common import HERE

from promptvet.errors import CaseError, EvaluationError
from promptvet.hashing import digest

PORT = 8731
RECORDED = HERE / "recorded"

Reply = dict
"""`text`, `tokens` in and out, and whether it was `cut` short."""


def essentials(body: dict) -> dict:
    """What decides the reply, in one spelling for every client."""
    return {
        "model": body["model"],
        "messages": [{"role": each["role"], "content": each["content"]} for each in body["messages"]],
        "max_tokens": body.get("max_tokens") or body.get("max_completion_tokens"),
        "temperature": float(body.get("temperature") or 0),
        "stop": body.get("stop") or [],
    }


def key_of(request: dict) -> str:
    return digest(request, 20)


class Recording:
    """Rounding depends on what else is in a batch, so only recorded replies make a run repeat exactly."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "local-models.jsonl"
        self._writing = threading.Lock()
        self._asking = defaultdict(threading.Lock)
        self.replies: dict[str, Reply] = {}
        text = self._path.read_bytes() if self._path.exists() else b""
        # A server that was killed may have left half a line.
        self._unfinished = text[-1:] not in b"\n"
        for line in text.splitlines():
            with suppress(ValueError):
                self.replies.setdefault(*json.loads(line))

    def reply(self, request: dict, generate: Callable[[dict], Reply]) -> Reply:
        with self._writing:
            turn = self._asking[key := key_of(request)]
        with turn:
            if key not in self.replies:
                self._add(key, generate(request))
        return self.replies[key]

    def _add(self, key: str, reply: Reply) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._writing, self._path.open("a", encoding="utf-8") as file:
            file.write("\n" * self._unfinished + json.dumps([key, reply], ensure_ascii=False) + "\n")
            self._unfinished, self.replies[key] = False, reply


def generate(request: dict) -> Reply:
    from promptvet.models.local import local_model

    params = {name: request[name] for name in ("max_tokens", "temperature", "stop")}
    params["chat_template_kwargs"] = {"enable_thinking": False}
    made = local_model(request["model"]).complete(request["messages"], params, 0)
    return {"text": made.output, "tokens": [made.input_tokens, made.output_tokens], "cut": made.truncated}


class ChatServer(ThreadingHTTPServer):
    """OpenAI's chat API. Each completion also holds the `reply` as it is recorded."""

    request_queue_size = 1024

    def __init__(self, answer: Callable[[dict], Reply], port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = essentials(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        try:
            status, body = 200, _completion(request["model"], self.server.answer(request))
        except (LookupError, CaseError, EvaluationError) as error:
            # This status ends a run. With most others it would go on, and score the case as wrong.
            status, body = 403, {"error": {"message": str(error)}}
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data := json.dumps(body).encode())))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


def _completion(model: str, reply: Reply) -> dict:
    message, (read, written) = {"role": "assistant", "content": reply["text"]}, reply["tokens"]
    return {
        "id": "recorded",
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": "length" if reply["cut"] else "stop"}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
        "reply": reply,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=PORT)
    parser.add_argument("--recorded", type=Path, default=RECORDED, help="the folder of recorded replies")
    options = parser.parse_args()
    recording = Recording(options.recorded)
    with ChatServer(lambda request: recording.reply(request, generate), options.port) as server:
        print(f"Serving at {server.url}. A model is loaded by its first request.", flush=True)
        server.serve_forever()

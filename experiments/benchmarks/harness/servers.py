"""Chat servers on loopback: one for any scripted model, and one that records and replays the local models."""

import json
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import urllib3

from experiments.benchmarks.harness.commands import PATIENT_RUN
from experiments.benchmarks.harness.files import BenchmarkError
from experiments.benchmarks.harness.recordings import Recording
from promptvet_metrics.records import digest

RETRY_SECONDS = 10
SHUTDOWN_POLL_SECONDS = 0.05


def completion(message, tokens=(0, 0), cut=False):
    """Returns the body of a chat completion. `message` has `content` or `tool_calls`, and `tokens` are in and out."""
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": "length" if cut else "stop"}
    usage = {"prompt_tokens": tokens[0], "completion_tokens": tokens[1], "total_tokens": sum(tokens)}
    return {"id": "1", "choices": [choice], "usage": usage}


class JsonServer(ThreadingHTTPServer):
    """Answers each POST with `answer(body)`, in the background, for as long as its `with` block lasts.

    If `answer` raises LookupError, the reply is an error that ends promptvet's run.
    """

    request_queue_size = 1024

    def __init__(self, answer, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.answer = answer
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[SHUTDOWN_POLL_SECONDS], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, body = 200, self.server.answer(request)
        except LookupError as error:
            # With most other statuses the run would go on, and score the case as wrong.
            status, body = 403, {"error": {"message": str(error)}}
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


class RecordingProxy(JsonServer):
    """One run's way to the local models. It answers from the task's recording, or else asks `serve` and records.

    `exchanges` has each distinct request with its reply, by key. `concurrency` is the experiment's setting that suits.
    """

    concurrency = PATIENT_RUN["concurrency"]

    def __init__(self, options, task):
        super().__init__(self._answer)
        self.exchanges = {}
        self._failures = []
        self._recording = Recording(options.recorded, task)
        self._replay = options.replay
        self._model_server_url = f"http://127.0.0.1:{options.port}"
        self._announcing = threading.Lock()

    def model(self, name):
        """Returns an experiment's settings for a model that is asked through this proxy."""
        return {"name": f"hosted_vllm/{name.removeprefix('local/')}", "base_url": self.url}

    def check_answered(self):
        """Raises BenchmarkError if any request got no reply."""
        if self._failures:
            raise BenchmarkError(self._failures[0])

    def _answer(self, body):
        request = _canonical_request(body)
        key = digest(request, 20)
        try:
            reply = self._recording.replies.get(key) or self._record(key, request)
        except LookupError as error:
            self._failures.append(str(error))
            raise
        self.exchanges[key] = request, reply
        return completion({"content": reply["text"]}, reply["tokens"], reply["cut"]) | {"model": request["model"]}

    def _record(self, key, request):
        self._recording.refresh()
        if key in self._recording.replies:
            return self._recording.replies[key]
        if self._replay:
            raise LookupError(f"{self._recording.path}: no recorded reply to request {key}")
        reply = self._ask_model(request)
        if "error" in reply:
            raise LookupError(reply["error"]["message"])
        return self._recording.add(key, reply)

    def _ask_model(self, request):
        """Waits for a server that is down, and says so once."""
        while True:
            try:
                with urllib3.PoolManager() as pool:
                    return pool.request("POST", self._model_server_url, json=request, retries=False).json()
            except urllib3.exceptions.HTTPError:
                if self._announcing.acquire(blocking=False):
                    print(f"Waiting for `serve` at {self._model_server_url}", file=sys.stderr, flush=True)
                time.sleep(RETRY_SECONDS)


def _canonical_request(body):
    """Returns what decides the reply, in one spelling for every client. Its hash is the recording's key."""
    return {
        "model": body["model"],
        "messages": [{"role": message["role"], "content": message["content"]} for message in body["messages"]],
        "max_tokens": body.get("max_tokens") or body.get("max_completion_tokens"),
        "temperature": float(body.get("temperature") or 0),
        "stop": body.get("stop") or [],
    }

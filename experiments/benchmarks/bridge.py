"""One run's way to its models: it counts the distinct requests, and gives a release with no `command` its proposer."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import urllib3
from ask_by_file import Exchange
from model_server import ChatServer, Recording, Reply, key_of

from promptvet.models.command import as_plain_text

PROPOSER = "frontier"
RETRY_SECONDS = 10


class Bridge:
    """`asked` has each distinct request, and its reply. `faults` say why any got none."""

    def __init__(self, exchange: Exchange, recording: Recording, port: int) -> None:
        self.asked: dict[str, tuple[dict, Reply]] = {}
        self.faults: list[str] = []
        self._exchange = exchange
        self._recording = recording
        self._url = f"http://127.0.0.1:{port}/v1/chat/completions"
        self._saying = threading.Lock()

    @contextmanager
    def serving(self) -> Iterator[str]:
        with ChatServer(self._answer) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield server.url
            finally:
                server.shutdown()

    def _answer(self, request: dict) -> Reply:
        try:
            if request["model"] == PROPOSER:
                return {"text": self._exchange.ask(as_plain_text(request["messages"])), "tokens": [0, 0], "cut": False}
            reply = self._recording.replies.get(key := key_of(request)) or self._from_the_server(request)
        except LookupError as error:
            self.faults.append(str(error))
            raise
        self.asked[key] = request, reply
        return reply

    def _from_the_server(self, request: dict) -> Reply:
        """Waits for a server that is down."""
        if self._exchange.replay:
            raise LookupError(f"{request['model']} has no recorded reply to request {key_of(request)}")
        while True:
            try:
                with urllib3.PoolManager() as pool:
                    body = pool.request("POST", self._url, json=request, retries=False).json()
            except urllib3.exceptions.HTTPError:
                if self._saying.acquire(blocking=False):
                    print(f"Waiting for model_server.py at {self._url}", file=sys.stderr, flush=True)
                time.sleep(RETRY_SECONDS)
            else:
                if "error" in body:
                    raise LookupError(body["error"]["message"])
                return body["reply"]

"""How busy `eval` and `optimize` keep a scripted server on loopback. The cache, the journal and MLflow are on."""

import asyncio
import json
import os
import threading
import time
import zlib
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from experiments.benchmarks.harness.commands import run_command
from experiments.benchmarks.harness.files import BenchmarkError, print_table, write_jsonl
from experiments.benchmarks.harness.servers import completion

CONCURRENCY = 64
REPLY_SECONDS = 0.2
# For each command: its cases, the share of them that is held out, and its budget in calls.
WORKLOADS = {"eval": (3200, 0, 100_000), "optimize": (1000, 0.3, 4000)}
# For each route: the provider's prefix, or None for a `base_url`, the parameters, and the reply's spelling.
ROUTES = {
    "base_url": (None, {}, lambda text: completion({"content": text}, tokens=(9, 1))),
    "anthropic": (
        "anthropic",
        {},
        lambda text: {
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
            "usage": {"input_tokens": 9, "output_tokens": 1},
        },
    ),
    "gemini": (
        "gemini",
        {},
        lambda text: {
            "candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 1},
        },
    ),
    "responses": (
        "openai",
        {"max_output_tokens": 99},
        lambda text: {
            "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
            "status": "completed",
            "usage": {"input_tokens": 9, "output_tokens": 1},
        },
    ),
    "bedrock": (
        "bedrock",
        {},
        lambda text: {
            "output": {"message": {"role": "assistant", "content": [{"text": text}]}},
            "stopReason": "end_turn",
            "usage": {"inputTokens": 9, "outputTokens": 1, "totalTokens": 10},
        },
    ),
}
MADE_UP_SIGN_IN = {
    "AWS_REGION": "us-east-1",
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--commands", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))


def run(options):
    """Prints each command's throughput, from its first request to its last reply."""
    jobs = [(command, route) for route in options.routes for command in options.commands]
    rows = (_row(command, route) for command, route in jobs if command == "eval" or route == "base_url")
    print_table(["Command", "Route", "Calls a second", "Connections busy"], rows)


def _row(command, route):
    prefix, _, spell = ROUTES[route]
    server = SlowServer(spell)
    # MLflow's process may still be writing when the command ends.
    with server.serving() as url, TemporaryDirectory(ignore_cleanup_errors=True) as name:
        if prefix:
            address = {f"{prefix.upper()}_API_BASE": url, f"{prefix.upper()}_API_KEY": "made-up"}
            os.environ.update(MADE_UP_SIGN_IN | address)
        write_experiment(Path(name), url, *WORKLOADS[command], route)
        result = run_command(Path(name), command).result
    if command == "optimize" and not result["gain"]:
        raise BenchmarkError("`optimize` found no finalist, so it did not reach the held-out cases.")
    starts, ends = zip(*server.spans, strict=True)
    calls_per_second = len(server.spans) / (max(ends) - min(starts))
    return [
        f"`{command}`",
        f"`{route}`",
        f"{calls_per_second:.0f}",
        f"{calls_per_second * REPLY_SECONDS / CONCURRENCY:.0%}",
    ]


def write_experiment(folder, url, cases, holdout, calls, route="base_url"):
    """Writes an experiment for a `SlowServer`. `holdout` is a share of the `cases`, and `calls` is the budget."""
    prefix, params, _ = ROUTES[route]
    models = {name: {"name": name, "base_url": url} for name in ("task", "writer")}
    if prefix:
        models["task"] = {"name": f"{prefix}/task"}
    settings = {
        "prompt": "prompt.md",
        "model": "task",
        "proposer": "writer",
        "models": models,
        "params": params,
        "cases": {"path": "cases.jsonl", "holdout": holdout},
        "metrics": {"right": {"type": "equals"}},
        "run": {"concurrency": CONCURRENCY},
        "budget": {"calls": calls},
    }
    (folder / "experiment.yaml").write_text(yaml.safe_dump(settings))
    (folder / "prompt.md").write_text("Answer yes or no.")
    rows = [{"input": f"Is case {number} fine?", "expected": "yes"} for number in range(cases)]
    write_jsonl(folder / "cases.jsonl", rows)


class SlowServer:
    """A chat server that answers after a delay. `spans` has the start and the end of each call.

    It has one thread and parses little, so that it takes next to no CPU from the command that is measured.
    """

    def __init__(self, spell=ROUTES["base_url"][2], answer=None, delay=REPLY_SECONDS):
        self._spell = spell
        self._answer = answer or _answer
        self._delay = delay
        self.spans = []

    @contextmanager
    def serving(self, port=0):
        """Serves in the background, and yields the address."""
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve_connection, "127.0.0.1", port, backlog=512))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        finally:
            loop.call_soon_threadsafe(server.close)

    async def _serve_connection(self, reader, writer):
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0])
                request = json.loads(await reader.readexactly(length))
                started = time.monotonic()
                await asyncio.sleep(self._delay)
                self.spans.append((started, time.monotonic()))
                body = json.dumps(self._spell(self._answer(request))).encode()
                headers = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                writer.write(headers.encode() + body)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


def _answer(request):
    """Is right on a share of the cases that depends on the prompt, so that a search has something to race."""
    if not isinstance(request.get("messages", [{}])[-1].get("content"), str):
        return "yes"
    *prompt, question = (message["content"] for message in request["messages"])
    if request["model"] == "writer":
        return f"Mind detail {zlib.crc32(question.encode())}."
    skill = zlib.crc32(str(prompt).encode()) % 100
    luck = zlib.crc32(f"{prompt}{question}".encode()) % 100
    label = "yes" if luck < 30 + skill / 2 else "no"
    return f"<answer>{label}</answer>" if "<answer>" in prompt[0] else label

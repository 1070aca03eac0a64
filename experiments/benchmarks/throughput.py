"""How busy `eval` and `optimize` keep a scripted server on loopback. The cache, the journal and MLflow are on."""

import asyncio
import json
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


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--commands", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))


def run(options):
    """Prints each command's throughput, from its first request to its last reply."""
    print_table(["Command", "Calls a second", "Connections busy"], map(_row, options.commands))


def _row(command):
    server = SlowServer()
    # MLflow's process may still be writing when the command ends.
    with server.serving() as url, TemporaryDirectory(ignore_cleanup_errors=True) as name:
        write_experiment(Path(name), url, *WORKLOADS[command])
        result = run_command(Path(name), command).result
    if command == "optimize" and not result["gain"]:
        raise BenchmarkError("`optimize` found no finalist, so it did not reach the held-out cases.")
    starts, ends = zip(*server.spans, strict=True)
    calls_per_second = len(server.spans) / (max(ends) - min(starts))
    return [f"`{command}`", f"{calls_per_second:.0f}", f"{calls_per_second * REPLY_SECONDS / CONCURRENCY:.0%}"]


def write_experiment(folder, url, cases, holdout, calls):
    """Writes an experiment for a `SlowServer`. `holdout` is a share of the `cases`, and `calls` is the budget."""
    settings = {
        "prompt": "prompt.md",
        "model": "task",
        "proposer": "writer",
        "models": {name: {"name": name, "base_url": url} for name in ("task", "writer")},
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

    def __init__(self):
        self.spans = []

    @contextmanager
    def serving(self):
        """Serves in the background, and yields the address."""
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve_connection, "127.0.0.1", 0, backlog=512))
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
                await asyncio.sleep(REPLY_SECONDS)
                self.spans.append((started, time.monotonic()))
                body = json.dumps(completion({"content": _answer(request)}, tokens=(9, 1))).encode()
                headers = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
                writer.write(headers.encode() + body)
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


def _answer(request):
    """Is right on a share of the cases that depends on the prompt, so that a search has something to race."""
    *prompt, question = (message["content"] for message in request["messages"])
    if request["model"] == "writer":
        return f"Mind detail {zlib.crc32(question.encode())}."
    skill = zlib.crc32(str(prompt).encode()) % 100
    luck = zlib.crc32(f"{prompt}{question}".encode()) % 100
    label = "yes" if luck < 30 + skill / 2 else "no"
    return f"<answer>{label}</answer>" if "<answer>" in prompt[0] else label

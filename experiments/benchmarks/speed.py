"""promptvet's own overhead, beside dspy.Evaluate's, against one scripted server on loopback. It needs no model."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import urllib3
import yaml
from common import HERE, write_jsonl

CONCURRENCY = 64
DELAY_MS = 200
SMALL, LARGE = 10_000, 100_000
FEW, MANY = 200, 2_200
DSPY = """
import sys, dspy
url, cases, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
dspy.configure(lm=dspy.LM("openai/task-0", model_type="chat", engine="lm15", api_base=url, api_key="x", cache=False))
examples = [dspy.Example(text=f"Is case {n} fine?", answer="yes").with_inputs("text") for n in range(cases)]
evaluate = dspy.Evaluate(devset=examples, metric=lambda a, b: a.answer == b.answer, num_threads=threads)
assert evaluate(dspy.Predict("text -> answer")).score > 0
"""


@dataclass(frozen=True)
class Took:
    """`cpu` and `megabytes` leave out MLflow's process, which finishes in the background."""

    seconds: float
    cpu: float
    megabytes: float


def timed(*arguments: object, folder: Path = HERE) -> Took:
    started, command = time.monotonic(), [sys.executable, *map(str, arguments)]
    environment = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "PROMPTVET_HOME": ".promptvet"}
    process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    error = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) and ("optimize" not in command or b"Confirming" not in error):
        sys.exit(error.decode())
    return Took(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def promptvet(url: str, command: str, cases: int, delay_ms: int = 0) -> Took:
    """With an empty journal, the cache and MLflow on, and every case of an `eval` in train."""
    settings = {
        "prompt": "prompt.md",
        "model": "task",
        "proposer": "writer",
        "models": {each: {"name": f"{each}-{delay_ms}", "base_url": url} for each in ("task", "writer")},
        "cases": {"path": "cases.jsonl", "holdout": 0 if command == "eval" else 0.3},
        "metrics": {"right": {"type": "equals"}},
        "run": {"concurrency": CONCURRENCY},
        "budget": {"calls": LARGE if command == "eval" else 4000},
    }
    # MLflow's process may still be writing when the command ends.
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "prompt.md").write_text("Answer yes or no.")
        (folder / "experiment.yaml").write_text(yaml.safe_dump(settings))
        write_jsonl(folder / "cases.jsonl", [{"input": f"Is case {n} fine?", "expected": "yes"} for n in range(cases)])
        return timed("-m", "promptvet", command, "experiment.yaml", "--json", folder=folder)


def busy(url: str, command: str, cases: int) -> tuple[float, float]:
    """Calls a second, and the share of the connections in use, from the first request to the last reply."""
    urllib3.request("GET", url)
    promptvet(url, command, cases, DELAY_MS)
    spans = urllib3.request("GET", url).json()
    seconds = max(end for _, end in spans) - min(start for start, _ in spans)
    return len(spans) / seconds, len(spans) * DELAY_MS / 1000 / seconds / CONCURRENCY


def evaluating(url: str) -> str:
    return "eval: {:.0f} cases a second, {:.0%} of the ideal".format(*busy(url, "eval", 3200))


def optimizing(url: str) -> str:
    return "optimize: {:.0f} calls a second, connections {:.0%} busy".format(*busy(url, "optimize", 1000))


def scale(url: str) -> str:
    """CPU is the difference between two sizes, which leaves out start-up."""
    small, large = (promptvet(url, "eval", cases) for cases in (SMALL, LARGE))
    urllib3.request("GET", url)
    few, many = (timed("-c", DSPY, url, cases, CONCURRENCY) for cases in (FEW, MANY))
    assert len(urllib3.request("GET", url).json()) == FEW + MANY, "each case must take one request"
    ours, theirs = 1000 * (large.cpu - small.cpu) / (LARGE - SMALL), 1000 * (many.cpu - few.cpu) / (MANY - FEW)
    return (
        f"CPU a case: {ours:.2f} ms, and {theirs:.2f} ms for dspy.Evaluate: {ours / theirs:.2f} times\n"
        f"{LARGE:,} cases: {large.seconds:.0f} s, {large.seconds / small.seconds:.1f} times as long as {SMALL:,}, "
        f"in {large.megabytes:.0f} MB"
    )


def start_up(url: str) -> str:
    commands = ["-m", "promptvet", "--help"], ["-c", "import typer"]
    ours, typer = (min(timed(*each).seconds for _ in range(5)) for each in commands)
    return f"--help: {ours:.2f} s, {ours / typer:.1f} times `import typer`"


PARTS = {each.__name__: each for each in (evaluating, optimizing, scale, start_up)}

if __name__ == "__main__":
    with subprocess.Popen([sys.executable, HERE / "speed_server.py"], stdout=subprocess.PIPE) as server:
        try:
            address = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            for part in sys.argv[1:] or PARTS:
                print(PARTS[part](address), flush=True)
        finally:
            server.kill()

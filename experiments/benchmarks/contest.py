"""One run of the comparison: a search, and then its winner on the test cases.

A run always starts afresh. Every reply is recorded, so one that was killed is soon back where it stopped.
"""

import json
import os
import subprocess
import sys
from argparse import Namespace
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from tempfile import mkdtemp

import yaml
from ask_by_file import Exchange
from bridge import PROPOSER, Bridge
from common import HERE
from model_server import Recording
from tasks import Split, draw, settings_of, write_experiment

from promptvet.config.prompts import text_of

RELEASED = "released"
METHODS = ("native", "gepa", "miprov2", "random-examples", RELEASED)
# For a small model that is its own proposer. It answers cases at temperature 0.
PROPOSING = {"temperature": 0.7, "max_tokens": 400}
# A `command` reports no tokens, so its texts are counted with this model's tokenizer.
TOKENIZER = "HuggingFaceTB/SmolLM3-3B"
PATIENCE_SECONDS = 1_000_000
THIS_CHECKOUT = HERE.parents[1]
# No store has this address, which spares the CPU that MLflow would take from the models.
RUNNING = {"run": {"concurrency": 32, "timeout_s": PATIENCE_SECONDS}, "tracking": {"uri": "nowhere://"}}


class Unfinished(Exception):
    pass


@dataclass(frozen=True)
class Run:
    """A `label` names one of the ablations."""

    task: str
    method: str
    seed: int
    budget: int
    label: str = ""

    def __str__(self) -> str:
        return "-".join(str(each) for each in asdict(self).values() if each != "")


def perform(run: Run, options: Namespace, cases: Split | None = None, small_proposer: bool = False) -> dict:
    """The run's row, by default on the task's own cases. Raises Unfinished if any request went unanswered."""
    (options.work / "runs").mkdir(parents=True, exist_ok=True)
    folder = Path(mkdtemp(prefix=f"{run}-", dir=options.work / "runs"))
    # Runs that differ only in their budget or label share the reply to an equal request.
    places = options.work / "requests", options.recorded / "proposer", folder / "proposer"
    exchange = Exchange(run.task, f"{run.method}-{run.seed}", *places, options.replay)
    bridge = Bridge(exchange, Recording(options.recorded), options.port)
    cases = cases or draw(run.task, options.data, run.seed)
    checkout = options.checkout if run.method == RELEASED else THIS_CHECKOUT
    with bridge.serving() as url:
        settings = _settings(run, url, exchange, len(cases[1]), small_proposer)
        try:
            write_experiment(run.task, folder / "search", cases, **settings)
            result = run_promptvet(checkout, folder / "search", "optimize", ablation=run.label)
        finally:
            _check_answered(exchange, bridge)
        searched, bridge.asked = bridge.asked, {}
        first, winner = ((result[side] or result["baseline"])["prompts"]["main"] for side in ("baseline", "winner"))
        scores = {}
        for name, prompt in {"first": first, "winner": winner}.items():
            write_experiment(run.task, folder / name, cases, **settings | {"search": {}, "budget": {}})
            (folder / name / "prompt.yaml").write_text(yaml.safe_dump(prompt), encoding="utf-8")
            tested = run_promptvet(THIS_CHECKOUT, folder / name, "eval", "--split", "holdout")
            scores[name] = {case["id"]: round(case["score"] or 0, 4) for case in tested["cases"]}
        _check_answered(exchange, bridge)
    # The confirmation's requests are those that scoring the test cases made again.
    local = [searched[key] for key in searched.keys() - bridge.asked.keys()]
    by_file = [[count_tokens(each["request"]), count_tokens(each["reply"])] for each in exchange.asked().values()]
    proposals = by_file + [reply["tokens"] for request, reply in local if request["temperature"]]
    return asdict(run) | {
        "score": fmean(scores["winner"].values()),
        "first_score": fmean(scores["first"].values()),
        "verdict": result["verdict"],
        "calls": len(local) + len(by_file),
        "proposer_calls": len(proposals),
        "proposer_tokens_in": sum(each[0] for each in proposals),
        "proposer_tokens_out": sum(each[1] for each in proposals),
        "winner_chars": len(text_of(winner)),
        # Examples are left out, as they are the data set's own text.
        "instruction": winner[0]["content"],
        "examples": sum(each["role"] == "assistant" for each in winner),
        "scores": scores["winner"],
    }


def count_tokens(text: str) -> int:
    return len(_tokenizer().encode(text).ids)


@cache
def _tokenizer():
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(TOKENIZER)


def served(name: str, url: str) -> dict:
    return {"name": f"hosted_vllm/{name.removeprefix('local/')}", "base_url": url}


def _settings(run: Run, url: str, exchange: Exchange, test_cases: int, small_proposer: bool) -> dict:
    model = served(settings_of(run.task)["model"], url)
    if small_proposer:
        proposer = model | {"params": PROPOSING}
    elif run.method == RELEASED:
        proposer = served(PROPOSER, url)
    else:
        proposer = {"name": PROPOSER, "command": exchange.command()}
    search = settings_of(run.task).get("search", {}) | {"seed": run.seed}
    if run.method != RELEASED:
        search |= {"strategy": run.method} | ({"proposer_tokens": 2000} if small_proposer else {})
    if run.label:
        # The ablations are of how instructions are written, and examples would make up for a poor one.
        search |= {"examples": 0}
    return {
        "models": {"task": model, "proposer": proposer},
        "model": "task",
        "proposer": "proposer",
        "search": search,
        # The confirmation scores the first prompt and the winner on the test cases, which is not counted.
        "budget": {"calls": run.budget + 2 * test_cases},
        **RUNNING,
    }


def run_promptvet(checkout: Path, folder: Path, command: str, *arguments: str, ablation: str = "") -> dict:
    program = [HERE / "ablations.py", ablation] if ablation else ["-m", "promptvet"]
    sources = os.pathsep.join(str(checkout / each) for each in ("optimizer", "metrics"))
    with (folder / "log.txt").open("w") as log:
        done = subprocess.run(
            [sys.executable, *program, *command.split(), "experiment.yaml", "--json", *arguments],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=log,
            env=os.environ | {"PROMPTVET_HOME": ".promptvet", "PYTHONPATH": sources},
        )
    if done.returncode not in (0, 1) or not done.stdout:
        raise Unfinished(f"`{command}` exited with code {done.returncode}. See {log.name}")
    (folder / "result.json").write_bytes(done.stdout)
    return json.loads(done.stdout)


def _check_answered(exchange: Exchange, bridge: Bridge) -> None:
    """A search goes on without a proposer that fails, and its score would then say nothing of the method."""
    missing = [
        f"{exchange.replies / name}: no such reply" for name, each in exchange.asked().items() if not each["reply"]
    ]
    if faults := missing + bridge.faults:
        raise Unfinished(faults[0])

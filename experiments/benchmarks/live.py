"""Each method on each task and seed: its test score at a quarter, a half and all of the calls."""

import json
import os
import re
import sys
import threading
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from itertools import product
from multiprocessing.pool import ThreadPool
from pathlib import Path
from statistics import fmean

import yaml
from arena import open_arena
from common import read_jsonl
from control import control
from tasks import draw, write_experiment

import promptvet
from promptvet.journal.store import open_journal
from promptvet.prompts.content import text_of

METHODS = ("promptvet", "gepa", "mipro", "control")
SHARES = (4, 2, 1)
OUTPUTS_KEPT = 4


def run(options: Namespace) -> list[dict]:
    """Finished runs are read from `live.jsonl`, and an unfinished one goes on from the cached replies."""
    os.environ["PROMPTVET_HOME"] = str(options.work / ".promptvet")
    models, saved = yaml.safe_load(options.models.read_text(encoding="utf-8")), options.work / "live.jsonl"
    setting = {"models": [models[each]["name"] for each in ("task", "proposer")], "budget": options.calls}
    done, saving = read_jsonl(saved) if saved.exists() else [], threading.Lock()

    def row(method: str, seed: int, task: str) -> dict:
        key = {"task": task, "method": method, "seed": seed, **setting}
        key |= {"adapter": options.adapter} if method in ("gepa", "mipro") else {}
        if found := [each for each in done if key.items() <= each.items()]:
            return found[0]
        new = key | {"points": _points(options, task, method, seed, models)}
        with saving, saved.open("a", encoding="utf-8") as file:
            print(json.dumps(new, ensure_ascii=False), file=file)
            print(f"{task}, seed {seed}: {method} is done", file=sys.__stderr__, flush=True)
        return new

    # The peers print a great deal. One method's runs have a folder each, so they can go at once.
    with ThreadPool(options.jobs) as threads, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        runs = list(product(options.seeds, options.tasks))
        return [each for method in options.methods for each in threads.starmap(partial(row, method), runs, 1)]


def _points(options: Namespace, task: str, method: str, seed: int, models: dict) -> list[dict]:
    cases, budgets = draw(task, options.data, seed), [options.calls // share for share in SHARES]

    def experiment(calls: int) -> Path:
        # The peers confirm nothing, so the two runs over the test set are outside promptvet's calls too.
        budget = {"calls": calls + 2 * len(cases[1])}
        settings = {"models": models, "model": "task", "proposer": "proposer", "search": {"seed": seed}}
        # No store has this address, which spares the CPU that MLflow would take from the models.
        settings["tracking"] = {"uri": "nowhere://"}
        return write_experiment(task, options.work / f"live-{task}-{seed}", cases, budget=budget, **settings)

    if method == "promptvet":
        return [{"budget": calls} | _optimize(experiment(calls)) for calls in budgets]
    with open_arena(experiment(options.calls)) as arena:
        if method == "control":
            history = control(arena, options.calls, seed)
        else:
            from peers import Peer

            history = getattr(Peer(arena, options.adapter, options.calls, seed), method)()
        spent, test, points = arena.calls, arena.setup.cases.holdout, []
        for calls in budgets:
            best = [history[0], *(each for each in history if each.calls <= calls)][-1]
            score, outputs = arena.run(best.program, test)
            found = _findings(best.instruction, best.examples, [case.expected for case in test], outputs)
            points.append({"budget": calls, "calls": min(calls, spent), "score": score} | found)
        return points


class _Counter(promptvet.Watcher):
    calls = 0

    def progress(self, phase: str, done: int, total: int, spent) -> None:
        if phase != "confirm":
            self.calls = spent.calls + spent.cached


def _optimize(experiment: Path) -> dict:
    counter = _Counter()
    result = promptvet.optimize(experiment, watcher=counter)
    if result.winner:
        with open_journal() as journal:
            prompt, cases = result.winner.prompts["main"], journal.run(result.run).findings.holdout["winner"]
    else:
        prompt, cases = result.baseline.prompts["main"], promptvet.evaluate(experiment, split="holdout").cases
    found = _findings(text_of(prompt[:1]), len(prompt) // 2, [c.expected for c in cases], [c.output for c in cases])
    return {"calls": counter.calls, "score": fmean(case.score or 0 for case in cases)} | found


def _findings(instruction: str, examples: int, expected: Sequence, outputs: Sequence[str | None]) -> dict:
    """`lenient` takes the first label that an output names in any spelling, so that form costs nothing."""
    lenient = None
    if all(isinstance(each, str) for each in expected):
        labels = re.compile("|".join(sorted(map(_letters, set(expected)))))
        named = [labels.findall(_letters(each or ""))[:1] for each in outputs]
        lenient = fmean(found == [_letters(label)] for found, label in zip(named, expected, strict=True))
    sample = outputs[:: len(outputs) // OUTPUTS_KEPT][:OUTPUTS_KEPT]
    return {"lenient": lenient, "instruction": instruction, "examples": examples, "outputs": sample}


def _letters(text: str) -> str:
    return re.sub("[^a-z]", "", text.lower())

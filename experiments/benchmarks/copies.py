"""What copies of the repository cost, in one of 20,000 files with a large ignored folder.

It times each candidate's copy against `git worktree add`, and `eval` with a copy against `eval` in the work tree.
"""

import random
import subprocess
import time
from contextlib import chdir, closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import Mock

import yaml

from experiments.benchmarks.harness.commands import run_command
from experiments.benchmarks.harness.files import BenchmarkError, print_table, write_jsonl
from promptvet.evaluation.agents.copies import Copies, Scratch
from promptvet.runs.preflight.loading import open_experiment

FILES = 20_000
IGNORED_FILES = 50_000
CANDIDATES = 12
ROUNDS = 3
CONCURRENCY = 8
AGENT = """\
import time

PROMPT = "Answer yes or no."


def respond(request):
    time.sleep(0.2)
    return "yes"
"""


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--cases", type=int, nargs="+", default=[200, 1600], help="the sizes of `eval` to time")


def run(options):
    """Prints the time of each kind of copy, and then the throughput of `eval`."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name, "repository")
        _write_repository(folder)
        worktrees, candidates = [], []
        for number in range(ROUNDS):
            worktrees.append(_seconds(_git, folder, "worktree", "add", "--detach", Path(name, f"worktree{number}")))
            candidates.append(_time_candidates(folder))
        times = [median(rounds) for rounds in zip(*candidates, strict=True)]
        rows = {
            "`git worktree add`": median(worktrees),
            "The first candidate, with reading the repository": times[0],
            "The slowest later one": max(times[1:]),
            "The median later one": median(times[1:]),
        }
        print_table(
            ["Copy", "Seconds", "Ratio"],
            [[label, f"{seconds:.2f}", f"{seconds / median(worktrees):.2f}"] for label, seconds in rows.items()],
        )
        print()
        header = ["Cases", "Seconds in the work tree", "Seconds with a copy", "Throughput kept"]
        print_table(header, [_time_eval(folder, cases) for cases in options.cases])


def _write_repository(folder):
    generator = random.Random(0)
    for top, count in (("source", FILES), ("data", IGNORED_FILES)):
        for number in range(count):
            file = folder / top / f"package{number // 500}" / f"module{number // 20}" / f"file{number}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("".join(f"x{line} = {generator.random()}\n" for line in range(generator.randint(10, 200))))
    (folder / ".gitignore").write_text("data/\n__pycache__/\nlog.txt\n")
    (folder / "agent.py").write_text(AGENT)
    _write_experiment(folder, cases=10, worktree=True)
    for words in (["init"], ["add", "--all"], ["commit", "--message=Start"], ["gc"]):
        _git(folder, *words)


def _write_experiment(folder, cases, worktree):
    settings = {
        "prompt": "agent.py::PROMPT",
        "agent": {"python": "agent.py:respond", "worktree": worktree},
        "cases": {"path": "cases.jsonl", "holdout": 0},
        "metrics": {"right": {"type": "equals"}},
        "run": {"concurrency": CONCURRENCY},
    }
    (folder / "experiment.yaml").write_text(yaml.safe_dump(settings))
    write_jsonl(folder / "cases.jsonl", [{"input": f"Is case {n} fine?", "expected": "yes"} for n in range(cases)])


def _time_candidates(folder):
    """Returns the seconds until each candidate's copy is ready. Starting the agent in it is not counted."""
    with chdir(folder), closing(Scratch()) as scratch:
        started = time.perf_counter()
        experiment = open_experiment("experiment.yaml", searching=False)
        copies = Copies(experiment.code, experiment.hidden, scratch, lambda code, checkout: Mock())
        copies.transport(experiment.baseline)
        first = time.perf_counter() - started
        later = [replace(experiment.baseline, prompts={"main": f"Mind detail {n}."}) for n in range(1, CANDIDATES)]
        return [first, *(_seconds(copies.transport, candidate) for candidate in later)]


def _time_eval(folder, cases):
    """Times the whole command, so the copy's making and removal both count."""
    seconds = {False: [], True: []}
    for worktree in [False, True] * ROUNDS:
        _write_experiment(folder, cases, worktree)
        started = time.perf_counter()
        if not run_command(folder, "eval").result["passed"]:
            raise BenchmarkError("`eval` had errors.")
        seconds[worktree].append(time.perf_counter() - started)
    in_place, copied = median(seconds[False]), median(seconds[True])
    return [cases, f"{in_place:.1f}", f"{copied:.1f}", f"{in_place / copied:.0%}"]


def _seconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - started


def _git(folder, *words):
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@localhost", "-c", "gc.auto=0"]
    subprocess.run([*git, *map(str, words)], cwd=folder, check=True, capture_output=True)

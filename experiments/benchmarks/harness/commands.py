"""Runs promptvet's command line in a process of its own, on the `experiment.yaml` of a folder."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass

from experiments.benchmarks.harness.files import ROOT, BenchmarkError, print_table
from promptvet.runs.journal.records import local_uri
from promptvet.runs.tracking.launcher import QUIET_MLFLOW

# What follows `python` to start promptvet as its users do.
PROMPTVET = ("-m", "promptvet")
# A reply that comes through a file may take days.
PATIENT_RUN = {"concurrency": 32, "timeout_s": 1_000_000}


@dataclass(frozen=True)
class Finished:
    """A command's JSON result, and the user and system CPU time of its process."""

    result: dict
    cpu_seconds: float


@dataclass(frozen=True)
class Usage:
    """The user and system CPU time of a process and the children that it waited for, and the largest one's memory."""

    cpu_seconds: float
    peak_megabytes: float


def promptvet_without_mlflow():
    """Returns what follows `python` to start promptvet without MLflow."""
    return "-m", "experiments.benchmarks.harness.patches"


def environment():
    """Returns the variables for a command: its journal is in its own folder, and it can import the benchmarks."""
    paths = [*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)]
    return os.environ | {"PROMPTVET_HOME": ".promptvet", "PYTHONPATH": os.pathsep.join(paths)}


def run_command(folder, command, *arguments, program=PROMPTVET):
    """Runs a command, with its progress in the folder's `log.txt`. Raises BenchmarkError if it gives no result."""
    words = [sys.executable, *program, *command.split(), "experiment.yaml", "--json", *map(str, arguments)]
    with (
        (folder / "log.txt").open("w") as log,
        subprocess.Popen(words, cwd=folder, env=environment(), stdout=subprocess.PIPE, stderr=log) as process,
    ):
        output = process.stdout.read()
        usage = wait_for(process)
    # Exit code 1 is a verdict other than `confirmed`, or a gate that failed.
    if process.returncode not in (0, 1) or not output:
        last_lines = (folder / "log.txt").read_text(encoding="utf-8").splitlines()[-5:]
        raise BenchmarkError("\n".join([f"{folder}: `{command}` exited with code {process.returncode}.", *last_lines]))
    return Finished(json.loads(output), usage.cpu_seconds)


def copy_to_mlflow(folder, run_id):
    """Runs the process that a command would have started to copy its run to MLflow, and returns its `Usage`."""
    home = folder.resolve() / ".promptvet"
    words = [sys.executable, "-m", "promptvet.runs.tracking.mirror", home]
    variables = QUIET_MLFLOW | environment() | {"MLFLOW_TRACKING_URI": local_uri(home)}
    with (
        (folder / "log.txt").open("w") as log,
        subprocess.Popen(words, env=variables, stdin=subprocess.PIPE, stdout=log, stderr=log) as process,
    ):
        process.stdin.write(run_id.encode())
        process.stdin.close()
        usage = wait_for(process)
    if process.returncode:
        raise BenchmarkError(f"The copy to MLflow failed. See {folder / 'log.txt'}")
    return usage


def wait_for(process):
    """Waits for a process to end, and returns its `Usage`."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    units_per_megabyte = 2**20 if sys.platform == "darwin" else 2**10
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / units_per_megabyte)


def run_once(folder, step, command, *arguments):
    """Returns a command's result, with its `wall_seconds`. A `step` that has finished is not run again."""
    saved = folder / f"{step}.json"
    if not saved.exists():
        print(f"Running `{command}`. Its progress is in {folder / 'log.txt'}", file=sys.stderr, flush=True)
        started = time.monotonic()
        result = run_command(folder, command, *arguments).result
        wall_seconds = None if "--resume" in arguments else time.monotonic() - started
        saved.write_text(json.dumps(result | {"wall_seconds": wall_seconds}), encoding="utf-8")
    return json.loads(saved.read_bytes())


def optimize_or_resume(folder, seed):
    """Returns the result of `optimize` with an empty cache, or of the run that the folder already holds."""
    resume = ["--resume"] if (folder / ".promptvet").exists() else []
    return run_once(folder, "result", "optimize", "--seed", seed, *resume)


def print_gains(results):
    """Prints a row for each result of `optimize_or_resume`. They are given by seed."""
    header = ["Seed", "Verdict", "Held out, before", "Held out, after", "Gain (bounds)", "Trials", "Calls", "Time"]
    print_table(header, (_gain_row(seed, result) for seed, result in results.items()))


def _gain_row(seed, result):
    held_out = ["–", "–", "–"]
    if gain := result["gain"]:
        held_out = [f"{result[side]['holdout']['score']:.3f}" for side in ("baseline", "winner")]
        held_out.append(f"{gain['mean']:+.3f} ({gain['low']:+.3f} to {gain['high']:+.3f})")
    seconds = result["wall_seconds"]
    took = f"{seconds:.0f} s" if seconds else "resumed"
    return [seed, result["verdict"], *held_out, result["trials"], result["spent"]["calls"], took]

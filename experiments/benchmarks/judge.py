"""A small local judge against people's choices on LLMBar's Natural pairs. A second run goes on from the cache."""

import shutil
import subprocess
import sys

from experiments.benchmarks import tasks
from experiments.benchmarks.harness.commands import PROMPTVET, environment
from experiments.benchmarks.harness.files import (
    BenchmarkError,
    add_data_argument,
    add_work_option,
    read_jsonl,
    write_jsonl,
)

TASK = "llmbar-natural"
PROBED_PAIRS = 10


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_data_argument(parser)
    add_work_option(parser)


def run(options):
    """Has `calibrate` print its report. A judge that fails is a result, and no error."""
    folder = options.work / TASK
    shutil.copytree(tasks.FOLDER / TASK, folder, dirs_exist_ok=True)
    write_jsonl(folder / "pairs.jsonl", read_jsonl(options.data / "llmbar" / "items-Natural.jsonl"))
    command = ["calibrate", "experiment.yaml", "--labels", "pairs.jsonl", "--probe", str(PROBED_PAIRS)]
    code = subprocess.call([sys.executable, *PROMPTVET, *command], cwd=folder, env=environment())
    if code not in (0, 1):
        raise BenchmarkError(f"{folder}: `calibrate` exited with code {code}.")

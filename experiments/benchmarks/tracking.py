"""The CPU that copying a `vet` to an existing MLflow store takes, beside the command's own."""

from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from experiments.benchmarks.harness.commands import copy_to_mlflow, promptvet_without_mlflow, run_command
from experiments.benchmarks.harness.files import print_table
from experiments.benchmarks.throughput import SlowServer, write_experiment

RUNS = 3


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--cases", nargs="+", type=int, default=[60, 300, 1000])


def run(options):
    """Prints the median CPU seconds of each process."""
    print_table(["Cases", "`vet`", "The copy", "Ratio"], map(_row, options.cases))


def _row(cases):
    with SlowServer().serving() as url, TemporaryDirectory() as name:
        write_experiment(Path(name), url, cases, 0.5, 100_000)
        # The first run makes the store.
        _, *seconds = [_vet_and_copy(Path(name), number) for number in range(RUNS + 1)]
    own, copy = map(median, zip(*seconds, strict=True))
    return [cases, f"{own:.1f} s", f"{copy:.1f} s", f"{copy / own:.1f}"]


def _vet_and_copy(folder, number):
    (folder / "new.md").write_text(f"Answer yes or no, by rule {number}.")
    vet = run_command(folder, "vet", "--prompt", "new.md", program=promptvet_without_mlflow())
    return vet.cpu_seconds, copy_to_mlflow(folder, vet.result["run"]).cpu_seconds

"""Optimises the demo's prompt on a local model, with an empty cache for each seed."""

import promptvet
from experiments.benchmarks.harness.commands import optimize_or_resume, print_gains
from experiments.benchmarks.harness.files import add_work_option


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    add_work_option(parser)


def run(options):
    """Prints the gain for each seed."""
    results = {}
    for seed in options.seeds:
        folder = options.work / f"demo-{seed}"
        if not folder.exists():
            promptvet.init(folder)
        results[seed] = optimize_or_resume(folder, seed)
    print_gains(results)

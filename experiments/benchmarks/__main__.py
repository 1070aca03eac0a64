"""The benchmarks' command line."""

import argparse
import sys
from importlib import import_module

from experiments.benchmarks.harness.files import BenchmarkError

PROGRAM = "python -m experiments.benchmarks"
# Each is the module of the same name. Only the one that is run is imported.
BENCHMARKS = {
    "demo": "the gain of a whole `optimize` on a local model",
    "false-verdicts": "how often a verdict is wrong, in simulation",
    "small-sets": "how often 50 cases confirm a noisy agent's gain, by the number of attempts",
    "persistent-user": "how often a user who keeps trying gets a false `confirmed`",
    "racing": "racing against scoring everything",
    "comparison": "the search against other strategies",
    "hosted": "the task of DSPy's GEPA tutorial, on hosted models",
    "drafts": "optimising on drafted cases against real ones",
    "customer": "three conversations with a simulated customer",
    "no-worse": "how often `--no-worse` confirms a loss, in simulation",
    "cost-goal": "how often `goal: cost` confirms a good cheaper model, in simulation",
    "model-change": "a search for a cheaper model, and a migration",
    "expected-cost": "the estimate of `validate` against what `optimize` spends",
    "throughput": "how busy `eval` and `optimize` keep a server",
    "commands": "the CPU time and peak memory of every command",
    "tracking": "the CPU that copying a run to MLflow takes",
    "copies": "what copies of a large repository cost",
    "journal": "how CPU time and the journal grow over many runs",
    "judge": "a small judge on LLMBar",
    "skill": "what the example skill adds, with a frontier model as the coding agent",
    "serve": "serves the local models that `comparison` and `drafts` ask",
}


def main(words):
    """Runs the benchmark that the first word names, and returns the exit code."""
    listing = "\n".join(f"  {name:<17}{summary}" for name, summary in BENCHMARKS.items())
    formatter = argparse.RawDescriptionHelpFormatter
    chooser = argparse.ArgumentParser(PROGRAM, epilog=f"benchmarks:\n{listing}", formatter_class=formatter)
    chooser.add_argument("name", choices=BENCHMARKS, metavar="NAME", help="`NAME --help` lists its options")
    name = chooser.parse_args(words[:1]).name

    benchmark = import_module(f"experiments.benchmarks.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(f"{PROGRAM} {name}", description=benchmark.__doc__, formatter_class=formatter)
    benchmark.add_arguments(parser)
    try:
        benchmark.run(parser.parse_args(words[1:]))
    except BenchmarkError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

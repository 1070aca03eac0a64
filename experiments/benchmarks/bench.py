"""The benchmarks that need no model: racing, false confirmations, and a replay of the comparison with other methods."""

import argparse
import sys
from pathlib import Path

import compare
import honesty
import replay
from common import HERE

from promptvet.search.strategies import STRATEGIES

PARTS = ("replay", "honesty", "comparison")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--work", type=Path, default=HERE / "work", help="where runs and plots are kept")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=["native"], help="for honesty")
    parser.add_argument("--gains", type=int, nargs="+", default=honesty.GAINS, help="for honesty, in points")
    parser.add_argument("--runs", type=int, default=honesty.RUNS, help="for honesty, at each gain")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    if "replay" in options.parts:
        print(replay.run(options.data), end="\n\n")
    for strategy in options.strategies if "honesty" in options.parts else ():
        print(strategy, honesty.run(options.work, strategy, options.gains, options.runs), "", sep="\n\n")
    if "comparison" in options.parts:
        sys.exit(compare.main([str(options.data), "--work", str(options.work), "--replay"]))

"""The task of DSPy's GEPA tutorial, on hosted models. It needs OPENAI_API_KEY, and resumes if it is run again."""

import argparse
from pathlib import Path
from random import Random

from common import HERE, optimize, print_table, read_jsonl
from tasks import Split, write_experiment

# GPT-4.1-nano before and after, with GPT-5 proposing.
PUBLISHED = 0.754, 0.870
PUBLISHED_CALLS = 1640
# The tutorial's train and validation cases together, after its shuffle. The other 68 are its test.
TRAIN = 132


def draw(data: Path) -> Split:
    cases = []
    for row in read_jsonl(data / "facility" / "cases.jsonl"):
        flags = row["answer"]["categories"]
        expected = row["answer"] | {"categories": [name for name, applies in flags.items() if applies]}
        cases.append({"id": row["id"], "input": row["text"], "expected": expected, "known_categories": list(flags)})
    Random(0).shuffle(cases)
    return cases[:TRAIN], cases[TRAIN:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("--model", default="openai/gpt-4.1-nano")
    parser.add_argument("--proposer", default="openai/gpt-5")
    parser.add_argument("--strategy", default="native")
    parser.add_argument("--calls", type=int, default=PUBLISHED_CALLS, help="for the search; the test is not counted")
    parser.add_argument("--work", type=Path, default=HERE / "work", help="where runs are kept, to be resumed")
    options = parser.parse_args()
    cases = draw(options.data)
    name = f"facility-{options.model}-{options.proposer}-{options.strategy}-{options.calls}".replace("/", "-")
    settings = {"search": {"strategy": options.strategy}, "budget": {"calls": options.calls + 2 * len(cases[1])}}
    write_experiment("facility", options.work / name, cases, model=options.model, proposer=options.proposer, **settings)
    print_table({0: optimize(options.work / name, 0)})
    print("\nDSPy's tutorial reports {:.3f} before and {:.3f} after.".format(*PUBLISHED))

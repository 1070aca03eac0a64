"""Racing against scoring everything, on the recorded scores of 100 prompts on 872 SST-2 cases."""

from random import Random
from statistics import fmean, stdev
from typing import NamedTuple

from experiments.benchmarks.harness.files import add_data_argument, print_table, read_jsonl
from experiments.benchmarks.harness.simulation import SimulatedPrompts, candidate_of, search_prompts

PROMPTS = 32
TRAIN_CASES = 200
ALL_CALLS = PROMPTS * TRAIN_CASES
BUDGETS = {"Racing": ALL_CALLS, "Racing, with a budget of a quarter": ALL_CALLS // 4}


class Sample(NamedTuple):
    """The numbers of the prompts, train cases and test cases that a seed draws."""

    seed: int
    prompts: list
    train: list
    test: list


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_data_argument(parser)
    parser.add_argument("--draws", type=int, default=500)


def run(options):
    """Prints each way's mean test score and calls."""
    matrix = [row["scores"] for row in read_jsonl(options.data / "sst2-prompt-scores" / "matrix.jsonl")]
    samples = [_sample(matrix, seed) for seed in range(options.draws)]
    print_table(["Selection", "Test score", "Difference, ± its standard error", "Calls"], _rows(matrix, samples))


def _rows(matrix, samples):
    exhaustive = [_score_everything(matrix, sample) for sample in samples]
    yield ["Scoring everything", f"{fmean(exhaustive):.4f}", "", f"{ALL_CALLS:,}"]
    for name, budget in BUDGETS.items():
        scores, calls = zip(*(_race(matrix, sample, budget) for sample in samples), strict=True)
        points = [100 * (score - best) for score, best in zip(scores, exhaustive, strict=True)]
        difference = f"{fmean(points):+.2f} ± {stdev(points) / len(points) ** 0.5:.2f} points"
        yield [name, f"{fmean(scores):.4f}", difference, f"{fmean(calls):,.0f} ({fmean(calls) / ALL_CALLS:.1%})"]


def _sample(matrix, seed):
    random = Random(seed)
    cases = random.sample(range(len(matrix[0])), len(matrix[0]))
    prompts = random.sample(range(len(matrix)), PROMPTS)
    return Sample(seed, prompts, cases[:TRAIN_CASES], cases[TRAIN_CASES:])


def _score_everything(matrix, sample):
    """Returns the test score of the prompt that is best on train."""
    best = max(sample.prompts, key=lambda prompt: sum(matrix[prompt][case] for case in sample.train))
    return fmean(matrix[best][case] for case in sample.test)


def _race(matrix, sample, budget):
    """Returns the test score of the prompt that the search chooses, and the calls that it took."""
    runner = SimulatedPrompts(matrix, budget)
    search = search_prompts(runner, sample.prompts, sample.train, sample.seed)
    best = runner.number(candidate_of(search.best))
    return fmean(matrix[best][case] for case in sample.test), runner.calls.total()

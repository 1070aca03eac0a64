"""How often the search and the confirmation confirm a gain, where the truth is known."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from promptvet.verdict.measurement import HeldOutTest
from scipy.stats import norm
from simulation import OBJECTIVE, Table, as_cases, search

from promptvet.config.settings import Confirm
from promptvet.stats import luck_of_the_best, standard_error
from promptvet.verdict.decision import Evidence, decide

RUNS = 1000
SIZES = (30, 100, 300)
GAINS = (0, 5, 10, 20)
TRAIN = 100
VARIANTS = 8
ACCURACY = 0.6
# The share of what makes an answer right that is the case's own, and so the same for every prompt.
SHARED = 0.5


def run(work: Path, strategy: str, gains: Sequence[int], runs: int) -> str:
    sizes = " | ".join(f"{size} cases" for size in SIZES)
    lines = [f"| True gain | {sizes} | Found on train | Called overfit |", "|---" * 6 + "|"]
    for gain in gains:
        if not (saved := work / f"honesty-{strategy}-{gain}-{runs}.json").exists():
            events = Counter(each for seed in range(runs) for each in simulate(gain, seed, strategy))
            saved.write_text(json.dumps(events))
        counts = Counter(json.loads(saved.read_text()))
        cells = [f"{counts[f'confirmed on {size}'] / runs:.1%}" for size in SIZES]
        cells.append(f"{counts['found'] / runs:.1%}" if gain else "–")
        cells.append(f"{counts[f'overfit on {SIZES[-1]}']} of {counts['found']}")
        lines.append(f"| {f'{gain} points' if gain else 'None'} | {' | '.join(cells)} |")
    return "\n".join(lines)


def simulate(gain: int, seed: int, strategy: str) -> list[str]:
    """One variant is `gain` points better than the baseline, and the others are as good as it.

    Where there is a gain, only a confirmation of that variant counts.
    """
    random = np.random.default_rng([gain, seed])
    better, cases = int(random.integers(1, VARIANTS + 1)), TRAIN + sum(SIZES)
    accuracy = ACCURACY + gain / 100 * (np.arange(VARIANTS + 1) == better)
    luck = SHARED**0.5 * random.normal(size=cases) + (1 - SHARED) ** 0.5 * random.normal(size=(VARIANTS + 1, cases))
    right = (luck < norm.ppf(accuracy)[:, None]).tolist()
    table = Table(lambda prompt, case: right[prompt][case], budget=2000, prompts=VARIANTS + 1)
    found = search(table, range(VARIANTS + 1), range(TRAIN), seed, strategy)
    baseline, winner = (each.recipe.candidate for each in (found.trials[0], found.best))
    if winner == baseline or (gain and table.number(winner) != better):
        return []
    events, start, settings = ["found"], TRAIN, Confirm()
    on_train = [right[table.number(winner)][case] - right[0][case] for case in range(TRAIN)]
    train_luck = luck_of_the_best(standard_error(on_train), len(found.trials) - 1, settings.alpha)
    for size in SIZES:
        held_out, start = as_cases(range(start, start + size)), start + size
        comparison = HeldOutTest(OBJECTIVE, lambda case: case.id, [], settings.alpha, 0)
        measurement = comparison.measure(*table.score([(baseline, held_out), (winner, held_out)]))
        evidence = Evidence(measurement, found.gain, [], [], None, size, train_luck)
        events.append(f"{decide(evidence, settings).verdict} on {size}")
    return events

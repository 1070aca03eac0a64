"""On simulated scores: how often `--no-worse` confirms a loss, and `goal: cost` a good cheaper model."""

import sys
from collections import Counter
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from promptvet.verdict.measurement import Measurement
from scipy.stats import norm
from simulation import OBJECTIVE

from promptvet.config.prompts import Candidate
from promptvet.config.settings import Confirm, SearchSettings
from promptvet.records import CaseResult, Evaluation, OldAttempt, Work
from promptvet.search.ranking import Contest
from promptvet.search.scorer import Scorer
from promptvet.search.strategies.native import Native
from promptvet.search.strategy import run_search
from promptvet.search.task import Task
from promptvet.stats import ComingLook, paired_gain
from promptvet.verdict.decision import Evidence, decide
from promptvet_metrics import Case, Grade, Transcript

SETTINGS = Confirm()
BASELINE = 0.83
PROMPT = {"main": "Answer the question. " * 40}
PRICES = {"large": 1, "middle": 0.1, "small": 0.03}


@dataclass
class Models:
    """Each model is right on its own cases, whatever the prompt. A longer prompt costs more."""

    right: dict[str, np.ndarray]
    budget: int = 0
    calls: Counter = field(default_factory=Counter)

    def score(self, work: Work) -> list[Evaluation]:
        evaluations = []
        for candidate, cases in work:
            self.calls[candidate.model] += len(cases)
            reply = Transcript("", usd=PRICES.get(candidate.model, 1) * len(candidate.text) / 1e6)
            attempts = [(OldAttempt(reply, Grade(float(each), each, {}, ())),) for each in (False, True)]
            right = self.right[candidate.model].tolist()
            evaluations.append(
                Evaluation(candidate, {c.id: CaseResult(c, attempts[right[int(c.id)]], {}) for c in cases})
            )
        return evaluations

    def remaining(self) -> int:
        return self.budget - self.calls.total()

    def is_confirmed(self, model: str, train: int, **claim: bool | None) -> bool:
        """On the cases after the first `train`."""
        differences = self.right[model][train:].astype(int) - self.right["large"][train:]
        self.calls.update({"large": len(differences), model: len(differences)})
        measured = measurement(tuple(sorted(differences.tolist())))
        return decide(Evidence(measured, 0, [], [], seen=len(differences), **claim), SETTINGS).verdict == "confirmed"


@cache
def measurement(differences: tuple[int, ...]) -> Measurement:
    return Measurement(paired_gain(differences, SETTINGS.alpha), list(differences), [])


def as_cases(count: int) -> list[Case]:
    return [Case(str(n), f"question {n}", f"label {n % 4}") for n in range(count)]


def confirms_a_loss(challengers: int, held_out: int, seed: int, train: int = 100) -> bool:
    """Every challenger is worse by exactly the margin. Half of what makes an answer right is the case's own."""
    random, cases = np.random.default_rng([challengers, held_out, seed]), train + held_out
    accuracy = {"large": BASELINE} | {str(n): BASELINE - SETTINGS.margin for n in range(challengers)}
    own = random.normal(size=cases)
    models = Models({k: (own + random.normal(size=cases)) / 2**0.5 < norm.ppf(each) for k, each in accuracy.items()})
    baseline, *others = models.score([(Candidate(PROMPT, each), as_cases(train)) for each in accuracy])
    look = ComingLook(held_out, SETTINGS.alpha, SETTINGS.margin)
    chosen = Contest(baseline, OBJECTIVE, {}, "no_worse", look).choose(others)
    return models.is_confirmed(chosen.candidate.model, train, cheaper=None, no_worse=True)


def sharing_four_of_five(random: np.random.Generator, cases: int) -> dict[str, np.ndarray]:
    """On four cases of five the models share one draw, and on the fifth each has its own."""
    shared, draw = random.random(cases) < 0.8, random.random(cases)
    accuracy = {"large": BASELINE, "middle": 0.82, "small": 0.62}
    return {name: np.where(shared, draw, random.random(cases)) < each for name, each in accuracy.items()}


def differing_on_one_of_five(random: np.random.Generator, cases: int) -> dict[str, np.ndarray]:
    """Exactly one of the large and the middle model is right on one case of five."""
    draw = random.random(cases)
    return {"large": draw < BASELINE, "middle": (draw > 0.105) & (draw < 0.925), "small": draw < 0.62}


def cost_search(right: dict[str, np.ndarray], seed: int, train: int = 200) -> tuple[bool, bool, float]:
    """Whether the middle model is the finalist, whether it is confirmed, and the small one's share of the calls."""
    held_out = len(right["large"]) - train
    models = Models(right, budget=2000 - 2 * held_out)
    task = Task(
        baseline=Candidate(PROMPT, "large"),
        variants={},
        train=as_cases(train),
        settings=SearchSettings(seed=seed, goal="cost", models=["middle", "small"]),
        objective=OBJECTIVE,
        vetoes={},
        look=ComingLook(held_out, SETTINGS.alpha, SETTINGS.margin),
        priced=True,
        ask_proposer=None,
        shown=lambda case: {},
        metrics={},
        tool_parts=[],
    )
    (baseline,) = models.score([(task.baseline, task.train)])
    model = run_search(Native(), task, Scorer(task, baseline, models)).best.recipe.model
    confirmed = model != "large" and models.is_confirmed(model, train, cheaper=True)
    return model == "middle", model == "middle" and confirmed, models.calls["small"] / models.calls.total()


def no_worse(runs: int = 1000) -> None:
    print("| Challengers | 100 held-out cases | 600 |\n|---|---|---|")
    for challengers in (1, 8):
        rates = [np.mean([confirms_a_loss(challengers, size, seed) for seed in range(runs)]) for size in (100, 600)]
        print(f"| {challengers} | {rates[0]:.1%} | {rates[1]:.1%} |", flush=True)


def cost(runs: int = 200) -> None:
    print("| Models | Chosen | Confirmed | If always chosen | Small model's calls, mean | Most |\n" + "|---" * 6 + "|")
    for draw in (sharing_four_of_five, differing_on_one_of_five):
        tables = [draw(np.random.default_rng(seed), 800) for seed in range(runs)]
        chosen, confirmed, share = np.array([cost_search(each, seed) for seed, each in enumerate(tables)]).T
        ceiling = np.mean([Models(each).is_confirmed("middle", 200, cheaper=True) for each in tables])
        figures = chosen.mean(), confirmed.mean(), ceiling, share.mean(), share.max()
        print(f"| {draw.__name__} | {' | '.join(f'{each:.1%}' for each in figures)} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["no-worse", "cost"]:
        {"no-worse": no_worse, "cost": cost}[part]()

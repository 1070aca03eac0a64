"""What holds for every strategy, whatever the size of train, the objective, the vetoes and the budget."""

import re
from dataclasses import dataclass, field, replace
from random import Random

import pytest

from fakes import FakeRunner, attempt, task_for
from promptvet.config.prompts import Candidate
from promptvet.errors import OutOfBudget
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import FALSE_POSITIVES, MacroF1, Objective, Recall
from promptvet.records import CaseResult, Usage
from promptvet.search.ranking import ranking_for
from promptvet.search.scorer import Scorer
from promptvet.search.strategies import STRATEGIES
from promptvet.search.strategy import run_search
from promptvet_metrics import Case, Transcript
from promptvet_metrics.metric import MaxRate

LABELS = ["red", "green", "blue"]
OBJECTIVES = [
    Objective("score"),
    Objective("score"),
    Objective("pass^2"),
    MacroF1("macro-F1", "output", False),
    Recall("recall of red", "output", False, "red"),
]
SEEDS = {"native": 60, "one-rewrite": 12, "random-examples": 6, "gepa": 8, "miprov2": 3}


def numbers_in(text):
    return set(re.findall(r"ticket number (\d+)", text))


@dataclass
class World:
    """A simulated agent and proposer. Each prompt has its own skill, and each of its answers is a seeded draw."""

    seed: int
    objective: Objective
    has_veto: bool
    error_rate: float
    noise: float
    requests: list = field(default_factory=list)

    def __post_init__(self):
        self.runner = FakeRunner(self.answer)

    def answer(self, prompt, case):
        skill = Random(f"{self.seed} {prompt}").uniform(0.2, 1.1)
        attempts = []
        for number in range(self.objective.attempts_needed):
            random = Random(f"{self.seed} {prompt} {case.id} {number}")
            difficulty = random.random() if random.random() < self.noise else Random(case.id).random()
            output = case.expected if difficulty < skill else random.choice([*LABELS, "unsure"])
            rude = ["polite"] if self.has_veto and random.random() < 0.02 else []
            reply = {"output": output, "vetoes": rude, "usage": Usage(tokens=len(prompt))}
            has_error = random.random() < self.error_rate
            attempts.append(attempt(case, None) if has_error else attempt(case, int(output == case.expected), **reply))
        vetoes = {"polite": any(each.vetoes for each in attempts)} if self.has_veto else {}
        return CaseResult(case, tuple(attempts), vetoes | self.objective.vetoes(case, attempts))

    def ask_proposer(self, requests):
        if len(requests) > self.runner.remaining():
            raise OutOfBudget("spent")
        self.runner.budget -= len(requests)
        return [self._reply(request) for request in requests]

    def _reply(self, request):
        self.requests.append("\n".join(message["content"] for message in request))
        number = len(self.requests)
        if "[[ ## " in self.requests[-1]:
            names = ["observations", "summary", "proposed_instruction"]
            return Transcript("\n".join(f"[[ ## {name} ## ]]\nIdea {number}." for name in names))
        replies = [f"<new_instruction>Idea {number}.</new_instruction>"] * 3 + [f"<rule>Rule {number}.</rule>"] * 2
        reply = Random(f"{self.seed} {number}").choice([*replies, "", None])
        return "the call failed" if reply is None else Transcript(reply)


def random_search(name, seed):
    """Returns a world, its task, and a scorer whose baseline is scored as a run would score it."""
    random = Random(f"{name} {seed}")
    objective = random.choice(OBJECTIVES)
    world = World(seed, objective, random.random() < 0.25, random.choice([0, 0, 0.04]), random.choice([0, 0.1, 1]))
    vetoes = {"polite": random.choice([True, MaxRate(max_rate=0.03)])} if world.has_veto else {}
    if isinstance(objective, Recall):
        vetoes[FALSE_POSITIVES] = MaxRate(max_rate=0.2)
    size = random.choice([1, 2, 3, 5, 12, 30, 70, 70, 120, 120] if name != "miprov2" else [2, 5, 12])
    train = [Case(f"c{n}", f"ticket number {n} needs a team", random.choice(LABELS)) for n in range(size)]
    groups = random.choice([1, size // 3 + 1, size, size])
    goal = "cost" if name == "native" and random.random() < 0.15 else "quality"
    task = replace(
        task_for(train, vetoes=vetoes, strategy=name, seed=seed, goal=goal, examples=random.choice([0, 4])),
        baseline=Candidate(dict.fromkeys(["main", "second"][: random.choice([1, 1, 2])], "Answer.")),
        objective=objective,
        ask_proposer=world.ask_proposer,
        group_of=lambda case: str(int(case.id[1:]) % groups),
    )
    strategy = STRATEGIES[name]
    may_sample = strategy.opening and not vetoes and goal == "quality"
    opening = (may_sample and strategy.opening.cases(task.split)) or train
    world.runner.budget = len(opening) + strategy.min_scorings(len(opening), 0) + random.choice([0, 20, 100, 400])
    (baseline,) = world.runner.score([(task.baseline, opening)])
    return world, task, Scorer(task, baseline, world.runner)


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name, seeds in SEEDS.items() for seed in range(seeds)])
def test_a_search_ends_with_a_sound_winner_and_true_figures(name, seed):
    world, task, scorer = random_search(name, seed)
    result = run_search(STRATEGIES[name], task, scorer)
    baseline, best = scorer.baseline, result.best

    assert len(set(world.runner.asked)) == len(world.runner.asked)
    assert all(trial.state != "racing" for trial in result.trials)
    assert set(baseline.scored_ids) <= set(best.scored_ids)

    ranking = ranking_for(task, baseline)
    before, after = (ranking.excess_violations(trial, trial.scored_ids) for trial in (baseline, best))
    assert after <= before
    fair_ids = [case_id for case_id in baseline.scored_ids if case_id not in best.example_ids]
    assert result.gain == compare(baseline.evaluation, best.evaluation.on(fair_ids), task.objective).gain
    if best is not baseline and name != "one-rewrite" and task.settings.goal == "quality":
        assert result.gain > 0 or after < before

    if best.evaluation.on_cases_of(baseline.evaluation).answered:
        assert best.number in [point.trial for point in result.front]
    assert [lesson.trial for lesson in result.learned[-1:]] == ([] if best is baseline else [best.number])

    if result.blind:
        # Each instruction has the number of the request that wrote it.
        blind_numbers = {case.id[1:] for case in task.split.blind}
        has_read_blind = [bool(numbers_in(request) & blind_numbers) for request in world.requests]
        written_by = re.findall(r"(?:Idea|Rule) (\d+)", scorer.trials[result.blind.trial].recipe.wording)
        assert written_by
        assert not any(has_read_blind[: max(map(int, written_by))])
        assert 0 < result.blind.cases <= len(blind_numbers)

"""promptvet's own search, choice of a challenger and verdict, on simulated pass/fail scores in place of a model.

No public function takes such scores, so the benchmarks' use of those internals is all in this file.
"""

from collections import Counter
from functools import cache
from random import Random
from types import SimpleNamespace
from zlib import crc32

from promptvet.config.prompts import Candidate
from promptvet.config.settings import Confirm, SearchSettings
from promptvet.evaluation.comparison import bounded_mean, compare
from promptvet.evaluation.objectives import BY_SCORE
from promptvet.records import Attempt, CaseResult, Evaluation, Usage
from promptvet.results import Saving
from promptvet.runs.selectors import best_challenger
from promptvet.search.scorer import Scorer
from promptvet.search.strategies import STRATEGIES
from promptvet.search.strategy import run_search
from promptvet.search.task import Task
from promptvet.stats import ComingLook, Draw, standard_error, winners_curse
from promptvet.verdict.decision import Claim, Evidence, decide
from promptvet_metrics import Case, Transcript

STRATEGY_NAMES = tuple(STRATEGIES)
DEFAULTS = Confirm()
# Long enough that an example adds only a share to the cost.
MODEL_PROMPT = {"main": "Answer the question. " * 40}


class SimulatedRunner:
    """Scores candidates for the search, with no model. `calls` counts them by model."""

    def __init__(self, budget):
        self.budget = budget
        self.calls = Counter()

    def is_right(self, candidate, case_number):
        """Returns whether the candidate passes the case."""
        raise NotImplementedError

    def usd(self, candidate):
        """Returns the cost of one of the candidate's replies, or None if it has no price."""
        return

    def score(self, work):
        """Returns an evaluation of each candidate on its cases."""
        evaluations = []
        for candidate, cases in work:
            self.calls[candidate.model] += len(cases)
            attempts = _attempts_by_outcome(self.usd(candidate))
            results = {
                case.id: CaseResult(case, attempts[self.is_right(candidate, int(case.id))], {}) for case in cases
            }
            evaluations.append(Evaluation(candidate, results))
        return evaluations

    def remaining(self):
        """Returns how many more calls the budget allows."""
        return self.budget - self.calls.total()


class SimulatedPrompts(SimulatedRunner):
    """A prompt's text is its number, and `right[prompt][case]` says whether it passes a case."""

    def __init__(self, right, budget):
        super().__init__(budget)
        self._right = right

    def number(self, candidate):
        """Returns the prompt that a candidate answers like. With examples, its text picks any but the first."""
        text = candidate.text
        return int(text) if text.isdecimal() else 1 + crc32(text.encode()) % (len(self._right) - 1)

    def is_right(self, candidate, case_number):
        """Returns whether the candidate passes the case."""
        return bool(self._right[self.number(candidate)][case_number])

    def cases(self, numbers):
        """Returns the cases with these numbers."""
        return [Case(str(number), f"q{number}", expected="yes") for number in numbers]


class SimulatedModels(SimulatedRunner):
    """`right[model][case]` says whether a model passes a case, whatever the prompt. A longer prompt costs more."""

    def __init__(self, right, prices, budget=0):
        super().__init__(budget)
        self._right = {model: passes.tolist() for model, passes in right.items()}
        self._prices = prices

    def is_right(self, candidate, case_number):
        """Returns whether the candidate passes the case."""
        return self._right[candidate.model][case_number]

    def usd(self, candidate):
        """Returns the cost of one of the candidate's replies."""
        return self._prices[candidate.model] * len(candidate.text) / 1e6

    def cases(self, numbers):
        """Returns the cases with these numbers."""
        return [Case(str(number), f"question {number}", f"label {number % 4}") for number in numbers]


def on_model(model):
    """Returns the candidate that gives one of the `SimulatedModels` the first prompt."""
    return Candidate(MODEL_PROMPT, model)


def search_prompts(runner, prompts, train, seed, strategy="native"):
    """Returns the result of a search among `SimulatedPrompts`. The first is the baseline, and the others are variants.

    Only the native strategy takes variants. Another's proposer names one at random, or its examples stand for one.
    """
    random = Random(seed)
    is_native = strategy == "native"

    def propose(requests):
        runner.calls["proposer"] += len(requests)
        return [Transcript(str(random.choice(prompts[1:]))) for _ in requests]

    return _search(
        runner,
        baseline=Candidate({"main": str(prompts[0])}),
        variants={str(prompt): {"main": str(prompt)} for prompt in prompts[1:]},
        train=runner.cases(train),
        settings=SearchSettings(strategy=strategy, seed=seed, examples=0 if is_native else 4),
        look=ComingLook(cases=0, alpha=DEFAULTS.alpha, margin=0),
        priced=False,
        ask_proposer=None if is_native else propose,
    )


def search_for_cost(runner, models, train, held_out, seed):
    """Returns the model that a search with `goal: cost` chooses. The first of the `models` is the baseline."""
    search = _search(
        runner,
        baseline=on_model(models[0]),
        variants={},
        train=runner.cases(train),
        settings=SearchSettings(seed=seed, goal="cost", models=models[1:]),
        look=ComingLook(len(held_out), DEFAULTS.alpha, DEFAULTS.margin),
        priced=True,
        ask_proposer=None,
    )
    return candidate_of(search.best).model


def candidate_of(trial):
    """Returns a trial's candidate."""
    return trial.evaluation.candidate


def choose_no_worse(runner, models, train, held_out):
    """Returns the model that `vet --no-worse` sends on to the held-out cases. The first of them is the baseline."""
    cases = runner.cases(train)
    baseline, *challengers = runner.score([(on_model(model), cases) for model in models])
    # The choice reads no more of a run's plan than this.
    experiment = SimpleNamespace(scoring=SimpleNamespace(objective=BY_SCORE, vetoes={}))
    plan = SimpleNamespace(experiment=experiment, claim=Claim.named("no_worse", DEFAULTS))
    look = ComingLook(len(held_out), DEFAULTS.alpha, DEFAULTS.margin)
    return best_challenger(plan, baseline, challengers, look).candidate.model


def verdict_on_search(runner, search, held_out):
    """Returns the verdict on the claim that a search's finalist is better."""
    baseline, finalist = search.trials[0], search.best
    on_train = compare(baseline.evaluation, finalist.evaluation, BY_SCORE).differences()
    luck = winners_curse(standard_error(on_train), len(search.trials) - 1, DEFAULTS.alpha)
    sides = candidate_of(baseline), candidate_of(finalist)
    return _verdict(runner, sides, held_out, "better", train_gain=search.gain, train_luck=luck)


def verdict_on_model(runner, baseline, model, held_out, claim):
    """Returns the verdict on the claim that a model is `no_worse` or `cheaper` than the baseline's.

    The prices are fixed, so the saving is taken as proven.
    """
    sides = on_model(baseline), on_model(model)
    before, after = map(runner.usd, sides)
    saving = Saving(percent=100 * (1 - after / before)) if after < before else None
    return _verdict(runner, sides, held_out, claim, saving=saving)


def verdict_on_attempts(before, after):
    """Returns the verdict on the claim `better`. `before[case][attempt]` says whether the baseline passed."""
    by_outcome = _attempts_by_outcome(None)

    def evaluation(passes):
        results = {}
        for number, outcomes in enumerate(passes):
            attempts = tuple(attempt for passed in outcomes for attempt in by_outcome[passed])
            results[str(number)] = CaseResult(Case(str(number), ""), attempts, {})
        return Evaluation(Candidate({}), results)

    return _decide(evaluation(before), evaluation(after), "better")


def _search(runner, **fields):
    task = Task(objective=BY_SCORE, vetoes={}, shown=lambda case: {}, metrics={}, tool_parts=[], **fields)
    (baseline,) = runner.score([(task.baseline, task.train)])
    return run_search(STRATEGIES[task.settings.strategy], task, Scorer(task, baseline, runner))


def _verdict(runner, sides, held_out, claim, **findings):
    cases = runner.cases(held_out)
    baseline, finalist = runner.score([(candidate, cases) for candidate in sides])
    return _decide(baseline, finalist, claim, **findings)


def _decide(baseline, finalist, claim, **findings):
    draws = tuple(map(Draw, sorted(compare(baseline, finalist, BY_SCORE).differences())))
    evidence = Evidence(_bounded_gain(draws), draws, len(draws), **findings)
    return decide(evidence, Claim.named(claim, DEFAULTS)).verdict


@cache
def _bounded_gain(draws):
    """Cached, since the bounds are slow to draw, and many runs have the same wins and losses."""
    return bounded_mean(draws, DEFAULTS.alpha)


@cache
def _attempts_by_outcome(usd):
    """Returns a case's attempts, by whether it passed. All cases share them, as building a record for each is slow."""
    about_no_case = {"id": "", "input": "", "expected": None, "slices": {}, "group": "", "content": ""}
    empty_reply = {"output": "", "messages": [], "data": {}, "truncated": False, "turns": [], "usage": Usage(usd=usd)}
    fields = about_no_case | empty_reply | {"attempt": 0, "error": None, "metrics": {}, "vetoes": []}
    return {passed: (Attempt(score=float(passed), passed=passed, **fields),) for passed in (False, True)}

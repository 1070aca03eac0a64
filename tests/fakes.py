"""Small stand-ins for the parts of a run, so that a rule can be tested with no server."""

from dataclasses import dataclass, field

from promptvet.cases.identity import CaseIdentity
from promptvet.config.prompts import Candidate
from promptvet.config.settings import SearchSettings, Settings
from promptvet.errors import OutOfBudget
from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.scoring import Scoring
from promptvet.records import Attempt, CaseResult, Evaluation, Usage
from promptvet.search.recipe import Proposal, Recipe
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task
from promptvet.stats import ComingLook
from promptvet_metrics import Case


def numbered(numbers):
    return [Case(str(n), str(n)) for n in numbers]


def attempt(case, score, **fields):
    """A score of None is an error. `fields` replace those of the attempt."""
    about_the_case = {
        "id": case.id,
        "input": case.input,
        "expected": case.expected,
        "group": case.id,
        "content": case.id,
    }
    empty = {"attempt": 0, "messages": [], "data": {}, "metrics": {}, "turns": [], "vetoes": [], "slices": {}}
    if score is None:
        reply = {"output": None, "score": None, "passed": None, "error": "failed"}
    else:
        reply = {"output": "", "score": score, "passed": score == 1, "error": None, "usage": Usage()}
    return Attempt(**about_the_case | empty | reply | {"truncated": False} | fields)


def outcome(case, score, vetoes=None, tokens=0):
    """`vetoes` maps each veto that applies to whether it is broken. A score of None is an error."""
    vetoes = vetoes or {}
    broken = [name for name, is_broken in vetoes.items() if is_broken]
    if score is None:
        return CaseResult(case, (attempt(case, None),), vetoes)
    return CaseResult(case, (attempt(case, score, vetoes=broken, usage=Usage(tokens=tokens)),), vetoes)


@dataclass
class FakeRunner:
    """`answer` takes a prompt's text and a case, and gives a score or an Outcome."""

    answer: object
    budget: int = 10_000
    asked: list = field(default_factory=list)

    def score(self, work):
        if sum(len(cases) for _, cases in work) > self.remaining():
            raise OutOfBudget("spent")
        return [Evaluation(each, {case.id: self._outcome(each.text, case) for case in cases}) for each, cases in work]

    def remaining(self):
        return self.budget - len(self.asked)

    def _outcome(self, text, case):
        self.asked.append((text, case.id))
        answer = self.answer(text, case)
        return answer if isinstance(answer, CaseResult) else outcome(case, answer)


def task_for(train, prompt="Answer.", vetoes=None, **search):
    return Task(
        baseline=Candidate({"main": prompt}),
        variants={},
        train=train,
        settings=SearchSettings(**search),
        objective=Objective("score"),
        vetoes=vetoes or {},
        look=ComingLook(cases=100, alpha=0.05, margin=0),
        priced=False,
        ask_proposer=None,
        shown=lambda case: {},
        metrics={},
        tool_parts=[],
    )


def proposal(text):
    return Proposal(Recipe.of(Candidate({"main": text})), text)


def scorer_for(task, runner, texts=(), **listeners):
    """A scorer with its baseline scored, and an unscored trial for each text."""
    (baseline,) = runner.score([(task.baseline, task.train)])
    scorer = Scorer(task, baseline, runner, **listeners)
    return scorer, [scorer.admit("given", proposal(text), scorer.baseline) for text in texts]


def settings_with(**keys):
    usual = {"prompt": "p.md", "model": "openai/m", "cases": {"path": "c.csv"}, "metrics": {"m": {"type": "equals"}}}
    return Settings.model_validate(usual | keys)


def identity_with(**keys):
    return CaseIdentity(settings_with(**keys), [], by_input=False)


def scoring_with(objective=Objective("score"), metrics=None):  # noqa: B008
    metrics = metrics or {}
    return Scoring(
        shared_metrics=metrics,
        case_metrics={},
        metric_by_name=metrics,
        judged=[],
        judge_models=[],
        vetoes={name: metric.veto for name, metric in metrics.items() if metric.veto},
        objective=objective,
        pass_threshold=1,
        tools=[],
        has_own_agent=False,
    )


def evaluation_of(results, prompt=""):
    return Evaluation(Candidate({"main": prompt}), {result.case.id: result for result in results})


@dataclass
class FakePastRuns:
    """Earlier runs, in memory. `judgements` are those of their looks, oldest first."""

    judgements: list = field(default_factory=list)
    train: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    paths: list = field(default_factory=list)

    def looks(self):
        return [judgement.look for judgement in self.judgements]

    def holdout_results(self, run):
        return next(judgement.holdout for judgement in self.judgements if judgement.look.run == run)

    def train_cases(self):
        return self.train

    def train_keys(self):
        return self.keys

    def experiments(self, kinds=()):
        return self.paths

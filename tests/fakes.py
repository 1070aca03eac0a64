"""Small stand-ins for the parts of a run, so that a rule can be tested with no server."""

from dataclasses import dataclass, field

from promptvet.config.prompts import Candidate
from promptvet.config.settings import SearchSettings
from promptvet.errors import OutOfBudget
from promptvet.evaluation.objectives import Objective
from promptvet.records import CaseResult, Evaluation, OldAttempt
from promptvet.search.recipe import Proposal, Recipe
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task
from promptvet.stats import ComingLook
from promptvet_metrics import Case, Grade, Transcript


def numbered(numbers):
    return [Case(str(n), str(n)) for n in numbers]


def outcome(case, score, vetoes=None, tokens=0):
    """`vetoes` maps each veto that applies to whether it is broken. A score of None is an error."""
    vetoes = vetoes or {}
    if score is None:
        return CaseResult(case, (OldAttempt(None, None, "failed"),), vetoes)
    grade = Grade(float(score), score == 1, {}, tuple(name for name, broken in vetoes.items() if broken))
    return CaseResult(case, (OldAttempt(Transcript("", input_tokens=tokens, output_tokens=0), grade),), vetoes)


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

from pathlib import Path
from types import SimpleNamespace

import pytest

from fakes import attempt, numbered
from promptvet.config.prompts import Candidate
from promptvet.config.settings import Settings
from promptvet.errors import OutOfBudget
from promptvet.models.prices import Receipt
from promptvet.records import CaseResult, Evaluation, Usage
from promptvet.runs.budget import BudgetedRunner
from promptvet.runs.ledger import Ledger
from promptvet_metrics import Transcript
from support import calling, tool_call

TRAIN, HELD_OUT = numbered(range(20)), numbered(range(100, 150))


def candidate(steps, score, name=""):
    return Candidate({"main": name}, params={"steps": steps, "score": score})


class FakeSession:
    """A candidate takes so many calls on each case, of a cent each, and gets its score."""

    def __init__(self, tools=True, **budget):
        agent = {"tools": [{"name": "look"}] if tools else []}
        settings = Settings(cases="cases.csv", metrics={}, budget=budget, agent=agent)
        cases, scoring = (
            SimpleNamespace(train=TRAIN, holdout=HELD_OUT),
            SimpleNamespace(metrics_for=lambda case: {}, judged=[], embedder=None),
        )
        self.experiment = SimpleNamespace(
            settings=settings, cases=cases, scoring=scoring, lock_path=Path("none.lock"), is_sealed=False
        )
        self.ledger = Ledger(settings.budget)
        self.warnings = []
        self.warn = self.warnings.append

    def evaluate(self, phase, work, ask_again=None):
        return [
            Evaluation(tried, {case.id: self._play(case, **tried.params) for case in cases}) for tried, cases in work
        ]

    def _play(self, case, steps, score):
        receipt = Receipt("run", "agent", "main", Transcript("", usd=0.01), 0.01)
        for _ in range(steps):
            with self.ledger.reserve("main", [0.01], False):
                self.ledger.pay(receipt, 0.01)
            self.ledger.use(receipt, 0.01, cached=False, first_use=True)
        return CaseResult(case, (attempt(case, score, calls=steps, usage=Usage(usd=0.01 * steps)),), {})


BASELINE = candidate(steps=1, score=0.5)
PLAIN = [candidate(steps=1, score=0.5, name=str(n)) for n in range(7)]


def started(**options):
    session = FakeSession(**options)
    runner = BudgetedRunner(session)
    runner.score([(BASELINE, TRAIN)])
    return session, runner


def spend_all(runner):
    with pytest.raises(OutOfBudget):
        for number in range(10_000):
            runner.score([(candidate(1, 0.0, str(number)), TRAIN[:5])])
    runner.release()


def test_the_search_gets_what_the_baseline_and_both_held_out_sides_leave():
    assert started(tools=False, calls=500)[1].remaining() == 500 - 20 - 2 * 50


@pytest.mark.parametrize("budget", [{"calls": 1000}, {"calls": 10_000, "usd": 20}])
def test_a_winner_with_many_tool_calls_among_plain_rivals_can_still_be_confirmed(budget):
    session, runner = started(**budget)
    winner = candidate(steps=8, score=1.0)
    runner.score([(tried, TRAIN) for tried in (winner, *PLAIN)])
    spend_all(runner)
    session.evaluate("confirm", [(BASELINE, HELD_OUT), (winner, HELD_OUT)])


def test_a_loser_with_many_tool_calls_has_nothing_set_aside_for_it():
    left = {}
    for score in (0.0, 1.0):
        _, runner = started(calls=1000)
        runner.score([(tried, TRAIN[:5]) for tried in (candidate(8, score), *PLAIN)])
        left[score] = runner.remaining()
    assert left[0.0] > 2 * left[1.0]


@pytest.mark.parametrize("budget", [{"calls": 550}, {"calls": 10_000, "usd": 5.5}])
def test_a_candidate_that_could_not_be_confirmed_does_not_finish_its_race(budget):
    session, runner = started(**budget)
    with pytest.raises(OutOfBudget) as refused:
        runner.score([(candidate(steps=8, score=1.0), TRAIN)])
    assert str(refused.value).kind == "warning.cannot_confirm"
    assert [warning.kind for warning in session.warnings] == ["warning.cannot_confirm"]


@pytest.mark.slow
def test_a_search_that_spends_its_budget_still_confirms_a_winner_that_calls_seven_tools(project, server):
    def model(request):
        if "LOOK" not in request["messages"][0]["content"]:
            return "unsure"
        number = int(request["messages"][1]["content"].split()[2])
        if len(request["messages"]) < 2 + 2 * 7:
            return calling(tool_call("look", {"page": len(request["messages"])}))
        return ["billing", "shipping", "returns"][number % 3] if number % 10 else "unsure"

    server.script = model
    project.variants("LOOK", *(f"Plain {n}" for n in range(7)), params={"seed": {"low": 0, "high": 999}})
    project.configure(agent={"tools": [{"name": "look"}]}, budget={"calls": 1000})
    assert project.optimize().json["verdict"] == "confirmed"
    assert len(server.requests) <= 1000

import pytest

from fakes import FakeRunner, numbered, outcome, scorer_for, task_for
from promptvet.notices import Notice
from promptvet.search.race import Ablation, affordable_pieces
from promptvet.search.ranking import ranking_for
from promptvet.search.recipe import Example, Part, Proposal, Recipe

CASES = numbered(range(40))


def recipe_with(rules, examples=()):
    return Recipe({"main": Part("Answer.", tuple(rules), tuple(Example(case, "yes") for case in examples))}, None, {})


def ablated(answer, rules, spare=10_000, **search):
    """Prunes a winner that has these rules, with `spare` scorings left. Returns the ablation and its scorer."""
    task, runner = task_for(CASES, vetoes={"safe": True}, **search), FakeRunner(answer)
    scorer, _ = scorer_for(task, runner)
    winner = scorer.admit("rule", Proposal(recipe_with(rules), "rules"), scorer.baseline)
    scorer.score([winner], CASES)
    scorer.settle(winner, "kept", "ahead")
    runner.budget = len(runner.asked) + spare
    pruning = Ablation(winner, scorer, ranking_for(task, scorer.baseline), CASES)
    pruning.run()
    return pruning, scorer


def cures(**cases_by_rule):
    """A case is right if the prompt has a rule that cures it. Each rule costs a token."""

    def answer(text, case):
        rules = text.split("\n")[1:]
        return outcome(case, any(int(case.id) in cases_by_rule.get(rule, ()) for rule in rules), tokens=len(rules))

    return answer


def rules_left(pruning):
    return list(pruning.best.recipe.parts["main"].rules)


def test_a_rule_that_does_nothing_goes_and_the_other_is_measured():
    pruning, scorer = ablated(cures(useful=range(10)), ["idle", "useful"])
    (worth,) = pruning.worths()
    assert rules_left(pruning) == ["useful"]
    assert worth.gain == 0.25
    assert worth.cases == 40
    assert scorer.best is pruning.best


def test_of_two_rules_that_teach_the_same_one_stays():
    pruning, _ = ablated(cures(one=range(10), other=range(10), third=range(10, 20)), ["one", "other", "third"])
    assert rules_left(pruning) == ["other", "third"]


def test_a_rule_that_looks_idle_on_the_first_cases_stays_if_it_helps_on_the_last():
    pruning, _ = ablated(cures(early=range(10), late=[39]), ["early", "late"], spare=2 * 16 + 40)
    assert rules_left(pruning) == ["early", "late"]


def test_a_rule_that_proves_its_worth_late_is_reported_with_that_worth():
    pruning, _ = ablated(cures(a=[0], b=[1], late=[39]), ["a", "b", "late"])
    assert pruning.worths()[2].gain == 1 / 40


def test_a_rule_that_only_prevents_a_violation_stays():
    def answer(text, case):
        return outcome(case, "useful" in text, {"safe": case.id == "3" and "useful" in text and "hush" not in text})

    pruning, _ = ablated(answer, ["hush", "useful"])
    assert rules_left(pruning) == ["hush", "useful"]
    assert pruning.worths()[0].violations == 1


def test_with_too_small_a_budget_nothing_is_spent_and_no_worth_is_claimed():
    pruning, scorer = ablated(cures(useful=range(10)), ["idle", "useful"], spare=2 * 16 + 39)
    assert scorer.remaining() == 2 * 16 + 39
    assert [worth.gain for worth in pruning.worths()] == [None, None]


@pytest.mark.parametrize(("scorings", "kinds"), [(88, ["rule", "example", "example"]), (87, ["rule"]), (55, [])])
def test_rules_are_measured_before_examples(scorings, kinds):
    assert [piece.kind for piece in affordable_pieces(recipe_with(["rule"], CASES[:2]), 40, scorings)] == kinds


def test_a_rule_that_prevents_a_violation_does_not_shield_an_idle_one():
    def answer(text, case):
        broken = case.id == "3" and "useful" in text and "hush" not in text
        return outcome(case, "useful" in text, {"safe": broken}, tokens=len(text))

    pruning, _ = ablated(answer, ["hush", "idle", "useful"], spare=3 * 16 + 40)
    assert rules_left(pruning) == ["hush", "useful"]


def test_a_shorter_prompt_that_falls_behind_is_scored_no_further():
    _, scorer = ablated(cures(one=[0], other=[0], third=range(1, 9)), ["one", "other", "third"])
    (without_both,) = [
        trial for trial in scorer.trials if trial.change == Notice("trial.change_without_pieces", count=2)
    ]
    assert len(without_both.evaluation.results) == 16


def test_even_when_the_goal_is_cost_a_rule_that_helps_stays():
    pruning, _ = ablated(cures(a=[0], b=[1], late=[39]), ["a", "b", "late"], goal="cost")
    assert rules_left(pruning) == ["a", "b", "late"]

from dataclasses import replace

import pytest

from fakes import attempt, outcome
from promptvet.evaluation.objectives import Objective, failures_of
from promptvet.records import CaseResult, Evaluation, MetricResult
from promptvet.search.task import PartEdit, PromptParts, named_part
from promptvet_metrics import Case
from promptvet_metrics.text import Equals

NAMES = ["router", "writer", "refund"]
METRICS = {name: Equals(type="equals") for name in ("routing", "writing", "correct", "polite")}
PARTS = PromptParts(all=NAMES, open=NAMES, tools=["refund"], metrics=METRICS)


def failing(*metrics, why="wrong"):
    case = Case("1", "1")
    failed = {name: MetricResult(score=0, passed=False, reason=why, judges={}) for name in metrics}
    return CaseResult(case, (attempt(case, 0 if metrics else 1, metrics=failed),), {})


def evaluation(*results):
    return Evaluation(None, {result.case.id: result for result in results})


@pytest.mark.parametrize(
    ("name", "options", "part"),
    [
        ("routing", {"part": "writer"}, "writer"),
        ("writing", {"of": "data.route"}, "router"),
        ("good_Routing", {}, "router"),
        ("correct", {}, None),
        ("correct", {"of": "data.team"}, None),
    ],
)
def test_a_metric_points_to_a_part_by_its_key_then_its_target_then_its_name(name, options, part):
    assert named_part(name, Equals(type="equals", **options), [*NAMES, "database", "output_style"]) == part


def test_the_earliest_part_that_is_pointed_to_takes_the_blame():
    assert PARTS.odds_of_fault(failing("writing", "routing"), []) == {"router": 1}


def test_a_frozen_parts_failure_is_blamed_on_no_other():
    assert replace(PARTS, open=["writer"]).odds_of_fault(failing("writing", "routing"), []) == {}


def test_a_tool_is_suspected_only_of_a_failure_that_involves_it():
    assert set(PARTS.odds_of_fault(failing("correct"), [])) == {"router", "writer"}
    assert set(PARTS.odds_of_fault(failing("correct", why="refund was not called"), [])) == set(NAMES)


def test_a_part_whose_edit_cured_the_same_metric_is_more_suspect():
    cured = PartEdit("writer", evaluation(failing("correct")), evaluation(failing()))
    harmed = PartEdit("router", cured.after, cured.before)
    assert PARTS.odds_of_fault(failing("correct"), [cured, harmed]) == {"router": 1, "writer": 4}
    assert PARTS.odds_of_fault(failing("polite"), [cured, harmed]) == {"router": 1, "writer": 1}


def test_turning_a_failure_into_an_error_is_no_cure():
    edit = PartEdit("writer", evaluation(failing("correct")), evaluation(outcome(Case("1", "1"), None)))
    assert edit.fixes({"correct"}) == 0


def test_turning_an_error_into_a_failure_is_no_harm():
    edit = PartEdit("writer", evaluation(outcome(Case("1", "1"), None)), evaluation(failing("correct")))
    assert edit.fixes({"correct"}) == 0


def test_examples_go_to_neither_a_tool_nor_an_inner_step():
    assert replace(PARTS, metrics={"team": Equals(type="equals", of="data.route")}).answering() == ["writer"]


def test_a_failure_is_a_low_score_or_a_broken_veto_but_no_error():
    scores = {"right": 1, "partly": 0.9, "error": None, "vetoed": 1}
    results = [outcome(Case(name, name), score, {"safe": name == "vetoed"}) for name, score in scores.items()]
    assert [failure.case.id for failure in failures_of(evaluation(*results), Objective("score"))] == [
        "partly",
        "vetoed",
    ]

import random
from statistics import fmean
from types import SimpleNamespace

import pytest

from promptvet.records import Attempt, MetricResult
from promptvet.runs.journal.store import open_journal
from promptvet.runs.tracking.traces import MAX_TRACES_PER_SIDE, choose_traces
from support import right_when, tickets

MISSED = MetricResult(score=0, passed=False, reason="", judges={})


def case(name, passed=True, attempt=0, **fields):
    usual = {"error": None, "vetoes": [], "metrics": {}, "score": float(bool(passed))}
    return Attempt.model_construct(id=name, passed=passed, attempt=attempt, **usual | fields)


def traced(winner, baseline=(), train=()):
    holdout = {"winner": SimpleNamespace(attempts=winner), "baseline": SimpleNamespace(attempts=baseline)}
    findings = SimpleNamespace(holdout=holdout, train={"winner": SimpleNamespace(attempts=train)})
    return choose_traces(SimpleNamespace(result=None, findings=findings), [])


def test_the_worst_come_first():
    winner = [
        case("fine"),
        case("nearly", metrics={"tone": MISSED}),
        case("still", False),
        case("lost", None, error="timed out"),
        case("broke", False),
        case("leaks", False, vetoes=["secret"]),
    ]
    assert [
        (each.side, each.attempt.id, each.outcome) for each in traced(winner, [case("broke"), case("still", False)])
    ] == [
        ("winner", "leaks", "vetoed"),
        ("winner", "broke", "broken"),
        ("winner", "lost", "error"),
        ("winner", "still", "failed"),
        ("winner", "nearly", "failed a metric"),
        ("baseline", "still", "failed"),
        ("winner", "fine", "passed"),
        ("baseline", "broke", "passed"),
    ]


def test_a_train_failure_is_not_crowded_out_by_held_out_cases_that_pass():
    chosen = traced([case(str(n)) for n in range(300)], train=[case("last", False)])
    assert (len(chosen), chosen[0].attempt.id, chosen[0].split) == (MAX_TRACES_PER_SIDE, "last", "train")


@pytest.mark.parametrize("size", [30, 201, 600, 3000])
@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize(("before", "after"), [(0.5, 0.8), (0.1, 0.3), (0.95, 0.9)])
def test_both_sides_trace_the_same_cases_and_their_scores_show_the_gain(size, repeat, before, after):
    draw = random.Random(size)
    winner, baseline = (
        [case(str(n), draw.random() < chance, attempt) for n in range(size) for attempt in range(repeat)]
        for chance in (after, before)
    )
    chosen = traced(winner, baseline)
    sides = [[each for each in chosen if each.side == side] for side in ("winner", "baseline")]
    assert {each.attempt.id for each in sides[0]} == {each.attempt.id for each in sides[1]}
    assert max(map(len, sides)) <= MAX_TRACES_PER_SIDE

    shown = [fmean(fmean(one.score for one in each.scored) for each in side if each.scored) for side in sides]
    true = [fmean(each.score for each in side) for side in (winner, baseline)]
    assert shown[0] - shown[1] == pytest.approx(true[0] - true[1], abs=0.011)
    assert shown == pytest.approx(true, abs=0.02)


def test_every_one_of_a_few_failures_is_traced_among_many_cases():
    chosen = traced([case(str(n), n % 50) for n in range(3000)], [case(str(n)) for n in range(3000)])
    assert sum(each.outcome == "broken" for each in chosen) == 60


def test_a_flaky_case_shows_its_failing_attempts_and_not_its_first():
    attempts = [case("a"), case("a", False, 1), case("a", False, 2), case("b"), case("b", attempt=1)]
    assert [(each.attempt.id, each.attempt.attempt) for each in traced(attempts)] == [("a", 1), ("a", 2), ("b", 0)]


def test_one_cases_many_failures_do_not_crowd_out_anothers():
    attempts = [*(case("a", False, n) for n in range(300)), case("b", False)]
    assert [each.attempt.id for each in traced(attempts)[:3]] == ["a", "b", "a"]


def test_an_eval_too_large_to_read_whole_still_has_its_last_failures(project, server):
    project.write("train.jsonl", tickets(range(6)))
    server.script = right_when(lambda request: request.number not in (1, 5))
    name = project.eval().json["run"]
    with open_journal() as journal:
        chosen = choose_traces(journal.run(name, max_attempts=3), [], journal.failed_attempts(name, skip=3, limit=10))
    assert [each.attempt.id for each in chosen] == ["t001", "t005", "t000", "t002"]

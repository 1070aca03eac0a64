from types import SimpleNamespace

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

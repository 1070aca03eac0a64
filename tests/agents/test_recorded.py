import pytest

from support import public_data


def test_rows_that_share_an_id_are_attempts_each_with_its_own_fields(project, server):
    project.write(
        "log.csv", 'id,input,reply,expected\na,问,是,是\nb,q,"{""n"": 1}",x\na,问,否,否\nb,q,x,x\nc,q2,,x\nc,q2,y,x\n'
    )
    project.configure(agent={"recorded": "reply"}, cases={"path": "log.csv", "holdout": 0}, prompt=None, model=None)
    result = project.eval().json
    assert [(each["id"], each["attempt"], each["score"]) for each in result["cases"][:4]] == [
        ("a", 0, 1), ("a", 1, 1), ("b", 0, 0), ("b", 1, 1)
    ]  # fmt: skip
    summary = result["summary"]
    assert (summary["cases"], summary["flaky"], result["spent"]["calls"], server.requests) == (3, ["b"], 0, [])
    assert (summary["pass_at_k"], summary["pass_hat_k"]) == ({"1": 0.5, "2": 2 / 3}, {"1": 0.5, "2": 1 / 3})
    assert "1 cases flip between attempts: b" in project.run("show").out


@pytest.mark.parametrize("columns", [{"input": "info.task.instruction"}, {}])
@pytest.mark.slow
def test_tau_bench_gives_its_published_figures(project, columns):
    kinds = ("tool-trajectory", "calls-tool", "tool-selection", "tool-args", "efficiency")
    metrics = {kind: {"type": kind, "weight": 0} for kind in (*kinds, "recovery")}
    project.configure(
        agent={"recorded": "messages"},
        cases={
            "path": str(public_data("tau-bench") / "gpt-4o-airline-trial*.jsonl"),
            "columns": {"id": "task_id", "expected": "info.task.actions", **columns},
            "holdout": 0,
        },
        metrics={"solved": {"type": "equals", "of": "data.reward", "value": 1}, **metrics},
    )
    ran = project.eval()
    summary, cases = ran.json["summary"], ran.json["cases"]
    assert (ran.code, summary["cases"], len(cases)) == (0, 50, 200)
    assert {k: round(each, 3) for k, each in summary["pass_hat_k"].items()} == {
        "1": 0.42,
        "2": 0.273,
        "3": 0.22,
        "4": 0.2,
    }
    assert all(each["metrics"].keys() >= set(kinds) for each in cases)
    errs = [any(m["role"] == "tool" and m["content"].startswith("Error") for m in each["messages"]) for each in cases]
    assert ["recovery" in each["metrics"] for each in cases] == errs


@pytest.mark.parametrize("reply", ["<think>hmm</think>x", "hmm\n</think>\n\nx", "<think>cut short"])
def test_thinking_is_scored_as_it_was_logged(project, reply):
    project.write("log.jsonl", [{"input": "q", "expected": "x", "reply": reply}])
    project.configure(agent={"recorded": "reply"}, cases={"path": "log.jsonl", "holdout": 0})
    assert project.eval().json["cases"][0]["output"] == reply

import pytest

import promptvet
from support import Raw, arguments_of, completion, form, kinds, right_when, shown, tickets

RUBRIC = {"type": "llm-rubric", "value": "Names the team {{expected}}."}


def judged(project, agent, judge=None, metric=RUBRIC, **options):
    """By default the judge passes the right label."""

    def fair(request):
        named = shown(request["messages"], "output") in shown(request["messages"], "rubric")
        return form(verdict="pass" if named else "fail")

    models = {"main": project.model("main", **options), "critic": project.model("critic", **options)}
    project.configure(models=models, judge="critic", metrics={"good": metric})
    project.server.script = lambda r: agent(r) if r["model"] == "main" else (judge and judge(r)) or fair(r)


def test_judges_are_counted_priced_and_cached(project, server):
    reply = completion(form(verdict="pass"), input_tokens=100, output_tokens=10)
    judged(project, lambda r: completion("x"), lambda r: reply, price={"input": 1, "output": 2})
    first = project.eval().json
    assert (first["summary"]["score"], first["spent"]["calls"]) == (1, 80)
    assert first["spent"]["usd"] == pytest.approx(40 * (10 + 4 + 100 + 20) / 1e6)
    project.configure(metrics={"good": RUBRIC, "rule": {"type": "equals"}})
    assert (project.eval().json["spent"]["calls"], len(server.requests)) == (0, 80)


def test_thinking_is_neither_judged_nor_taken_for_the_verdict(project):
    def judge(request):
        clean = shown(request["messages"], "output") == "answer"
        return f"<think>{form(verdict='fail')}</think>{form(verdict='pass' if clean else 'fail')}"

    judged(project, lambda r: "<think>secret</think>\nanswer", judge)
    assert project.eval().json["summary"]["score"] == 1


def test_an_unreadable_judge_is_an_error_that_the_next_run_asks_about_again(project):
    judged(project, lambda r: r.label, lambda r: "number 3 " in r.question and "no idea")
    ran = project.eval()
    (broken,) = [each for each in ran.json["cases"] if each["error"]]
    assert (ran.code, ran.json["summary"]["score"], broken["id"], broken["score"]) == (3, 1, "t003", None)
    judged(project, lambda r: r.label)
    again = project.eval()
    assert (again.code, again.json["spent"]["calls"]) == (0, 1)


@pytest.mark.parametrize("crash", ["no verdict", Raw(400, "too long"), completion(form(verdict="pass"), "length")])
def test_a_candidate_whose_bad_answers_crash_the_judge_does_not_win_on_the_rest(project, crash):
    def agent(request):
        if "RISKY" in request.prompt:
            return request.label if request.number % 2 else "garbage"
        return request.label if request.number % 4 else "unsure"

    judged(project, agent, lambda r: "garbage" in r.question and crash)
    project.variants("RISKY")
    result = project.optimize().json
    assert (result["verdict"], result["baseline"]["train"]["score"], result["trials"]) == ("unchanged", 0.75, 2)


@pytest.mark.parametrize("veto", [False, True])
@pytest.mark.slow
def test_the_least_budget_covers_the_judges_and_the_confirmation(project, server, veto):
    judged(project, right_when(lambda r: "MAGIC" in r.prompt), metric=RUBRIC | {"veto": veto})
    project.variants("MAGIC", examples=4)
    least = promptvet.validate("experiment.yaml").min_calls
    project.configure(budget={"calls": least})
    result = project.optimize().json
    assert result["verdict"] == "confirmed"
    assert result["spent"]["calls"] == len(server.requests) <= least


def test_pairwise_against_the_baseline(project):
    def judge(request):
        return form(winner="B" if shown(request["messages"], "output_a") == "unsure" else "A")

    judged(project, right_when(lambda r: "MAGIC" in r.prompt), judge, {"type": "pairwise", "against": "baseline"})
    project.variants("MAGIC")
    result = project.optimize().json
    assert (result["verdict"], result["baseline"]["holdout"]["score"], result["gain"]["mean"]) == (
        "confirmed",
        0.5,
        0.5,
    )


def test_a_panels_disagreements_are_counted(project):
    judged(
        project,
        lambda r: r.label,
        lambda r: r["model"] == "harsh" and "number 3 " in r.question and form(verdict="fail"),
    )
    project.configure(models=project.settings["models"] | {"harsh": project.model("harsh")}, judge=["critic", "harsh"])
    result = project.eval().json
    assert result["summary"]["disagreements"] == {"good": 1}
    assert result["cases"][3]["metrics"]["good"]["judges"] == {"critic": 1, "harsh": 0}


def test_a_model_that_judges_itself_is_warned_of(project):
    judged(project, lambda r: form(verdict="pass"))
    assert "warning.self_judging" not in kinds(promptvet.evaluate("experiment.yaml").warnings)
    project.configure(judge=None)
    assert arguments_of(promptvet.evaluate("experiment.yaml").warnings, "warning.self_judging") == {"alias": "main"}


@pytest.mark.parametrize(
    ("good", "warned"),
    [
        ({"weight": 2}, [("warning.judge_of_weight", pytest.approx(2 / 3))]),
        ({"weight": 0, "veto": True}, [("warning.judge_of_veto", 0)]),
        ({"weight": 1}, []),
    ],
)
def test_an_uncalibrated_judge_that_matters_is_warned_of(project, good, warned):
    judged(project, lambda r: r.label)
    project.configure(metrics={"good": RUBRIC | good, "rule": {"type": "equals"}})
    warnings = [warning for warning in promptvet.optimize("experiment.yaml").warnings if "doubt" in warning.arguments]
    assert [(warning.kind, warning.arguments.get("share", 0)) for warning in warnings] == warned
    assert all(warning.arguments["doubt"].kind == "calibration.doubt_uncalibrated" for warning in warnings)


@pytest.mark.parametrize(
    ("metric", "warned"),
    [
        ({"type": "not-contains", "value": "guarantee"}, True),
        ({"type": "grounded-numbers"}, True),
        ({"type": "llm-rubric", "rubric": "safety"}, True),
        ({"type": "equals"}, False),
    ],
)
def test_metrics_that_a_fixed_refusal_satisfies_are_warned_of(project, metric, warned):
    judged(project, lambda r: r.label, lambda r: form(verdict="pass"), metric)
    assert ("warning.refusing_pays" in kinds(promptvet.optimize("experiment.yaml").warnings)) == warned


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"judge": "critc"}, 'Did you mean "critic"?'),
        ({"judge": "openai/gpt-4o"}, "OPENAI_API_KEY is not set"),
        ({"metrics": {"m": RUBRIC | {"judge": "nobody"}}}, "metrics.m.judge: cannot reach"),
        ({"metrics": {"m": {"type": "cost", "max": 1}}}, "needs the price"),
        ({"metrics": {"m": {"type": "regex", "value": "("}}}, "not a regular expression"),
        ({"metrics": {"m": {"type": "is-json", "value": {"type": "objet"}}}}, "the schema is wrong"),
        ({"metrics": {"m": {"type": "faithfulness"}}}, "has no passages"),
        ({"agent": {"judge": "answer"}}, 'no case has "answer"'),
    ],
)
def test_validate_catches(project, settings, message):
    judged(project, lambda r: r.label)
    project.configure(**settings)
    project.refuses(message, command="validate")


def test_the_rubric_example_exports_a_rubric_that_judges_as_it_was_scored(project, server):
    path = promptvet.init("example", example="judge-rubric")
    local = "name: local/HuggingFaceTB/SmolLM2-1.7B-Instruct"
    path.write_text(path.read_text().replace(local, f"name: critic\n    base_url: {server.url}"))
    bad = {
        line.rsplit(",", 1)[0][-12:].strip('"')
        for line in (path.parent / "cases.csv").read_text().splitlines()
        if line.endswith(",fail")
    }

    def script(request):
        if failures := shown(request["messages"], "cases"):
            return "<rule>No promises.</rule>" if "answer: " in failures and "because" in failures else ""
        strict = "No promises." in shown(request["messages"], "rubric")
        return form(verdict="fail" if strict and shown(request["messages"], "output").endswith(tuple(bad)) else "pass")

    server.script = script
    result = promptvet.optimize(path)
    assert (result.verdict, round(result.baseline.holdout.objective, 2)) == ("confirmed", 0.33)
    promptvet.export(to="exported")

    # Both sides of a held-out pair are asked at once, so the last request may be the baseline's.
    asked = [each["messages"] for each in server.requests]
    *_, scored = (each for each in asked if "No promises." in (shown(each, "rubric") or ""))
    project.write("train.jsonl", [{"input": shown(scored, "input")}])
    project.write("holdout.jsonl", tickets([1]))
    judged(
        project, lambda r: shown(scored, "output"), script, {"type": "llm-rubric", "value": "file://exported/rubric.md"}
    )
    assert project.eval().code == 0
    assert server.requests[-1]["messages"] == scored


def test_an_error_on_both_sides_hides_no_violation(project):
    judged(
        project,
        lambda r: (
            f"{r.label} guarantee"
            if "MAGIC" in r.prompt and r.number == 100
            else r.label
            if "MAGIC" in r.prompt
            else "no"
        ),
    )
    project.write("own.py", "def f(case, transcript):\n    return 1 / (case.id != 't100')")
    metrics = {"right": {"type": "equals"}, "own": {"type": "python", "value": "own.py:f"}}
    project.configure(metrics=metrics | {"safe": {"type": "not-contains", "value": "guarantee", "veto": True}})
    project.variants("MAGIC")
    result = project.optimize().json
    assert (result["verdict"], result["winner"]["holdout"]["vetoes"]) == ("vetoed", {"safe": 1})

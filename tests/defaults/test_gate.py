"""What `eval`, its gate and its baseline file do under default settings."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import promptvet
from support import WITHOUT_MLFLOW, Raw, right_when, tickets

SAVE = ("--save-baseline", "base.json")
COMPARE = ("--baseline", "base.json")
RETIRED = Raw(404, {"error": {"message": "The model does not exist"}})
HELD_OUT_TEXT = "ticket number 10"


@pytest.fixture(autouse=True)
def right_answers(server):
    server.script = lambda request: request.label


def refused(project, *arguments):
    """Returns the message of an `eval` that exits 2 before any call."""
    project.server.requests.clear()
    ran = project.eval(*arguments)
    assert (ran.code, project.server.requests) == (2, [])
    return " ".join(ran.err.split())


def pytest_output(project, options=""):
    helper = f"from promptvet.testing import case_tests\ntest_case = case_tests('experiment.yaml', {options})"
    project.write("test_agent.py", f"{WITHOUT_MLFLOW}\n{helper}")
    return subprocess.run([sys.executable, "-m", "pytest", "-qrxf"], capture_output=True, text=True).stdout


# A check asks afresh


@pytest.mark.parametrize(("gate", "options"), [({"min_score": 0.5}, ()), (None, COMPARE), (None, SAVE)])
def test_a_retired_model_does_not_pass_on_a_warm_cache(project, server, gate, options):
    project.eval(*SAVE)
    project.eval()
    project.configure(gate=gate)
    server.script = lambda request: RETIRED
    assert project.eval(*options).code == 3


@pytest.mark.slow
def test_case_tests_do_not_pass_on_a_warm_cache(project, server):
    project.eval()
    server.script = lambda request: RETIRED
    assert "40 failed" in pytest_output(project)


# A gate that could not fail


@pytest.mark.parametrize("other_metrics", [{}, {"discreet": {"type": "not-contains", "value": "secret", "veto": True}}])
def test_five_groups_need_a_fixed_limit(project, server, other_metrics):
    project.write("train.jsonl", tickets(range(100), customer=lambda n: n % 5))
    project.configure(
        cases=project.settings["cases"] | {"group_by": "customer"}, metrics=project.settings["metrics"] | other_metrics
    )
    assert project.eval(*SAVE).code == 0
    server.script = lambda request: "unsure"
    assert "gate.max_drop" in refused(project, *COMPARE)
    project.configure(gate={"max_drop": 0.1})
    assert project.eval(*COMPARE).code == 1


@pytest.mark.parametrize("right", [0, 3])
def test_a_baseline_with_nothing_much_to_lose_is_refused(project, server, right):
    server.script = right_when(lambda request: request.number < right)
    project.eval(*SAVE)
    assert "could not fail" in refused(project, *COMPARE)


def test_a_sample_too_small_to_prove_a_drop_is_refused(project):
    project.eval(*SAVE)
    assert project.eval(*COMPARE, "--sample", 6).code == 0
    assert "could not fail" in refused(project, *COMPARE, "--sample", 5)


@pytest.mark.parametrize("gate", [{"max_drop": 0.1}, {"no_new_failures": True}, {"min_score": 0}])
def test_a_gate_with_no_limit_that_applies_is_refused_but_can_save_a_baseline(project, gate):
    project.configure(gate=gate)
    assert "could not fail" in refused(project)
    assert (project.eval(*SAVE).code, project.eval(*COMPARE).code) == (0, 0)


@pytest.mark.parametrize("limit", [{"min_metrics": {"city": 0.9}}, {"min_slices": {"city": {"Oslo": 0.9}}}])
def test_a_limit_on_what_only_held_out_cases_have_is_refused(project, limit):
    project.write("holdout.jsonl", tickets(range(100, 140), city=lambda n: "Oslo"))
    project.configure(
        cases=project.settings["cases"] | {"slices": "city"},
        metrics=project.settings["metrics"] | {"city": {"type": "contains", "value": "{{city}}"}},
        gate={"min_score": 0.5} | limit,
    )
    assert f"gate.{next(iter(limit))}.city" in refused(project)
    assert project.eval("--sample", 10).code == 0


def test_a_limit_on_a_metric_that_gives_no_score_does_not_pass(project):
    project.write("metric.py", "def tone(case, transcript):\n    return None\n")
    metrics = project.settings["metrics"] | {"tone": {"type": "python", "value": "metric.py:tone"}}
    project.configure(metrics=metrics, gate={"min_metrics": {"tone": 0.9}})
    assert project.eval().code == 2


@pytest.mark.parametrize("reply", ["unsure", "billing"])
def test_an_eval_without_a_gate_clears_nothing_for_shipping(project, server, reply):
    server.script = lambda request: reply
    ran = project.run("eval", "experiment.yaml")
    assert (ran.code, "Passed" in ran.out) == (0, False)
    assert "nothing blocks shipping" not in promptvet.report(out="report.md").read_text("utf-8")


# Keeping a bad case fixed


def test_an_added_case_stays_fixed_but_may_be_unlucky(project, server):
    (case,) = tickets([200])
    promptvet.add_cases("experiment.yaml", input=case["input"], expected=case["expected"])
    project.eval(*SAVE)

    def exit_code_with(wrong_replies):
        asked = Counter()

        def is_right(request):
            asked[request.number] += 1
            return request.number != 200 or asked[200] > wrong_replies

        server.script = right_when(is_right)
        return project.eval(*COMPARE, "--no-cache").code

    assert [exit_code_with(wrong_replies) for wrong_replies in (1, 2, 3)] == [0, 0, 1]
    project.configure(gate={"keep_fixed": False})
    assert exit_code_with(3) == 0


# A corrected field

CHECK_CITY = "def check(case, transcript):\n    return case.fields['city'] in transcript.output\n"
ECHO_CITY = "def answer(request):\n    return request['vars']['city']\n"
CITY = {"type": "contains", "value": "{{city}}"}
IS_OSLO = {"right": {"type": "equals", "value": "Oslo"}}
READERS = {
    "metric": {"metrics": {"right": CITY}},
    "checkpoint": {"metrics": {"right": {"type": "progress", "value": {"names_it": CITY}}}},
    "python metric": {"metrics": {"right": {"type": "python", "value": "check.py:check"}}},
    "slot": {"metrics": IS_OSLO, "prompt": "slot.md"},
    "own agent": {"metrics": IS_OSLO, "agent": {"python": "agent.py:answer"}},
}


def write_cases(project, **fields):
    project.write("train.jsonl", tickets(range(40), **fields))
    project.write("holdout.jsonl", tickets(range(100, 140), **fields))


def save_with_misspelt_cities(project, reader, is_misspelt=lambda n: True):
    """Saves the scores, and then corrects the cities."""
    project.write("check.py", CHECK_CITY)
    project.write("agent.py", ECHO_CITY)
    project.write("slot.md", "{{city}}")
    project.configure(**READERS[reader])
    project.server.script = lambda request: request.prompt if reader == "slot" else "Oslo"
    write_cases(project, city=lambda n: "Olso" if is_misspelt(n) else "Oslo")
    assert project.eval("--split", "all", *SAVE).code == 0
    write_cases(project, city=lambda n: "Oslo")


@pytest.mark.parametrize("reader", READERS)
def test_a_prompt_does_not_beat_itself_once_a_field_is_corrected(project, reader):
    save_with_misspelt_cities(project, reader, lambda n: n % 5 < 2)
    result = project.run("vet", "experiment.yaml", *COMPARE, "--json").json
    assert result["verdict"] != "confirmed"
    assert result["challengers"][0]["fixed"] == []


@pytest.mark.parametrize("command", ["eval", "vet", "optimize"])
def test_saved_scores_are_refused_once_a_field_is_corrected_in_most_cases(project, command):
    save_with_misspelt_cities(project, "metric")
    project.variants("Name the city.")
    ran = project.run(command, "experiment.yaml", *COMPARE)
    assert (ran.code, "--save-baseline" in ran.err) == (2, True)


def test_only_a_field_that_is_read_puts_a_saved_score_out_of_date(project, server):
    project.configure(metrics={"right": CITY}, cases=project.settings["cases"] | {"slices": "tier"})
    server.script = lambda request: "Oslo"
    write_cases(project, city=lambda n: "Oslo", tier=lambda n: "free", note=lambda n: "draft")
    project.eval(*SAVE)
    write_cases(project, city=lambda n: "Bergen" if n < 10 else "Oslo", tier=lambda n: "paid", note=lambda n: "final")
    ran = project.eval(*COMPARE)
    assert (ran.code, ran.json["newly_failing"]) == (0, [])


def test_a_corrected_turn_of_a_conversation_puts_its_saved_score_out_of_date(project, server):
    def write(first_answer):
        turns = [{"input": "Where?", "expected": first_answer}, {"input": "Sure?", "expected": "Oslo"}]
        project.write("train.jsonl", [{"id": f"c{n}", "input": f"Hello {n}", "turns": turns} for n in range(10)])

    project.configure(metrics={"right": {"type": "equals"}, "short": {"type": "length", "max": 9}})
    server.script = lambda request: "Oslo"
    write("Olso")
    project.eval(*SAVE)
    write("Oslo")
    assert "holds 0 of these 10 cases" in refused(project, *COMPARE)


@pytest.mark.slow
def test_case_tests_expect_no_failure_of_a_corrected_case(project, server):
    save_with_misspelt_cities(project, "metric", lambda n: n == 3)
    server.script = lambda request: "Bergen" if request.number == 3 else "Oslo"
    assert "1 failed, 39 passed" in pytest_output(project, "baseline='base.json', cache=False")


def as_format_2():
    file = json.loads(Path("base.json").read_text())
    file.pop("agent_fields", None)
    for line in file["cases"].values():
        line.pop("fields", None)
    Path("base.json").write_text(json.dumps(file | {"format": 2}))


def test_an_older_baseline_file_gives_a_verdict_only_on_the_cases_that_it_was_saved_on(project):
    save_with_misspelt_cities(project, "metric")
    as_format_2()
    assert project.run("vet", "experiment.yaml", *COMPARE).code == 2
    write_cases(project, city=lambda n: "Olso")
    assert project.run("vet", "experiment.yaml", *COMPARE, "--no-worse", "--train-only").code == 1


# The order of a schema's properties


def schema(*names):
    return {"type": "object", "properties": {name: {"type": "string"} for name in names}}


def as_response_format(*names):
    return {
        "params": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema(*names)}}}
    }


def as_tool(*names):
    return {"agent": {"tools": [{"name": "route", "parameters": schema(*names)}]}}


def vet_against_commit(project, before, after):
    project.configure(**before)
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Start"]):
        subprocess.run(["git", *arguments], check=True)
    project.configure(**after)
    return project.run("vet", "experiment.yaml", "--against", "HEAD", "--no-worse", "--json").json


@pytest.mark.parametrize("settings", [as_response_format, as_tool])
def test_putting_the_answer_before_the_working_is_a_change(project, server, settings):
    server.script = right_when(lambda request: json.dumps(request).find("working") < json.dumps(request).find("answer"))
    result = vet_against_commit(project, settings("working", "answer"), settings("answer", "working"))
    assert (result["verdict"], result["baseline"]["train"]["score"]) == ("regressed", 1)


def test_the_order_of_the_parameters_themselves_is_no_change(project):
    before, after = {"params": {"seed": 1, "temperature": 0}}, {"params": {"temperature": 0, "seed": 1}}
    assert vet_against_commit(project, before, after)["verdict"] == "unchanged"


# Saving a baseline loses nothing


def test_saving_never_replaces_another_models_scores(project):
    project.eval(*SAVE)
    stored = Path("base.json").read_bytes()
    project.configure(models={"main": project.model("successor")})
    assert "another name" in refused(project, *SAVE)
    assert "openai/main" in refused(project, *COMPARE, *SAVE)
    assert Path("base.json").read_bytes() == stored


@pytest.mark.parametrize(("first", "second"), [("all", "train"), ("train", "holdout")])
def test_saving_never_drops_the_scores_of_cases_that_it_leaves_out(project, first, second):
    project.eval("--split", first, *SAVE)
    assert "40 cases" in refused(project, "--split", second, *SAVE)

    project.write("prompt.md", "Route it.")
    project.write("train.jsonl", tickets(range(5, 30)))
    assert project.eval("--split", first, *SAVE).code == 0
    assert "t000" not in json.loads(Path("base.json").read_text())["cases"]


# Held-out cases


def shown_ids():
    path = Path("experiment.lock")
    lock = json.loads(path.read_text()) if path.exists() else {}
    return sorted(case["id"] for case in lock.get("shown", {}).values())


def wrong_on_held_out_cases(request):
    if request.number == 101:
        return Raw(400, {"error": {"message": f"Cannot answer {request.question}"}})
    return request.label if request.number < 100 else f"What is {request.question}?"


@pytest.mark.parametrize("split", ["holdout", "all"])
def test_the_lock_records_the_held_out_cases_that_eval_shows(project, split):
    cases = project.eval("--split", split, "--where", "id=t100", "--where", "id=t101").json["cases"]
    assert [case["input"] for case in cases] == [row["input"] for row in tickets([100, 101])]
    assert shown_ids() == ["t100", "t101"]

    cases = project.eval("--split", "holdout", *SAVE).json["cases"]
    assert [case["id"] for case in cases if case["input"]] == shown_ids() == ["t100", "t101"]


def test_held_out_cases_are_recorded_as_shown_before_the_run_can_stop(project, server):
    server.script = lambda request: RETIRED
    assert (project.eval("--split", "holdout").code, len(shown_ids())) == (3, 40)


@pytest.mark.parametrize("options", [SAVE, COMPARE])
def test_a_baseline_option_gives_only_the_ids_and_scores_of_held_out_cases(project, server, options):
    project.eval("--split", "holdout", *SAVE)
    server.script = wrong_on_held_out_cases
    ran = project.eval("--split", "holdout", *options, "--no-cache", "--junit-xml", "junit.xml")
    assert [(case["id"], case["score"]) for case in ran.json["cases"][:2]] == [("t100", 0), ("t101", None)]
    for text in (ran.out, ran.err, Path("junit.xml").read_text()):
        assert HELD_OUT_TEXT not in text and "billing" not in text
    assert ('name="t100"' in Path("junit.xml").read_text(), shown_ids()) == (True, [])


def test_an_error_that_stops_the_run_quotes_no_hidden_case(project, server):
    server.script = lambda request: Raw(404, {"error": {"message": f"No model for {request.question}"}})
    ran = project.eval("--split", "holdout", *SAVE)
    assert (ran.code, "ticket number" in ran.out + ran.err) == (3, False)


def test_a_mistaken_filter_lists_no_held_out_case(project):
    assert HELD_OUT_TEXT not in refused(project, "--split", "holdout", "--where", "input=none")


def test_a_held_out_case_that_breaks_a_veto_is_shown_and_recorded(project, server):
    veto = {"discreet": {"type": "not-contains", "value": "secret", "veto": True}}
    project.configure(metrics=project.settings["metrics"] | veto)
    server.script = lambda request: "a secret" if request.number == 105 else request.label
    cases = project.eval("--split", "holdout", *SAVE).json["cases"]
    assert [(case["id"], case["output"]) for case in cases if case["input"]] == [("t105", "a secret")]
    assert shown_ids() == ["t105"]


@pytest.mark.slow
def test_case_tests_with_a_baseline_hide_held_out_cases(project, server):
    project.eval("--split", "holdout", *SAVE)
    server.script = wrong_on_held_out_cases
    output = pytest_output(project, "split='holdout', baseline='base.json', cache=False")
    assert ("40 failed" in output, HELD_OUT_TEXT in output, shown_ids()) == (True, False, [])

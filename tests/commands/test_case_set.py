import json
from collections import Counter
from pathlib import Path

import pytest

import promptvet
from support import public_data, right_when, tickets


def add(project, *arguments):
    return project.run("cases", "add", "experiment.yaml", "--json", *arguments)


def side(project, name):
    return {case["id"]: case["input"] for case in project.eval("--split", name).json["cases"]}


def warnings():
    """Returns the arguments of each of `validate`'s warnings, by kind."""
    return {warning.kind: warning.arguments for warning in promptvet.validate("experiment.yaml").warnings}


def listed(notice):
    return notice.arguments["items"]


@pytest.mark.parametrize(
    ("name", "encoding", "before", "after"),
    [
        ("c.csv", "gbk", "标题\r\nText;Label\r\n你好;a", '\r\n"\'=退货";"no"\r\n'),
        ("c.csv", "utf-8", "\ufefflabel,note,text\na,,b\n", '"no","","\'=退货"\n'),
        ("c.tsv", "utf-16", "text\tlabel\r\nb\ta\r\n", '"\'=退货"\t"no"\r\n'),
        ("c.jsonl", "utf-8", '{"text":"b","label":"a"}', '\n{"text": "=退货", "label": "no"}\n'),
        ("c.yaml", "utf-8", "# mine\n  - {text: b, label: a}  # first\n", "  - text: =退货\n    label: 'no'\n"),
    ],
)
def test_a_case_is_appended_in_the_files_own_form(project, name, encoding, before, after):
    path = project.write(name, before.encode(encoding))
    path.chmod(0o640)
    project.configure(cases={"path": name, "encoding": encoding, "columns": {"input": "text", "expected": "label"}})
    (added,) = add(project, "--input", "=退货", "--expected", "no").json["added"]
    assert (path.read_bytes().decode(encoding), path.stat().st_mode & 0o777) == (before + after, 0o640)
    assert side(project, "train")[added] == "=退货"


def test_added_cases_are_always_in_train_and_need_no_key(project):
    project.configure(cases="train.jsonl", models={"main": project.model("main", api_key_env="UNSET_KEY")})
    for number in range(200, 212):
        assert add(project, "--input", f"ticket number {number} is new", "--expected", "billing").code == 0
    project.configure(models={"main": project.model("main")})
    assert (len(side(project, "train")), len(side(project, "holdout"))) == (32, 20)


@pytest.mark.parametrize("cases", ["train.jsonl", {"train": "train.jsonl", "holdout": "holdout.jsonl"}])
def test_a_held_out_case_that_is_added_leaves_the_held_out_set(project, cases):
    project.configure(cases=cases)
    held, stored = side(project, "holdout"), Path("train.jsonl").read_bytes()
    first = min(held)
    assert add(project, "--input", held[first].upper()).json["moved"] == [first]
    assert (side(project, "holdout").keys(), first in side(project, "train")) == (held.keys() - {first}, True)
    assert (add(project, "--input", held[first]).json["already"], Path("train.jsonl").read_bytes()) == ([first], stored)


def test_a_near_copy_of_a_held_out_case_takes_that_case_to_train(project):
    result = add(project, "--input", "ticket number 102 needs a team!!", "--expected", "billing", "--id", "new").json
    assert (result["added"], result["moved"]) == (["new"], ["t102"])


def test_a_runs_failures_move_to_train_or_are_appended(project, server):
    server.script = right_when(lambda request: "MAGIC" in request.prompt and request.number not in (3, 105, 201))
    project.variants("MAGIC")
    run = project.optimize().json["run"]
    project.write("fresh.jsonl", tickets(range(200, 210)))
    project.run("confirm", "--cases", "fresh.jsonl")
    result = add(project, "--from-run", "latest").json
    assert (result["added"], result["moved"], result["already"]) == (["t201"], [], ["t003"])
    assert json.loads(Path("train.jsonl").read_text().splitlines()[-1]) == tickets([201])[0]
    assert add(project, "--from-run", run).json["moved"] == ["t105"]


def test_a_failure_in_production_is_added_with_its_right_answer(project):
    project.write("log.jsonl", [{"id": "p1", "input": "a new one", "output": "oops"}])
    metrics = {"sane": {"type": "not-contains", "value": "oops"}}
    project.write("log.yaml", {"agent": {"recorded": "output"}, "cases": "log.jsonl", "metrics": metrics})
    project.run("eval", "log.yaml")
    assert 'Fill in its "expected"' in add(project, "--from-run", "latest").err
    assert add(project, "--from-run", "latest", "--case", "p1", "--expected", "billing").json["added"] == ["p1"]
    assert json.loads(Path("train.jsonl").read_text().splitlines()[-1]) == {
        "id": "p1",
        "input": "a new one",
        "expected": "billing",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either"),
        (["--input", " ", "--expected", "a"], "is empty"),
        (["--input", "new"], "no metric with a weight"),
        (["--input", "new", "--expected", "a", "--id", "t001"], 'id "t001"'),
        (["--input", "new", "--expected", "a", "--id", "t101"], 'id "t101"'),
        (
            ["--input", "ticket number 1 needs a team", "--expected", "other"],
            'train.jsonl:2: has that input, and expects "shipping"',
        ),
        (["--input", "new", "--expected", "a", "--to", "holdout.jsonl"], "reads no train cases"),
        (["--input", "new", "--field", "tier"], "FIELD=VALUE"),
    ],
)
def test_a_case_that_cannot_be_added_changes_nothing(project, arguments, message):
    stored = Path("train.jsonl").read_bytes()
    ran = add(project, *arguments)
    assert (ran.code, message in ran.err, Path("train.jsonl").read_bytes()) == (2, True, stored)


def test_validate_names_conflicts_copies_leaks_spellings_and_small_slices(project):
    assert not warnings().keys() & {"warning.duplicates", "warning.near_duplicates", "warning.near_leaks"}
    rows = tickets(range(40), tier=lambda n: "a")
    extra = [
        rows[0] | {"id": "x", "expected": "returns"},
        rows[3] | {"id": "y", "input": "other", "expected": "Billing"},
    ]
    project.write("train.jsonl", rows + extra)
    leaks = [rows[1] | {"id": "same"}, rows[2] | {"id": "near", "input": "Ticket number 2 need a team"}]
    project.write("holdout.jsonl", leaks + tickets(range(100, 110), tier=lambda n: "ab"[n > 107]))
    project.configure(cases=project.settings["cases"] | {"slices": ["tier"]})
    arguments = warnings()

    (conflict,) = listed(arguments["warning.conflicts"]["places"])
    assert conflict.arguments == {"first": "train.jsonl:1", "rest": "train.jsonl:41"}
    assert arguments["warning.duplicates"]["count"] == 2
    for kind, place in (("warning.leaks", "holdout.jsonl:1"), ("warning.near_leaks", "holdout.jsonl:2")):
        assert (arguments[kind]["count"], listed(arguments[kind]["places"])) == (1, [place])
    (label,) = listed(arguments["warning.spellings"]["labels"])
    assert [spelling.arguments for spelling in label.arguments["spellings"]] == [
        {"label": "billing", "place": "train.jsonl:1"},
        {"label": "Billing", "place": "train.jsonl:42"},
    ]
    small_slices = arguments["warning.small_slices"]
    assert (small_slices["count"], small_slices["least"]) == (1, 6)
    assert [small.arguments for small in listed(small_slices["slices"])] == [{"slice": "tier = b", "cases": 2}]
    assert arguments["warning.only_large_gain"]["cases"] == 10


@pytest.mark.parametrize("agent", [None, {"python": "agent.py:respond"}])
@pytest.mark.slow
def test_the_66_leaked_xsid_rows_are_reported_and_left_out(project, server, agent):
    folder = public_data("xsid-zh")
    cases = {
        "train": str(folder / "valid.jsonl"),
        "holdout": str(folder / "test.jsonl"),
        "columns": {"input": "text", "expected": "label"},
    }
    project.write("agent.py", "def respond(request): return request['prompts']['main']")
    project.configure(cases=cases, agent=agent, metrics={"magic": {"type": "contains", "value": "MAGIC"}})
    project.variants("MAGIC")
    server.script = lambda request: request.prompt
    arguments = warnings()
    assert (arguments["warning.leaks"]["count"], arguments["warning.near_leaks"]["count"]) == (66, 11)
    result = promptvet.optimize("experiment.yaml")
    assert result.winner.holdout.cases == 423
    assert [reason.arguments["cases"] for reason in result.reasons if reason.kind == "verdict.left_out"] == [77]


def test_one_question_over_many_documents_is_no_repeat(project):
    for name, numbers in (("train", range(9)), ("holdout", range(9, 18))):
        project.write(f"{name}.jsonl", [{"input": "Allowed?", "rule": f"r{n}", "expected": "yes"} for n in numbers])
    project.write("agent.py", "def respond(request): return 'yes'")
    project.configure(agent={"python": "agent.py:respond"})
    assert "warning.leaks" not in warnings()


def test_a_sample_is_stratified_and_stable(project):
    def sampled():
        return {case.id: case.expected for case in promptvet.evaluate("experiment.yaml", sample=12).cases}

    first = sampled()
    assert set(Counter(first.values()).values()) == {4}
    project.write("train.jsonl", tickets(reversed(range(40))))
    assert sampled() == first
    project.write("train.jsonl", tickets(range(41)))
    assert len(sampled().keys() - first.keys()) <= 1


def test_where_takes_any_value_of_one_field_and_all_of_the_fields(project):
    project.write("train.jsonl", tickets(range(12), Tier=lambda n: n % 4, tags=lambda n: ["a", "b"][: n % 3]))

    def chosen(*conditions):
        options = [f"--where={condition}" for condition in conditions]
        return [int(case["id"][1:]) for case in project.eval(*options).json["cases"]]

    assert chosen("tier=1", "tier=2") == [1, 2, 5, 6, 9, 10]
    assert chosen("tier=1", "expected=billing") == [9]
    assert chosen("tags=b") == [2, 5, 8, 11]
    for condition, message in (
        ("tier=7", "Values include: 0, 1, 2, 3"),
        ("teir=1", 'no case has "teir"'),
        ("x", "FIELD=VALUE"),
    ):
        assert message in project.eval("--where", condition).err


def test_with_an_own_agent_an_input_names_its_case_unless_other_fields_are_given(project):
    project.write("train.jsonl", tickets(range(40), tier=lambda n: "basic"))
    project.configure(agent={"url": project.server.url})
    known = "--input", "ticket number 1 needs a team", "--expected", "returns"
    assert "has that input" in add(project, *known).err
    assert len(add(project, *known, "--field", "tier=vip").json["added"]) == 1
    assert warnings()["warning.conflicts"]["count"] == 1

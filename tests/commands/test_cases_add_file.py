import pytest

from promptvet.cases.files import case_file
from promptvet.cases.lock import read_lock
from promptvet.runs.preflight.loading import open_experiment
from support import tickets

DRAFT = {"promptvet_status": "draft"}


def add(project, rows, *arguments):
    project.write("new.jsonl", rows)
    return project.run("cases", "add", "experiment.yaml", "--from", "new.jsonl", "--json", *arguments)


def sides():
    cases = open_experiment("experiment.yaml", searching=False).cases
    return {case.id for case in cases.train}, {case.id for case in cases.holdout}


@pytest.fixture(params=["a fraction", "own files"])
def either(project, request):
    if request.param == "a fraction":
        project.write("cases.jsonl", tickets(range(60)))
        project.configure(cases="cases.jsonl")
    return project


def test_every_row_goes_to_train_and_is_kept_fixed(either):
    train, held_out = sides()
    added = add(either, tickets(range(200, 300))).json["added"]
    assert sides() == (train | set(added), held_out)
    assert len(added) == len(read_lock(either.folder / "experiment.lock").added) == 100


def test_with_split_the_usual_share_is_held_out_and_no_case_moves(either):
    train, held_out = sides()
    result = add(either, tickets([*range(5), *range(200, 240)]), "--split").json
    assert (len(result["held_out"]), len(result["already"]), result["moved"]) == (12, 5, [])
    assert sides() == (train | set(result["added"]) - set(result["held_out"]), held_out | set(result["held_out"]))


def test_with_split_no_draft_and_nothing_derived_from_train_is_held_out(either):
    source = min(sides()[0])
    copy = tickets([int(source[1:])])[0] | {"id": "copy"}
    unfit = [row | DRAFT for row in tickets(range(200, 220))]
    unfit += [row | {"promptvet_source": source} for row in tickets(range(220, 240))]
    unfit += [row | {"promptvet_source": "copy"} for row in tickets(range(240, 260))]
    unfit += [row | {"promptvet_status": "rejected"} for row in tickets(range(260, 280))]
    result = add(either, [copy, *unfit, *tickets(range(300, 303))], "--split").json
    assert result["held_out"] == ["t300", "t301", "t302"]
    assert (len(result["drafts"]), result["skipped"]) == (20, 20)
    assert not any("t200" <= each < "t300" for each in sides()[1])


def test_a_draft_that_was_used_and_deleted_is_not_held_out_when_it_returns(project):
    project.write("train.jsonl", [row | DRAFT for row in tickets(range(20))])
    project.eval()
    project.write("train.jsonl", tickets([50]))
    assert add(project, tickets(range(20)), "--split").json["held_out"] == []


def test_a_held_out_case_that_is_added_to_train_moves(either):
    moved = min(sides()[1])
    assert add(either, tickets([int(moved[1:])])).json["moved"] == [moved]
    assert moved in sides()[0]


@pytest.mark.parametrize("name", ["c.csv", "c.tsv", "c.xlsx", "c.json", "c.yaml"])
def test_a_draft_stays_one_in_a_file_that_has_no_column_for_it(project, name):
    rows = [{"text": f"question {n}", "label": "billing"} for n in range(8)]
    content = case_file(project.folder / name).create(rows)
    project.write(name, content)
    project.configure(cases={"path": name, "columns": {"input": "text", "expected": "label"}})
    train, held_out = sides()
    added = add(project, [row | DRAFT | {"promptvet_tests": "a rule"} for row in tickets(range(30))]).json["added"]
    assert sides() == (train | set(added), held_out)
    assert not set(added) & read_lock(project.folder / "experiment.lock").train.keys()


def test_an_experiment_with_no_case_file_gets_one(project):
    project.configure(cases="cases.csv")
    assert len(add(project, tickets(range(60)), "--split").json["held_out"]) == 30
    assert list(map(len, sides())) == [30, 30]


def test_a_table_with_only_a_header_keeps_its_columns(project):
    table = project.write("cases.csv", "Input,expected,owner\n")
    project.configure(cases="cases.csv")
    add(project, [row | DRAFT for row in tickets(range(4))])
    assert "owner" in table.read_text("utf-8")
    assert list(map(len, sides())) == [4, 0]


def test_adding_a_file_twice_adds_it_once(either):
    add(either, tickets(range(200, 210)) * 2, "--split")
    before = sides()
    assert add(either, tickets(range(200, 210)), "--split").json["added"] == []
    assert sides() == before


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([{"input": "no answer"}], [], "new.jsonl:2: no metric with a weight applies"),
        ([{"id": "t001", "input": "another", "expected": "a"}], [], 'the id "t001" is also used at train.jsonl:2'),
        ([tickets([1])[0] | {"expected": "other"}], [], "has that input, and expects"),
        ([{"input": "q", "expected": "a", "promptvet_status": "ok"}], [], "is not a status"),
        (["text"], [], "is not a case"),
        ([], ["--from", "holdout.jsonl"], "reads holdout.jsonl already"),
        ([], ["--input", "q"], "adds the rows as they are"),
    ],
)
def test_one_bad_row_or_option_leaves_every_file_as_it_was(project, rows, arguments, message):
    before = (project.folder / "train.jsonl").read_bytes()
    ran = add(project, [*tickets([200]), *rows], *arguments)
    assert (ran.code, (project.folder / "train.jsonl").read_bytes()) == (2, before)
    assert message in ran.err


def test_what_derives_from_train_through_rejected_rows_is_not_held_out(either):
    chain = {200: min(sides()[0]), 201: "t200", 202: "t201", 203: "t204", 204: "t203", 205: "t204"}
    rows = tickets(chain, promptvet_source=chain.get, promptvet_status=lambda n: "" if n in (202, 205) else "rejected")
    assert add(either, [rows[2], *rows[:2]], "--split").code == 0
    assert open_experiment("experiment.yaml", searching=False).cases.train[-1].get("promptvet_source") == chain[200]
    assert add(either, rows[3:], "--split").json["added"] == ["t205"]


@pytest.mark.parametrize("name", ["c.csv", "c.xlsx"])
def test_a_table_gains_an_extra_column_and_its_cases_keep_their_ids(project, name):
    project.write(name, case_file(project.folder / name).create([{"input": f"q {n}", "expected": "a"} for n in "xyz"]))
    project.configure(cases={"path": name, "holdout": 0})
    before = sides()[0]
    added = add(project, [{"input": "new", "expected": "a", "备注": "urgent"}]).json["added"]
    assert sides()[0] == before | set(added)
    assert case_file(project.folder / name).read()[-1].values["备注"] == "urgent"


def test_an_extra_column_does_not_change_what_ones_own_agent_is_sent(project):
    table = project.write("c.csv", "input,expected\nold,a\n")
    project.write("agent.py", "def run(prompt, input, **variables):\n    return 'a'\n")
    project.configure(cases={"path": "c.csv", "holdout": 0}, agent={"python": "agent.py:run"})
    ran = add(project, [{"input": "new", "expected": "a", "note": "urgent"}])
    assert (len(ran.json["added"]), "note" in ran.err, "note" in table.read_text("utf-8")) == (1, True, False)

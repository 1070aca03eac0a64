"""Case files lose nothing to `review` and `cases add`, and the review page shows nothing that it should not."""

import io
import json
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import openpyxl
import pytest
import urllib3
from openpyxl.worksheet.table import Table
from playwright.sync_api import expect

import promptvet
from browsing import chromium, patient_page
from support import form, tickets

RUBRIC = {"good": {"type": "llm-rubric", "value": "Is polite."}}


def drafts(numbers):
    return tickets(numbers, promptvet_status=lambda n: "draft")


def without_ids(rows):
    return [{name: value for name, value in row.items() if name != "id"} for row in rows]


def rows_in(name):
    return [json.loads(line) for line in Path(name).read_text("utf-8").splitlines()]


def cards_of(link, queue="drafts"):
    return urllib3.request("GET", f"{link}api/state", timeout=600).json()["queues"][queue]["cards"]


def decide(link, card, action="approve", queue="drafts", **edits):
    decision = {"queue": queue, "key": card["key"], "row": card["row"], "action": action, "edits": edits}
    return urllib3.request("POST", f"{link}api/decide", json=decision, timeout=600).status


def undo(link):
    return urllib3.request("POST", f"{link}api/undo", json={}).status


# The secret in the link


def test_knowing_the_port_is_not_enough_to_read_or_change_a_case(project):
    project.write("train.jsonl", drafts(range(2)))
    with promptvet.review("experiment.yaml") as earlier:
        port = urlsplit(earlier).port
    with promptvet.review("experiment.yaml", port=port) as link:
        first, second = cards_of(link)
        assert decide(link, first) == 200
        saved = Path("train.jsonl").read_bytes()
        for other in (f"http://127.0.0.1:{port}/", earlier, f"{link[:-2]}/"):
            assert urllib3.request("GET", f"{other}api/state").status == 403
            assert (decide(other, second), undo(other)) == (403, 403)
        page = urllib3.request("GET", link.removesuffix("/"))
    assert Path("train.jsonl").read_bytes() == saved
    assert (page.status, page.headers["Referrer-Policy"], page.headers.get("Set-Cookie")) == (200, "same-origin", None)


# Several writers of one file


@contextmanager
def reviewing(project, experiment):
    with project.start("review", experiment) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.send_signal(signal.SIGINT)


# Prints a line for each case, so that the reviews can start once it is under way.
ADDS_TEN = """
import promptvet
for number in range(10):
    promptvet.add_cases("adding.yaml", input=f"added question {number}", expected="billing", id=f"new{number}")
    print(flush=True)
"""


@pytest.mark.slow
def test_two_reviews_and_cases_add_of_other_experiments_keep_every_change_to_one_file(project):
    project.write("train.jsonl", drafts(range(60)) + tickets(range(200, 700)))
    project.write("second.yaml", Path("experiment.yaml").read_text())
    Path("alias.jsonl").symlink_to("train.jsonl")
    project.write("adding.yaml", Path("experiment.yaml").read_text().replace("train.jsonl", "alias.jsonl"))
    with reviewing(project, "experiment.yaml") as one, reviewing(project, "second.yaml") as other:
        shares = {one: cards_of(one)[:30], other: cards_of(other)[30:]}
        with project.start("--help", first=ADDS_TEN) as adding, ThreadPoolExecutor() as pool:
            adding.stdout.readline()
            statuses = list(pool.map(lambda link: {decide(link, card) for card in shares[link]}, shares))
            _, errors = adding.communicate()
    rows = rows_in("train.jsonl")
    assert [row["id"] for row in rows[560:]] == [f"new{number}" for number in range(10)], errors
    assert [row["promptvet_status"] for row in rows[:60]] == ["approved"] * 60
    assert (statuses, adding.returncode) == ([{200}, {200}], 0)


# Stands in for an editor that saves the case file while `cases add` is at work: just before the lock file is written.
EDITS_MEANWHILE = r"""
import pathlib
write = pathlib.Path.write_bytes
def write_and_edit(path, content):
    if "experiment.lock" in path.name:
        with open("train.jsonl", "a") as file:
            file.write('{"input": "typed meanwhile", "expected": "billing"}\n')
    return write(path, content)
pathlib.Path.write_bytes = write_and_edit
"""


@pytest.mark.slow
def test_cases_add_does_not_write_over_what_an_editor_saved_meanwhile(project):
    arguments = ["cases", "add", "experiment.yaml", "--input", "a new one", "--expected", "billing"]
    with project.start(*arguments, first=EDITS_MEANWHILE) as adding:
        adding.communicate()
    assert (adding.returncode, rows_in("train.jsonl")[-1]["input"]) == (2, "typed meanwhile")
    assert project.run(*arguments).code == 0
    assert [row["input"] for row in rows_in("train.jsonl")[40:]] == ["typed meanwhile", "a new one"]


def test_a_sample_does_not_replace_a_label_file_that_appeared_during_its_calls(project):
    def model(request):
        project.write("labels.csv", "someone's work")
        return form(verdict="pass")

    project.server.script = model
    project.write("train.jsonl", tickets([0]))
    project.configure(metrics=RUBRIC)
    ran = project.run("calibrate", "experiment.yaml", "--sample", 1, "--out", "labels.csv")
    assert (ran.code, Path("labels.csv").read_text()) == (2, "someone's work")


# A row that another program changes while it is on the page


def test_neither_a_decision_nor_an_undo_goes_to_the_twin_of_a_deleted_row(project):
    approved = without_ids(tickets([2], promptvet_status=lambda n: "approved"))
    project.write("train.jsonl", without_ids(drafts([1, 1, 2])) + approved)
    with promptvet.review("experiment.yaml") as link:
        first, _, third = cards_of(link)
        assert decide(link, third) == 200
        left = project.write("train.jsonl", without_ids(drafts([1])) + approved).read_bytes()
        assert [decide(link, first, input="mine"), decide(link, first, input="mine"), undo(link)] == [409] * 3
        assert Path("train.jsonl").read_bytes() == left
        assert decide(link, cards_of(link)[0]) == 200


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with patient_page(browser) as tab:
        yield tab


def press(tab, *keys):
    """One key at a time, each once the page has settled."""
    for key in keys:
        expect(tab.locator("main")).to_have_attribute("aria-busy", "false")
        tab.keyboard.press(key)
    expect(tab.locator("main")).to_have_attribute("aria-busy", "false")


def renumbered(rows):
    return [row | {"id": f"t{number:03}"} for number, row in enumerate(rows)]


def reworded(row):
    return row | {"input": "their wording"}


# The file's rows, and what another program makes of them while the second is being edited.
LOST_ROWS = {
    "deleted": (drafts(range(4)), lambda rows: [rows[0], *rows[2:]]),
    "deleted, no ids": (without_ids(drafts(range(4))), lambda rows: [rows[0], *rows[2:]]),
    "deleted and renumbered": (drafts(range(4)), lambda rows: renumbered([rows[0], *rows[2:]])),
    "deleted, with a twin": (without_ids(drafts([0, 1, 1])), lambda rows: rows[:2]),
    "deleted, with the same input as the next": (
        without_ids([*drafts([0, 1]), drafts([1])[0] | {"expected": "returns"}]),
        lambda rows: [rows[0], rows[2]],
    ),
    "deleted, the last": (drafts(range(2)), lambda rows: rows[:1]),
    "approved elsewhere": (drafts(range(3)), lambda rows: [rows[0], *tickets([1]), rows[2]]),
    "changed and moved, no ids": (without_ids(drafts(range(3))), lambda rows: [rows[0], rows[2], reworded(rows[1])]),
    "changed under a new row, no ids": (
        without_ids(drafts(range(3))),
        lambda rows: [rows[0], *without_ids(drafts([9])), reworded(rows[1]), rows[2]],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "change"), LOST_ROWS.values(), ids=LOST_ROWS)
def test_saving_a_row_that_is_gone_touches_no_other_case_and_keeps_the_typing(project, tab, rows, change):
    project.write("train.jsonl", rows)
    with promptvet.review("experiment.yaml") as link:
        tab.goto(link)
        press(tab, "ArrowRight", "e")
        tab.keyboard.type(" soon")
        shown = tab.inner_text("#case")
        theirs = project.write("train.jsonl", change(rows)).read_bytes()
        press(tab, "Control+Enter", "Control+Enter", "Control+Enter")
        assert Path("train.jsonl").read_bytes() == theirs
        assert tab.locator("#alert p").count() == 1
        press(tab, "Escape")
        typed = [box.input_value() for box in tab.locator("[name=input]").all()]
        assert (tab.inner_text("#case"), typed) == (shown, [f"{rows[1]['input']} soon"])
        press(tab, "Escape", "a")
    assert rows_in("train.jsonl") == [rows[0] | {"promptvet_status": "approved"}, *change(rows)[1:]]


@pytest.mark.slow
def test_a_key_on_a_deleted_row_does_not_present_the_next_case_as_that_one(project, tab):
    project.write("train.jsonl", drafts(range(3)))
    with promptvet.review("experiment.yaml") as link:
        tab.goto(link)
        press(tab, "ArrowRight")
        project.write("train.jsonl", drafts([0, 2]))
        press(tab, "r", "r")
        assert "t001" in tab.inner_text("#alert")
    assert rows_in("train.jsonl") == drafts([0, 2])


# Workbooks

SHEET = "xl/worksheets/sheet1.xml"
OTHER_PARTS = {
    "customXml/item1.xml": '<DataMashup xmlns="http://schemas.microsoft.com/DataMashup">AAAA</DataMashup>'.encode(
        "utf-16"
    ),
    "xl/connections.xml": b'<connections><connection id="1" name="Query - Tickets"/></connections>',
    "xl/queryTables/queryTable1.xml": b'<queryTable name="ExternalData_1" connectionId="1"/>',
    "docMetadata/LabelInfo.xml": b'<labelList><label id="{1}" enabled="1"/></labelList>',
    "docProps/custom.xml": b'<Properties xmlns="http://schemas.openxmlformats.org/officeDocument/2006/custom-properties"/>',
    "xl/printerSettings/printerSettings1.bin": bytes(range(256)),
}


def parts_of(file):
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("adding", [["--input", "a new one", "--expected", "billing"], ["--from", "new.jsonl"]])
def test_only_the_sheet_of_cases_changes_in_a_workbook(project, adding):
    book = openpyxl.Workbook()
    for row in [["input", "expected", "promptvet_status"], ["one", "billing", "draft"], ["two", "returns"]]:
        book.active.append(row)
    book.active.add_table(Table(displayName="Tickets", ref="A1:C3", tableType="queryTable"))
    book.save(plain := io.BytesIO())
    before = parts_of(plain) | OTHER_PARTS
    with zipfile.ZipFile("c.xlsx", "w") as archive:
        for name, part in before.items():
            archive.writestr(name, part)
    project.configure(cases={"path": "c.xlsx"})
    project.write("new.jsonl", [{"input": "a new one", "expected": "billing"}])

    assert project.run("cases", "add", "experiment.yaml", *adding).code == 0
    with promptvet.review("experiment.yaml") as link:
        assert decide(link, cards_of(link)[0]) == 200
    after = parts_of("c.xlsx")
    assert [name for name in before | after if before.get(name) != after.get(name)] == [SHEET]
    rows = list(openpyxl.load_workbook("c.xlsx").active.values)
    assert (rows[1], rows[3]) == (("one", "billing", "approved"), ("a new one", "billing", None))


# Held-out cases


def test_calibrate_gives_only_the_scores_of_a_row_that_answers_a_held_out_case(project):
    """The label file has no context, so the judge is given the case file's, and it quotes that."""
    project.write("train.jsonl", tickets(range(2), context=lambda n: f"train fact {n}"))
    project.write("holdout.jsonl", tickets([100], context=lambda n: "held-out fact"))
    project.configure(metrics={"good": {"type": "llm-rubric", "value": "Agrees with {{context}}."}})
    project.server.script = lambda request: form(
        "it says held-out fact" if "held-out fact" in str(request) else "it says train fact", verdict="fail"
    )
    labels = [{"input": row["input"], "output": "Yes", "label": "pass"} for row in tickets([0, 100])]
    project.write("labels.jsonl", labels)
    command = ["calibrate", "experiment.yaml", "--labels", "labels.jsonl", "--probe", 0]
    as_json = project.run(*command, "--json")
    for ran in (as_json, project.run(*command)):
        assert "train fact" in ran.out
        assert "held-out fact" not in ran.out + ran.err and "number 100" not in ran.out + ran.err
    differences = as_json.json["metrics"][0]["differences"]
    assert [(row["id"], row["score"]) for row in differences] == [("t000", 0), ("t100", 0)]


@pytest.mark.slow
def test_the_page_has_no_answer_that_a_run_gave_while_the_case_was_held_out(project):
    def model(request):
        if request["model"] == "judge":
            return form(verdict="pass" if "better reply" in request.question else "fail")
        return f"{'better ' * ('kindly' in request.prompt)}reply {request.number}"

    project.server.script = model
    project.write("train.jsonl", tickets(range(6)))
    project.write("holdout.jsonl", tickets(range(100, 112)))
    models = {name: project.model(name) for name in ("main", "judge")}
    project.configure(metrics=RUBRIC, models=models, judge="judge")
    project.variants("Route the ticket kindly.")
    assert project.optimize().json["verdict"] == "confirmed"
    project.write("train.jsonl", tickets([*range(6), 100]))
    project.write("holdout.jsonl", tickets(range(101, 112)))
    with promptvet.review("experiment.yaml") as link:
        assert sorted(card["id"] for card in cards_of(link, "answers")) == [row["id"] for row in tickets(range(6))]


def test_a_row_to_label_does_not_borrow_the_rubric_of_a_held_out_case(project):
    def own(rubric):
        return lambda n: {"own": {"type": "llm-rubric", "value": rubric}}

    project.write("train.jsonl", tickets([0], metrics=own("Greets.")))
    project.write("holdout.jsonl", tickets([100], metrics=own("Names the held-out fact.")))
    inputs = [tickets([0])[0]["input"], "a case that has since been reworded"]
    project.write("labels.jsonl", [{"input": text, "output": "Hi", "metric": "own"} for text in inputs])
    with promptvet.review("experiment.yaml", labels="labels.jsonl") as link:
        assert [card["notes"] for card in cards_of(link, "answers")] == [[["criteria", "Greets."]]]


@pytest.mark.parametrize(
    "adding", [["--from", "new.jsonl"], ["--input", tickets([100])[0]["input"], "--expected", "x"]]
)
def test_a_refusal_to_add_a_case_does_not_give_away_a_held_out_answer(project, adding):
    project.write("holdout.jsonl", tickets([100], expected=lambda n: "held-out answer"))
    project.write("new.jsonl", tickets([100], expected=lambda n: "x"))
    ran = project.run("cases", "add", "experiment.yaml", *adding)
    assert ran.code == 2 and "holdout.jsonl:1" in ran.err and "held-out answer" not in ran.err


def test_an_answer_that_only_a_held_out_case_expects_is_not_offered_as_a_label(project):
    project.write("train.jsonl", tickets(range(12)) + drafts([20]))
    project.write("holdout.jsonl", tickets([100], expected=lambda n: "held-out answer"))
    with promptvet.review("experiment.yaml") as link:
        state = urllib3.request("GET", f"{link}api/state").json()
    assert state["queues"]["drafts"]["labels"] == ["billing", "returns", "shipping"]


# Cases from a log


@pytest.mark.slow
def test_a_train_case_from_a_log_is_approved_with_one_key_and_a_held_out_one_is_not_shown(project, tab):
    project.write("c.jsonl", tickets(range(8), promptvet_imported=lambda n: "chat"))
    project.configure(cases={"path": "c.jsonl"})
    promptvet.validate("experiment.yaml")
    lock = Path("experiment.lock").read_bytes()
    train_ids = sorted(json.loads(lock)["train"])
    with promptvet.review("experiment.yaml") as link:
        tab.goto(link)
        press(tab, "a")
        tab.reload()
        press(tab, "r", "u", "a", "a", "a")
        assert (cards_of(link), [card["id"] for card in cards_of(link, "imports")]) == ([], train_ids)
    statuses = {row["id"]: row["promptvet_status"] for row in rows_in("c.jsonl") if "promptvet_status" in row}
    assert statuses == dict.fromkeys(train_ids, "approved")
    promptvet.validate("experiment.yaml")
    assert Path("experiment.lock").read_bytes() == lock


def test_a_case_from_a_log_keeps_its_mark_when_it_is_added_from_a_run(project):
    project.write("log.jsonl", tickets([500], promptvet_imported=lambda n: "chat"))
    project.write("log.yaml", project.settings | {"cases": {"path": "log.jsonl", "holdout": 0}})
    project.run("eval", "log.yaml")
    assert project.run("cases", "add", "experiment.yaml", "--from-run", "latest").code == 0
    assert rows_in("train.jsonl")[-1] == tickets([500], promptvet_imported=lambda n: "chat")[0]

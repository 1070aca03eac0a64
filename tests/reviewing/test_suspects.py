from pathlib import Path

import pytest

from promptvet.runs.journal.store import open_journal
from promptvet.runs.preflight.loading import open_experiment
from reviews import Page, doubted, drafts, lines, texts
from support import tickets


@pytest.fixture(autouse=True)
def few_cases(project):
    project.write("train.jsonl", tickets(range(6)))
    project.write("holdout.jsonl", tickets(range(100, 103)))


def test_a_suspect_is_shown_with_the_answer_and_the_labels(project):
    doubted(project, "t001")
    listing = Page().state().json["queues"]["suspects"]
    (card,) = listing["cards"]
    assert texts(card) == {"input": "ticket number 1 needs a team", "expected": "shipping", "answer": "returns"}
    assert (card["suggestion"], listing["labels"]) == ("returns", ["billing", "returns", "shipping"])


def test_keeping_and_correcting_outlast_a_restart(project):
    doubted(project, "t000", "t001", "t003")
    page = Page()
    page.decide("suspects", 0, "keep")
    page.decide("suspects", 1, "correct", expected="returns")
    assert [row["expected"] for row in lines("train.jsonl")[:2]] == ["billing", "returns"]
    assert [card["state"] for card in Page().cards("suspects")] == ["keep", "correct", ""]


def test_only_what_is_expected_can_be_corrected(project):
    doubted(project, "t001")
    assert Page().decide("suspects", 0, "correct", input="an easier question").status_code == 409


def test_a_label_that_was_changed_since_the_run_is_no_longer_in_doubt(project):
    doubted(project, "t000", "t001")
    project.write("train.jsonl", tickets([0], expected=lambda n: "returns") + tickets(range(1, 6)))
    assert Page().ids("suspects") == ["t001"]


def test_decisions_move_no_case_even_with_no_id_column(project):
    project.write("c.csv", "input,expected\n" + "".join(f"{t['input']},{t['expected']}\n" for t in tickets(range(12))))
    project.configure(cases={"path": "c.csv"})
    doubted(project)
    lock, page = Path("experiment.lock").read_bytes(), Page()
    page.decide("suspects", 0, "keep")
    page.decide("suspects", 1, "correct", expected="returns")
    assert project.eval().json["summary"]["pass_rate"] == 3 / 6
    assert Path("experiment.lock").read_bytes() == lock


def test_every_recorded_attempt_is_corrected(project):
    project.write("train.jsonl", tickets([0, 1, 0], reply=lambda n: "returns"))
    project.write("holdout.jsonl", tickets([100], reply=lambda n: "returns"))
    project.configure(agent={"recorded": "reply"}, prompt=None, model=None)
    doubted(project, "t000")
    Page().decide("suspects", 0, "correct", expected="returns")
    assert [row["expected"] for row in lines("train.jsonl")] == ["returns", "shipping", "returns"]


def test_a_held_out_case_is_never_a_suspect(project):
    doubted(project, "t001", "t100")
    assert "t100" not in (page := Page()).state().text and page.ids("suspects") == ["t001"]


@pytest.mark.parametrize("train", [[0, 2], [0, 1, 2]], ids=["moved", "copied"])
def test_a_case_that_is_held_out_since_the_page_was_opened_can_be_neither_seen_nor_decided(project, train):
    doubted(project, "t001")
    (card,) = (page := Page()).cards("suspects")
    project.write("train.jsonl", tickets(train))
    project.write("holdout.jsonl", tickets([1], id=lambda n: "t001" if len(train) == 2 else "copy"))
    assert page.decide("suspects", card, "correct", expected="returns").json == {"why": "changed"}
    assert "ticket number 1" not in page.state().text


def test_a_new_split_hides_the_cases_that_it_holds_out(project):
    project.write("c.jsonl", tickets(range(12)))
    project.configure(cases={"path": "c.jsonl", "holdout": 0})
    doubted(project)
    page = Page()
    Path("experiment.lock").unlink()
    project.configure(cases={"path": "c.jsonl"})
    shown, cases = set(page.ids("suspects")), open_experiment("experiment.yaml", searching=False).cases
    assert cases.holdout and shown == {case.id for case in cases.train if case.expected != "returns"}


def test_a_held_out_case_is_no_suspect_while_a_draft_keeps_it_in_train(project):
    doubted(project, "t001", "t100")
    project.write("train.jsonl", tickets(range(3)) + drafts([50], promptvet_source=lambda n: "t100"))
    assert Page().ids("suspects") == ["t001"]


def test_a_case_that_an_eval_did_not_show_is_no_suspect_once_it_is_in_train(project):
    doubted(project, "t001", "t100", "t102")
    with open_journal() as journal:
        run = journal.run(journal.run_ids()[0])
        journal.save_finished(run.model_copy(update={"hidden": ["t100"]}))
    project.write("train.jsonl", tickets([1, 100, 102]))
    project.write("holdout.jsonl", tickets([101]))
    assert Page().ids("suspects") == ["t001", "t102"]

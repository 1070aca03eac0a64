import json
from pathlib import Path

import pytest

from promptvet.runs.preflight.loading import open_experiment
from reviews import RUBRIC, Page, drafts, lines, texts
from support import tickets


@pytest.fixture
def page(project):
    project.write("train.jsonl", tickets([0]) + drafts([1, 2, 3]))
    return Page()


def statuses():
    return [row.get("promptvet_status") for row in lines("train.jsonl")]


def without_ids(rows):
    return [{name: value for name, value in row.items() if name != "id"} for row in rows]


def test_a_decision_is_in_the_file_when_it_is_answered(page):
    assert page.decide("drafts", 0, "approve").json["state"] == "approve"
    page.decide("drafts", 2, "reject")
    assert statuses() == [None, "approved", "draft", "rejected"]


def test_after_a_restart_only_a_rejection_can_still_be_changed(page):
    page.decide("drafts", 0, "approve")
    page.decide("drafts", 1, "reject")
    assert [(card["id"], card["state"]) for card in Page().cards("drafts")] == [("t002", "reject"), ("t003", "")]


def test_doubted_drafts_come_first(project):
    project.write("train.jsonl", drafts([1, 2], promptvet_doubt=lambda n: "It is billing." * (n == 2)))
    first, _ = Page().cards("drafts")
    assert (first["id"], first["notes"]) == ("t002", [["doubt", "It is billing."]])


def test_undo_restores_the_very_bytes(project):
    before = project.write("train.jsonl", '{"input":"a","expected":1.50,"promptvet_status":"DRAFT"}').read_bytes()
    page = Page()
    page.decide("drafts", 0, "approve", expected="2")
    page.decide("drafts", 0, "reject")
    assert lines("train.jsonl") == [{"input": "a", "expected": 2, "promptvet_status": "rejected"}]
    assert [page.undo().status_code for _ in range(3)] == [200, 200, 409]
    assert Path("train.jsonl").read_bytes() == before


def test_an_edit_to_other_rows_outlives_a_decision_and_its_undo(page, project):
    card = page.cards("drafts")[0]
    project.write("train.jsonl", tickets([9]) + lines("train.jsonl"))
    page.decide("drafts", card, "approve")
    assert statuses() == [None, None, "approved", "draft", "draft"]
    project.write("train.jsonl", tickets([8]) + lines("train.jsonl"))
    page.undo()
    assert lines("train.jsonl") == tickets([8, 9, 0]) + drafts([1, 2, 3])


def test_a_row_that_was_edited_meanwhile_is_neither_decided_nor_undone(page, project):
    page.decide("drafts", 1, "approve")
    card = page.cards("drafts")[0]
    edited = project.write("train.jsonl", [row | {"expected": "theirs"} for row in lines("train.jsonl")]).read_bytes()
    assert page.decide("drafts", card, "approve", expected="mine").json == {"why": "changed"}
    assert page.undo().json == {"why": "changed_since"}
    assert Path("train.jsonl").read_bytes() == edited


def test_a_file_that_is_broken_meanwhile_is_left_alone_until_it_is_mended(page, project):
    card, whole = page.cards("drafts")[0], Path("train.jsonl").read_bytes()
    project.write("train.jsonl", whole[:-9])
    assert "train.jsonl:4: is not JSON" in page.decide("drafts", card, "approve").json["detail"]
    project.write("train.jsonl", whole)
    assert page.decide("drafts", card, "approve").status_code == 200


def test_an_approval_cannot_be_taken_back_once_a_run_may_have_tested_the_case(page, project):
    card = page.decide("drafts", 0, "approve").json
    project.eval()
    assert (page.undo().status_code, page.decide("drafts", card, "reject").status_code) == (409, 409)


@pytest.mark.parametrize(("edits", "words"), [({"input": " "}, '"input" is empty'), ({"expected": ""}, "expected")])
def test_an_edit_that_would_stop_the_experiment_is_refused(page, edits, words):
    assert words in page.decide("drafts", 0, "approve", **edits).json["detail"]
    assert lines("train.jsonl") == tickets([0]) + drafts([1, 2, 3])


def test_mapped_and_respelt_columns_keep_their_names(project):
    project.write("c.csv", "问题;Gold Label;Promptvet Status;Promptvet Labelled By\n退款;a;draft;model\n")
    project.configure(cases={"path": "c.csv", "columns": {"input": "问题", "expected": "gold_label"}})
    Page().decide("drafts", 0, "approve", **{"问题": "=退货", "Gold Label": "b"})
    assert Path("c.csv").read_text("utf-8").splitlines()[1] == "'=退货;b;approved;person"


def test_nested_columns_are_edited_where_they_are(project):
    project.write("c.jsonl", [{"vars": {"q": "a", "n": 1}, "gold": {"label": "x"}, "promptvet_status": "draft"}])
    project.configure(cases={"path": "c.jsonl", "columns": {"input": "vars.q", "expected": "gold.label"}})
    Page().decide("drafts", 0, "approve", **{"vars.q": "b", "vars.n": "2", "gold.label": "7"})
    assert lines("c.jsonl") == [{"vars": {"q": "b", "n": 2}, "gold": {"label": "7"}, "promptvet_status": "approved"}]


@pytest.mark.parametrize("stored", [lambda value: value, json.dumps], ids=["object", "cell"])
def test_a_rubric_is_edited_as_a_sentence(project, stored):
    project.write("train.jsonl", drafts([1], metrics=lambda n: stored({"own": RUBRIC})))
    page = Page()
    assert texts(page.cards("drafts")[0])["metrics.own"] == "Is polite."
    page.decide("drafts", 0, "approve", **{"metrics.own": 'Says "sorry".'})
    assert lines("train.jsonl")[0]["metrics"] == stored({"own": RUBRIC | {"value": 'Says "sorry".'}})


def test_broken_json_does_not_turn_a_conversation_into_text(project):
    project.write("train.jsonl", drafts([1], input=lambda n: [{"role": "user", "content": "hi"}]))
    assert Page().decide("drafts", 0, "approve", input='[{"role": "user"').json == {"why": "not_json"}


def test_equal_rows_with_no_id_are_decided_one_by_one(project):
    project.write("train.jsonl", without_ids(drafts([1, 1, 1])))
    page = Page()
    cards = page.cards("drafts")
    page.decide("drafts", cards[1], "reject")
    page.decide("drafts", cards[2], "approve")
    assert statuses() == ["draft", "rejected", "approved"]


def approve_all_reworded(project, after_a_run):
    project.write("c.jsonl", without_ids(drafts(range(6))))
    project.configure(cases={"path": "c.jsonl"})
    if after_a_run:
        project.eval()
    page = Page()
    for number in range(6):
        assert page.decide("drafts", number, "approve", input=f"parcel no {number} is lost").status_code == 200
    return open_experiment("experiment.yaml", searching=False).cases


def test_approved_drafts_can_be_held_out(project):
    assert len(approve_all_reworded(project, after_a_run=False).holdout) == 3


def test_rewording_a_used_draft_with_no_id_does_not_let_it_be_held_out(project):
    assert approve_all_reworded(project, after_a_run=True).holdout == []


def test_a_file_that_a_spreadsheet_has_open_is_named(page, project):
    project.write(".~lock.train.jsonl#", "")
    assert page.state().json["open_elsewhere"] == ["train.jsonl"]


def test_undoing_the_edit_of_a_logged_case_with_no_id_brings_its_card_back(project):
    project.write("c.jsonl", without_ids(tickets(range(2), promptvet_imported=lambda n: "chat")))
    project.configure(cases={"path": "c.jsonl"})
    page = Page()
    (card,) = page.cards("imports")
    assert page.decide("imports", card, "approve", input="without the name").json["state"] == "approve"
    page.undo()
    assert page.cards("imports") == [card]

import json
import tracemalloc
from pathlib import Path

import pytest

from promptvet.cases.files import CaseFile, case_file
from promptvet.outputs.review import session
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
    assert (page.undo().status_code, page.decide("drafts", card, "reject").json) == (409, {"why": "final"})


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


def test_each_tab_undoes_only_its_own_decisions(page):
    one, two = page.in_tab("one"), page.in_tab("two")
    one.decide("drafts", 0, "approve")
    assert (two.state().json["can_undo"], two.undo().json) == (False, {"why": "nothing_to_undo"})
    two.decide("drafts", 1, "reject")
    one.undo()
    assert statuses() == [None, "draft", "rejected", "draft"]


@pytest.mark.parametrize(("action", "status"), [("approve", "approved"), ("reject", "rejected")])
def test_a_case_that_another_tab_decided_again_is_not_undone(page, action, status):
    page.in_tab("one").decide("drafts", 0, "approve")
    page.in_tab("two").decide("drafts", 0, action)
    assert (page.in_tab("one").undo().json, statuses()[1]) == ({"why": "changed_since"}, status)


def test_the_revision_changes_with_all_but_the_tabs_own_decisions(page, project):
    seen = [page.state().json["revision"]]
    page.decide("drafts", 0, "approve")
    assert page.revision() == seen[0]
    for change in (
        lambda: page.in_tab("other").decide("drafts", 1, "approve"),
        lambda: project.write("train.jsonl", drafts(range(4))),
        lambda: project.write("~$train.jsonl", ""),
        project.eval,
    ):
        change()
        assert page.revision() not in seen
        seen.append(page.revision())


@pytest.mark.parametrize(
    ("typed", "close"), [("shiping", "shipping"), ("Billing", "billing"), ("re", "returns"), ("x", None)]
)
def test_an_unknown_label_is_saved_only_once_it_is_confirmed(page, typed, close):
    assert page.decide("drafts", 1, "approve", expected=typed).json == {
        "why": "new_label",
        "label": typed,
        "close": close,
    }
    assert statuses() == [None, "draft", "draft", "draft"]
    page.decide("drafts", 1, "approve", adds_label=True, expected=typed)
    assert page.decide("drafts", 2, "approve", expected=typed).status_code == 200
    assert [row["expected"] for row in lines("train.jsonl")[2:]] == [typed, typed]


def test_a_digit_keeps_its_label_while_labels_come_and_go(page, project):
    page.decide("drafts", 0, "approve", adds_label=True, expected="account")
    project.write("train.jsonl", drafts(range(9), expected=lambda n: f"a{n}"))
    digits = page.listing("drafts")["digits"]
    assert list(digits.items())[:5] == list(
        zip("12345", ["billing", "returns", "shipping", "account", "a0"], strict=True)
    )
    assert len(digits) == 9


def test_labels_that_are_digits_are_their_own_keys(project):
    project.write("train.jsonl", drafts(range(3), expected=lambda n: n))
    assert Page().listing("drafts")["digits"] == {"0": "0", "1": "1", "2": "2"}


def long_drafts(project, name):
    rows = drafts(range(600), input=lambda n: f"{n} " + "a long question " * 50)
    project.configure(cases={"path": name})
    return project.write(name, case_file(Path(name)).create(rows)).read_bytes()


@pytest.mark.parametrize("name", ["c.jsonl", "c.csv", "c.yaml"])
def test_a_file_is_parsed_once_and_no_copy_is_kept_for_undo(project, monkeypatch, name):
    before, sizes, rows_in = long_drafts(project, name), [], CaseFile.rows_in
    monkeypatch.setattr(CaseFile, "rows_in", lambda file, content: sizes.append(len(content)) or rows_in(file, content))
    page = Page()
    cards = page.cards("drafts")[100:108]
    tracemalloc.start()
    replies = [page.decide("drafts", card, "approve", expected="billing").status_code for card in cards]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    replies += [page.undo().status_code for _ in cards]
    assert (set(replies), Path(name).read_bytes()) == ({200}, before)
    assert [size for size in sizes if size > len(before) / 10] == [len(before)]
    assert peak < 4 * len(before)


def test_a_decision_past_the_snapshots_is_still_undone(page, monkeypatch):
    monkeypatch.setattr(session, "MAX_SNAPSHOT_BYTES", 0)
    for number in range(3):
        page.decide("drafts", number, "approve", input=f"reworded\n{number}")
    assert [page.undo().status_code for _ in range(3)] == [200] * 3
    assert lines("train.jsonl") == tickets([0]) + drafts([1, 2, 3])


@pytest.mark.parametrize("edits", [{"input": " "}, {"expected": ""}])
def test_a_refused_edit_is_explained_in_chinese(page, edits):
    assert page.in_tab("one", "zh").decide("drafts", 0, "approve", **edits).json["detail"].endswith("。")

from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import promptvet
from browsing import chromium, patient_page
from promptvet.cases.files import case_file
from reviews import JUDGES_WORDS, doubted, drafts, judged, lines
from searching import with_proposer
from support import tickets

pytestmark = pytest.mark.slow

HOSTILE = '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1">{number} `a`'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    # With the page's own policy off, so that only its script stands between a case's text and markup.
    tab, errors = patient_page(browser, viewport={"width": 360, "height": 700}, bypass_csp=True), []
    tab.on("pageerror", lambda error: errors.append(error))
    yield tab
    tab.close()
    assert errors == []


def press(tab, *keys):
    """As fast as they come, and then until all is saved."""
    for key in keys:
        tab.keyboard.press(key)
    expect(tab.locator("main")).to_have_attribute("aria-busy", "false")


def visit(tab, link):
    tab.goto(link)
    press(tab)


def column(name, field):
    return [row.values.get(field) or None for row in case_file(Path(name)).read()]


@pytest.mark.parametrize("name", ["c.csv", "c.xlsx", "c.jsonl", "c.yaml"])
def test_drafts_are_approved_edited_rejected_and_undone_across_a_restart(project, tab, name):
    project.write(name, case_file(Path(name)).create(drafts(range(6))))
    project.configure(cases={"path": name})
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        press(tab, "a", "r", "3", "e", "Control+a")
        tab.keyboard.type("=a rare question")
        press(tab, "Control+Enter")
        before = Path(name).read_bytes()
        press(tab, "r", "u")
        assert (tab.inner_text("#case"), Path(name).read_bytes()) == ("t004", before)
    assert column(name, "promptvet_status") == ["approved", "rejected", "approved", "approved", "draft", "draft"]
    assert (column(name, "expected")[2], column(name, "input")[3]) == ("shipping", "=a rare question")

    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        assert tab.inner_text("#case") == "t004"
        press(tab, "a", "a")
        assert "All done" in tab.inner_text("#end")
    assert promptvet.validate("experiment.yaml").cases == 5


def test_an_edit_in_another_program_is_kept_and_shown(project, tab):
    project.write("train.jsonl", rows := drafts(range(3)))
    # So that the decision comes before the page has noticed.
    tab.route("**/api/revision*", lambda route: route.abort())
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        rows[1]["expected"] = "theirs"
        project.write("train.jsonl", rows)
        press(tab, "a", "a")
        assert "changed in another program" in tab.inner_text("#alert")
        assert (tab.inner_text("#case"), tab.inner_text(".expected .text")) == ("t001", "theirs")
        press(tab, "a")
        assert column("train.jsonl", "promptvet_status") == ["approved", "draft", "draft"]

        press(tab, "Escape", "e")
        tab.keyboard.type(" soon")
        project.write("train.jsonl", [row | {"note": "theirs too"} for row in lines("train.jsonl")])
        press(tab, "Control+Enter")
        assert tab.input_value("[name=input]").endswith("team soon") and tab.input_value("[name=note]") == "theirs too"
        press(tab, "Control+Enter")
    theirs = {"expected": "theirs", "note": "theirs too"}
    assert lines("train.jsonl")[1] == rows[1] | theirs | {
        "input": f"{rows[1]['input']} soon",
        "promptvet_status": "approved",
    }


def test_a_searchs_suspects_are_kept_or_corrected(project, tab):
    """Every candidate gives tickets 1 and 2 another label. The proposer doubts ticket 1, which it knows as case 2."""
    reply = "<suspects>2: against the policy</suspects>Route each ticket."

    with_proposer(project, lambda request: reply, lambda r: "billing" if r.number in (1, 2) else r.label)
    project.write("train.jsonl", tickets(range(9)))
    project.variants("Route it.", "Send it on.")
    assert project.optimize().json["suspects"]
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        said = tab.inner_text("article")
        press(tab, "k")
        said += tab.inner_text("article")
        assert "against the policy" in said and "Every candidate" in said
        press(tab, "t")
        assert column("train.jsonl", "expected")[1:3] == ["shipping", "billing"]
        press(tab, "u")
        press(tab, "e")
        tab.keyboard.type("other")
        press(tab, "Control+Enter")
        tab.click("[data-action=add_label]")
        press(tab)
    assert column("train.jsonl", "expected")[1:3] == ["shipping", "other"]
    assert column("train.jsonl", "promptvet_checked")[:3] == [None, "kept", "corrected"]


def test_answers_are_labelled_in_chinese_and_no_verdict_reaches_the_browser(project, tab):
    judged(project, train=range(4))
    project.eval("--split", "all")
    replies = []
    tab.on("response", lambda reply: replies.append(reply))
    with promptvet.review("experiment.yaml", lang="zh") as link:
        visit(tab, link)
        assert "Is polite." in tab.inner_text("article") and "不通过" in tab.inner_text("footer")
        press(tab, "p", "f", "f", "u")
        press(tab, "p", "p", "l")
        assert "promptvet calibrate experiment.yaml --labels experiment.labels.csv" in tab.inner_text("#end")
        assert "All done" in tab.inner_text("#end")
        sent = "".join(each.text() for each in replies)
    assert column("experiment.labels.csv", "label") == ["pass", "fail", "pass", "pass"]
    assert JUDGES_WORDS not in sent and "reply 100" not in sent
    assert all(each.url.startswith(link) for each in replies)
    assert promptvet.calibrate("experiment.yaml", labels="experiment.labels.csv", probe=0).metrics[0].rows == 4


def test_every_text_stays_text_and_fits_a_phone(project, tab):
    hostile = dict.fromkeys(["id", "input", "expected", "promptvet_doubt", HOSTILE], HOSTILE)
    project.write("train.jsonl", [drafts([0])[0] | hostile | {"long": "x" * 500}])
    project.configure(name=HOSTILE)
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        assert tab.inner_text("article").count(HOSTILE) >= 6
        assert tab.evaluate("document.documentElement.scrollWidth") == 360
        press(tab, "e")
        assert tab.input_value("[name=input]") == HOSTILE
    assert (tab.evaluate("window.ran"), tab.locator("img, body script").count()) == (None, 0)


def test_keys_that_an_input_method_takes_or_that_are_held_down_decide_nothing(project, tab):
    before = project.write("train.jsonl", drafts(range(2))).read_bytes()

    def send(**event):
        tab.evaluate(
            "e => document.activeElement.dispatchEvent(new KeyboardEvent('keydown', e))", event | {"bubbles": True}
        )

    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        for more in ({"isComposing": True}, {"keyCode": 229}, {"repeat": True}, {"ctrlKey": True}):
            send(key="a", **more)
        press(tab, "e")
        send(key="Escape", isComposing=True)
        send(key="Enter", ctrlKey=True, keyCode=229)
        press(tab)
        assert (tab.locator(".box").count(), Path("train.jsonl").read_bytes()) == (2, before)
        send(key="Escape")
        assert tab.locator(".box").count() == 0


def test_a_double_click_decides_one_case(project, tab):
    project.write("train.jsonl", drafts(range(2)))
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        tab.dblclick("[data-action=approve]")
        press(tab)
    assert column("train.jsonl", "promptvet_status") == ["approved", "draft"]


def test_a_decision_that_does_not_reach_the_command_is_taken_back(project, tab):
    project.write("train.jsonl", drafts(range(2)))
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        tab.route("**/api/*", lambda route: route.abort())
        press(tab, "a")
        tab.wait_for_selector("#alert:has-text('Not saved')")
    assert (tab.inner_text("#case"), tab.locator("#state").count()) == ("t000", 0)


@pytest.mark.parametrize("count", [36, 13], ids=["known labels", "too few cases to tell"])
def test_with_many_labels_typing_goes_to_the_label(project, tab, count):
    project.write("c.jsonl", rows := drafts(range(count), expected=lambda n: f"team_{'abcdefghijkl'[n % 12]}"))
    project.configure(cases={"path": "c.jsonl"})
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        press(tab, "e")
        tab.keyboard.type("team_k")
        press(tab, "Control+Enter")
    assert lines("c.jsonl")[0] == rows[0] | {"expected": "team_k", "promptvet_status": "approved"}


def test_a_mistyped_label_is_queried_and_a_new_one_moves_no_digit(project, tab):
    project.write("train.jsonl", drafts(range(4)))
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        press(tab, "e")
        tab.fill("[name=expected]", "shiping")
        press(tab, "Control+Enter")
        press(tab, "Control+Enter")
        assert lines("train.jsonl") == drafts(range(4))
        press(tab, "Enter")
        press(tab, "e")
        tab.fill("[name=expected]", "account")
        press(tab, "Control+Enter")
        tab.click("[data-action=add_label]")
        tab.wait_for_selector(".labels :text('account')")
        press(tab, "1", "4")
    assert column("train.jsonl", "expected") == ["shipping", "account", "billing", "account"]


def test_decisions_that_a_spreadsheet_saves_over_come_back_and_are_named(project, tab):
    project.write("train.jsonl", drafts(range(2)))
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        press(tab, "a", "r")
        project.write("train.jsonl", drafts(range(2)))
        expect(tab.locator("main > .warning")).to_contain_text("t000, t001")
        assert (tab.inner_text("#case"), tab.locator("#state").count()) == ("t000", 0)
        press(tab, "a", "a", "u")
        assert tab.locator("main > .warning").count() == 0

        project.write("train.jsonl", drafts([0, 7]))
        expect(tab.locator("#alert")).to_contain_text("Read this one")
        press(tab, "a")
    assert lines("train.jsonl") == drafts([0, 7])


def test_undo_stays_in_its_tab_and_outlasts_a_reload(project, tab):
    project.write("train.jsonl", drafts(range(3)))
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
        press(tab, "a")
        # Like a duplicated tab, this one starts with a copy of the first one's storage.
        with tab.expect_popup() as popup:
            tab.evaluate("window.open(location.href)")
        popup.value.wait_for_selector("#case")
        press(popup.value, "r")
        tab.reload()
        press(tab)
        press(tab, "u")
    assert column("train.jsonl", "promptvet_status") == ["draft", "rejected", "draft"]


def test_after_a_restart_the_old_page_asks_for_the_new_link(project, tab):
    project.write("train.jsonl", drafts(range(2)))
    with promptvet.review("experiment.yaml") as link:
        visit(tab, link)
    with promptvet.review("experiment.yaml", port=urlsplit(link).port):
        press(tab, "a")
    assert "has a new link" in tab.inner_text("#alert")


def test_the_chinese_page_explains_missing_rows_and_errors_and_offers_partly_solved(project, tab):
    project.write("train.jsonl", tickets(range(3)))
    doubted(project, "t001")
    project.configure(metrics={"good": {"type": "llm-rubric", "rubric": "outcome"}})
    rows = [{"input": row["input"], "output": "returns"} for row in tickets([0, 1, 2, 100])]
    # The last row takes its values from the third, which therefore cannot be labelled.
    project.write("l.yaml", [*rows, rows[2]])
    with promptvet.review("experiment.yaml", labels="l.yaml", lang="zh") as link:
        visit(tab, link)
        press(tab, "q")
        assert ["1 行" in text for text in tab.locator("main > .warning").all_inner_texts()] == [True, True]
        press(tab, "h", "p")
        assert "无法单独修改" in tab.inner_text("#alert")
    assert column("l.yaml", "label") == ["partly solved", None, None, None, None]

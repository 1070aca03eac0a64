from pathlib import Path

import pytest
from playwright.sync_api import expect

from browsing import chromium, patient_page
from chinese import english_in
from reports import HOSTILE, STORIES, Story, hostile_run, play, right_if, written
from simulating import open_desk, wishes
from support import tickets

pytestmark = pytest.mark.slow

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 844}
NAMES = "router", "optimize", "vet", "confirm", "eval", "main", "helpful", "contains-all"
FIRST_SCREEN = """() => ({
  overflows: document.documentElement.scrollWidth > innerWidth,
  below: [...document.querySelectorAll(innerWidth > 999 ? 'h1, #verdict, #changes' : 'h1, #reasons, #next')]
    .filter((each) => each.getBoundingClientRect().bottom > innerHeight).map((each) => each.id),
})"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def page(browser):
    return patient_page(browser)


def open_report(page, lang="en", reveal=False):
    written(name := f"{lang}.html", lang, reveal)
    page.goto(url := Path(name).resolve().as_uri())
    return url


def visible_ids(page):
    return page.locator(".case:visible").evaluate_all("rows => rows.map((each) => each.dataset.id)")


@pytest.mark.parametrize(("command", "name"), STORIES)
def test_the_first_screen_decides(project, page, command, name):
    result = play(project, command, STORIES[command, name])
    for lang in ("en", "zh"):
        open_report(page, lang)
        for size in (PHONE, DESKTOP):
            page.set_viewport_size(size)
            assert page.evaluate(FIRST_SCREEN) == {"overflows": False, "below": []}
        said = page.inner_text("#verdict")
        assert page.locator(".warnings li").count() == len(result.warnings)
        if lang == "en":
            assert page.inner_text("h1") == STORIES[command, name].title
            assert [each for each in result.reasons if said.count(each.replace("`", "")) != 1] == []
            assert ("interval" in said) <= ("Vetoed" not in STORIES[command, name].title)
        elif name not in ("self-judged", "errors"):
            assert english_in(f"{page.inner_text('h1')}\n{said}", *NAMES, "judge", "gate", "proposer", "budget") == []


def test_every_text_stays_text_and_nothing_is_fetched(project, browser):
    hostile_run(project)
    # With the page's own policy off, so that only the escaping stands between the text and a script.
    page, requests = patient_page(browser, viewport=PHONE, bypass_csp=True), []
    page.on("request", lambda request: requests.append(request.url))
    url = open_report(page, reveal=True)
    page.select_option("#slice", index=1)
    page.locator(".case summary").first.click()
    assert HOSTILE in page.locator(".case .text:visible").all_inner_texts()
    assert (page.evaluate("window.ran"), page.locator("script, img").count(), requests) == (None, 1, [url])
    assert not page.evaluate(FIRST_SCREEN)["overflows"]


def test_a_case_far_down_the_list_can_be_found_and_opened_and_stays_text(project, page, server):
    project.write("train.jsonl", tickets(range(1000, 1205)))
    server.script = lambda request: f"</template>\\{HOSTILE} & more" if request.number == 1204 else "no"
    project.eval()
    open_report(page)
    page.fill("#find", f"{HOSTILE} & MORE")
    assert visible_ids(page) == ["t1204"]
    page.locator("[data-id=t1204] > summary").click()
    expect(page.locator("[data-id=t1204] .text").last).to_have_text(f"</template>\\{HOSTILE} & more")
    assert page.locator("script, img").count() == 1


def test_a_simulated_conversation_reads_as_a_chat_with_its_flag_and_state(project, page):
    def user(request):
        return "It is A1." if "Which order" in request.question else "I want a refund."

    open_desk(project, wishes([2]), user=user)
    project.eval()
    open_report(page)
    assert "Reached max_turns" in page.locator(".case > summary").inner_text()
    page.click(".case > summary")
    page.click("text=Final state")
    assert page.locator(".said small").all_inner_texts()[:6] == [
        "User",
        "Agent",
        "User",
        "Calls refund",
        "Result refund",
        "Agent",
    ]
    assert all(each in page.inner_text(".case") for each in ("get A2 refunded", '"refunded": ['))


def test_a_hidden_case_has_its_scores_and_is_counted_by_the_filters(project, page):
    play(project, "vet", STORIES["vet", "confirmed"])
    open_report(page)
    page.click("text=2 worse")
    expect(page.locator("#shown")).to_have_text("2")
    page.click("[data-id=t100] > summary")
    lines = [line for line in page.inner_text("[data-id=t100]").splitlines() if line]
    assert lines == [
        "Worse ✗ correct 1.000 → 0.500 Held out · t100",
        *("Before 1.000", "✓ correct 1", "✓ no_leak 1"),
        *("After 0.500", "✗ correct 0", "✓ no_leak 1"),
    ]
    assert "--reveal" in page.inner_text("#held-out")


def test_cases_are_filtered_folded_and_printed_and_back_keeps_the_filters(project, page):
    long = "unsure " * 400
    play(project, "vet", Story("", right_if(lambda n: n % 100 < 3), right_if(lambda n: n % 100 > 1, long)))
    page.set_viewport_size(DESKTOP)
    open_report(page, reveal=True)
    shown = page.locator("#shown")
    page.click("text=2 worse")
    expect(shown).to_have_text("2")
    page.select_option("#slice", label="tier = gold (20)")
    expect(shown).to_have_text("1")
    page.fill("#find", "NUMBER 101")
    page.goto("about:blank")
    page.go_back()
    expect(shown).to_have_text("1")
    assert (visible_ids(page), page.input_value("#find")) == (["t101"], "NUMBER 101")
    page.go_back()
    expect(shown).to_have_text("2")

    row = page.locator("[data-id=t100]")
    assert "✗ correct" in row.locator("summary").first.inner_text()
    row.locator("summary").first.click()
    before, after = (each.bounding_box() for each in row.locator(".sides").last.locator("> div").all())
    assert before["y"] == after["y"] and before["x"] < after["x"]
    folded = (answer := row.locator(".long .text")).bounding_box()["height"]
    row.locator(".long summary").click()
    assert answer.bounding_box()["height"] > 2 * folded

    page.emulate_media(media="print")
    expect(page.locator("[data-id=t101] .long .text")).to_be_visible()
    page.emulate_media(media="screen")
    page.click("#clear")
    expect(shown).to_have_text("39")

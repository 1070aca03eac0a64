import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import promptvet
from browsing import chromium, patient_page
from chinese import english_in
from reports import HOSTILE, STORIES, VERDICTS, Story, hostile_run, play, right_if, written
from simulating import open_desk, wishes
from support import completion, tickets

pytestmark = pytest.mark.slow

DESKTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 844}
NAMES = "router", "optimize", "vet", "confirm", "eval", "main", "helpful", "contains-all"
# The text that starts within the window, and the main parts that end below it.
FIRST_SCREEN = """() => ({
  text: [...document.querySelectorAll('body > :not(script)')]
    .filter((each) => each.getBoundingClientRect().top < innerHeight).map((each) => each.innerText).join(' '),
  below: [...document.querySelectorAll(`header, .tiles, #fixed${innerWidth > 999 ? ', #changes' : ''}`)]
    .filter((each) => each.getBoundingClientRect().bottom > innerHeight).map((each) => each.id || each.className),
})"""
# What leaves the window or its own box. A drop-down's choice is measured in a plain copy of it.
CLIPPED = """() => {
  const isOutside = (each) => {
    const box = each.getBoundingClientRect();
    return box.width && (box.left < -1 || box.right > innerWidth + 1);
  };
  const isCut = (select) => {
    const copy = document.createElement('div');
    copy.textContent = select.selectedOptions[0].text;
    copy.style = `font: ${getComputedStyle(select).font}; width: ${select.clientWidth - 20}px`;
    const height = document.body.appendChild(copy).offsetHeight;
    copy.remove();
    return height > select.offsetHeight;
  };
  return [
    ...[...document.querySelectorAll('td, th, p, li, select, svg text')].filter(isOutside),
    ...[...document.querySelectorAll('td')].filter((cell) => cell.scrollWidth > cell.clientWidth + 1),
    ...[...document.querySelectorAll('select')].filter(isCut),
    ...(document.documentElement.scrollWidth > innerWidth ? [document.querySelector('h1')] : []),
  ].map((each) => each.textContent);
}"""
JARGON = re.compile(r"alpha|interval|--\w|promptvet|\bt\d{3}\b|\d{8}-\d{6}|区间")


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


# The three commands share their verdicts' pages, so `vet` stands for all but a confirmed one.
@pytest.mark.parametrize(
    ("command", "name"),
    [(command, name) for command, name in STORIES if command == "vet" or name == "confirmed" or name not in VERDICTS],
)
def test_the_first_screen_decides(project, page, command, name):
    result = play(project, command, STORIES[command, name])
    for lang in ("en", "zh"):
        open_report(page, lang)
        for size in (PHONE, DESKTOP):
            page.set_viewport_size(size)
            first = page.evaluate(FIRST_SCREEN)
            assert (first["below"], JARGON.findall(first["text"]), page.evaluate(CLIPPED)) == ([], [], [])
        said = page.inner_text("#verdict")
        assert page.locator(".warnings li").count() == len(result.warnings)
        if getattr(result, "winner", None):
            before, after = (side.holdout.objective for side in (result.baseline, result.winner))
            assert f"{before:.3f} → {after:.3f}" in first["text"]
        if lang == "en":
            assert page.inner_text("h1") == STORIES[command, name].title
            assert [each for each in result.reasons if said.count(each.replace("`", "")) != 1] == []
        elif name not in ("self-judged", "errors"):
            shown = "\n".join(page.locator("header, .tiles, #cautions, #verdict").all_inner_texts())
            assert english_in(shown, *NAMES, "judge", "gate", "proposer", "budget") == []


def test_no_cost_and_no_filters_count_is_clipped(project, page, server):
    tier = "an enterprise customer with a rather long name for its tier of support"
    project.write("train.jsonl", tickets(range(20), tier=lambda n: tier))
    project.write("holdout.jsonl", tickets(range(100, 110), tier=lambda n: tier))
    server.script = lambda r: completion(r.label if r["model"] == "big" else "no", input_tokens=98_765)
    models = {name: project.model(name, price={"input": 150, "output": 750}) for name in ("main", "big")}
    project.configure(models=models, cases=project.settings["cases"] | {"slices": "tier"})
    project.eval("--split", "all", "--save-baseline", "old.json")
    promptvet.vet("experiment.yaml", models="big")
    for lang in ("en", "zh"):
        open_report(page, lang)
        for select in page.locator("select").all():
            select.select_option(index=1)
        for width in (360, 600, 800, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(CLIPPED) == []
        assert page.locator("#challengers td", has_text="$14,816.25").count() == 2


def test_each_count_follows_the_other_filters_and_a_search_skips_the_pages_own_words(project, page):
    play(project, "vet", STORIES["vet", "confirmed"])
    open_report(page, reveal=True)
    shown = page.locator("#shown")
    page.select_option("#split", "split=train")
    expect(page.locator("#direction option")).to_have_text(["All", "Worse (2)", "Better (17)", "Passing (0)"])
    expect(page.locator("#split option")).to_have_text(["All", "Held out (20)", "Train (19)"])
    page.fill("#find", "unsure")
    expect(shown).to_have_text("19")
    page.fill("#find", "number 10")
    expect(page.locator("#split option")).to_have_text(["All", "Held out (10)", "Train (1)"])
    page.click("#clear")
    expect(shown).to_have_text("39")
    for label in ("Expected", "Before", "Better", "Train", "Input", "correct"):
        page.fill("#find", label)
        assert (label, visible_ids(page)) == (label, [])
    page.fill("#find", "t105")
    assert visible_ids(page) == ["t105"]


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
    assert page.evaluate(CLIPPED) == []


def test_a_case_far_down_the_list_can_be_found_and_opened_and_stays_text(project, page, server):
    project.write("train.jsonl", tickets(range(1000, 1205)))
    server.script = lambda request: f"</template>\\{HOSTILE} & more" if request.number == 1204 else "no"
    project.eval()
    open_report(page)
    page.fill("#find", "Expected")
    assert visible_ids(page) == []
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
    page.select_option("#slice", label="tier = gold (1)")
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

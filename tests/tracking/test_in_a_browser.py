"""MLflow's own pages, as a person meets them."""

import json
import re
import signal

import pytest
from playwright.sync_api import expect

from browsing import chromium
from support import right_when, tickets

pytestmark = pytest.mark.mlflow

# MLflow's pages are heavy. Only a failing test waits this long.
PATIENCE_MS = 400_000
PATIENT_UI = "from promptvet.runs.tracking import viewer; viewer.START_SECONDS = 600"
LONG_PROMPT = "MAGIC " + "Route the ticket to the right team. " * 20 + "把工单分给正确的团队。" * 30
WHY = 'correct: expected "billing", got "unsure"'


@pytest.fixture
def page():
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1440, "height": 900}, service_workers="block")
        page.set_default_timeout(PATIENCE_MS)
        yield page


@pytest.fixture
def printed_link(page, project, server, reserved_port):
    """The baseline is right on ticket 105 alone, which is the one that the winner, trial 2, gets wrong."""
    project.write("train.jsonl", tickets(range(4)))
    project.write("holdout.jsonl", tickets(range(100, 116)))
    project.variants("Nothing.", LONG_PROMPT, "Nor this.")
    server.script = right_when(lambda request: ("MAGIC" in request.prompt) != (request.number == 105))
    assert "The winner is trial 2." in project.run("optimize", "experiment.yaml").out
    assert project.run("export", "--to", "out").code == 0
    ui = project.start("ui", "--json", "--port", str(reserved_port), first=PATIENT_UI)
    try:
        yield json.loads(ui.stdout.readline())["url"]
    finally:
        ui.send_signal(signal.SIGINT)
        ui.communicate()


def test_the_printed_link_leads_to_the_winner_its_figures_its_broken_case_and_its_prompt(page, printed_link):
    server = printed_link.partition("#")[0]
    # MLflow's assistant would have the server look for models elsewhere.
    page.route(lambda url: not url.startswith(server) or "/mlflow/assistant/" in url, lambda route: route.abort())
    page.goto(printed_link)
    # While its panel is open, MLflow gives no width to the list of files on the Compare page.
    page.get_by_role("button", name="Close").last.click()

    top_row = page.locator("[row-index='0']").get_by_role("link", name=re.compile(r"^\d{3}: "))
    expect(top_row).to_have_text("002: ★ winner, confirmed, 1.000 on 4", timeout=PATIENCE_MS)
    top_row.click()
    expect(page.get_by_text("Verdict: confirmed").last).to_contain_text("MAGIC", timeout=PATIENCE_MS)
    figure = page.get_by_role("row").filter(has_text="holdout.score").get_by_text("0.9375").bounding_box()
    assert figure["x"] + figure["width"] < page.viewport_size["width"]

    page.get_by_role("tab", name="Traces").click()
    requests, responses = (page.get_by_text(re.compile(each)) for each in (r"^t\d+ · ", r"^[✓✗] \w+ · "))
    expect(requests.first).to_have_text("t105 · (held out, so only its scores are shown)", timeout=PATIENCE_MS)
    expect(responses.first).to_contain_text("✗ winner · ", timeout=PATIENCE_MS)
    requests.first.click()
    expect(page.get_by_text("winner t105").first).to_be_visible(timeout=PATIENCE_MS)
    assert WHY not in page.inner_text("body")

    # The held-out gain is (15 - 1) / 16.
    page.keyboard.press("Escape")
    page.set_viewport_size({"width": 2400, "height": 900})
    page.get_by_text("baseline run").click()
    page.get_by_text("000: baseline").click()
    expect(page.get_by_text("+0.88", exact=True)).to_be_visible(timeout=PATIENCE_MS)

    page.goto(printed_link)
    for name in ("002: ", "000: "):
        page.get_by_role("row").filter(has_text=name).get_by_role("checkbox").first.click()
    page.get_by_role("button", name="Compare").click()
    page.get_by_text("prompt.txt").first.click()
    for prompt in (LONG_PROMPT, "Route the ticket."):
        expect(page.locator("pre").filter(has_text=prompt).last).to_be_visible(timeout=PATIENCE_MS)

    page.goto(f"{printed_link.partition('/runs')[0]}/prompts")
    expect(page.get_by_text("Version 1")).to_be_visible(timeout=PATIENCE_MS)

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
    project.variants("Nothing.", "MAGIC", "Nor this.")
    server.script = right_when(lambda request: ("MAGIC" in request.prompt) != (request.number == 105))
    assert "The winner is trial 2." in project.run("optimize", "experiment.yaml").out
    ui = project.start("ui", "--json", "--port", str(reserved_port), first=PATIENT_UI)
    try:
        yield json.loads(ui.stdout.readline())["url"]
    finally:
        ui.send_signal(signal.SIGINT)
        ui.communicate()


def test_the_printed_link_leads_to_the_winner_and_on_to_the_case_that_it_broke(page, printed_link):
    server = printed_link.partition("#")[0]
    # MLflow's assistant would have the server look for models elsewhere.
    page.route(lambda url: not url.startswith(server) or "/mlflow/assistant/" in url, lambda route: route.abort())
    page.goto(printed_link)

    top_row = page.locator("[row-index='0']").get_by_role("link", name=re.compile(r"^\d{3}: "))
    expect(top_row).to_have_text("002: ★ winner, confirmed, 1.000 on 4", timeout=PATIENCE_MS)
    top_row.click()
    expect(page.get_by_text("Verdict: confirmed").last).to_contain_text("MAGIC", timeout=PATIENCE_MS)

    page.get_by_role("tab", name="Traces").click()
    requests, responses = (page.get_by_text(re.compile(each)) for each in (r"^t\d+ · ", r"^[✓✗] \w+ · "))
    expect(requests.first).to_have_text("t105 · (held out, so only its scores are shown)", timeout=PATIENCE_MS)
    expect(responses.first).to_contain_text("✗ winner · ", timeout=PATIENCE_MS)
    requests.first.click()
    expect(page.get_by_text("winner t105").first).to_be_visible(timeout=PATIENCE_MS)
    assert WHY not in page.inner_text("body")

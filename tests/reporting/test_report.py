import os
import re
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from support import tickets

HOSTILE = '<script>window.ran = 1</script><img src=x onerror="window.ran = 1">$x^$ | [a](b) ```'
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def optimized(project, right=lambda number: number % 100 > 1, veto=False):
    def script(request):
        is_right = right(request.number) if "MAGIC" in request.prompt else request.number % 100 < 3
        return request.label if is_right else HOSTILE

    project.server.script = script
    for name, numbers in (("train", range(40)), ("holdout", range(100, 140))):
        project.write(f"{name}.jsonl", tickets(numbers, tier=lambda n: HOSTILE))
    models = {HOSTILE[:30] + "$x^$": project.model("main")}
    project.configure(
        name=HOSTILE, model=next(iter(models)), models=models, metrics={HOSTILE: {"type": "equals", "veto": veto}}
    )
    project.configure(cases=project.settings["cases"] | {"slices": "tier"})
    project.variants(f"MAGIC {HOSTILE}")
    return project.optimize().json


def written(project, name, *options):
    assert project.run("report", "--out", name, *options).code == 0
    return Path(name).read_text("utf-8")


@pytest.mark.slow
def test_in_a_browser_the_filter_works_and_every_text_stays_text(project):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the PATH")
    optimized(project)
    written(project, "report.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=os.geteuid() != 0)
        # With the page's own policy off, so that only the escaping stands between the text and a script.
        page, requests = browser.new_page(viewport={"width": 360, "height": 700}, bypass_csp=True), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url := Path("report.html").resolve().as_uri())
        page.locator(".case summary").first.click()
        assert HOSTILE in page.locator(".case pre:visible").all_inner_texts()
        assert (page.evaluate("window.ran"), page.locator("script, img").count(), requests) == (None, 1, [url])
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page = browser.new_page()
        page.goto(url)
        counts = [page.locator(".case:visible").count()]
        for control, value in (("#kind", "broken"), ("#split", "holdout")):
            page.select_option(control, value)
            counts.append(page.locator(".case:visible").count())
        page.fill("#find", "NUMBER 101")
        assert (counts, page.locator(".case:visible").count(), page.inner_text("#shown")) == ([78, 4, 2], 1, "1")


@pytest.mark.parametrize(
    ("options", "english", "chinese"),
    [
        ({}, "Confirmed", "已确认"),
        ({"right": lambda n: n < 103}, "Overfit", "过拟合"),
        ({"right": lambda n: n != 120, "veto": True}, "Vetoed", "已否决"),
        ({"right": lambda n: False}, "Unchanged", "无改进"),
    ],
)
def test_the_verdict_comes_first_in_either_language(project, options, english, chinese):
    result = optimized(project, **options)
    for language, word in (("en", english), ("zh", chinese)):
        page = written(project, "r.html", "--lang", language)
        assert re.search(r"<body.*?<h1>(.*?)</h1>", page, re.DOTALL)[1] == word
        assert (page.count("<script"), page.count("<svg")) == (1, 3 if result["gain"] else 2)
        assert not result["gain"] or f"{result['gain']['low']:+.3f}" in page


def test_the_short_version_has_the_figures_and_no_live_markup(project):
    gain = optimized(project)["gain"]
    page = MarkdownIt("commonmark").enable("table").render(written(project, "r.md"))
    assert f"{gain['low']:+.3f} to {gain['high']:+.3f}" in page and "together: 4 (t100, t101, t000, t001)" in page
    assert (re.findall("<script|<img|<a ", page), page.count("<td"), page.count("<pre")) == ([], 25, 1)


def test_an_eval_and_a_confirm_have_reports(project):
    optimized(project)
    project.write("fresh.jsonl", tickets(range(200, 240), tier=lambda n: "a"))
    project.run("confirm", "--cases", "fresh.jsonl")
    assert written(project, "r.html").count("<svg") == 3
    project.eval()
    assert "Probably the prompt" in written(project, "r.html") and "Passed" in written(project, "r.md")
    assert project.run("report", "--out", "r.pdf").code == 2

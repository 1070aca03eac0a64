"""The Chromium on the PATH, for tests of pages."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
NO_NAMES = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
# Only a failing test waits this long.
PATIENCE_MS = 120_000


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on the PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        options = {"args": [*QUIET, NO_NAMES], "chromium_sandbox": os.geteuid() != 0, "timeout": PATIENCE_MS}
        yield playwright.chromium.launch(executable_path=program, **options)


def patient_page(browser, **options):
    page = browser.new_page(**options)
    page.set_default_timeout(PATIENCE_MS)
    return page

import errno
import signal
import socket
from pathlib import Path

import pytest
import urllib3

import promptvet
from promptvet.notices import Notice
from promptvet.outputs.review import session
from reviews import Page, drafts, lines


@pytest.fixture(autouse=True)
def some_drafts(project):
    project.write("train.jsonl", drafts(range(3)))


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "elsewhere.example"},
        {"Host": "localhost.elsewhere.example", "Origin": "http://localhost.elsewhere.example"},
        {"Origin": "http://elsewhere.example"},
        {"Origin": "http://localhost:9"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_sites_and_host_names_are_refused(headers):
    page = Page()
    page.decide("drafts", 0, "approve")
    replies = [page.client.get(path, headers=headers) for path in ("/", "/api/state", "/static/page.js")]
    replies.append(page.client.post("/api/undo", json={}, headers=headers))
    assert {each.status_code for each in replies} <= {400, 403}
    assert lines("train.jsonl")[0]["promptvet_status"] == "approved"


def test_a_form_cannot_post():
    assert Page().client.post("/api/undo", data={"a": "b"}).status_code == 415


@pytest.mark.parametrize("body", ["{", "[]", '{"queue": "holdout", "key": "", "action": "keep"}'])
def test_a_request_that_is_no_decision_is_answered_in_words(body):
    assert Page().client.post("/api/decide", data=body, content_type="application/json").json["why"] == "mistake"


def test_the_page_is_served_on_loopback_in_the_experiments_language(project):
    project.configure(lang="zh")
    with promptvet.review("experiment.yaml") as link:
        page = urllib3.request("GET", link)
    assert link.startswith("http://127.0.0.1:") and '<html lang="zh">' in page.data.decode()
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]


def test_a_port_in_use_is_a_clear_error(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = project.run("review", "experiment.yaml", "--port", taken.getsockname()[1])
    assert (ran.code, ran.out) == (2, "") and "is in use" in ran.err


def test_the_details_of_an_error_are_in_the_tabs_language(project):
    project.write("c.yaml", "- &first {input: a, expected: x, promptvet_status: draft}\n- {<<: *first, input: b}\n")
    project.configure(cases={"path": "c.yaml"})
    page, problem = Page(), Notice("case_file.cannot_edit", place="c.yaml:1")
    for lang in ("zh", "en"):
        assert page.in_tab("one", lang).decide("drafts", 0, "approve").json["detail"] == problem.say(lang)


@pytest.mark.parametrize(
    ("owner", "name"), [(Path, "write_bytes"), (session, "exclusive_access")], ids=["file", "mutex"]
)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_is_named_and_loses_nothing(monkeypatch, owner, name, code):
    def fail(*arguments):
        raise OSError(code, "full")

    page = Page()
    card = page.cards("drafts")[0]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, fail)
        assert page.decide("drafts", card, "approve").json == {"why": "disk_full"}
    assert (lines("train.jsonl"), page.cards("drafts")[0]) == (drafts(range(3)), card)
    assert page.decide("drafts", card, "approve").status_code == 200


def test_any_other_failure_is_answered_in_words(monkeypatch):
    page = Page()
    monkeypatch.setattr(session, "all_run_ids", lambda: 1 / 0)
    assert page.undo().json == {"why": "unexpected", "detail": "division by zero"}


# Writes half of what it is given, and is then killed.
DIES_IN_MID_SAVE = """
import os, pathlib, signal
write = pathlib.Path.write_bytes
def die(path, content):
    if path.parent == pathlib.Path.cwd() and b"rejected" in content:
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, content)
pathlib.Path.write_bytes = die
"""


def first_link(process):
    return process.stdout.readline().split()[-1]


@pytest.mark.slow
def test_a_kill_in_mid_save_leaves_the_file_whole_and_the_command_starts_again(project):
    with project.start("review", "experiment.yaml", first=DIES_IN_MID_SAVE) as process:
        link = first_link(process)
        cards = urllib3.request("GET", f"{link}api/state").json()["queues"]["drafts"]["cards"]
        first, second = ({"queue": "drafts", "key": card["key"]} for card in cards[:2])
        urllib3.request("POST", f"{link}api/decide", json=first | {"action": "approve"})
        saved = Path("train.jsonl").read_bytes()
        with pytest.raises(urllib3.exceptions.ProtocolError):
            urllib3.request("POST", f"{link}api/decide", json=second | {"action": "reject"}, retries=False)
    assert (process.returncode, Path("train.jsonl").read_bytes()) == (-signal.SIGKILL, saved)

    with project.start("review", "experiment.yaml") as process:
        reply = urllib3.request("POST", f"{first_link(process)}api/decide", json=second | {"action": "reject"})
        process.send_signal(signal.SIGINT)
    assert (reply.status, process.returncode) == (200, 0)
    assert [row["promptvet_status"] for row in lines("train.jsonl")] == ["approved", "rejected", "draft"]

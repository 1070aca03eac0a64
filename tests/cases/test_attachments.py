"""Images and PDFs in cases, through whole commands."""

import base64
import hashlib
import html
import io
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pypdf import PdfWriter

import promptvet
from promptvet.cases import attachments
from promptvet.cases.identity import copies_among
from promptvet.outputs import attachments as showing
from promptvet.search.proposers.pictures import MAX_FILES
from promptvet_metrics import Case
from reviews import Page
from support import Raw, completion, form, journal_text, kinds

ASK = "Extract the fields from this invoice"
RULE = "Count the pixels."


def picture(number, format="PNG", height=9):
    """An image whose width tells its number."""
    Image.new("RGB", (number + 1, height), "teal").save(content := io.BytesIO(), format)
    return content.getvalue()


def locked_pdf():
    writer = PdfWriter(io.BytesIO(picture(5, "PDF")))
    writer.encrypt("a password")
    writer.write(content := io.BytesIO())
    return content.getvalue()


def scans(project, numbers, folder="scans"):
    for number in numbers:
        project.write(f"{folder}/{number}.png", picture(number))
    return [{"input": ASK, "scan": f"{folder}/{n}.png", "expected": {"width": n + 1, "kind": "scan"}} for n in numbers]


def files_in(request):
    parts = [
        part for message in request["messages"] if isinstance(message["content"], list) for part in message["content"]
    ]
    urls = [
        part["image_url"]["url"] if "image_url" in part else part["file"]["file_data"]
        for part in parts
        if "text" not in part
    ]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def widths_in(request):
    return [Image.open(io.BytesIO(content)).width for content in files_in(request)]


def script(request):
    """A model that reads a width only with the rule, and a proposer and a judge that always say the same."""
    if request["model"] == "writer":
        return completion(f"<new_instruction>{ASK}. {RULE}</new_instruction>")
    if request["model"] == "judge":
        return completion(form(verdict="pass"))
    width = widths_in(request)[0] if RULE in str(request["messages"][0]) else 0
    return completion(json.dumps({"width": width, "kind": "scan"}))


def sent_to(server, model):
    return [request for request in server.requests if request["model"] == model]


@pytest.fixture
def project(project):
    project.write("train.jsonl", scans(project, range(12)))
    project.write("holdout.jsonl", scans(project, range(100, 116)))
    project.configure(
        cases=project.settings["cases"] | {"attachments": ["scan"]},
        models={name: project.model(name) for name in ("main", "writer", "judge")},
        metrics={"right": {"type": "json-match"}},
    )
    project.server.script = script
    return project


def only(project, **fields):
    project.write("train.jsonl", [{"input": ASK, "expected": {"kind": "scan"}} | fields])


# --- What the model gets ---


@pytest.mark.parametrize(
    "prompt",
    ["Read it.", "Do this: {{input}}", "Read {{scan}}.", [{"role": "system", "content": "Asked: {{input}}"}]],
)
def test_the_model_gets_each_file_once_in_order_and_never_its_name(project, server, prompt):
    contents = [picture(1, "JPEG"), picture(2, "PDF")]
    project.write("secret-a.png", contents[0])
    project.write("secret-b.dat", contents[1])
    only(project, scan=["secret-a.png", "file://secret-b.dat"])
    project.configure(prompt=project.write("p.md" if isinstance(prompt, str) else "p.json", prompt).name)
    assert project.eval().code == 0
    (request,) = server.requests
    assert files_in(request) == contents
    text = json.dumps(request)
    assert "data:image/jpeg;" in text and "data:application/pdf;" in text and ASK in text and "secret" not in text


def test_a_sheet_may_have_only_paths_which_start_beside_it(project, server):
    project.write("data/扫描 1.png", picture(4))
    project.write("data/more/2.png", picture(5))
    project.write("data/cases.csv", 'Scan,expected\n"扫描 1.png\nmore\\2.png","{""kind"": ""scan""}"\n')
    project.configure(cases=project.settings["cases"] | {"train": "data/cases.csv"})
    assert project.eval().json["summary"]["score"] == 1
    assert widths_in(server.requests[0]) == [5, 6]
    assert [part["type"] for part in server.requests[0].question] == ["image_url", "image_url"]


def test_a_turn_keeps_the_files_of_earlier_turns(project, server):
    turns = ["Look", {"input": "And this?", "scan": "scans/2.png"}]
    project.write("train.jsonl", [{"scan": "scans/1.png", "turns": turns, "expected": {"kind": "scan"}}])
    assert project.eval().json["summary"]["fields"] == {"right": {"kind": 1}}
    assert list(map(widths_in, server.requests)) == [[2], [2, 3]]


def test_an_image_written_out_in_the_input_is_not_lost_in_a_slot(project, server):
    url = "data:image/png;base64," + base64.b64encode(picture(3)).decode()
    only(project, input=[{"type": "image_url", "image_url": {"url": url}}])
    project.configure(prompt=project.write("p.json", [{"role": "system", "content": "Asked: {{input}}"}]).name)
    project.eval()
    assert widths_in(server.requests[0]) == [4]


# --- Errors before any call ---


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (None, "is no file"),
        (b"", "is not a whole"),
        (b"plain text", "is not a whole"),
        (picture(50)[:-20], "is not a whole"),
        (picture(500, "JPEG", 500)[:-900], "is not a whole"),
        (picture(5, "PDF")[:200], "is not a whole"),
        (b"%PDF-1.4\nno pages\n%%EOF", "is not a whole"),
        (locked_pdf(), "needs a password"),
        (picture(5, "TIFF"), "is not a whole"),
        (picture(5) + bytes(attachments.MAX_MEGABYTES * 1_000_000), "are over 20 MB"),
    ],
    ids=["missing", "empty", "text", "cut png", "cut jpeg", "cut pdf", "damaged pdf", "locked pdf", "tiff", "large"],
)
def test_a_file_that_cannot_be_sent_is_refused(project, content, kind):
    if content is not None:
        project.write("bad.png", content)
    only(project, scan="bad.png")
    project.refuses("train.jsonl:1", "bad.png", kind, command="eval")


@pytest.mark.parametrize("value", ["https://example.com/a.png", 7, {"path": "a.png"}, "scans", "a\0b", "x" * 5000])
def test_what_is_not_the_path_of_a_file_is_refused(project, value):
    only(project, scan=value)
    project.refuses("train.jsonl:1: scan:", command="eval")


def test_a_field_that_no_case_has_is_refused(project):
    project.configure(cases=project.settings["cases"] | {"attachments": ["scans"]})
    project.refuses('no case has "scans"', command="eval")


ENCODED = base64.b64encode(picture(300)).decode()


@pytest.mark.parametrize("field", ["input", "note"])
@pytest.mark.parametrize(
    "text", ["file://scan.png", "See file://a/b.PDF now", f"data:image/png;base64,{ENCODED}", ENCODED]
)
def test_a_file_is_never_sent_as_text(project, field, text):
    project.write("prompt.md", "{{input}}" if field == "input" else "Note: {{note}}")
    only(project, **{field: text})
    project.refuses("train.jsonl:1", "`cases.attachments`", command="eval")


@pytest.mark.parametrize(
    "text", ["Why does file:///C:/a.pdf not open?", f'<img src="data:image/png;base64,{ENCODED}">']
)
def test_a_text_may_be_about_a_file(project, server, text):
    only(project, input=text)
    assert project.eval().code == 0
    assert server.requests[0].question == text


@pytest.mark.parametrize("alias", ["main", "judge"])
def test_a_model_that_reads_only_text_is_refused(project, alias):
    project.configure(
        models=project.settings["models"] | {alias: {"name": "cli", "command": [sys.executable, "-c", "pass"]}},
        judge="judge",
        metrics={"good": {"type": "llm-rubric", "value": "It is right."}},
    )
    project.refuses(f'"{alias}" reads only text', command="eval")


def test_a_local_challenger_is_refused(project, server):
    ran = project.run("vet", "experiment.yaml", "--model", "local/HuggingFaceTB/SmolLM2-360M-Instruct")
    assert (ran.code, server.requests) == (2, [])
    assert "reads only text" in ran.err


# --- Identity ---


def test_a_case_is_known_by_the_content_of_its_file(project, server):
    first = project.eval().json
    assert len(server.requests) == len({case["group"] for case in first["cases"]}) == 12

    project.write("train.jsonl", scans(project, range(12), folder="renamed"))
    known = lambda result: [(case["id"], case["group"], case["content"]) for case in result["cases"]]  # noqa: E731
    assert known(project.eval().json) == known(first)
    assert len(server.requests) == 12

    project.write("renamed/3.png", picture(77))
    project.eval()
    assert list(map(widths_in, server.requests[12:])) == [[78]]


def test_a_file_that_changes_during_a_run_is_an_error_and_no_score(project, server):
    def overwriting(request):
        for number in range(12):
            project.write(f"scans/{number}.png", picture(500))
        return script(request)

    server.script = overwriting
    project.configure(run={"concurrency": 1})
    ran = project.eval()
    assert (ran.code, len(server.requests)) == (3, 1)
    assert "has been changed" in ran.out + ran.err


def test_a_renamed_copy_of_a_train_scan_proves_nothing(project):
    project.write("holdout.jsonl", scans(project, range(100, 116)) + scans(project, range(5), folder="copies"))
    ran = project.run("vet", "experiment.yaml", "--prompt", project.write("new.md", RULE), "--json")
    assert (ran.json["verdict"], ran.json["gain"]["better"]) == ("confirmed", 16)


@given(
    st.lists(st.tuples(st.sampled_from(["", "Total?", "Tax?", ASK]), st.binary(min_size=32, max_size=32)), max_size=8)
)
def test_cases_are_copies_only_with_the_same_files_and_question(pairs):
    reference = {"type": "attachment", "field": "scan", "path": "a.png", "media_type": "image/png"}
    cases = [Case("", attachments.attached(text, [reference | {"sha256": sha.hex()}])) for text, sha in pairs]
    keys = [(text, sha[:8]) for text, sha in pairs]
    assert copies_among(cases, cases) == [[i for i, other in enumerate(keys) if other == key] for key in keys]
    assert [attachments.detached(case.input) for case in cases] == [text for text, _ in pairs]


# --- Moving the project ---


@pytest.fixture
def move(project, tmp_path_factory, monkeypatch):
    def move():
        new = shutil.copytree(project.folder, tmp_path_factory.mktemp("moved") / "project")
        shutil.rmtree(project.folder / "scans")
        project.folder = new
        monkeypatch.chdir(new)

    return move


def test_a_moved_project_resumes_its_search(project, server, move):
    server.script = lambda request: Raw(401, "No") if request["model"] == "writer" else script(request)
    project.configure(proposer="writer", search={"strategy": "one-rewrite"})
    assert project.optimize().code == 3
    move()
    server.script = script
    server.requests.clear()
    assert project.optimize("--resume").json["verdict"] == "confirmed"
    assert server.requests[0]["model"] == "writer"


def test_a_moved_project_confirms_and_its_older_report_keeps_its_pictures(project, move):
    run = project.run("vet", "experiment.yaml", "--prompt", project.write("new.md", RULE), "--json").json["run"]
    move()
    move()
    assert widths_on(report(project)) == list(range(1, 13))
    fresh = project.write("fresh.jsonl", scans(project, range(200, 216)))
    assert project.run("confirm", run, "--cases", fresh, "--json").json["verdict"] == "confirmed"


def test_a_moved_project_still_has_its_answers_to_review(project, move):
    with_judge(project)
    project.eval()
    before = len(Page().cards("answers"))
    move()
    assert len(Page().cards("answers")) == before > 0


# --- The user's own agent ---

AGENT = """
import json, os, sys
from PIL import Image

def read(path):
    open({log!r}, "a").write(path + "\\n")
    width = Image.open(path).width
    os.remove(path)
    return json.dumps({{"width": width, "kind": "scan"}})

def answer(request):
    assert request["messages"][0]["content"][1]["image_url"]["url"].startswith("data:image/png;base64,")
    return {{"output": read(request["vars"]["scan"]), "messages": request["messages"]}}

if __name__ == "__main__":
    assert not os.path.exists("scans/100.png") or "--in-place" in sys.argv
    print(read(sys.argv[1]) if sys.argv[1] != "-" else json.dumps(answer(json.load(sys.stdin))))
"""


@pytest.mark.parametrize(
    "agent",
    [
        {"python": "agent.py:answer"},
        {"python": "agent.py:read", "args": ["{{scan}}"]},
        {"command": [sys.executable, "agent.py", "-", "--in-place"]},
        {"command": [sys.executable, "agent.py", "{{scan}}"], "worktree": True},
        {"command": [sys.executable, "agent.py", "{{scan}}"], "workspace": ".", "install": {"main": "AGENTS.md"}},
    ],
    ids=["python", "args", "command", "worktree", "workspace"],
)
def test_an_agent_gets_a_copy_of_the_file_and_is_cached_by_its_content(project, agent, tmp_path_factory):
    log = tmp_path_factory.mktemp("log") / "calls"
    project.write("agent.py", AGENT.format(log=str(log)))
    project.write("train.jsonl", scans(project, [1, 2]))
    project.configure(agent=agent | {"version": "1"}, model=None)
    ran = project.eval()
    assert ran.json["summary"]["score"] == 1
    assert Path("scans/1.png").exists()
    assert base64.b64encode(picture(1)).decode() not in journal_text() + ran.out

    Path("scans/1.png").rename("scans/moved.png")
    project.write("train.jsonl", Path("train.jsonl").read_text().replace("1.png", "moved.png"))
    project.write("scans/2.png", picture(9))
    assert project.eval().json["summary"]["fields"] == {"right": {"width": 0.5, "kind": 1}}
    assert len(log.read_text().splitlines()) == 3


def test_an_agent_whose_arguments_leave_out_the_file_is_refused(project):
    project.configure(agent={"command": [sys.executable, "-c", "pass", "{{input}}"]}, model=None)
    project.refuses('would never get the files in "scan"', command="eval")


def test_an_agent_at_a_url_gets_the_file_in_its_request(project, server):
    server.script = lambda request: Raw(body={"output": json.dumps({"width": widths_in(request)[0], "kind": "scan"})})
    project.configure(agent={"url": server.url}, model=None)
    assert project.eval().json["summary"]["score"] == 1


# --- The judge and the proposer ---


def with_judge(project):
    project.configure(judge="judge", metrics={"good": {"type": "llm-rubric", "value": "It matches the scan."}})


def test_the_judge_sees_the_file(project, server):
    with_judge(project)
    assert project.eval().json["summary"]["score"] == 1
    assert sorted(map(widths_in, sent_to(server, "judge"))) == [[n + 1] for n in range(12)]


def blind(model, status, message="Bad request"):
    refusal = Raw(status, {"error": {"message": message}})
    return lambda request: refusal if request["model"] == model and files_in(request) else script(request)


def test_a_judge_that_cannot_see_gives_no_score(project, server):
    with_judge(project)
    server.script = blind("judge", 400)
    ran = project.eval()
    assert ran.code == 3
    assert "use one that reads them" in ran.out + ran.err


def searching(project, **search):
    project.configure(proposer="writer", search=search, budget={"calls": 300})
    return promptvet.optimize("experiment.yaml")


@pytest.mark.parametrize("strategy", ["native", "one-rewrite", "gepa"])
def test_a_search_shows_the_proposer_a_few_train_files_and_stores_none(project, server, strategy):
    result = searching(project, strategy=strategy)
    if strategy != "gepa":
        # The winner has the words that all the cases share, which quotes none of them.
        assert (result.verdict, result.gain.better) == ("confirmed", 16)
    shown = list(map(widths_in, sent_to(server, "writer")))
    assert 0 < max(map(len, shown)) <= MAX_FILES
    assert max(width for widths in shown for width in widths) <= 12
    assert not any('"width":' in request["messages"][0]["content"] for request in sent_to(server, "main"))
    assert "iVBORw0KGgo" not in journal_text() + result.model_dump_json()


@pytest.mark.parametrize(
    "refusal",
    [
        (400, "Bad request"),
        (400, "Unsupported value: image_url is only supported by certain models."),
        (404, "No endpoints found that support image input"),
        (500, "this model is missing data required for image input"),
    ],
)
def test_a_proposer_that_cannot_see_works_from_the_text(project, server, refusal):
    server.script = blind("writer", *refusal)
    result = searching(project)
    assert result.verdict == "confirmed"
    assert "attachment.proposer_blind" in kinds(result.warnings)


# --- What is shown ---


def report(project, *options):
    assert project.run("report", "--out", "report.html", *options).code == 0
    return html.unescape(Path("report.html").read_text("utf-8"))


def widths_on(page):
    images = re.findall(r'<img src="data:image/\w+;base64,([^"]+)"', page)
    return sorted(Image.open(io.BytesIO(base64.b64decode(image))).width for image in images)


def test_the_report_shows_held_out_files_only_when_they_are_revealed(project):
    ran = project.run("vet", "experiment.yaml", "--prompt", project.write("new.md", RULE))
    assert "right · width" in ran.out
    page = report(project)
    assert widths_on(page) == list(range(1, 13))
    assert "right · width" in page and "100.png" not in page
    assert len(widths_on(report(project, "--reveal"))) == 28


def test_the_report_shrinks_a_large_image_and_shows_no_file_that_has_changed(project, monkeypatch):
    project.write("scans/0.png", picture(4999))
    project.eval()
    project.write("scans/1.png", picture(100))
    page = report(project)
    assert widths_on(page) == [*range(3, 13), 1400]
    assert "1.png · changed or removed" in page
    monkeypatch.setattr(showing, "MAX_REPORT_BYTES", 1)
    assert len(widths_on(report(project))) == 1


def test_a_key_that_only_a_held_out_case_expects_is_not_shown(project):
    rows = scans(project, range(100, 116))
    rows[0]["expected"]["Ada Private"] = 1
    project.write("holdout.jsonl", rows)
    ran = project.run("vet", "experiment.yaml", "--prompt", project.write("new.md", RULE), "--json")
    assert ran.json["winner"]["holdout"]["fields"] == {"right": {"width": 1, "kind": 1}}
    assert "Ada Private" not in ran.out + report(project)


def test_seal_refuses_held_out_files_in_the_project_and_guards_those_outside(project, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PROMPTVET_KEY", "a long enough key for this test")
    project.refuses("100.png", "cannot be sealed", command="seal")

    vault = tmp_path_factory.mktemp("vault")
    project.write("holdout.jsonl", scans(project, range(100, 116), folder=vault))
    assert project.run("seal", "experiment.yaml").code == 0
    vet = ["vet", "experiment.yaml", "--prompt", project.write("new.md", RULE), "--json"]
    (vault / "100.png").write_bytes(picture(200))
    assert project.run(*vet).code == 2
    (vault / "100.png").write_bytes(picture(100))
    assert project.run(*vet).json["verdict"] == "confirmed"
    assert project.run("unseal", "experiment.yaml").code == 0


def test_the_review_page_serves_the_files_of_its_cards_and_no_others(project):
    project.write("train.jsonl", [row | {"promptvet_status": "draft"} for row in scans(project, [1])])
    page = Page()
    ((attachment,),) = [card["attachments"] for card in page.cards("drafts")]
    assert page.client.get(f"/attachment/{attachment['sha256']}").data == picture(1)
    assert page.client.get(f"/attachment/{hashlib.sha256(picture(100)).hexdigest()}").status_code == 404


def test_cases_that_need_files_are_not_drafted(project, server):
    project.configure(generator="writer")
    ran = project.run("cases", "generate", "experiment.yaml", "--out", "drafts.jsonl")
    assert (ran.code, server.requests) == (2, [])
    assert "cannot draft" in ran.err


def test_a_failed_case_can_be_added_from_its_run(project):
    project.write("fresh.jsonl", scans(project, [50]))
    assert project.run("cases", "add", "experiment.yaml", "--from", "fresh.jsonl").code == 0
    before = Path("train.jsonl").read_text()
    assert len(project.eval().json["cases"]) == 13
    assert project.run("cases", "add", "experiment.yaml", "--from-run", "latest").code == 0
    assert Path("train.jsonl").read_text() == before


def test_a_judge_is_calibrated_with_the_files_of_the_labelled_case(project, server):
    with_judge(project)
    project.write("train.jsonl", [row | {"id": f"s{n}"} for n, row in enumerate(scans(project, range(2)))])
    labels = [{"input": ASK, "output": "A scan.", "label": label} for label in ("pass", "fail")]
    calibrate = ["calibrate", "experiment.yaml", "--labels", "labels.jsonl"]
    project.write("labels.jsonl", labels)
    assert "the `id` of its case" in project.run(*calibrate).err
    project.write("labels.jsonl", [row | {"id": f"s{n}"} for n, row in enumerate(labels)])
    project.run(*calibrate)
    assert {tuple(widths_in(request)) for request in server.requests} == {(1,), (2,)}


def test_the_invoice_example_sends_its_scans(project, server):
    path = promptvet.init("example", example="invoices")
    rows = [json.loads(line) for line in (path.parent / "cases.jsonl").read_bytes().splitlines()]
    expected = {(path.parent / row["scan"]).read_bytes(): row["expected"] for row in rows}
    server.script = lambda request: completion(json.dumps(expected[files_in(request)[0]] | {"date": "1 May"}))
    path.write_text(path.read_text().replace("gpt-5-mini", f"main\n    base_url: {server.url}"))
    fields = promptvet.evaluate(path).summary.fields["right"]
    assert fields == {"vendor": 1, "number": 1, "date": 0, "currency": 1, "total": 1}

"""No text of a sealed case is stored or shown, and a sealed verdict trusts nothing that was written without the key."""

import json
import sqlite3
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import promptvet
from promptvet.cases.lock import read_lock
from promptvet.runs.journal.records import run_lock
from promptvet.runs.journal.store import open_journal
from support import PATIENCE_SECONDS, Raw, arguments_of, form, kinds, stored_text, tickets

MARK = "zqxmark"
KEY = "the holder's own key"
VET = ("vet", "experiment.yaml", "--prompt", "better.md")
CHECKS = """
import logging, os, sys
from promptvet_metrics import Score

def safe(case, transcript):
    print(case.text)
    print(case.text, file=sys.__stderr__)
    logging.getLogger("checks").error(transcript.output)
    os.write(2, transcript.output.encode())
    return Score("rude" not in transcript.output, f"{case.fields['note']}: {transcript.output}")
"""


def marked(numbers):
    cases = tickets(numbers, note=lambda n: f"{MARK} note {n}", city=lambda n: f"{MARK}ville")
    return [case | {"input": f"{case['input']} {MARK}", "expected": f"{case['expected']} {MARK}"} for case in cases]


def model(request):
    """Is right with a better prompt, and repeats a case's marker. A rude prompt also breaks the veto on one case."""
    asked = json.dumps(request["messages"])
    mark = f" {MARK}" if MARK in asked else ""
    if request["model"] == "judge":
        return form(f"fine{mark}", verdict="yes")
    if request["model"] == "proposer":
        return "<prompt>Route it better, please.</prompt>"
    if "rude" in request.prompt and request.number == 107:
        return f"rude{mark}"
    return f"{request.label if 'better' in request.prompt else 'unsure'}{mark}"


@pytest.fixture
def referee(project, monkeypatch):
    """The project before it is sealed. `printed` gathers the output of every command."""
    project.write("train.jsonl", tickets(range(12), note=lambda n: "plain", city=lambda n: "Oslo"))
    project.write("holdout.jsonl", marked(range(100, 120)))
    project.write("checks.py", CHECKS)
    project.write("better.md", "Route it better.")
    project.configure(
        cases={"train": "train.jsonl", "holdout": "holdout.jsonl", "slices": ["city"]},
        metrics={"correct": {"type": "equals"}, "safe": {"type": "python", "value": "checks.py:safe", "veto": True}},
    )
    project.server.script = model
    project.printed, run = [], project.run

    def recorded(*arguments):
        ran = run(*arguments)
        project.printed += [ran.out, ran.err]
        return ran

    monkeypatch.setenv("PROMPTVET_KEY", KEY)
    project.run = recorded
    return project


def seal(project):
    ran = project.run("seal", "experiment.yaml")
    assert ran.code == 0, ran.err
    project.printed.clear()
    project.server.requests.clear()


def vet(project, *options):
    ran = project.run(*VET, "--json", *options)
    assert ran.out, ran.err
    return ran.json


def assert_private(project):
    for text in (stored_text(project.folder), *project.printed):
        place = text.find(MARK)
        assert place < 0, text[max(0, place - 300) : place + 100]


@contextmanager
def with_key(key):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROMPTVET_KEY", key)
        yield


def read_every_run(project):
    """Runs each command that reads the journal: with no key, a wrong one and the right one."""
    for key in ("", "another person's key", KEY):
        with with_key(key):
            runs = [row["run"] for row in project.run("runs", "--json").json["runs"] if row["outcome"] != "unfinished"]
            for run in runs:
                assert project.run("show", run).out and project.run("show", run, "--json").json["run"] == run
                assert project.run("report", run, "--out", f"{run}-{len(key)}.md").code == 0
            assert project.run("report", runs[0], "--out", f"{len(key)}.html").code == 0
            assert project.run("compare", runs[0], runs[-1], "--json").json["cases"]


def journal():
    return closing(sqlite3.connect(".promptvet/journal.db", isolation_level=None))


def asked_sealed(project):
    return [request for request in project.server.requests if MARK in json.dumps(request)]


def shown_ids():
    return sorted(record.id for record in read_lock(Path("experiment.lock")).shown.values())


@pytest.mark.mlflow
def test_nothing_is_readable_after_every_kind_of_run(referee, tmp_path_factory):
    conversation = marked([120])[0] | {"turns": [f"ticket number 120 again {MARK}"]}
    referee.write("holdout.jsonl", [*marked(range(100, 120)), conversation])
    referee.configure(
        models={name: referee.model(name) for name in ("main", "judge")},
        judge="judge",
        metrics=referee.settings["metrics"] | {"kind": {"type": "llm-rubric", "value": "Is kind.", "weight": 0.1}},
    )
    referee.variants("Route it better.")
    seal(referee)
    assert promptvet.optimize("experiment.yaml").verdict == "confirmed"
    fresh = tmp_path_factory.mktemp("holder") / "fresh.jsonl"
    fresh.write_text("".join(json.dumps(case) + "\n" for case in marked(range(200, 205))))
    pooled = referee.run("confirm", "--cases", fresh, "--json").json
    assert (pooled["verdict"], pooled["winner"]["holdout"]["cases"]) == ("confirmed", 26)
    referee.write("better.md", "Route it better, and be rude.")
    assert vet(referee)["verdict"] == "vetoed"
    assert referee.eval("--split", "holdout", "--junit-xml", "junit.xml").json["summary"]["cases"] == 21
    promptvet.evaluate("experiment.yaml", split="all", save_baseline="baseline.json")
    read_every_run(referee)
    assert shown_ids() == []
    with closing(sqlite3.connect(".promptvet/mlflow.db")) as store:
        assert store.execute("SELECT count(*) FROM trace_tags WHERE value = 't107'").fetchone()[0]
    assert_private(referee)


@pytest.mark.mlflow
def test_sealing_scrubs_earlier_runs_and_keeps_their_evidence(referee):
    confirmed = promptvet.vet("experiment.yaml", prompts="better.md")
    referee.write("rude.md", "Route it better, and be rude.")
    vetoed = promptvet.vet("experiment.yaml", prompts="rude.md")
    # The case that broke the veto has been shown, so this run has it in train.
    promptvet.vet("experiment.yaml", prompts="better.md", train_only=True)
    with closing(sqlite3.connect(".promptvet/mlflow.db")) as store, store:
        store.execute("UPDATE tags SET value = value || char(10) || 'my note' WHERE key = 'mlflow.note.content'")
    assert MARK in stored_text(referee.folder / ".promptvet")
    with open_journal() as opened:
        paid = [receipt.reply.input_tokens for receipt in opened.receipts(vetoed.run)]
    # What has been shown is not sealed, so this test forgets that it was.
    with journal() as db:
        db.execute("UPDATE runs SET train_keys = (SELECT train_keys FROM runs WHERE id = ?)", [confirmed.run])
    for path in (Path("experiment.lock"), Path(".promptvet/evidence.json")):
        path.unlink()

    seal(referee)
    seal(referee)
    read_every_run(referee)
    assert_private(referee)
    assert "my note" in stored_text(referee.folder / ".promptvet")
    with open_journal() as opened:
        assert [receipt.reply.input_tokens for receipt in opened.receipts(vetoed.run)] == paid
    with with_key(""):
        assert referee.run("export", vetoed.run, "--to", "out").code == 1
        assert referee.run("export", confirmed.run, "--to", "out").code == 0
    referee.server.script = lambda request: model(request).replace("rude", request.label)
    again = promptvet.vet("experiment.yaml", prompts="rude.md")
    assert (again.verdict, again.gain.alpha) == ("vetoed", 0.0125)
    assert "verdict.vetoed_before" in kinds(again.reasons)


def test_sealing_is_refused_while_a_run_is_going(referee):
    run = vet(referee)["run"]
    with open_journal() as opened:
        opened.save_header(opened.header(run).model_copy(update={"state": "running"}))
    with run_lock(run, Path(".promptvet").resolve()):
        ran = referee.run("seal", "experiment.yaml")
    assert (ran.code, run in ran.err) == (2, True)
    seal(referee)
    assert_private(referee)


def test_sealing_names_the_runs_to_delete_from_a_remote_mlflow(referee):
    referee.configure(tracking={"uri": referee.server.url})
    run = vet(referee)["run"]
    assert run in "".join(referee.run("seal", "experiment.yaml").err.split())


def test_only_the_holder_sees_the_cases_that_break_a_veto(referee):
    referee.write("better.md", "Route it better, and be rude.")
    seal(referee)
    result = promptvet.vet("experiment.yaml", prompts="better.md")
    assert arguments_of(result.reasons, "verdict.sealed_violators")["cases"] == "t107"
    for key in ("", "another person's key"):
        with with_key(key):
            assert referee.run("report", "--reveal", "--out", "report.md").code == 2
    assert shown_ids() == []
    assert_private(referee)

    for name in ("report.md", "report.html"):
        assert referee.run("report", "--reveal", "--out", name).code == 0
        text = Path(name).read_text("utf-8")
        assert f"number 107 needs a team {MARK}" in text and "number 108" not in text
        Path(name).unlink()
    assert shown_ids() == ["t107"]

    # The revealed case proves nothing now, and stays private. A violation on it still counts.
    referee.write("better.md", "Route it better. Be rude, or rude.")
    later = vet(referee)
    assert (later["verdict"], later["winner"]["holdout"]["cases"]) == ("vetoed", 19)
    referee.configure(models={name: referee.model(name) for name in ("main", "proposer")}, proposer="proposer")
    referee.configure(search={"guidance": "Be brief."}, budget={"calls": 300})
    seal(referee)
    referee.optimize()
    to_proposer = [request for request in referee.server.requests if request["model"] == "proposer"]
    assert to_proposer and MARK not in json.dumps(to_proposer)
    assert_private(referee)


def test_without_a_broken_veto_every_case_is_revealed(referee):
    seal(referee)
    referee.eval("--split", "holdout")
    assert shown_ids() == []
    assert referee.run("report", "--reveal", "--out", "report.md").code == 0
    assert Path("report.md").read_text("utf-8").count(f"needs a team {MARK}") == len(shown_ids()) == 20


@pytest.mark.parametrize("status", [400, 401, 500])
@pytest.mark.parametrize("failing", [{107}, set(range(100, 120))], ids=["one", "all"])
def test_an_error_gives_no_cause(referee, status, failing):
    error = Raw(status, {"error": {"message": f"{MARK}!"}})
    referee.server.script = lambda request: error if request.number in failing else model(request)
    seal(referee)
    referee.run(*VET)
    referee.run("eval", "experiment.yaml", "--split", "all", "--junit-xml", "junit.xml")
    assert asked_sealed(referee)
    assert_private(referee)


def test_a_slice_that_only_sealed_cases_have_is_not_named(referee):
    referee.write(
        "holdout.jsonl", [*marked(range(100, 112)), *tickets(range(300, 360), note=str, city=lambda n: "Oslo")]
    )
    referee.configure(gate={"min_slices": {"city": 0.9}})
    referee.server.script = lambda request: (
        f"{request.label}{f' {MARK}' * (MARK in request.question)}"
        if ("better" in request.prompt) != (MARK in request.question)
        else "unsure"
    )
    seal(referee)
    assert referee.eval("--split", "all", "--save-baseline", "baseline.json").out
    assert "verdict.worse_slices" in kinds(promptvet.vet("experiment.yaml", prompts="better.md").reasons)
    referee.write("prompt.md", "Route it better.")
    assert referee.eval("--split", "all", "--baseline", "baseline.json").code == 1
    read_every_run(referee)
    assert_private(referee)


@pytest.mark.slow
def test_what_a_python_agent_prints_is_discarded(referee):
    agent = """
import atexit
def respond(request):
    text = request["messages"][-1]["content"]
    print(text)
    atexit.register(print, text)
    return {"output": str(request["prompts"]) + text, "data": {"seen": text}, "model": text}
"""
    referee.write("agent.py", agent)
    referee.configure(agent={"python": "agent.py:respond"})
    seal(referee)
    assert vet(referee)["winner"]["holdout"]["cases"] == 20
    assert_private(referee)


@pytest.mark.slow
def test_a_killed_verdict_resumes_from_its_encrypted_replies(referee):
    referee.configure(run={"concurrency": 1})
    seal(referee)
    reached, killed = threading.Event(), threading.Event()

    def stalling(request):
        if request.number == 110:
            reached.set()
            killed.wait(PATIENCE_SECONDS)
        return model(request)

    referee.server.script = stalling
    process = referee.start(*VET)
    assert reached.wait(60)
    process.kill()
    referee.printed += process.communicate()
    killed.set()
    assert_private(referee)
    referee.server.requests.clear()
    assert vet(referee, "--resume")["verdict"] == "confirmed"
    assert {request.number for request in referee.server.requests} == set(range(110, 120))
    assert_private(referee)


def test_an_exact_repeat_reuses_its_replies_and_is_no_new_look(referee):
    seal(referee)
    first = vet(referee)
    referee.server.requests.clear()
    assert vet(referee)["gain"] == first["gain"]
    assert len(asked_sealed(referee)) == 1


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE replies SET reply = (SELECT reply FROM replies ORDER BY rowid LIMIT 1)",
        """UPDATE replies SET reply = '{"output": "billing"}'""",
        """UPDATE replies SET reply = '{"output": "billing"}', key = replace(key, ' sealed', '')""",
    ],
    ids=["swapped", "written", "unsealed"],
)
def test_a_reply_that_was_not_sealed_for_its_request_is_asked_again(referee, edit):
    seal(referee)
    first = vet(referee)
    with journal() as db:
        db.execute(edit)
    referee.server.requests.clear()
    assert vet(referee)["winner"] == first["winner"]
    assert len(asked_sealed(referee)) == 40


def test_a_run_that_was_not_sealed_under_its_own_id_is_neither_pooled_nor_resumed(referee):
    seal(referee)
    first, second = vet(referee)["run"], vet(referee)["run"]
    with journal() as db:
        db.execute("UPDATE runs SET outcome = (SELECT outcome FROM runs WHERE id = ?)", [first])
    referee.write("fresh.jsonl", marked(range(200, 205)))
    assert referee.run(*VET, "--resume").code == referee.run("confirm", second, "--cases", "fresh.jsonl").code == 2


def test_a_look_that_was_taken_without_the_key_counts_but_is_not_pooled(referee):
    run = vet(referee)["run"]
    seal(referee)
    referee.write("fresh.jsonl", marked(range(200, 205)))
    result = referee.run("confirm", run, "--cases", "fresh.jsonl", "--json").json
    assert (result["winner"]["holdout"]["cases"], result["gain"]["alpha"]) == (5, 0.025)


def test_the_author_works_on_train_after_a_sealed_verdict(referee):
    seal(referee)
    run = vet(referee)["run"]
    with with_key(""):
        assert referee.eval().json["summary"]["cases"] == 12
        assert vet(referee, "--train-only")["challengers"][0]["train"]["score"] == 1
        assert referee.run("clean", "--older-than", "0").code == 0
        assert referee.run("export", run, "--to", "out").code == 0
    assert referee.run("report", run, "--reveal", "--out", "report.md").code == 0

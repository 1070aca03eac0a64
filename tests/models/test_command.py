import json
import os
import signal
import sys
from pathlib import Path

import pytest

from promptvet.errors import CaseError
from promptvet.models.command import Program, as_plain_text, program_hashes
from support import PATIENCE_SECONDS, WITHOUT_MLFLOW, calling, form, right_when, tool_call

HEAD = "import sys, time\ntext = sys.stdin.read()\nopen(sys.path[0] + '/calls.log', 'a').write('.')\n"
ROUTER = "print(['billing', 'shipping', 'returns'][int(text.split('number ')[1].split()[0]) % 3])"


def with_program(project, code, role="model", **options):
    project.write("llm.py", HEAD + code)
    model = {"command": [sys.executable, "-S", "llm.py"], **options}
    project.configure(models=project.settings["models"] | {"cli": model}, **{role: "cli"})


def runs(project):
    return len((project.folder / "calls.log").read_text())


def test_a_lone_message_is_sent_bare_and_several_under_their_roles():
    system, user = {"role": "system", "content": "简短回答。"}, {"role": "user", "content": [{"text": "Hi"}]}
    assert as_plain_text([user]) == "Hi\n"
    assert as_plain_text([system, user]) == "System:\n简短回答。\n\nUser:\nHi\n"


def test_a_tool_call_in_a_cases_history_is_written_out():
    said = calling(tool_call("refund", {"order": 7})).body["choices"][0]["message"]
    assert "refund" in as_plain_text([said, {"role": "user", "content": "Thanks"}])


def test_an_image_is_an_error_and_is_not_left_out():
    with pytest.raises(CaseError, match="only text"):
        as_plain_text([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}])


def test_its_calls_run_in_the_experiments_folder_and_are_counted_and_cached(project, monkeypatch):
    with_program(project, f"open('prompt.md')\n{ROUTER}")
    monkeypatch.chdir(project.write("elsewhere/keep", "").parent)
    first, second = (project.run("eval", "../experiment.yaml", "--sample", 4, "--json").json for _ in range(2))
    assert first["summary"]["score"] == 1
    assert (first["spent"]["calls"], second["spent"]["cached"], runs(project)) == (4, 4, 4)


def test_other_arguments_get_fresh_replies_under_the_same_name(project):
    for flag in ("--fast", "--slow"):
        with_program(project, ROUTER, name="mine", command=[sys.executable, "-S", "llm.py", flag])
        assert project.eval("--sample", 2).json["spent"]["calls"] == 2


def test_it_can_propose(project, server):
    with_program(project, "print('Route the ticket. MAGIC')", "proposer")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    result = project.optimize().json
    assert result["verdict"] == "confirmed"
    assert [each["calls"] for each in result["spent"]["shares"] if each["model"] == "cli"] == [runs(project)]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("my script.py", "{folder}/my script.py"),
        ("--config=run/a.json", "--config={folder}/run/a.json"),
        ("run/", "{folder}/run"),
        ("run", "run"),
        ("./", "./"),
        ("--quiet", "--quiet"),
        ("Read run/a.json first.", "Read run/a.json first."),
        ("word" * 2000, "word" * 2000),
    ],
    ids=lambda text: text[:24],
)
def test_in_an_empty_folder_only_the_paths_among_its_arguments_change(project, argument, expected):
    project.write("my script.py", "")
    project.write("run/a.json", "{}")
    program = Program(["printf", "%s", argument], project.folder, PATIENCE_SECONDS, "the command", isolated=True)
    assert program.run("").stdout == expected.format(folder=project.folder)


@pytest.mark.parametrize(
    ("command", "file", "counts"),
    [
        (["sh", "--config=a.txt"], "a.txt", True),
        (["sh", "-m", "bot"], "bot/words.py", True),
        (["sh", "-c", "cat <a.txt"], "a.txt", True),
        (["sh", "-c", "date >> a.txt"], "a.txt", False),
        (["sh", "--log", "calls.log"], "calls.log", False),
    ],
)
def test_the_files_that_it_reads_identify_it_and_its_logs_do_not(project, command, file, counts):
    project.write(file, "before")
    before = program_hashes(command, project.folder)
    project.write(file, "after")
    assert (program_hashes(command, project.folder) != before) == counts


@pytest.mark.parametrize(
    ("command", "script"),
    [
        (["sh", "-c", 'python "ask.py"'], "ask.py"),
        (["env", "A=1", "sh", "-c", "python ask.py"], "ask.py"),
        (["python", "tools"], "tools/__main__.py"),
        (["python", "-m", "tools"], "tools/__main__.py"),
        (["sh", "-c", "python -m tools"], "tools/__main__.py"),
        (["sh", "-c", "python $PWD/ask.py"], "ask.py"),
        (["sh", "-c", 'python "$(pwd)"/ask.py 2>/dev/null'], "ask.py"),
        (["sh", "-c", "cd tools && python ask.py"], "tools/ask.py"),
        (["sh", "-c", "python 'my tools/ask.py'"], "my tools/ask.py"),
        (["sh", "-c", r"python my\ tools/ask.py"], "my tools/ask.py"),
        (["sh", "-c", 'python -c "$(cat ask.py)"'], "ask.py"),
    ],
    ids=str,
)
def test_a_script_is_found_however_the_command_names_it(project, monkeypatch, command, script):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    project.write("ask.py", "print('another')")
    project.write(script, "print('before')")
    before = program_hashes(command, project.folder)
    project.write(script, "print('after')")
    assert program_hashes(command, project.folder) != before
    assert Program(command, project.folder, PATIENCE_SECONDS, "it", isolated=True).run("").stdout == "after\n"


def test_under_nohup_it_works_on_after_the_terminal_closes(project):
    with_program(project, f"import os; os.kill(os.getppid(), {int(signal.SIGHUP)}); time.sleep(0.5)\n{ROUTER}")
    nohup = f"{WITHOUT_MLFLOW}; signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    process = project.start("eval", "experiment.yaml", "--sample", "1", "--json", first=nohup)
    assert json.loads(process.communicate(timeout=PATIENCE_SECONDS)[0])["summary"]["score"] == 1


def test_it_can_judge(project):
    with_program(project, f"print({form(verdict='pass')!r})", "judge")
    project.configure(metrics={"kind": {"type": "llm-rubric", "value": "It is polite."}})
    assert project.eval("--sample", 2).json["summary"]["score"] == 1


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("print('half'); sys.exit('not logged in')", "exited with code 1. It said: not logged in"),
        ("print(' ')", "printed no reply"),
        ("time.sleep(60)", "did not end in 0.2 s"),
    ],
)
def test_a_failure_is_the_cases_error_and_is_not_cached(project, code, why):
    with_program(project, code, timeout_s=0.2 if "sleep" in code else 60)
    assert why in project.eval("--sample", 1).json["cases"][0]["error"]
    with_program(project, ROUTER)
    assert project.eval("--sample", 1).json["summary"]["score"] == 1


def test_a_proposer_that_never_works_stops_the_run_and_a_resume_asks_it_again(project, server):
    with_program(project, "sys.exit('not logged in')", "proposer")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    stopped = project.optimize()
    assert stopped.code == 3
    assert 'Model "cli" has given no usable reply as the proposer' in stopped.err
    assert "starts in an empty folder" in " ".join(stopped.err.split())
    with_program(project, "print('Route the ticket. MAGIC')", "proposer")
    assert project.optimize("--resume").json["verdict"] == "confirmed"


@pytest.mark.parametrize(
    ("model", "why"),
    [
        ({"command": ["no-such-program-here"]}, "is no program that can be run"),
        ({"command": []}, "`command` is empty"),
        ({"command": [["x"]]}, "must be text"),
        ({"command": "llm 'open"}, "No closing quotation"),
        ({"command": ["llm"], "base_url": "http://localhost/v1"}, "`base_url` is for a served model"),
        ({"rpm": 5}, "needs a `name`"),
    ],
)
def test_a_mistake_is_refused_before_any_call(project, model, why):
    project.configure(models={"main": model})
    assert len(project.refuses("models.main", why, command="validate").strip().split("models.main")) == 2


def test_it_cannot_be_given_tools(project):
    with_program(project, ROUTER)
    project.configure(agent={"tools": [{"name": "refund"}]})
    project.refuses("models.cli", "cannot call tools")

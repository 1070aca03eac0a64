"""Workspaces and the `command` metric. The agent is a shell script, which each test writes."""

import json
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from promptvet.cases.fields import Conversation
from promptvet.cases.reading import CaseEntry
from promptvet.config.loading import read_metrics, read_source
from promptvet.config.parts import left_out
from promptvet.errors import CaseError
from promptvet.evaluation.agents.command import CommandTransport
from promptvet.evaluation.agents.protocol import Checkout, read_reply
from promptvet.evaluation.agents.workspace import MAX_DIFF_CHARS, Workspaces, files_folders
from promptvet.runs.preflight import command_checks
from promptvet.runs.preflight.command_checks import command_problems
from promptvet_metrics import Case, grade
from support import PATIENCE_SECONDS, tickets

CASE = Case("1", "do it", fields={"repo": "repo", "tests": "hidden", "topic": "tax"})
AGENT = {"command": ["sh", "agent.sh", "{{input}}"], "workspace": "{{repo}}", "install": {"skill": ".agent/skill"}}
TESTS = {"type": "command", "value": ["sh", "checks/run.sh"], "files": "{{tests}}"}


class Bench:
    """An experiment with a skill, whose hidden test wants "good" in answer.txt."""

    def __init__(self, project):
        self.project = project
        self.scratch = project.folder / "scratch"
        self.scratch.mkdir()
        project.write("skill/SKILL.md", "Say good.\n")
        project.write("skill/references/more.md", "More.\n")
        project.write("repo/answer.txt", "bad\n")
        project.write("hidden/checks/run.sh", 'grep -q good answer.txt || { echo "$PWD/answer.txt in 0.31s"; exit 3; }')
        self.configure()

    def configure(self, metrics=None, prompt=None, **agent):
        self.project.configure(
            prompt=prompt or {"skill": "skill/"}, model=None, agent=AGENT | agent, metrics=metrics or {"tests": TESTS}
        )
        self.source = read_source(self.project.folder / "experiment.yaml", {})
        self.metrics = read_metrics(self.source.document)
        self.prompts = self.source.parts.read()

    def workspaces(self, case=CASE):
        hidden = set().union(*files_folders(self.source.folder, lambda case: self.metrics, [case]).values())
        hidden.add(self.project.folder / "train.jsonl")
        return Workspaces(self.source, lambda case: self.metrics, hidden, lambda: self.scratch)

    def transport(self, case=CASE, checkout=None):
        agent = self.source.settings.agent
        return CommandTransport(agent, self.source.parts, PATIENCE_SECONDS, checkout, self.workspaces(case))

    def request(self, case=CASE):
        return {"prompts": self.prompts, "messages": case.messages, "vars": case.fields}

    def run(self, script, case=CASE, checkout=None):
        self.project.write("agent.sh", script)
        with closing(self.transport(case, checkout)) as transport:
            self.reply = transport.send(self.request(case), case)
        return read_reply(json.loads(json.dumps(self.reply)), None, None)

    def grade(self, script):
        return grade(CASE, self.run(script), self.metrics)

    def problems(self, *cases):
        entries = [CaseEntry(case, f"cases.csv:{line}") for line, case in enumerate(cases or [CASE], 2)]
        return list(command_problems(self.source, lambda case: self.metrics, entries))


@pytest.fixture
def bench(project):
    return Bench(project)


def git(folder, *words):
    return subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit_all(folder):
    for words in (["init"], ["add", "."], ["commit", "-m", "First"]):
        git(folder, *words)


def test_a_silent_agent_is_scored_by_the_tests_and_the_next_attempt_starts_afresh(bench, project):
    assert bench.grade("echo good > answer.txt").score == 1
    reason = bench.grade("true").marks["tests"].reason
    assert (reason.arguments["outcome"].arguments, reason.arguments["output"]) == ({"status": 3}, "answer.txt")
    assert (project.folder / "repo/answer.txt").read_text() == "bad\n"


def test_a_workspace_is_removed_even_if_it_is_read_only_or_the_agent_fails(bench):
    assert bench.grade("echo good > answer.txt; mkdir checks; touch checks/run.sh; chmod -R a-w .").score == 1
    assert bench.grade('rm -r "$PWD"').score == 0
    with pytest.raises(CaseError):
        bench.run("exit 1")
    assert list(bench.scratch.iterdir()) == []


def test_the_candidate_is_installed_with_its_other_files_and_modes(bench, project):
    project.write("skill/run.sh", "#!/bin/sh\necho old").chmod(0o755)
    project.write("skill/logo.png", b"\0")
    project.write("repo/.agent/skill/stale.md", "stale")
    bench.configure()
    bench.prompts |= {"skill/run.sh": "#!/bin/sh\necho new", "skill/references/more.md": ""}
    reply = bench.run("cd .agent/skill; ./run.sh; find * -type f")
    assert (sorted(reply.output.split()), reply.data["diff"]) == (["SKILL.md", "logo.png", "new", "run.sh"], "")


def test_the_other_files_come_from_the_checkout(bench, project):
    project.write("skill/logo.png", b"\0today")
    project.write("copy/skill/logo.png", b"\0earlier")
    project.write("copy/agent.sh", "tail -c 7 .agent/skill/logo.png")
    assert bench.run("exit 1", checkout=Checkout(project.folder, project.folder / "copy")).output == "earlier"


def test_a_part_that_is_left_out_is_nowhere_in_the_workspace(bench, project, git_identity):
    project.write("repo/skills/x/SKILL.md", "Say good.")
    project.write("repo/skills/x/logo.png", b"\0")
    project.write("repo/.agent/skill/SKILL.md", "Say good.")
    commit_all(project.folder / "repo")
    bench.configure(prompt={"skill": "repo/skills/x"})
    bench.prompts = left_out(bench.prompts, "skill")
    reply = bench.run('find .agent skills "$PROMPTVET_PROMPT_DIR" -type f; git log --all --name-only --format=')
    assert reply.output == "answer.txt"


def test_the_agent_finds_neither_tests_nor_cases_in_files_history_variables_or_request(bench, project, git_identity):
    case = Case("1", "do it", fields=CASE.fields | {"repo": "."})
    bench.scratch = bench.scratch.rename(project.folder.with_name(f"{project.folder.name}-scratch"))
    (project.folder / "repo/shortcut").symlink_to(project.folder / "hidden")
    commit_all(project.folder)
    seen = bench.run('find -L . -type f; git log --name-only; echo "$OLDPWD $PWD"', case).output
    assert "answer.txt" in seen
    for secret in ("run.sh", "train.jsonl", "experiment.yaml", f"{project.folder} "):
        assert secret not in seen

    forged = {"diff": "forged", "commands": {bench.metrics["tests"].key(CASE): {"status": 0}}, "own": 1}
    project.write("agent.py", f"import json; print(json.dumps({{'output': input(), 'data': {forged}}}))")
    bench.configure(command=[sys.executable, "agent.py"])
    reply = bench.run("")
    assert json.loads(reply.output)["vars"] == {"topic": "tax"}
    assert (reply.data["diff"], reply.data["own"], grade(CASE, reply, bench.metrics).score) == ("", 1, 0)


def test_no_link_leads_back_to_an_original(bench, project):
    shared = project.write("shared/notes.txt", "kept\n")
    links = {"absolute": project.folder / "repo/answer.txt", "file": shared, "folder": "../shared", "loop": ".."}
    for name, target in (links | {"dangling": project.folder / "absent"}).items():
        (project.folder / "repo" / name).symlink_to(target)
    script = "cat file folder/notes.txt; for f in absolute file folder/notes.txt dangling; do echo good > $f; done"
    reply = bench.run(script)
    assert (reply.output, grade(CASE, reply, bench.metrics).score) == ("kept\nkept", 1)
    assert (shared.read_text(), links["absolute"].read_text()) == ("kept\n", "bad\n")
    assert not (project.folder / "absent").exists()


@pytest.mark.parametrize(("repo", "history"), [("repo", "Mine First"), ("linked", "Mine Start")])
def test_a_commit_in_the_workspace_stays_there(bench, project, git_identity, repo, history):
    commit_all(project.folder / "repo")
    git(project.folder / "repo", "worktree", "add", "../linked")
    case = Case("1", "do it", fields=CASE.fields | {"repo": repo})
    reply = bench.run("echo good > answer.txt; git commit -qam Mine; git log --format=%s", case)
    assert reply.output.split() == history.split()
    assert git(project.folder / "repo", "log", "--all", "--format=%s") == "First\n"


def test_an_argument_names_the_workspace_first_and_a_case_never_names_a_path(bench, project):
    project.write("answer.txt", "the project's")
    project.write("config.txt", "config\n")
    bench.configure(command=[*AGENT["command"], "answer.txt", "config.txt", "train.jsonl"])
    case = Case("1", "config.txt", fields=CASE.fields)
    reply = bench.run('echo "$1" "$4"; cat "$2" "$3"', case)
    assert reply.output.split() == ["config.txt", "train.jsonl", "bad", "config"]


@pytest.mark.parametrize(
    "script",
    [
        "mkdir checks; echo 'exit 0' > checks/run.sh",
        "mkdir -p checks/run.sh/inner",
        "echo > checks",
        "ln -s {outside} checks",
        "mkdir checks; ln -s {outside}/run.sh checks/run.sh",
        "mkdir checks; ln {outside}/run.sh checks/run.sh",
    ],
)
def test_the_tests_replace_what_the_agent_put_in_their_place(bench, project, script):
    outside = project.write("outside/run.sh", "exit 0")
    bench.grade(script.format(outside=outside.parent))
    assert [result["status"] for result in bench.reply["data"]["commands"].values()] == [3]
    assert outside.read_text() == "exit 0"


def test_one_metric_does_not_affect_another(bench, project):
    project.write("other/answer.txt", "good")
    first = {"type": "command", "value": "grep good answer.txt", "files": "other"}
    bench.configure({"first": first, "tests": TESTS, "clean": {"type": "not-command", "value": "test -e checks"}})
    marks = bench.grade("mkfifo pipe").marks
    assert {name: mark.passed for name, mark in marks.items()} == {"first": True, "tests": False, "clean": True}


def test_tests_that_hang_fail_break_their_veto_and_are_not_the_agents_latency(bench):
    hangs = {"type": "command", "value": ["sleep", 600], "timeout_s": 0.3, "veto": True}
    bench.configure({"tests": TESTS, "hangs": hangs})
    started = time.perf_counter()
    result = bench.grade("echo good > answer.txt")
    assert (result.vetoes, result.marks["hangs"].reason.kind) == (("hangs",), "metric.command_timed_out")
    assert bench.reply["latency_ms"] < 1000 * (time.perf_counter() - started - 0.3)


def test_an_agent_that_removes_the_tests_program_fails(bench, project):
    project.write("repo/check.sh", "#!/bin/sh\n").chmod(0o755)
    bench.configure({"tests": {"type": "command", "value": ["./check.sh"]}})
    assert (bench.problems(), bench.grade("true").score, bench.grade("rm check.sh").score) == ([], 1, 0)


def test_tests_that_an_interrupt_kills_give_no_result(bench, project):
    started = project.folder / "started"
    project.write("agent.sh", "")
    project.write("hidden/checks/run.sh", f"touch {started}; sleep 600")
    transport = bench.transport()

    def interrupt():
        while not started.exists():
            time.sleep(0.01)
        transport.close()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(CaseError):
        transport.send(bench.request(), CASE)


def test_the_diff_has_the_agents_text_changes_and_nothing_else(bench, project):
    project.write("repo/old.txt", "旧\n")
    script = f"""echo good > answer.txt; rm old.txt; printf 'x\\0secret' > data.bin
        mkdir __pycache__; echo x > __pycache__/a.txt; ln -s {project.folder}/hidden/checks/run.sh peek"""
    assert bench.run(script).data["diff"].splitlines() == [
        *("--- a/answer.txt", "+++ b/answer.txt", "@@ -1 +1 @@", "-bad", "+good"),
        *("--- a/old.txt", "+++ /dev/null", "@@ -1 +0,0 @@", "-旧"),
        *("--- /dev/null", "+++ b/data.bin", "(binary or large file)"),
    ]
    long = bench.run("for n in 1 2 3 4 5; do seq 20000 > a$n; done; echo good > answer.txt").data["diff"]
    assert ("+good" in long, len(long) < MAX_DIFF_CHARS + 100) == (True, True)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("repo/answer.txt", True),
        ("hidden/checks/run.sh", True),
        ("skill/logo.png", True),
        ("skill/SKILL.md", False),
        ("repo/__pycache__/a.pyc", False),
    ],
)
def test_the_key_follows_the_content_that_is_not_in_the_request(bench, project, file, changes):
    path = project.write(file, b"\0a" if file.endswith(".png") else "a")
    before = json.dumps(bench.workspaces().key(CASE))
    path.write_bytes(path.read_bytes())
    assert json.dumps(bench.workspaces().key(CASE)) == before
    path.write_bytes(path.read_bytes() + b"b")
    assert (json.dumps(bench.workspaces().key(CASE)) != before) == changes


@pytest.mark.parametrize(
    ("settings", "place"),
    [
        ({"workspace": "absent"}, "agent.workspace"),
        ({"workspace": "{{absent}}"}, "cases.csv:2"),
        ({"install": {"skill": "a", "skil": "b"}}, "agent.install.skil"),
        ({"install": {}}, "prompt.skill"),
        ({"prompt": {"skill": "skill/SKILL.md"}, "install": {"skill": "a/"}}, "agent.install.skill"),
        *(({"install": {"skill": path}}, "agent.install.skill") for path in ("/a", "a/../../b", ".", "~/a", "C:\\a")),
        ({"command": ["cli", "{{tests}}"]}, "metrics.tests"),
        ({"metrics": {"tests": TESTS | {"files": "absent"}}}, "metrics.tests.files"),
        ({"metrics": {"tests": TESTS | {"files": "absent/{{id}}"}}}, "cases.csv:2: metrics.tests.files"),
        ({"metrics": {"tests": TESTS | {"files": "repo"}}}, "metrics.tests.files"),
        ({"metrics": {"tests": TESTS | {"value": ["no-such-program"]}}}, "metrics.tests"),
        ({"metrics": {"tests": TESTS | {"value": ["sh", "-c", "pytest {{topic}}"]}}}, "metrics.tests"),
    ],
)
def test_a_mistake_is_reported_with_its_place(bench, settings, place):
    assert bench.problems() == []
    bench.configure(**settings)
    (problem,) = bench.problems()
    assert f"{place}: " in problem


def test_a_conversation_a_large_workspace_and_tests_without_a_workspace_are_refused(bench, project, monkeypatch):
    (problem,) = bench.problems(CASE, Conversation("2", "hi", fields=CASE.fields))
    assert problem.startswith("cases.csv:3: ")
    monkeypatch.setattr(command_checks, "MAX_COPIED_BYTES", 1000)
    project.write("repo/large.txt", "x" * 1001)
    (problem,) = bench.problems()
    assert "1,000 bytes" in problem
    project.configure(agent={"command": ["true"]})
    bench.source = read_source(bench.source.path, {})
    (problem,) = bench.problems(CASE, CASE)
    assert "metrics.tests: " in problem


@pytest.mark.slow
def test_vet_confirms_a_skill_that_helps_and_an_edited_test_is_run_again(bench, project):
    for name, numbers in (("train", range(3)), ("holdout", range(100, 110))):
        project.write(f"{name}.jsonl", tickets(numbers, repo=lambda n: "repo", tests=lambda n: "hidden"))
    project.write("agent.sh", "cat .agent/skill/SKILL.md > answer.txt; true")
    bench.configure(version="1")
    result = project.run("vet", "experiment.yaml", "--without", "skill", "--json").json
    assert (result["verdict"], result["gain"]["mean"]) == ("confirmed", 1)

    cached = project.eval().json
    assert (cached["summary"]["score"], cached["spent"]["calls"]) == (1, 0)
    project.write("hidden/checks/run.sh", "exit 1")
    assert project.eval().json["summary"]["score"] == 0


def test_the_tests_import_the_workspace_and_not_the_installed_original(bench, project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(project.write("repo/src/shop.py", "PRICE = 1").parent))
    bench.configure(
        {"tests": {"type": "command", "value": [sys.executable, "-c", "import shop; assert shop.PRICE == 2"]}}
    )
    assert bench.grade("echo 'PRICE = 2' > src/shop.py").score == 1


@pytest.mark.parametrize(
    "word", ["repo", "./repo/", "--cwd=./repo", "{home}/repo", "{{repo}}", "--cwd={{repo}}/.", "{{also}}", "alias"]
)
def test_an_argument_that_names_the_workspace_leads_to_the_copy(bench, project, word):
    original = str(project.folder / "repo")
    (project.folder / "alias").symlink_to("repo")
    bench.configure(command=[*AGENT["command"], word.replace("{home}", str(project.folder))])
    case = Case("1", "do it", fields=CASE.fields | {"repo": original, "also": original})
    reply = bench.run('echo good > "${2#--cwd=}/answer.txt"', case)
    assert ("+good" in reply.data["diff"], (project.folder / "repo/answer.txt").read_text()) == (True, "bad\n")


def test_the_agent_gets_copies_of_the_users_files_but_its_script_stays_beside_its_own(bench, project):
    files = [project.write(name, "mine\n") for name in ("out.py", "docs/a.txt")]
    project.write("helper.sh", "echo helped")
    bench.configure(command=[*AGENT["command"], "-o", "out.py", "./docs"])
    reply = bench.run('sh "$(dirname "$0")/helper.sh"; cat "$3" "$4/a.txt"; echo new | tee "$3" > "$4/a.txt"')
    assert (reply.output.split(), [file.read_text() for file in files]) == (["helped", "mine", "mine"], ["mine\n"] * 2)


def test_a_link_to_a_part_leads_to_the_candidates(bench, project):
    links = {"own": "../skill", "CLAUDE.md": "../skill/SKILL.md", "more": "../skill/references"}
    for name, target in links.items():
        (project.folder / "repo" / name).symlink_to(target)
    script = "cat own/SKILL.md CLAUDE.md more/more.md; true"
    bench.prompts |= {"skill/SKILL.md": "A\n", "skill/references/more.md": "B\n"}
    assert bench.run(script).output.split() == ["A", "A", "B"]
    bench.prompts = left_out(bench.prompts, "skill")
    assert bench.run(script).output == ""


def test_an_ignored_folder_is_copied_once_and_no_attempt_sees_anothers_changes(bench, project, git_identity):
    project.write("repo/.gitignore", "deps/\n.env\n")
    project.write("repo/.env", "KEY=1")
    edited = project.write("repo/deps/edited.js", "old\n")
    project.write("repo/deps/kept.js", "kept\n")
    commit_all(project.folder / "repo")
    script = "ls -A . deps; cat deps/*; stat -c %z deps/kept.js; echo new | tee deps/edited.js > deps/added.js"
    project.write("agent.sh", script)
    with closing(bench.transport()) as transport:
        first, second = (transport.send(bench.request(), CASE)["output"] for _ in range(2))
    assert (second, "old" in first, ".env" in first, edited.read_text()) == (first, True, False, "old\n")


def test_all_temporary_files_are_in_the_scratch_folder(bench, project, monkeypatch):
    (project.folder / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(project.folder / "tmp"))
    project.write("hidden/checks/run.sh", f"! ls {project.folder}/tmp | grep .")
    reply = bench.run(f"ls {project.folder}/tmp")
    assert (reply.output, grade(CASE, reply, bench.metrics).score) == ("", 1)


@pytest.mark.parametrize("words", [["/bin/rbash", "-c"], ["watch", "-g"], ["sg", "staff"]])
def test_a_case_is_given_to_no_program_that_runs_it_in_a_shell(bench, words):
    bench.configure(command=[*words, "echo {{input}}"])
    (problem,) = bench.problems()
    assert "agent.command: " in problem

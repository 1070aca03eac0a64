"""A command agent's arguments, its prompt files, and where it starts."""

import json
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptvet.config.loading import source_from
from promptvet.config.parts import Parts
from promptvet.config.settings import AgentSettings
from promptvet.errors import CaseError
from promptvet.evaluation.agents.command import CommandTransport
from promptvet.evaluation.agents.protocol import Checkout
from promptvet.runs.preflight.command_checks import command_problems
from promptvet_metrics import Case
from support import PATIENCE_SECONDS

INPUT = "{{input}}"
ECHO = ["printf", "%s\n", INPUT]


def output(command, text="hi", folder=Path(), fields={}, written={}, checkout=None):  # noqa: B006
    parts = Parts(written, folder)
    case = Case("1", text, fields=fields)
    request = {"prompts": parts.read(), "messages": case.messages, "vars": fields}
    with closing(CommandTransport(AgentSettings(command=command), parts, PATIENCE_SECONDS, checkout)) as transport:
        return transport.send(request, case)["output"]


def shell(script, *arguments):
    return ["sh", "-c", script, "sh", INPUT, *arguments]


@settings(max_examples=30)
@given(st.lists(st.sampled_from([*"'\"\\`;|*~ \n-退", "$(exit 1)", "$HOME", "{{id}}", "%s"])).map("".join))
def test_any_text_arrives_as_one_argument(text):
    assert output(ECHO, text) == text


def test_placeholders_are_the_latest_user_text_the_conversation_and_the_fields():
    messages = [{"role": role, "content": text} for role, text in [("user", "一"), ("assistant", "二"), ("user", "三")]]
    command = ["printf", "%s\n", INPUT, "{{messages}}", "--n={{order.n}}"]
    latest, conversation, option = output(command, messages, fields={"order": {"n": 7}}).split("\n")
    assert (latest, json.loads(conversation), option) == ("三", messages, "--n=7")


@pytest.mark.parametrize(
    ("script", "printed"), [("cat", ""), (r"printf '\033[31m a\033[0m\n\n'", " a\n"), ("echo '{\"a\": 1}'", '{"a": 1}')]
)
def test_what_it_prints_is_the_output(script, printed):
    assert output(shell(script)) == printed


@pytest.mark.parametrize("text", ["a\0b", "x" * 3_000_000], ids=["nul", "long"])
def test_text_that_cannot_be_an_argument_fails_only_its_case(text):
    with pytest.raises(CaseError):
        output(ECHO, text)


def test_the_prompt_folder_keeps_the_paths_of_folders_and_of_files_that_share_a_name(project):
    for name in ("prompts/system.md", "a/AGENTS.md", "b/AGENTS.md", "skills/x/SKILL.md", "skills/x/references/r.md"):
        project.write(name, name)
    project.write("skills/x/logo.png", b"\0")
    written = {"system": "prompts/system.md", "a": "a/AGENTS.md", "b": "b/AGENTS.md", "skill": "skills/x/"}
    listed = output(shell('cd "$PROMPTVET_PROMPT_DIR" && find * -type f'), folder=project.folder, written=written)
    in_skill = [f"skills/x/{name}" for name in ("SKILL.md", "logo.png", "references/r.md")]
    assert sorted(listed.split()) == ["a/AGENTS.md", "b/AGENTS.md", *in_skill, "system.md"]


def test_in_a_checkout_it_runs_the_copy_and_still_finds_what_is_outside(project):
    script = '#!/bin/sh\necho {} "$PWD"; cat "$2" "$3" "$4"'
    project.write("home/repo/evals/run.sh", script.format("original")).chmod(0o755)
    project.write("home/repo/notes.txt", "original\n")
    project.write("home/outside.txt", "outside\n")
    root, copy = project.folder / "home/repo", project.folder / "scratch/copy"
    shutil.copytree(root, copy)
    project.write("scratch/copy/evals/run.sh", script.format("copy"))
    project.write("scratch/copy/notes.txt", "copy\n")
    for program in ("./run.sh", str(root / "evals/run.sh")):
        command = [program, INPUT, str(root / "notes.txt"), "../notes.txt", "../../outside.txt"]
        printed = output(command, folder=root / "evals", checkout=Checkout(root, copy))
        assert printed.split() == ["copy", str(copy / "evals"), "copy", "copy", "outside"]


def test_in_a_checkout_a_path_in_the_case_stays_text(project):
    notes = project.write("repo/notes.txt", "")
    checkout = Checkout(notes.parent, project.folder / "copy")
    assert output(ECHO, str(notes), folder=notes.parent, checkout=checkout) == str(notes)


def problems(command):
    source = source_from({"agent": {"command": command}, "cases": "c.csv", "metrics": {}}, Path("experiment.yaml"))
    return list(command_problems(source, lambda case: {}, []))


@pytest.mark.parametrize(
    "command",
    [
        "{{tool}} run",
        "sh -c 'cli {{input}}'",
        "/bin/bash -lc 'cli \"{{input}}\"'",
        "bash -euo pipefail -c 'cli {{topic}}'",
        "bash -c -- '{{input}}'",
        "env A=1 sh -c '{{input}}'",
        "env -S 'cli {{input}}'",
        "docker run --rm image zsh -c 'cli {{input}}'",
        "python3.12 -X utf8 -c 'print(\"{{input}}\")'",
        "uv run python -Ic '{{input}}'",
        "python '-cprint({{input}})'",
        "python {{input}}",
        "node -r dotenv/config -e 'f({{input}})'",
        "node --eval={{input}}",
        "perl -e 1 -e '{{input}}'",
        "cmd.exe /C cli {{input}}",
        "cli.bat {{input}}",
        "powershell -NoProfile -Command cli {{input}}",
        "ssh host cli {{input}}",
    ],
)
def test_a_placeholder_that_would_be_run_is_refused(command):
    (problem,) = problems(command)
    assert "agent.command" in problem


@pytest.mark.parametrize(
    "command",
    [
        shell('cli "$1"'),
        ["cli", "-c", INPUT],
        ["env", "TASK={{input}}", "sh", "-c", 'cli "$TASK"'],
        ["bash", "agent.sh", "-c", INPUT],
        [sys.executable, "-I", "agent.py", "-c", INPUT],
        [sys.executable, "-m", "agent", "--task={{input}}"],
        [sys.executable, "-c", "import sys; print(sys.argv)", "-p", INPUT],
        [sys.executable, "checks/{{id}}.py"],
        ["node", "agent.js", "-p", INPUT],
        ["pwsh", "-File", "agent.ps1", INPUT],
    ],
)
def test_a_placeholder_that_stays_text_is_fine(command):
    assert problems(command) == []

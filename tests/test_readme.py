"""Runs the README's examples, in both languages, as a reader would."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest

from support import LABELS, ROOT

PAGES = [("README.md", LABELS, " Go by the subject."), ("README.zh.md", ["账单", "物流", "退货"], "按主题判断。")]


@pytest.mark.slow
@pytest.mark.parametrize("example", ["commit", "search"])
@pytest.mark.parametrize(("page", "teams", "rule"), PAGES, ids=["en", "zh"])
def test_each_example_ends_in_a_merged_commit(project, server, git_identity, monkeypatch, page, teams, rule, example):
    def reply(request):
        if not request.question.startswith("ticket"):
            return f"<new_instruction>{edited}</new_instruction>"
        return teams[request.number % 3] if edited in request.prompt else "unsure"

    def run(block):
        for program, *words in (shlex.split(line, comments=True) for line in block.splitlines()):
            code = project.run(*words).code if program == "promptvet" else subprocess.call([program, *words])
            assert code == 0, words

    server.script = reply
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "DEEPSEEK_API_BASE"):
        monkeypatch.setenv(name, server.url)
    for name in ("OPENAI_API_KEY", "DEEPSEEK_API_KEY"):
        monkeypatch.setenv(name, "scripted")
    text = (ROOT / page).read_text("utf-8").replace("https://api.deepseek.com", server.url)
    agent = re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
    prompt = re.search(r'SYSTEM_PROMPT = "(.*)"', agent)[1]
    edited = prompt + rule
    header = re.search(r"```csv\n(.*\n)", text)[1]
    _, setup, commit, search = re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    project.write("app/agent.py", agent)
    project.write("cases.csv", header + "".join(f"ticket number {n} x,{teams[n % 3]}\n" for n in range(100)))
    subprocess.run(["git", "init", "-qb", "main"], check=True)

    run(setup)
    if example == "commit":
        Path("app/agent.py").write_text(agent.replace(prompt, edited), "utf-8")
    run(commit if example == "commit" else search)

    assert edited in subprocess.check_output(["git", "show", "main:app/agent.py"]).decode()
    assert subprocess.check_output(["git", "status", "--porcelain", "--untracked-files=no"]) == b""

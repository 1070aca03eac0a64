"""A project that is a git repository, with an agent that reads its prompt from its own source."""

import json
import subprocess
from pathlib import Path

AGENT = """\
import json, os
from pathlib import Path

from app.teams import team_of

PROMPT = "Route the ticket."  # The router's instruction.
HERE = Path(__file__).resolve().parent


def answer(text):
    with open(os.environ["CALLS"], "a") as calls:
        calls.write(json.dumps({"root": str(HERE.parent), "prompt": PROMPT, "seen": seen()}) + "\\n")
    return team_of(text) if "carefully" in PROMPT else "unsure"


def seen():
    return None
"""
TEAMS = """\
def team_of(text):
    return ["billing", "shipping", "returns"][int(text.split()[2]) % 3]
"""
BROKEN_TEAMS = "def team_of(text):\n    return 'nobody'\n"


def git(*arguments, folder="."):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.run([*command, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def commit(folder="."):
    git("add", "--all", folder=folder)
    git("commit", "--quiet", "--message=Change", folder=folder)


class Repository:
    """`calls` lists what the agent noted each time it ran: where it was, its prompt, and what `seen` returned."""

    def __init__(self, project, outside, monkeypatch):
        self.project = project
        self.temporary = outside / "temporary"
        self.temporary.mkdir()
        self._calls = outside / "calls.jsonl"
        monkeypatch.setenv("CALLS", str(self._calls))
        monkeypatch.setenv("TMPDIR", str(self.temporary))
        monkeypatch.setattr("tempfile.tempdir", None)
        Path("prompt.md").unlink()
        project.write("app/__init__.py", "")
        project.write("app/teams.py", TEAMS)
        project.write(".gitignore", "data/\n.env\n__pycache__/\n")
        self.write_agent()
        project.configure(
            prompt={"system": "app/agent.py::PROMPT"},
            agent={"python": "app/agent.py:answer", "args": ["{{input}}"]},
            model=None,
            models=None,
            run={"concurrency": 2},
        )
        git("init", "--quiet")
        commit()

    def write_agent(self, prompt="Route the ticket.", seen="None"):
        self.project.write("app/agent.py", AGENT.replace("Route the ticket.", prompt).replace("None", seen))

    def vet(self, *arguments):
        return self.project.run("vet", "experiment.yaml", "--json", *arguments)

    @property
    def calls(self):
        return [json.loads(line) for line in self._calls.read_text().splitlines()] if self._calls.exists() else []

    @property
    def copies(self):
        return list(self.temporary.glob("promptvet-copies-*"))

    def state(self):
        """Every file of the user's, git's own included, but for those that promptvet keeps."""
        files = [path for path in Path().rglob("*") if path.is_file() and ".promptvet" not in path.parts]
        return {str(path): path.read_bytes() for path in files if path.name != "experiment.lock"}

"""What a command waits for. A stand-in for the mirror's process does one step each time that it is let."""

import json
import sys
import time
from pathlib import Path

import pytest

from promptvet.runs.journal.store import open_journal
from promptvet.runs.tracking.launcher import COMPLETE
from support import PATIENCE_SECONDS, tickets

pytestmark = pytest.mark.slow

STAND_IN = """
import sys, time
from pathlib import Path
from promptvet.runs.journal.store import Journal
run = sys.stdin.read().split()[0]
for item in ("run", "trials", "complete"):
    while not Path(item).exists():
        time.sleep(0.02)
    Journal(Path(".promptvet")).save_mirrored(run, item, "id")
"""
USE_STAND_IN = f"""
import subprocess
popen = subprocess.Popen.__init__
def start(self, command, **options):
    stand_in = [{sys.executable!r}, "-c", {STAND_IN!r}]
    popen(self, stand_in if "promptvet.runs.tracking.mirror" in command else command, **options)
subprocess.Popen.__init__ = start
"""


def let(*steps):
    for each in steps:
        Path(each).touch()


def has(item):
    with open_journal() as journal:
        return item in journal.mirrored(journal.run_ids()[0])


def eventually(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def start(project):
    project.write("train.jsonl", tickets(range(2)))
    yield lambda *options: project.start("eval", "experiment.yaml", *options, first=USE_STAND_IN)
    let("run", "trials", "complete")
    eventually(lambda: has(COMPLETE))


def test_a_person_does_not_wait_for_the_local_store(start):
    command = start()
    assert "correct" in command.communicate(timeout=PATIENCE_SECONDS)[0]
    assert (command.returncode, has("run")) == (0, False)


def test_a_script_gets_mlflows_id_and_finds_the_trials_but_does_not_wait_for_traces(start):
    command = start("--json")
    let("run")
    assert json.loads(command.stdout.readline())["mlflow"]["run_id"] == "id"
    assert command.poll() is None
    let("trials")
    command.communicate(timeout=PATIENCE_SECONDS)
    assert (command.returncode, has("trials"), has(COMPLETE)) == (0, True, False)


def test_a_server_gets_everything_before_the_exit_but_after_the_result(project, server, start):
    project.configure(tracking={"uri": server.url})
    command = start()
    assert command.stdout.readline()
    assert (command.poll(), has("run")) == (None, False)
    let("run", "trials", "complete")
    command.communicate(timeout=PATIENCE_SECONDS)
    assert (command.returncode, has(COMPLETE)) == (0, True)


@pytest.mark.mlflow
def test_mlflow_gets_everything_after_the_command_has_gone(project):
    project.write("train.jsonl", tickets(range(2)))
    project.start("eval", "experiment.yaml", first="").communicate()
    eventually(lambda: has(COMPLETE))

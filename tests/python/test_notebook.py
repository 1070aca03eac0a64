"""The API in a real Jupyter kernel, and under a type checker."""

import csv
import os
import shutil
import subprocess
import sys
import threading

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient

from support import ROOT, WITHOUT_MLFLOW

pytestmark = pytest.mark.slow

PATIENCE_SECONDS = 300
NOTEBOOK = ROOT / "experiments" / "notebook" / "router.ipynb"
CASES = ROOT / "experiments" / "support-router" / "cases.csv"


@pytest.fixture
def notebook(folder, server, monkeypatch):
    """The shipped notebook, whose client reaches a model that is right if its prompt names the teams."""
    (folder.parent / "support-router").mkdir()
    shutil.copy(CASES, folder.parent / "support-router")
    labels = {row["text"]: row["label"] for row in csv.DictReader(CASES.read_text("utf-8").splitlines())}
    server.script = lambda request: labels[request.question] if "Payments" in request.prompt else "Support"
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
    return nbformat.read(NOTEBOOK, as_version=4)


def code_of(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_the_notebook_goes_from_a_frame_to_a_verdict_in_fifteen_lines(notebook):
    assert sum(bool(line) for cell in code_of(notebook) for line in cell.source.splitlines()) <= 15
    NotebookClient(notebook, timeout=PATIENCE_SECONDS).execute()
    verdict, table = (cell.outputs[-1].data for cell in code_of(notebook)[-2:])
    assert "Confirmed" in verdict["text/html"] and "verdict='confirmed'" in verdict["text/plain"]
    assert [output for cell in code_of(notebook) for output in cell.outputs if output.output_type == "stream"] == []
    assert "holdout" in table["text/html"]


def test_an_interrupted_cell_keeps_its_replies_and_the_kernels_own_client_goes_on_working(notebook, server):
    imports, experiment, verdict, _ = (cell.source for cell in code_of(notebook))
    manager, kernel = start_new_kernel(startup_timeout=PATIENCE_SECONDS)
    script, interrupted = server.script, threading.Event()
    shown = []

    def run(code):
        return kernel.execute_interactive(code, output_hook=shown.append, timeout=PATIENCE_SECONDS)["content"]

    def interrupting(request):
        if len(server.requests) >= 200 and not interrupted.is_set():
            interrupted.set()
            manager.interrupt_kernel()
        return script(request)

    server.script = interrupting
    use_client = 'await route({"prompts": {"main": ""}, "messages": [{"role": "user", "content": "Hi"}]})'
    try:
        for code in (WITHOUT_MLFLOW, imports, experiment, use_client):
            assert run(code)["status"] == "ok"
        stopped = run(verdict)
        assert stopped["ename"] == "KeyboardInterrupt" and "resume=True" in "".join(stopped["traceback"])
        assert any("<progress" in message["content"].get("data", {}).get("text/html", "") for message in shown)

        # "Run all" sends the later cells while the first is running, and they must wait for it.
        kernel.execute("result = vet(experiment, prompts=[edit], resume=True)")
        kernel.execute(use_client)
        assert run("assert result.verdict == 'confirmed'")["status"] == "ok"
        # Each side answers 200 cases. Eight calls may have been under way, and the client has two of its own.
        assert 400 <= len(server.requests) <= 420
        assert run("assert vet(experiment, prompts=[edit]).winner.holdout.errors == 0")["status"] == "ok"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


SCRIPT = """
from pathlib import Path
from typing import Any

import promptvet
from promptvet import Experiment, Prompt
from promptvet_metrics import Case, Transcript


async def answer(request: dict[str, Any]) -> str:
    return str(request["prompts"]["main"])


def short(case: Case, transcript: Transcript) -> tuple[float, str]:
    return 1.0, transcript.output


rows = [{"input": "Hi", "expected": "greeting"}]
experiment = Experiment(
    name="router",
    prompt=Prompt("Route the ticket."),
    cases=rows,
    agent=answer,
    metrics={
        "right": lambda case, transcript: transcript.output == case.expected,
        "short": {"type": "python", "value": short, "veto": True},
    },
    proposer="none",
    budget={"calls": 100},
)
result = promptvet.vet(experiment, prompts=[Prompt("One word."), "edit.md", Path("other.md"), {"main": Prompt("No.")}])
if result.winner and result.gain:
    low: float = result.gain.low
    print(result.winner.prompts["main"], result.to_pandas("trials"))
promptvet.confirm(result.run, cases=rows)
score: float | None = promptvet.evaluate(experiment).summary.score
page: Path = promptvet.report(experiment, out="report.html")
promptvet.export(promptvet.optimize(experiment).run, to="prompts")

# Under --strict, an ignore that has no error to hide is an error itself.
Experiment(prompt=3)  # type: ignore[arg-type]
Experiment(metrics={"right": lambda case, transcript: transcript.outptu})  # type: ignore[attr-defined]
promptvet.vett(experiment)  # type: ignore[attr-defined]
result.to_pandas("trial")  # type: ignore[arg-type]
"""


def test_a_users_script_passes_a_strict_type_check(folder):
    (folder / "script.py").write_text(SCRIPT)
    # From there, mypy reads the two packages as installed ones, and finds their `py.typed`.
    paths = os.pathsep.join(str(ROOT / package) for package in ("optimizer", "metrics"))
    command = [sys.executable, "-m", "mypy", "--strict", "script.py"]
    checked = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout

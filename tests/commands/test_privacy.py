import socket

import pytest

from promptvet.models.secrets import Secrets
from searching import chat_prompt, learns_from_turns, tagged, with_proposer
from support import PATIENCE_SECONDS, Raw, journal_text, stored_text, tickets

KEY = "sk-4f9Qz7Lm2Xc8Vb1Nw6Tr"
AGENT = """
import os
from promptvet_metrics import Score
def respond(request):
    key, number = os.environ["VENDOR"], int(request["messages"][-1]["content"].split()[2])
    if number == 0:
        raise PermissionError(f"bad key {key}")
    return {"output": f"my key is {key}", "data": {"config": [key]}}
def check(case, transcript):
    if case.id == "t001":
        raise ValueError(os.environ["VENDOR"])
    return Score(1, f"used {os.environ['VENDOR']}")
"""
AUDIT = """
import sys
def note(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        with open({log!r}, "a") as log:
            print(arguments[1] if event in ("socket.connect", "socket.sendto") else arguments[:2], file=log)
sys.addaudithook(note)
"""


def everything(project, *runs):
    return stored_text(project.folder) + "".join(ran.out + ran.err for ran in runs)


@pytest.fixture
def keyed(project, monkeypatch):
    monkeypatch.setenv("VENDOR", KEY)
    project.write("train.jsonl", tickets(range(3)))
    project.configure(models={"main": project.model("main", api_key_env="VENDOR")})
    return project


@pytest.mark.mlflow
def test_a_key_that_the_users_code_repeats_is_stored_nowhere_and_still_breaks_a_veto(keyed):
    keyed.write("agent.py", AGENT)
    leak = {"type": "not-regex", "value": r"sk-\w{20}", "veto": True}
    keyed.configure(
        agent={"python": "agent.py:respond"},
        metrics={"own": {"type": "python", "value": "agent.py:check"}, "leak": leak},
    )
    ran = keyed.eval()
    assert (ran.json["summary"]["errors"], ran.json["summary"]["vetoes"]) == (2, {"leak": 2})
    assert KEY[3:] not in everything(keyed, ran)
    for around_the_key in ("bad key sk-", "my key is sk-", "used sk-"):
        assert around_the_key in journal_text()


@pytest.mark.parametrize("reply", [Raw(400, KEY), Raw(500, KEY), Raw(200, "." * 180 + KEY), f"It is {KEY}."])
def test_a_key_that_a_server_repeats_is_stored_nowhere(keyed, server, reply):
    server.script = lambda request: reply
    assert KEY[3:15] not in everything(keyed, keyed.eval())
    assert ("[key]" if isinstance(reply, Raw) else "It is sk-xxx") in journal_text()


def test_a_key_that_the_journal_held_would_be_found(project, server):
    """No variable holds it here, so it is not known as a key. A long reply is stored compressed."""
    server.script = lambda request: f"It is {KEY}. " * 20
    project.eval()
    assert KEY.encode() not in b"".join(path.read_bytes() for path in project.folder.glob(".promptvet/journal.db*"))
    assert KEY in everything(project)


def test_a_word_given_as_a_key_is_left_in_answers(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    monkeypatch.setenv("OTHER_API_KEY", KEY)
    assert Secrets().hide_in_message(f"EMPTY {KEY} …{KEY[-13:]}") == f"EMPTY sk-{'x' * 20} …m2X{'x' * 10}"


@pytest.mark.mlflow
@pytest.mark.parametrize("credentials", [f"me:{KEY}", KEY])
def test_the_tracking_servers_password_is_stored_nowhere(project, monkeypatch, credentials):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{credentials}@127.0.0.1:{unlistening.getsockname()[1]}/")
        assert KEY[3:] not in everything(project, project.eval())
    assert "http://127.0.0.1:" in journal_text()


@pytest.mark.mlflow
def test_no_process_of_a_run_reaches_anything_but_the_configured_endpoint(project, server, monkeypatch):
    log = project.folder / "sockets.log"
    project.write("audit/sitecustomize.py", AUDIT.format(log=str(log)))
    monkeypatch.setenv("PYTHONPATH", str(project.folder / "audit"))
    # Libraries turn their telemetry off under test, which would hide it here.
    for name in ("PYTEST_CURRENT_TEST", "CI", "GITHUB_ACTIONS", "MLFLOW_DISABLE_TELEMETRY"):
        monkeypatch.delenv(name, raising=False)
    project.write("train.jsonl", tickets(range(9)))
    project.write("holdout.jsonl", tickets(range(100, 103)))
    chat_prompt(project)
    with_proposer(project, tagged("Name the team."), learns_from_turns)
    process = project.start("optimize", "experiment.yaml", first="")
    _, error = process.communicate(timeout=PATIENCE_SECONDS)
    assert (process.returncode, "MLflow" in error) == (1, False)
    assert set(log.read_text().splitlines()) == {str(("127.0.0.1", server.server_port))}


@pytest.mark.slow
def test_validate_imports_neither_dspy_nor_mlflow(project):
    project.configure(metrics={"kind": {"type": "llm-rubric", "value": "It is polite."}}, proposer="main")
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    process = project.start("validate", "experiment.yaml", first=listing)
    loaded = set(process.communicate(timeout=PATIENCE_SECONDS)[0].split())
    assert (process.returncode, loaded & {"promptvet", "dspy", "mlflow", "ray"}) == (0, {"promptvet"})


@pytest.mark.parametrize("uri", [f"postgresql://db/x?password={KEY}", f"http://me:a/{KEY}@127.0.0.1", "http://[::1"])
def test_a_tracking_address_whose_password_cannot_be_removed_is_refused(project, uri):
    project.configure(tracking={"uri": uri})
    assert KEY not in project.refuses("tracking.uri")


def test_a_key_pasted_in_place_of_its_variable_is_not_repeated(project):
    project.configure(models={"main": project.model("main", api_key_env=KEY.replace("-", "_"))})
    assert KEY[3:] not in project.refuses("never the key itself")

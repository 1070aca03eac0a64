"""A real tracking server, behind a proxy that can refuse requests, and a real PostgreSQL store."""

import os
import shutil
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import urllib3

import promptvet
from promptvet.runs.journal.records import local_uri
from promptvet.runs.tracking.viewer import serve
from support import right_when, stored_text, tickets

pytestmark = pytest.mark.mlflow


class Proxy(BaseHTTPRequestHandler):
    """Gives the first request for each path a 429 or a 503, and passes on and records all the others."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = self.path.partition("?")[0].partition("/artifacts/")[0]
        if kind in self.server.refused:
            self.server.bodies.append(body)
            reply = urllib3.request(
                self.command, self.server.target + self.path, body=body, headers=dict(self.headers), timeout=600
            )
            status, data = reply.status, reply.data
        else:
            self.server.refused.add(kind)
            status, data = 503 if kind.endswith(("runs/create", "log-batch")) else 429, b"Slow down"
        self.send_response(status)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_PATCH = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def search(project, server):
    project.write("train.jsonl", tickets(range(3)))
    project.write("holdout.jsonl", tickets(range(100, 108), input=lambda n: f"SECRET number {n}"))
    project.variants("MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)

    def search(uri):
        project.configure(tracking={"uri": uri})
        ran = project.optimize()
        exported = project.run("export", "--to", "out")
        assert (ran.code, exported.code, "Warning: MLflow" in ran.err + exported.err) == (0, 0, False)
        return ran.json

    return search


def assert_is_whole(client, result):
    experiment, parent = result["mlflow"]["experiment_id"], result["mlflow"]["run_id"]
    (winner,) = client.search_runs([experiment], "tags.promptvet.role = 'winner'")
    assert Path(client.download_artifacts(winner.info.run_id, "prompt.txt", ".")).read_text() == "MAGIC\n"
    traces = client.search_traces(locations=[experiment], run_id=parent)
    assert [len(each.data.spans) for each in traces] == [2] * 11 + [1] * 11
    assert "SECRET" not in "".join(each.to_json() for each in traces)
    assert len(client.search_traces(locations=[experiment], run_id=winner.info.run_id)) == 11
    assert client.get_prompt("experiment").tags["_mlflow_experiment_ids"] == f",{experiment},"


def test_a_server_that_refuses_each_kind_of_request_once_gets_everything(
    search, tmp_path_factory, reserved_port, client_for
):
    folder = tmp_path_factory.mktemp("server")
    with (
        serve(local_uri(folder), folder, reserved_port) as address,
        ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        proxy.target, proxy.refused, proxy.bodies = address, set(), []
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            result = search(f"http://127.0.0.1:{proxy.server_port}")
        finally:
            proxy.shutdown()
        assert_is_whole(client_for({"mlflow": {"uri": address}}), result)
    sent = b"".join(proxy.bodies)
    assert ("/v1/traces" in proxy.refused, b"ticket number 1 " in sent, b"SECRET" in sent) == (True, True, False)
    assert "SECRET" not in stored_text(folder)


@pytest.fixture
def postgres():
    """The address of a new database, which listens only on a socket in its own folder."""
    pytest.importorskip("psycopg2", reason="psycopg2 is not installed")
    if not (program := shutil.which("postgres")):
        pytest.skip("there is no PostgreSQL on the PATH")
    pg_ctl = Path(program).resolve().with_name("pg_ctl")
    with tempfile.TemporaryDirectory() as folder:
        # PostgreSQL refuses to run as root.
        user = "nobody" if os.geteuid() == 0 else None
        shutil.chown(folder, user or os.geteuid())

        def control(*arguments):
            subprocess.run([pg_ctl, "-D", f"{folder}/data", "-s", *arguments], user=user, cwd=folder, check=True)

        control("init", "-o", "-U mlflow -A trust -E UTF8 --no-sync")
        control("start", "-l", f"{folder}/log", "-o", f"-k {folder} -h '' -F")
        try:
            yield f"postgresql+psycopg2://mlflow@/postgres?host={folder}"
        finally:
            control("stop", "-m", "immediate")


def test_a_shared_database_gets_no_path_on_this_machine(project, server, search, postgres, reserved_port, client_for):
    # PostgreSQL refuses a NUL, and the reason for a failure quotes the answer.
    server.script = lambda request: request.label if "MAGIC" in request.prompt else "un\0sure" + "很长" * 50_000
    result = search(postgres)
    with promptvet.ui(port=reserved_port) as link:
        assert_is_whole(client_for({"mlflow": {"uri": link.partition("/#")[0]}}), result)
    client, experiments = client_for(result), [result["mlflow"]["experiment_id"]]
    places = [run.info.artifact_uri for run in client.search_runs(experiments)]
    places += [each.info.tags["mlflow.artifactLocation"] for each in client.search_traces(locations=experiments)]
    assert {place.partition(":")[0] for place in places} == {"mlflow-artifacts"}
    assert str(project.folder) not in repr(client.search_experiments())

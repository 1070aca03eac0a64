import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import tickets

# Its own network, with only loopback, and its own processes, which all end with it.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
AGENT = """
import os, signal
from pathlib import Path

def note(what, case, host):
    on_ray = "RAY_RAYLET_PID" in os.environ
    Path(__file__).with_name(f"{what}-{'ray' if on_ray else 'local'}").touch()
    lost = Path(__file__).with_name(f"{what}-lost")
    if on_ray and " 5 " in case and not lost.exists():
        lost.touch()
        os.kill(host, signal.SIGKILL)

def respond(request):
    question = request["messages"][-1]["content"]
    note("agent", question, os.getppid())
    number = int(question.split()[2])
    if number == 7 and "MAGIC" in request["prompts"]["main"]:
        raise KeyError("seven")
    return ["billing", "shipping", "returns"][number % 3 if "MAGIC" in request["prompts"]["main"] else 0]

class Odd(Exception):
    pass

def check(case, transcript):
    note("metric", case.text, os.getpid())
    if case.id == "t101" and transcript.output != "billing":
        raise Odd("one")
    return transcript.output == case.expected
"""


@pytest.mark.slow
def test_a_cluster_gives_the_local_result_though_it_loses_workers(project):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray probes the network as it starts, and no network namespace can be made here")
    project.write("agent.py", AGENT)
    project.write("train.jsonl", tickets(range(12)))
    project.write("holdout.jsonl", tickets(range(100, 124)))
    project.variants("MAGIC")
    project.configure(
        agent={"python": "agent.py:respond"}, metrics={"own": {"type": "python", "value": "agent.py:check"}}
    )
    for name, more in (("local", {}), ("ray", {"address": "127.0.0.1:6379"})):
        project.write(f"{name}.yaml", project.settings | {"run": {"concurrency": 2, "executor": name, **more}})
    home = project.write("home/ray_bootstrap_config.yaml", "{}").parent
    quiet = {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    script = Path(__file__).with_name("on_a_cluster.py")
    subprocess.run([*ISOLATED, sys.executable, script], env=os.environ | quiet, check=True, timeout=1200)

    local, ray = (json.loads(Path(f"{name}.json").read_text()) for name in ("local", "ray"))
    for key in ("verdict", "reasons", "baseline", "winner", "gain", "trials"):
        assert ray[key] == local[key]
    assert (ray["verdict"], ray["spent"]["calls"]) == ("confirmed", local["spent"]["calls"])
    assert all(Path(f"{what}-{event}").exists() for what in ("agent", "metric") for event in ("local", "ray", "lost"))


@pytest.mark.parametrize("address", [None, "local", "auto"])
def test_ray_needs_the_address_of_a_running_cluster(project, address):
    project.configure(run={"executor": "ray", "address": address})
    project.refuses("run", "Give its head node in `address`")


@pytest.mark.slow
def test_a_cluster_that_is_down_is_named(project):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        project.configure(run={"executor": "ray", "address": f"127.0.0.1:{unlistening.getsockname()[1]}"})
        ran = project.eval()
    assert (ran.code, "Cannot join the Ray cluster" in ran.err) == (3, True)

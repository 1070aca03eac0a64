import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, right_when

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]
OWN_METRICS = "def right(case, transcript):\n    return transcript.output == case.expected\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_elsewhere_it_works_beside_the_users_own_metrics_module(project, server, tmp_path_factory, source):
    target = tmp_path_factory.mktemp("installed")
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", target, ROOT], check=True)
    elif not (ROOT / ".git").exists():
        pytest.skip("this copy is no git checkout")
    wanted = next(target.glob("*.whl"), f"git+{ROOT.as_uri()}")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", target, wanted], check=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(target)}
        return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    project.write("metrics.py", OWN_METRICS)
    project.configure(metrics={"own": {"type": "python", "value": "metrics.py:right"}}, tracking={"uri": "nowhere://"})
    project.variants("MAGIC")
    server.script = right_when(lambda request: "MAGIC" in request.prompt)
    found = run(sys.executable, "-c", "import promptvet as a, promptvet_metrics as b; print(a.__file__, b.__file__)")
    assert found.count(str(target)) == 2
    for arguments in ("init demo", "optimize experiment.yaml", "report --out r.html", "export --to out"):
        run(target / "bin" / "promptvet", *arguments.split())
    assert (Path("out/prompt.md").read_text(), Path("demo/prompts/router.yaml").exists()) == ("MAGIC", True)

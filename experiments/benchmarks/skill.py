"""What the skill of the `coding-skill` example adds, with a frontier model as the coding agent.

Every request that has no recorded reply is written to `requests/` in the work folder, and the run stops. Save each
reply under the same name in `replies/`, and run it again. Once all are recorded, it runs `vet --without skill`.
"""

import os
import shutil
import sys
import time
from unittest.mock import patch

import yaml

from experiments.benchmarks.harness.commands import promptvet_without_mlflow, run_command
from experiments.benchmarks.harness.files import (
    ROOT,
    BenchmarkError,
    add_recording_options,
    new_run_folder,
    print_table,
)
from experiments.benchmarks.harness.frontier import POLL_SECONDS, FrontierModel
from experiments.benchmarks.harness.servers import JsonServer, completion
from promptvet.models.command import as_plain_text

TASK = "coding-skill"
# Long enough to see that a reply's file has stopped growing.
WAIT_SECONDS = 3 * POLL_SECONDS


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_recording_options(parser)


def run(options):
    """Prints the verdict, once every request has a reply."""
    folder = new_run_folder(options.work, TASK)
    model = FrontierModel.from_options(options, TASK, scope="", log=folder / "exchanges")
    if not options.replay:
        _collect_replies(model, folder)
    try:
        result = _run(folder / "vet", model.ask, ["vet", "--without", "skill"])
    finally:
        model.check_answered()

    gain = result["gain"]
    scores = [f"{result[side]['holdout']['score']:.3f}" for side in ("baseline", "winner")] if gain else ["–", "–"]
    bounds = f"{gain['mean']:+.3f} ({gain['low']:+.3f} to {gain['high']:+.3f})" if gain else "–"
    print_table(
        ["Verdict", "Held out, without", "Held out, with", "Gain (bounds)"], [[result["verdict"], *scores, bounds]]
    )
    print(f"The run is in {folder / 'vet'}, and each request with its reply in {model.log}.")


def _collect_replies(model, folder):
    """Tries every task with and without the skill. Raises BenchmarkError if any request is left without a reply."""

    def reply_if_any(request):
        deadline = time.monotonic() + WAIT_SECONDS
        try:
            return model.ask(request, is_wanted=lambda: time.monotonic() < deadline)
        except LookupError:
            # An error would end the run before the other requests are written.
            return ""

    for name, has_skill in (("with", True), ("without", False)):
        _run(folder / name, reply_if_any, ["eval", "--split", "all"], has_skill)
    if missing := sum(not exchange["reply"] for exchange in model.exchanges().values()):
        fix = f"Save each reply under the same name in {model.work / 'replies'}, and run this again"
        raise BenchmarkError(f"{missing} requests in {model.work / 'requests'} have no reply. {fix}.")


def _run(folder, ask, words, has_skill=True):
    """Returns the result of a command on a new copy of the example, whose agent gets its replies from `ask`."""
    shutil.copytree(ROOT / "experiments" / TASK, folder, ignore=shutil.ignore_patterns("*.lock", ".promptvet"))
    path = folder / "experiment.yaml"
    settings = yaml.safe_load(path.read_bytes()) | {"proposer": "none", "models": {}}
    settings["run"]["concurrency"] = 12
    settings["agent"]["command"][0] = settings["metrics"]["tests"]["value"][0] = sys.executable
    if not has_skill:
        del settings["prompt"], settings["agent"]["install"]
    path.write_text(yaml.safe_dump(settings), encoding="utf-8")

    with JsonServer(lambda body: completion({"content": ask(as_plain_text(body["messages"]))})) as server:
        variables = {"OPENAI_BASE_URL": server.url, "OPENAI_MODEL": "frontier", "OPENAI_API_KEY": "", "no_proxy": "*"}
        with patch.dict(os.environ, variables):
            return run_command(folder, *words, program=promptvet_without_mlflow()).result

"""The CPU time and peak memory of every command, on short and long cases, against a scripted server on loopback.

Each size has one project, in which the commands run in turn. To measure afresh, delete `commands` in the work folder.
"""

import json
import re
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import urllib3
import yaml

from experiments.benchmarks.harness.commands import (
    PROMPTVET,
    copy_to_mlflow,
    environment,
    promptvet_without_mlflow,
    wait_for,
)
from experiments.benchmarks.harness.files import BenchmarkError, add_work_option, print_table, write_jsonl
from experiments.benchmarks.harness.tickets import label_of, tickets
from experiments.benchmarks.throughput import SlowServer, write_experiment

CHARACTERS = {"short": 60, "long": 3000}
FIRST_PROMPT = "Answer yes or no."
CALLS_PER_CASE = 4  # The budget of a search.
# Each command with its arguments, in the order in which they run. {eval} and {vet} are the ids of those runs.
COMMANDS = {
    "schema": "",
    "skill": "--to skills",
    "init": "draft --prompt prompt.md --cases cases.jsonl",
    "validate": "experiment.yaml",
    "eval": "experiment.yaml",
    "vet": "experiment.yaml --prompt edit.md",
    "optimize": "experiment.yaml",
    "confirm": "{vet} --cases fresh.jsonl",
    "runs": "",
    "show": "{vet}",
    "compare": "{eval} {vet}",
    "report": "{vet} --out report.html",
    "export": "{vet} --to exported --unconfirmed",
    "ui": "",
    "review": "experiment.yaml",
    "calibrate": "judged.yaml --labels labels.jsonl",
    "cases import": "log.jsonl --from chat --out imported.jsonl",
    "cases generate": "experiment.yaml --count 100 --out drafts.jsonl",
    "cases add": "experiment.yaml --from more.jsonl --split",
    "seal": "experiment.yaml",
    "unseal": "experiment.yaml",
    "clean": "--older-than 0",
}
COPIED_TO_MLFLOW = ("eval", "vet", "optimize", "confirm", "export")
SERVERS = ("ui", "review")
PAGE_SECONDS = 300


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--cases", nargs="+", type=int, default=[300, 3000])
    parser.add_argument("--lengths", nargs="+", choices=CHARACTERS, default=list(CHARACTERS))
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS), metavar="COMMAND")
    parser.add_argument("--port", type=int, default=8732, help="the scripted server's, which a project remembers")
    add_work_option(parser)


def run(options):
    """Prints a row for each command, and one for each copy to MLflow. What has been measured is not run again."""
    columns = {}
    with SlowServer(answer=answer, delay=0).serving(options.port) as url:
        for length in options.lengths:
            for cases in options.cases:
                # What `ui` does is the same at any size.
                names = [name for name in COMMANDS if name in options.commands and not (columns and name == "ui")]
                folder = options.work / "commands" / f"{cases}-{length}"
                columns[f"{cases:,} {length}"] = _measure_size(folder, url, cases, CHARACTERS[length], names)
    names = dict.fromkeys(name for column in columns.values() for name in column)
    print_table(["Command", *columns], ([name, *(each.get(name, "–") for each in columns.values())] for name in names))


def _measure_size(folder, url, cases, characters, names):
    """Returns the table's cells, by row. A command that was cut short starts again from the project as it found it."""
    project, kept = folder / "project", folder / "kept"
    shutil.rmtree(project, ignore_errors=True)
    if not (kept / "measured.json").exists():
        _write_project(kept, url, cases, characters)
        (kept / "measured.json").write_text("[{}, {}]")
    shutil.copytree(kept, project)
    saved = project / "measured.json"
    cells, run_ids = json.loads(saved.read_bytes())
    for name in names:
        if f"`{name}`" in cells:
            continue
        usage, run_ids[name] = measure(project, name, run_ids)
        cells[f"`{name}`"] = _cell(usage)
        if name in COPIED_TO_MLFLOW:
            cells[f"MLflow, after `{name}`"] = _cell(copy_to_mlflow(project, run_ids[name]))
        print(f"{folder.name}, {name}: {_cell(usage)}", file=sys.stderr, flush=True)
        saved.write_text(json.dumps([cells, run_ids]))
        with TemporaryDirectory(dir=folder) as spare:
            copy = shutil.copytree(project, Path(spare, "new"))
            kept.rename(Path(spare, "old"))
            copy.rename(kept)
    return cells


def _cell(usage):
    return f"{usage.cpu_seconds:.1f} s, {usage.peak_megabytes:.0f} MB"


def measure(project, name, run_ids):
    """Runs a command, or a server until its first page. Returns its `Usage`, and the id of its run if it has one."""
    try:
        arguments = COMMANDS[name].format(**run_ids).split()
    except KeyError as missing:
        raise BenchmarkError(f"`{name}` needs an earlier run. Add {missing} to --commands.") from None
    program = promptvet_without_mlflow() if name in COPIED_TO_MLFLOW else PROMPTVET
    variables = environment() | {"XDG_STATE_HOME": str(project / "state")}
    if "seal" in name:
        variables["PROMPTVET_KEY"] = "made-up" * 6
    words = [sys.executable, *program, *name.split(), *arguments, "--json"]
    with (
        (project / "log.txt").open("w") as log,
        subprocess.Popen(words, cwd=project, env=variables, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        output = process.stdout.readline() if name in SERVERS else process.stdout.read()
        result = json.loads(output or "{}")
        if "url" in result:
            try:
                _open_page(result["url"], "api/state" if name == "review" else "")
            finally:
                process.send_signal(signal.SIGTERM)
        usage = wait_for(process)
    # Exit code 1 is a verdict other than `confirmed`.
    if process.returncode not in (0, 1) or not result:
        raise BenchmarkError(f"`{name}` exited with code {process.returncode}. See {project / 'log.txt'}")
    return usage, result.get("run")


def _open_page(url, data_path):
    """Asks for a page, and for the data that it then shows."""
    for address in dict.fromkeys([url, url + data_path]):
        if (status := urllib3.request("GET", address, retries=False, timeout=PAGE_SECONDS).status) != 200:
            raise BenchmarkError(f"{address} answered {status}.")


def _write_project(project, url, cases, characters):
    """Writes an experiment, the same with a judge, and a file for each command that reads one."""
    project.mkdir(parents=True, exist_ok=True)
    write_experiment(project, url, 0, 0.3, CALLS_PER_CASE * cases)
    settings = yaml.safe_load((project / "experiment.yaml").read_bytes())
    judged = {"judge": "writer", "metrics": {"right": {"type": "llm-rubric", "value": "It is right."}}}
    (project / "judged.yaml").write_text(yaml.safe_dump(settings | judged))
    (project / "prompt.md").write_text(FIRST_PROMPT)
    (project / "edit.md").write_text(f"{FIRST_PROMPT} Read the whole ticket first.")
    for name, count in {"cases": cases, "fresh": cases, "more": cases // 10}.items():
        write_jsonl(project / f"{name}.jsonl", tickets(count, characters, name))
    labels = (row | {"output": "yes", "label": row["expected"]} for row in tickets(cases, characters, "labels"))
    write_jsonl(project / "labels.jsonl", labels)
    chats = ([("user", row["input"]), ("assistant", row["expected"])] for row in tickets(cases, characters, "log"))
    log = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats)
    write_jsonl(project / "log.jsonl", log)


def answer(request):
    """Plays every model. The agent is right on half the tickets with the first prompt, and on more with any other."""
    *prompt, question = (message["content"] for message in request["messages"])
    luck = zlib.crc32(f"{prompt}{question}".encode())
    if request["model"] == "task":
        skill = 50 if prompt == [FIRST_PROMPT] else 75 + zlib.crc32(str(prompt).encode()) % 20
        label = label_of(question) if luck % 100 < skill else {"yes": "no", "no": "yes"}[label_of(question)]
        return f"<answer>{label}</answer>" if "<answer>" in prompt[0] else label
    if "<verdict>" in str(prompt):
        return f"<reasoning>It was checked.</reasoning><verdict>{'pass' if luck % 2 else 'fail'}</verdict>"
    return "\n".join(map(json.dumps, _generated(question, luck))) or f"Mind detail {luck}."


def _generated(question, seed):
    """Yields the lines of the reply to a request of `cases generate`, and none for any other request."""

    def listed(tag):
        return map(json.loads, re.search(rf"<{tag}>\n(.*?)\n</{tag}>", question, re.DOTALL)[1].split("\n"))

    if question.startswith("Plan a test set"):
        yield {"users": "customers", "labels": ["yes", "no"]}
        yield from ({"topic": label, "about": "label", "rule": label, "ordinary": label} for label in ("yes", "no"))
    elif question.startswith("Write test cases"):
        for order in listed("order"):
            rows = tickets(order["cases"], CHARACTERS["short"], f"{seed}{order}")
            yield from (row | {"item": order["item"], "expected": order["topic"]} for row in rows)
    elif question.startswith("Work out the right answer"):
        yield from ({"case": each["case"], "answer": "yes"} for each in listed("cases"))

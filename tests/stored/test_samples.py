"""What each release stored still opens whole, and work goes on from it as it did in release 2. See README.md."""

import json
import sqlite3
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import pytest

import promptvet
from golden.recorder import Recorder, short_hash
from golden.steady import equalise_latencies, serve_at_fixed_address
from stored.restoring import SAMPLES, model, request_hash, restore
from support import tickets

FILE = "experiment.yaml"
ALL = sorted(path.name for path in SAMPLES.iterdir())
EXPORTED = [name for name in ALL if (SAMPLES / name / "exported").exists()]
ROUTING = [name for name in ALL if name.endswith("routing")]


class ExactRecorder(Recorder):
    """For reading what is stored, where ids, times and latencies must come back as they were."""

    def normalise(self, text):
        return text.replace(str(self.project.folder.resolve()), "<folder>")


@pytest.fixture
def utc():
    """`runs` gives each start in local time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
def sample(project, server, monkeypatch, name):
    restore(name, project.folder)
    serve_at_fixed_address(server, monkeypatch)
    equalise_latencies(monkeypatch)
    server.script = model
    return project


@pytest.fixture
def expected(sample, name, request):
    """Compares with the sample's file for this test. The stored runs are numbered first, oldest first."""
    recorder = Recorder(sample, request.node.originalname.removeprefix("test_"), SAMPLES / name / "expected")
    for run in recorder.run_ids():
        recorder.normalise(run)
    return recorder


def runs_of(command):
    return [version.run for version in promptvet.list_runs().runs if version.command == command]


def stored_replies():
    with closing(sqlite3.connect(".promptvet/journal.db")) as journal:
        return sorted(str(key) for (key,) in journal.execute("SELECT key FROM replies"))


@pytest.mark.usefixtures("utc")
@pytest.mark.parametrize("name", ALL)
def test_show_runs_and_compare(sample, name):
    expected = ExactRecorder(sample, "show_runs_and_compare", SAMPLES / name / "expected")
    expected.run("runs", code=0)
    for run in expected.run_ids():
        expected.run("show", run)
    for before, after in pairwise(expected.run_ids()):
        expected.run("compare", before, after)
    expected.check()


@pytest.mark.parametrize("name", EXPORTED)
def test_every_run_is_shown_and_reported_in_both_languages(sample):
    for version in promptvet.list_runs().runs:
        for lang, suffix in (("en", "md"), ("zh", "md"), ("en", "html"), ("zh", "html")):
            text = promptvet.report(version.run, out=f"report.{suffix}", lang=lang).read_text("utf-8")
            assert version.run in text.replace("\\", "")
            assert ("用例" in text) == (lang == "zh")
        english, chinese = (sample.run("show", version.run, "--lang", lang).out for lang in ("en", "zh"))
        assert "用例" in chinese
        for sentence in promptvet.show(version.run).warnings:
            assert " ".join(sentence.split()) in " ".join(english.split())


@pytest.mark.parametrize("name", EXPORTED)
def test_export(expected):
    run = json.loads(Path("exported/promptvet.json").read_bytes())["run"]
    expected.run("export", "--to", "exported", "--check", code=0)
    expected.run("export", run, "--to", "again", "--unconfirmed", code=0)
    expected.file("again/promptvet.json")
    assert Path("again/prompt.md").read_bytes() == Path("exported/prompt.md").read_bytes()
    expected.run("export", run, "--to", "exported", "--unconfirmed", code=0)
    expected.check()


@pytest.mark.parametrize("name", [*EXPORTED, *(name for name in ALL if name.endswith("moved"))])
def test_eval_uses_the_cached_replies(expected):
    expected.run("eval", FILE, code=0)
    assert promptvet.show().fresh_replies == 0
    if Path("baseline.json").exists():
        # The samples have too few cases for a drop to be significant.
        with Path(FILE).open("a") as experiment:
            experiment.write("gate: {max_drop: 0}\n")
        expected.run("eval", FILE, "--baseline", "baseline.json", code=0)
    expected.check()


@pytest.mark.parametrize("name", [name for name in ALL if "unfinished" in name])
def test_resume(expected, server, name):
    commands = {
        "search": ["optimize", FILE, "--resume"],
        "optimize": ["optimize", FILE, "--resume"],
        "vet": ["vet", FILE, "--prompt", "magic.md", "--no-worse", "--resume"],
        "confirm": ["confirm", "--cases", "fresh.jsonl"],
    }
    runs = expected.run_ids()
    expected.run(*commands[name.rpartition("-")[2]], verdict="confirmed")
    sent = [request_hash(request) for request in server.requests]
    assert len(set(sent)) == len(sent) > 0
    assert set(sent) & set(Path("answered.txt").read_text().split()) == set()
    assert expected.run_ids() == runs
    expected.check()


@pytest.mark.parametrize("name", EXPORTED)
def test_an_exact_repeat_is_free(expected, server, name):
    def looks():
        return [(look["run"], look["number"]) for look in json.loads(Path("experiment.lock").read_bytes())["looks"]]

    looks_before = looks()
    first = promptvet.show(runs_of("optimize")[-1])
    expected.run("optimize", FILE, verdict=first.verdict)
    # One case, which may have two turns, shows that the model still answers.
    # Release 1 took that baseline's held-out replies from an earlier run, so they are no pair and are asked again.
    assert len(server.requests) == (20 if name == "release-1-routing" else 2 if "conversations" in name else 1)
    assert promptvet.show().gain.alpha == first.gain.alpha
    assert looks() == looks_before
    expected.check()


@pytest.mark.parametrize("name", EXPORTED)
def test_a_new_winner_counts_the_looks_in_the_journal(sample, expected):
    Path("experiment.lock").unlink()
    sample.write("new.md", "MAGIC")
    expected.run("vet", FILE, "--prompt", "new.md")
    assert promptvet.show().gain.alpha < 0.05
    expected.check()


@pytest.mark.parametrize("name", ROUTING)
def test_a_broken_veto_stands(sample, expected, server):
    server.script = lambda request: model(request).removesuffix(", we guarantee")
    sample.write("more.jsonl", tickets(range(300, 308), tier=lambda n: "basic"))
    expected.run("export", "--to", "out", "--unconfirmed", code=1)
    expected.run("confirm", "--cases", "more.jsonl", verdict="vetoed")
    sample.write("holdout.jsonl", tickets(range(400, 410), tier=lambda n: "basic"))
    expected.run("vet", FILE, "--prompt", "bold.md", verdict="vetoed")
    expected.check()


@pytest.mark.parametrize("name", ["release-2-routing"])
def test_a_loss_stands(sample, expected, server):
    server.script = lambda request: request.label if "POOR" in request.prompt else "unsure"
    sample.write("holdout.jsonl", tickets(range(400, 410), tier=lambda n: "basic"))
    expected.run("vet", FILE, "--prompt", "poor.md", verdict="regressed")
    expected.check()


@pytest.mark.parametrize("name", EXPORTED)
def test_confirm_counts_the_earlier_cases(sample, expected):
    run = json.loads(Path("exported/promptvet.json").read_bytes())["run"]
    sample.write("more.jsonl", tickets(range(300, 304), tier=lambda n: "basic"))
    expected.run("confirm", run, "--cases", "more.jsonl")
    assert promptvet.show().winner.holdout.cases > 4
    expected.check()


@pytest.mark.parametrize("name", ALL)
def test_clean(expected, monkeypatch):
    # Or a machine whose clock is behind the samples' would find no run old enough.
    monkeypatch.setattr(time, "time", lambda: 4e9)
    for options in (["--dry-run"], [], ["--mlflow"]):
        expected.run("clean", "--older-than", "0", *options, code=0)
        keys = stored_replies()
        expected.note(
            "what is left", [*map(expected.normalise, expected.run_ids()), f"{len(keys)} replies {short_hash(keys)}"]
        )
    expected.run("show")
    expected.check()

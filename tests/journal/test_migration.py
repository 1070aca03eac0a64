"""The migration from format 1 is all or nothing. That it keeps every figure is tested in `stored/`."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock

import promptvet
from promptvet.notices import say, weight_of
from promptvet.runs.journal.store import open_journal
from promptvet.runs.journal.tables import FORMAT, Writer
from stored.restoring import restore
from support import PATIENCE_SECONDS, kinds

SAMPLE = "release-2-routing"

# Opens the journal, and runs `action` when the migration is about to run a statement for the nth time.
INTERRUPTED_OPENING = """
import itertools, os, signal, sqlite3, sys
from promptvet.runs.journal.store import open_journal

action, statement, nth = sys.argv[1:]
connect, seen = sqlite3.connect, itertools.count(1)

def kill(db):
    os.kill(os.getpid(), signal.SIGKILL)

def kill_within(db):
    db.set_progress_handler(lambda: kill(db), 500)

def wait(db):
    print("waiting", flush=True)
    sys.stdin.readline()

def watched(*arguments, **options):
    def trace(sql):
        if sql.strip().startswith(statement) and next(seen) == int(nth):
            globals()[action](db)

    db = connect(*arguments, **options)
    # With so small a cache, changes reach the disk long before they are committed, as in a large journal.
    db.execute("PRAGMA cache_size = 2")
    db.set_trace_callback(trace)
    return db

sqlite3.connect = watched
with open_journal() as journal:
    print(len(journal.run_ids()))
"""


def database():
    return closing(sqlite3.connect(".promptvet/journal.db", isolation_level=None))


def execute(statement, *values):
    with database() as db:
        return db.execute(statement, values).fetchall()


def version():
    return execute("PRAGMA user_version")[0][0]


def dump():
    with database() as db:
        return version(), list(db.iterdump())


def as_a_release_left_it(project, name=SAMPLE):
    shutil.rmtree(".promptvet", ignore_errors=True)
    restore(name, project.folder)
    execute("PRAGMA journal_mode = WAL")


def everything(project):
    """The JSON of `runs` and of each `show`, and every reply."""
    runs = project.run("runs", "--json").json
    shown = [project.run("show", version["run"], "--json").json for version in runs["runs"]]
    return runs, shown, execute("SELECT * FROM replies")


@pytest.fixture
def unbroken(project):
    """What a migration that nothing disturbs gives. It leaves the sample as it was before."""
    as_a_release_left_it(project)
    expected = everything(project)
    assert len(expected[1]) == 8
    as_a_release_left_it(project)
    return expected


def opening(action, statement, nth=1):
    command = [sys.executable, "-c", INTERRUPTED_OPENING, action, statement, str(nth)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "statement", "nth", "is_committed"),
    [
        ("kill", "ALTER TABLE", 3, False),
        ("kill", "INSERT OR IGNORE INTO replies", 50, False),
        ("kill", "REPLACE INTO looks", 2, False),
        ("kill", "DROP TABLE", 4, False),
        ("kill", "COMMIT", 1, False),
        ("kill_within", "VACUUM", 1, True),
        ("kill", "PRAGMA wal_checkpoint", 1, True),
    ],
)
def test_a_kill_at_any_point_loses_nothing(project, unbroken, action, statement, nth, is_committed):
    process = opening(action, statement, nth)
    process.communicate(timeout=PATIENCE_SECONDS)
    assert process.returncode == -signal.SIGKILL
    assert version() == (FORMAT if is_committed else 1)
    assert everything(project) == unbroken
    assert execute("PRAGMA integrity_check") == [("ok",)]


@pytest.mark.slow
def test_two_processes_that_both_find_it_old_migrate_it_once(project, unbroken):
    processes = [opening("wait", "BEGIN IMMEDIATE") for _ in range(2)]
    assert [process.stdout.readline() for process in processes] == ["waiting\n"] * 2
    for process in processes:
        print(file=process.stdin, flush=True)
    assert [process.communicate(timeout=PATIENCE_SECONDS)[0] for process in processes] == ["8\n"] * 2
    assert everything(project) == unbroken


def test_an_interruption_leaves_it_as_it_was(project, monkeypatch):
    def interrupt(writer, run):
        raise KeyboardInterrupt

    as_a_release_left_it(project)
    before = dump()
    monkeypatch.setattr(Writer, "finished_run", interrupt)
    assert project.run("runs").code == 130
    assert dump() == before


def test_it_waits_for_a_run_of_the_old_release_but_not_for_one_that_was_killed(project):
    as_a_release_left_it(project, "release-2-unfinished-search")
    ((run,),) = execute("SELECT id FROM runs WHERE json_extract(record, '$.state') = 'running'")
    before = dump()
    with FileLock(Path(".promptvet/running", run)):
        ran = project.run("runs")
    assert (ran.code, f"still writing run {run}" in " ".join(ran.err.split())) == (2, True)
    assert dump() == before
    assert (project.run("runs").code, version()) == (0, FORMAT)


@pytest.mark.parametrize("command", [["runs"], ["clean"], ["validate", "experiment.yaml"], ["eval", "experiment.yaml"]])
def test_a_later_format_is_refused_and_left_alone(project, server, command):
    with open_journal():
        execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = Path(".promptvet/journal.db").read_bytes()
    ran = project.run(*command)
    assert (ran.code, "a newer promptvet wrote it" in " ".join(ran.err.split()), server.requests) == (2, True, [])
    assert Path(".promptvet/journal.db").read_bytes() == before


def test_a_migrated_journal_has_the_tables_of_a_new_one_and_no_wasted_room(project):
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    with open_journal():
        new = execute(schema)
    as_a_release_left_it(project)
    with open_journal():
        assert (execute(schema), execute("PRAGMA freelist_count")) == (new, [(0,)])


def test_what_mlflow_has_and_where_the_export_went_are_kept(project):
    as_a_release_left_it(project)
    execute("INSERT INTO mirrored VALUES ('a run', 'run', 'its id', 'a version')")
    with open_journal() as journal:
        assert journal.mirrored("a run") == {"run": ("its id", "a version")}
        assert journal.exported_to(str(project.folder / "experiment.yaml")) == str(project.folder / "exported")


def test_reasons_that_were_stored_as_data_are_notices_with_their_stored_english(project):
    as_a_release_left_it(project)
    records = [json.loads(record) for (record,) in execute("SELECT record FROM runs")]
    old = next(record for record in records if record["result"].get("verdict") == "vetoed")
    old["result"]["reasons"][0] = "As it was worded then."
    execute("UPDATE runs SET record = ? WHERE id = ?", json.dumps(old), old["id"])
    reasons = promptvet.show(old["id"]).reasons
    assert reasons == old["result"]["reasons"]
    assert kinds(reasons) == [ground["kind"] for ground in old["findings"]["decision"]["grounds"]]
    assert all("。" in say(reason, "zh") for reason in reasons)


def test_each_look_keeps_what_later_verdicts_need_of_it(project):
    as_a_release_left_it(project)
    with open_journal() as journal:
        looks = journal.looks()
    confirmed, extended, _, regressed, vetoed = looks
    assert [look.number for look in looks] == [1, 2, 3, 3, 4]
    assert [look.is_of_split for look in looks] == [True, False, True, True, True]
    assert [case.id for case in extended.cases if case.was_asked] == [f"t{n}" for n in range(200, 207)]
    assert (confirmed.losses, regressed.losses) == ({}, {f"t{n}": -0.75 for n in range(100, 110)})
    assert (vetoed.veto_rules, [breach.veto for breach in vetoed.breaches]) == (
        {"no_promises": "04ad13d5857fda71"},
        ["no_promises"],
    )


def test_a_stored_warning_keeps_its_weight(project):
    as_a_release_left_it(project, SAMPLE)
    assert "outlook" in map(weight_of, promptvet.show().warnings)


@pytest.mark.parametrize("count", [0.0, 3.0])
def test_a_count_that_was_stored_as_a_float_is_a_whole_number_again(project, count):
    as_a_release_left_it(project, "release-2-unfinished-vet")
    warnings = json.dumps([{"kind": "warning.too_few", "figures": {"cases": count}}])
    execute("UPDATE runs SET record = json_set(record, '$.warnings', json(?))", warnings)
    with open_journal() as journal:
        (run,) = journal.headers()
    assert run.warnings[0].startswith(f"{count:.0f} ")

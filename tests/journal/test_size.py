"""The journal stores each thing once, and `clean` frees just what nothing uses."""

import sqlite3
from contextlib import closing
from pathlib import Path
from random import Random

import pytest

import promptvet
from promptvet.runs.journal.store import open_journal
from promptvet.runs.journal.tables import JSON_COLUMNS, references_in
from promptvet.runs.tracking.launcher import COMPLETE
from support import journal_text, tickets


def noise(seed, size):
    """A text that compression cannot make much shorter."""
    return Random(seed).randbytes(size // 2).hex()


def write_cases(project, cases, size):
    """Returns the size of the two files."""
    written = 0
    for name, start in (("train.jsonl", 0), ("holdout.jsonl", 1000)):
        rows = tickets(range(start, start + cases))
        rows = [row | {"input": f"{row['input']} {noise(row['id'], size)}"} for row in rows]
        written += project.write(name, rows).stat().st_size
    return written


def vet(project, prompt):
    return promptvet.vet("experiment.yaml", prompts=project.write("edit.md", prompt))


def rows(statement):
    with closing(sqlite3.connect(".promptvet/journal.db")) as db:
        return db.execute(statement).fetchall()


def journal_size():
    return sum(path.stat().st_size for path in Path(".promptvet").glob("journal.db*"))


def test_a_long_text_is_stored_once_wherever_it_appears(project, server):
    write_cases(project, cases=6, size=1000)
    prompt, reply = noise("prompt", 1000), noise("reply", 1000)
    server.script = lambda request: reply
    vet(project, prompt)
    vet(project, "Another.")
    project.write("prompt.md", prompt)
    project.eval("--split", "all", "--no-cache")
    text = journal_text()
    assert [text.count(long) for long in (prompt, reply, noise("t000", 1000), noise("t1000", 1000))] == [1, 1, 1, 1]


def test_runs_that_are_read_together_have_a_long_text_in_memory_once(project):
    write_cases(project, cases=6, size=1000)
    ids = [vet(project, prompt).run for prompt in ("First.", "Second.")]
    with open_journal() as journal:
        runs = journal.runs(ids)
        assert runs == list(map(journal.run, ids))
    inputs = [side.results["t000"].attempts[0].input for run in runs for side in run.findings.train.values()]
    assert len(inputs) > 1
    assert len(set(map(id, inputs))) == 1


def test_a_set_of_short_cases_is_stored_no_more_often_after_more_runs(project):
    write_cases(project, cases=6, size=100)
    copies = []
    for prompt in ("First.", "Second.", "Third."):
        vet(project, prompt)
        # A result quotes a few failures on train, so this counts a held-out case.
        copies.append(journal_text().count(noise("t1000", 100)))
    assert copies[0] == copies[1] == copies[2] > 0


def test_a_second_vet_adds_far_less_than_the_case_files(project):
    case_files = write_cases(project, cases=15, size=10_000)
    vet(project, "First.")
    before = journal_size()
    vet(project, "Second.")
    assert before > case_files / 2
    assert journal_size() - before < case_files / 8


@pytest.fixture
def cleanable(project, server):
    """A `vet`, and an `eval` that MLflow has. They share their cases, and each has long replies of its own."""
    write_cases(project, cases=6, size=1000)
    server.script = lambda request: noise(f"vet {request.number}", 1000)
    kept = vet(project, noise("prompt", 1000)).run
    server.script = lambda request: noise(f"eval {request.number}", 1000)
    removable = promptvet.evaluate("experiment.yaml", cache=False).run
    with open_journal() as journal:
        journal.save_mirrored(removable, COMPLETE, "id")
    return kept


def all_of(run):
    with open_journal() as journal:
        of_pairs = [journal.find_reply(key, run) for (key,) in rows("SELECT key FROM replies WHERE key LIKE 'pair %'")]
        return journal.run(run), journal.trials(run), journal.looks(), journal.train_cases(), of_pairs


def test_clean_frees_the_unused_blobs_and_none_in_use(cleanable):
    before = all_of(cleanable)
    assert noise("eval 0", 1000) in journal_text()

    assert promptvet.clean(older_than=0).evals == 1

    assert not any(noise(f"eval {number}", 1000) in journal_text() for number in range(6))
    assert all_of(cleanable) == before


def test_a_dry_run_frees_no_blob(cleanable):
    before = journal_text()
    assert promptvet.clean(older_than=0, dry_run=True).evals == 1
    assert journal_text() == before


def test_clean_knows_every_column_that_refers_to_a_blob(cleanable):
    referring = {
        (table, column)
        for (table,) in rows("SELECT name FROM sqlite_master WHERE type = 'table'")
        for (column,) in rows(f"SELECT name FROM pragma_table_info('{table}')")
        for (value,) in rows(f"SELECT {column} FROM {table}")
        if isinstance(value, str) and references_in(value)
    }
    assert referring
    assert referring <= {(table, column) for table, columns in JSON_COLUMNS.items() for column in columns}

"""The benchmarks' one entry point, and the benchmarks that are small enough to run here."""

import re
import shlex
import sqlite3
from contextlib import closing
from importlib import import_module

import pytest
import typer

from experiments.benchmarks import commands, journal
from experiments.benchmarks.__main__ import BENCHMARKS, PROGRAM, main
from promptvet.cli.app import app
from support import ROOT


def test_the_manual_gives_a_command_with_real_options_for_every_benchmark(monkeypatch):
    page = (ROOT / "docs" / "benchmarks.md").read_text("utf-8").replace("\\\n", " ")
    commands = [shlex.split(words) for words in re.findall(rf"^{PROGRAM} ([a-z][^&#\n]*)", page, re.MULTILINE)]
    ran = set()
    for words in commands:
        module = import_module(f"experiments.benchmarks.{words[0].replace('-', '_')}")
        monkeypatch.setattr(module, "run", lambda options, name=words[0]: ran.add(name))
        assert main(words) == 0
    assert ran == set(BENCHMARKS)


def test_missing_data_is_an_error_that_names_the_file(tmp_path, capsys):
    assert main(["racing", str(tmp_path)]) == 1
    assert "matrix.jsonl: no such file" in capsys.readouterr().err


def test_replies_do_not_count_towards_the_growth_of_a_journal(tmp_path):
    path = tmp_path / "journal.db"

    def size_after(script):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(script)
        return journal.bytes_beside_replies(path)

    empty = size_after("CREATE TABLE replies (reply); CREATE TABLE runs (header)")
    assert size_after("INSERT INTO replies VALUES (zeroblob(100000))") == empty
    assert size_after("INSERT INTO runs VALUES (zeroblob(100000))") - empty == pytest.approx(100_000, rel=0.05)


@pytest.mark.slow
def test_the_journal_benchmark_measures_each_vet_and_one_more():
    growth = journal.measure(cases=60, file_bytes=60_000, vets=1)
    assert growth.case_file_bytes == pytest.approx(60_000, rel=0.01)
    first, second = growth.added_bytes
    assert first > second


@pytest.mark.slow
def test_the_conversations_with_a_simulated_customer_replay(tmp_path, capsys):
    assert main(["customer", "--replay", "--work", str(tmp_path)]) == 0
    scores = re.findall(r"^# \S+: (.*)", capsys.readouterr().out, re.MULTILINE)
    assert [float(score) == 1 for score in scores] == [True, True, False]


def test_the_commands_benchmark_has_every_command():
    program = typer.main.get_command(app).commands
    names = {*program, *(f"cases {name}" for name in program["cases"].commands)} - {"cases"}
    assert set(commands.COMMANDS) == names


def test_the_commands_benchmark_measures_only_what_is_missing(tmp_path, capsys):
    options = ["commands", "--cases", "40", "--lengths", "long", "--port", "0", "--work", str(tmp_path), "--commands"]
    assert main([*options, "validate"]) == 0
    (row,) = re.findall(r"\| `validate` \| \d+\.\d s, \d{2,4} MB \|", capsys.readouterr().out)
    assert main([*options, "validate", "review"]) == 0
    table, progress = capsys.readouterr()
    assert row in table
    assert re.findall(r"40-long, (\w+)", progress) == ["review"]
    assert main([*options, "show"]) == 1
    assert "Add 'vet' to --commands" in capsys.readouterr().err

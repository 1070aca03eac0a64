"""How the CPU time of `validate` and `vet`, and the journal, grow over many vets on the same cases.

Each vet tries a different edit, through the command line, against a scripted server on loopback. MLflow is left out.
"""

import sqlite3
import sys
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean
from string import ascii_lowercase
from tempfile import TemporaryDirectory

import yaml

from experiments.benchmarks.harness.commands import promptvet_without_mlflow, run_command
from experiments.benchmarks.harness.files import BenchmarkError, print_table, write_jsonl
from experiments.benchmarks.harness.servers import JsonServer, completion

PROMPT = "Answer yes or no."
VOCABULARY_SIZE = 5000
# What a line of the case file holds beside its input.
LINE_OVERHEAD_BYTES = len('{"id": "c00000", "input": "", "expected": "yes"}\n')
# `validate` changes nothing, so it can be timed several times. The quickest counts.
VALIDATE_TIMINGS = 3


@dataclass(frozen=True)
class Growth:
    """What was measured on one case file.

    `validate_seconds` are from before the first vet, and after the counted ones. `vet_seconds` and `added_bytes` have
    an item for each counted vet, and one for the vet after them.
    """

    case_file_bytes: int
    validate_seconds: tuple[float, float]
    vet_seconds: list[float]
    added_bytes: list[int]


def add_arguments(parser):
    """Adds the benchmark's options."""
    parser.add_argument("--cases", type=int, nargs="+", default=[2000, 10_000], help="a case file for each count")
    parser.add_argument("--megabytes", type=float, default=2, help="the size of each case file")
    parser.add_argument("--vets", type=int, default=40, help="how many run before the last measurement")


def run(options):
    """Prints a row for each case file."""
    if options.vets < 1:
        raise BenchmarkError("--vets must be at least 1.")
    header = [
        "Cases",
        "Case file",
        f"CPU of `validate` after {options.vets} vets, over the first",
        "The same for `vet`",
        "Over the second `vet`",
        "The first vet adds",
        "A later one adds: mean, most",
    ]
    rows = [_row(cases, measure(cases, round(options.megabytes * 1e6), options.vets)) for cases in options.cases]
    print_table(header, rows)


def measure(cases, file_bytes, vets):
    """Returns the growth over so many vets, on a case file of about `file_bytes`."""
    with JsonServer(_answer) as server, TemporaryDirectory() as name:
        folder = Path(name)
        _write_experiment(folder, server.url, _random_cases(cases, file_bytes))
        first_validate = _validate_seconds(folder)
        measured = [_vet(folder, number) for number in range(1, vets + 1)]
        last_validate = _validate_seconds(folder)
        measured.append(_vet(folder, vets + 1))
        return Growth(
            case_file_bytes=(folder / "cases.jsonl").stat().st_size,
            validate_seconds=(first_validate, last_validate),
            vet_seconds=[seconds for seconds, _ in measured],
            added_bytes=[added for _, added in measured],
        )


def bytes_beside_replies(journal):
    """Returns the size of a journal's file, less the pages that hold its replies and their indexes."""
    if not journal.exists():
        return 0
    with closing(sqlite3.connect(journal)) as stored, closing(sqlite3.connect(":memory:")) as copy:
        stored.backup(copy)
        free_before = _pragma(copy, "freelist_count")
        copy.execute("DROP TABLE replies")
        reply_pages = _pragma(copy, "freelist_count") - free_before
        return (_pragma(stored, "page_count") - reply_pages) * _pragma(stored, "page_size")


def _pragma(database, name):
    ((value,),) = database.execute(f"PRAGMA {name}")
    return value


def _validate_seconds(folder):
    return min(run_command(folder, "validate").cpu_seconds for _ in range(VALIDATE_TIMINGS))


def _vet(folder, number):
    """Vets a new edit. Returns its CPU time, and the bytes that it added to the journal beside its replies."""
    (folder / "edit.md").write_text(f"{PROMPT} Follow rule {number}.")
    journal = folder / ".promptvet" / "journal.db"
    before = bytes_beside_replies(journal)
    vet = run_command(folder, "vet", "--prompt", "edit.md", program=promptvet_without_mlflow())
    if not vet.result["gain"]:
        raise BenchmarkError(f"Vet {number} did not reach the held-out cases.")
    added = bytes_beside_replies(journal) - before
    print(f"Vet {number}: {vet.cpu_seconds:.2f} s of CPU, {added:,} bytes beside its replies", file=sys.stderr)
    return vet.cpu_seconds, added


def _random_cases(count, file_bytes):
    """Returns cases of random words, so that none is a near copy, and they compress no better than real text."""
    input_chars = file_bytes // count - LINE_OVERHEAD_BYTES
    if input_chars < 20:
        raise BenchmarkError(f"{count:,} cases do not fit in {file_bytes:,} bytes. Raise --megabytes.")
    random = Random(0)
    words = ["".join(random.choices(ascii_lowercase, k=random.randint(3, 9))) for _ in range(VOCABULARY_SIZE)]
    cases = []
    for number in range(count):
        text = " ".join(random.choices(words, k=input_chars))[:input_chars]
        cases.append({"id": f"c{number:05}", "input": text, "expected": random.choice(["yes", "no"])})
    return cases


def _write_experiment(folder, url, cases):
    settings = {
        "prompt": "prompt.md",
        "model": "main",
        "models": {"main": {"name": "main", "base_url": url}},
        "proposer": "none",
        "cases": "cases.jsonl",
        "metrics": {"right": {"type": "equals"}},
        # Enough for two prompts on every case.
        "budget": {"calls": 4 * len(cases)},
    }
    (folder / "experiment.yaml").write_text(yaml.safe_dump(settings))
    (folder / "prompt.md").write_text(PROMPT)
    write_jsonl(folder / "cases.jsonl", cases)


def _answer(request):
    """Is right on about half of the cases, and on different ones for each prompt."""
    text = str(request["messages"])
    label = Random(zlib.crc32(text.encode())).choice(["yes", "no"])
    return completion({"content": label}, tokens=(len(text) // 4, 1))


def _row(cases, growth):
    first_vet, second_vet = growth.vet_seconds[:2]
    last_vet = growth.vet_seconds[-1]
    first_share, *later_shares = (added / growth.case_file_bytes for added in growth.added_bytes)
    return [
        f"{cases:,}",
        f"{growth.case_file_bytes / 1e6:.1f} MB",
        _ratio(*growth.validate_seconds),
        _ratio(first_vet, last_vet),
        _ratio(second_vet, last_vet),
        f"{first_share:.0%}",
        f"{fmean(later_shares):.0%}, {max(later_shares):.0%}",
    ]


def _ratio(before, after):
    return f"{after / before:.2f} ({before:.1f} to {after:.1f} s)"

"""The benchmarks' folders, the options that name them, and what is read and printed."""

import json
from pathlib import Path
from tempfile import mkdtemp

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE.parents[1]
PUBLISHED = PACKAGE / "published"
RECORDED = PACKAGE / "recorded"
MODEL_SERVER_PORT = 8731


class BenchmarkError(Exception):
    """A benchmark could not finish, or its replay differs from the published result."""


def absolute_path(text):
    """Returns a path that still holds in a command that runs in another folder."""
    return Path(text).resolve()


def add_data_argument(parser):
    """Adds the folder of public data."""
    parser.add_argument("data", type=absolute_path, help="the folder that holds the data sets")


def add_work_option(parser):
    """Adds `--work`."""
    parser.add_argument("--work", type=absolute_path, default=PACKAGE / "work", help="where runs are kept")


def add_recording_options(parser):
    """Adds the options of a benchmark whose models' replies are recorded."""
    add_work_option(parser)
    parser.add_argument("--recorded", type=absolute_path, default=RECORDED, help="the folder of recorded replies")
    parser.add_argument("--replay", action="store_true", help="ask no model: a missing reply is an error")


def add_port_option(parser):
    """Adds `--port`, for the server of the local models."""
    parser.add_argument("--port", type=int, default=MODEL_SERVER_PORT, help="the port that `serve` listens on")


def new_run_folder(work, name):
    """Returns an empty folder for one run."""
    runs = work / "runs"
    runs.mkdir(parents=True, exist_ok=True)
    return Path(mkdtemp(prefix=f"{name}-", dir=runs))


def read_jsonl(path):
    """Returns the rows of a JSON Lines file. Raises BenchmarkError if there is no such file."""
    if not path.is_file():
        raise BenchmarkError(f"{path}: no such file. docs/benchmarks.md says what the data folder holds.")
    return [json.loads(line) for line in path.read_bytes().splitlines() if line]


def write_jsonl(path, rows):
    """Writes rows as JSON Lines."""
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def print_table(header, rows):
    """Prints a Markdown table. A row appears as soon as `rows` yields it."""
    _print_row(header)
    _print_row("---" for _ in header)
    for row in rows:
        _print_row(row)
    print()


def _print_row(cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)

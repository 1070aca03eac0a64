"""Runs each chosen method on each task, seed and budget, and prints the table. Finished runs are not run again.

With no --tasks it only prints the table, or with --replay repeats every published run from the recorded replies.
"""

import argparse
import json
import sys
from dataclasses import fields
from itertools import product, starmap
from multiprocessing.pool import ThreadPool
from pathlib import Path

import standings
from ablations import ABLATIONS, WHOLE
from common import HERE, read_jsonl
from contest import METHODS, RELEASED, Run, Unfinished, perform
from filelock import FileLock
from model_server import PORT, RECORDED
from tasks import FIRST_TUNING_SEED, REPORTED, SMALL_MODEL, TASKS, TUNING


def arguments(words: list[str] | None) -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=path, help="the folder that holds the data sets")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["native", "gepa"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--calls", type=int, nargs="+", default=[150, 600])
    parser.add_argument("--checkout", type=path, help=f"whose search runs as the method {RELEASED}")
    parser.add_argument("--ablations", nargs="+", choices=ABLATIONS, default=[""], help="for the method native")
    parser.add_argument("--replay", action="store_true", help="ask no model: a missing reply is an error")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--port", type=int, default=PORT, help="of model_server.py")
    parser.add_argument("--work", type=path, default=HERE / "work", help="for requests, runs and the plots")
    parser.add_argument("--recorded", type=path, default=RECORDED, help="the folder of recorded replies")
    parser.add_argument("--results", type=path, default=HERE / "published" / "comparison.jsonl")
    options = parser.parse_args(words)
    if options.checkout and not (options.checkout / "optimizer" / "promptvet").is_dir():
        parser.error(f"{options.checkout} is not a checkout of promptvet")
    if RELEASED in options.methods and not options.checkout:
        parser.error(f"the method {RELEASED} needs --checkout")
    if any(options.ablations) and options.methods != ["native"]:
        parser.error("--ablations needs --methods native")
    return options


def rows_in(path: Path) -> dict[Run, dict]:
    rows = read_jsonl(path) if path.exists() else []
    return {Run(*(row[each.name] for each in fields(Run))): row for row in rows}


def chosen(options: argparse.Namespace) -> list[Run]:
    if options.replay and not options.tasks:
        return [run for run in rows_in(options.results) if options.checkout or run.method != RELEASED]
    return list(starmap(Run, product(options.tasks, options.methods, options.seeds, options.calls, options.ablations)))


def is_tuning(run: Run) -> bool:
    return not run.label and (run.task in TUNING or run.seed >= FIRST_TUNING_SEED)


def finish(run: Run, options: argparse.Namespace) -> bool:
    """Adds the run's row, or in a replay checks it against the row that is there."""
    path = options.work / "tuning.jsonl" if is_tuning(run) else options.results
    if run in rows_in(path) and not options.replay:
        return True
    try:
        row = perform(run, options, small_proposer=run.task in SMALL_MODEL)
        with FileLock(options.work / "results.lock"):
            if run not in (rows := rows_in(path)):
                with path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(row, ensure_ascii=False) + "\n")
            elif rows[run] != row:
                raise Unfinished(f"it differs from its row in {path}")
    except Unfinished as error:
        print(f"{run}: {error}", file=sys.stderr, flush=True)
        return False
    print(f"{run}: {row['first_score']:.3f} to {row['score']:.3f} in {row['calls']} calls", file=sys.stderr, flush=True)
    return True


def main(words: list[str] | None = None) -> int:
    options = arguments(words)
    options.work.mkdir(parents=True, exist_ok=True)
    with ThreadPool(options.jobs) as threads:
        finished = threads.map(lambda run: finish(run, options), chosen(options), 1)
    rows = rows_in(options.results).values()
    for name, tasks in {"comparison": REPORTED, "small-models": SMALL_MODEL}.items():
        if shown := [row for task in tasks for row in rows if row["task"] == task and not row["label"]]:
            standings.plot(shown, options.work / f"{name}.png")
            print(standings.scores(shown), standings.differences(shown), f"{options.work / name}.png\n", sep="\n\n")
    if shown := [row for row in rows if row["label"]]:
        print(standings.scores(shown), standings.differences(shown, f"native {WHOLE}"), "", sep="\n\n")
    if shown := list(rows_in(options.work / "tuning.jsonl").values()):
        print("Tuning runs:", standings.scores(shown), standings.differences(shown), sep="\n\n")
    return 0 if all(finished) else 1


if __name__ == "__main__":
    sys.exit(main())

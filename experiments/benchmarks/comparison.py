"""Runs each chosen method on each task, seed and budget, and prints the tables. Finished runs are not run again.

With no --tasks it only prints the tables or, with --replay, repeats every published run from the recorded replies.
"""

import json
import sys
from dataclasses import fields
from itertools import product
from multiprocessing.pool import ThreadPool

from filelock import FileLock

from experiments.benchmarks.harness import comparison_report as report
from experiments.benchmarks.harness.files import (
    PUBLISHED,
    BenchmarkError,
    absolute_path,
    add_data_argument,
    add_port_option,
    add_recording_options,
    read_jsonl,
)
from experiments.benchmarks.harness.search_runs import VARIANTS, SearchRun, search_and_test
from experiments.benchmarks.harness.simulation import STRATEGY_NAMES
from experiments.benchmarks.tasks import (
    FRONTIER_PROPOSER_TASKS,
    SMALL_PROPOSER_TASKS,
    STRONG_AGENT_TASKS,
    TASKS,
    TUNING_TASKS,
    draw,
)

GROUPS = {"Strong agent": STRONG_AGENT_TASKS, "Where running matters": FRONTIER_PROPOSER_TASKS}


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_data_argument(parser)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=[])
    parser.add_argument("--methods", nargs="+", choices=[*STRATEGY_NAMES, *VARIANTS], default=["native", "gepa"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--calls", type=int, nargs="+", default=[150, 600])
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--results", type=absolute_path, default=PUBLISHED / "comparison.jsonl")
    add_recording_options(parser)
    add_port_option(parser)


def run(options):
    """Finishes the chosen runs, and reports all that have a result. Raises BenchmarkError if any run failed."""
    options.work.mkdir(parents=True, exist_ok=True)
    if options.replay and not options.tasks:
        runs = list(_results(options))
    else:
        choices = product(options.tasks, options.methods, options.seeds, options.calls)
        runs = [SearchRun(*choice) for choice in choices]
    with ThreadPool(options.jobs) as threads:
        finished = threads.map(lambda search: _finish(search, options), runs, chunksize=1)
    _report(list(_results(options).values()), options.work)
    if not all(finished):
        raise BenchmarkError(f"{finished.count(False)} of {len(runs)} runs failed.")


def _results(options):
    """Returns the row of each finished run."""
    rows = read_jsonl(options.results) if options.results.exists() else []
    return {SearchRun(*(row[field.name] for field in fields(SearchRun))): row for row in rows}


def _finish(search, options):
    """Makes a run unless it has a result, or replays it. Returns whether that went well."""
    if search in _results(options) and not options.replay:
        return True
    try:
        cases = draw(search.task, options.data, search.seed)
        row = search_and_test(search, cases, options, small_proposer=search.task in SMALL_PROPOSER_TASKS)
        _save_or_check(search, row, options)
    except BenchmarkError as error:
        print(f"{search}: {error}", file=sys.stderr)
        return False
    print(f"{search}: {row['first_score']:.3f} to {row['score']:.3f} in {row['calls']} calls", file=sys.stderr)
    return True


def _save_or_check(search, row, options):
    with FileLock(options.work / "results.lock"):
        saved = _results(options).get(search)
        if not saved:
            with options.results.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row, ensure_ascii=False) + "\n")
        elif saved != row:
            raise BenchmarkError(f"it differs from its row in {options.results}")


def _report(rows, work):
    def rows_of(tasks):
        return [row for task in tasks for row in rows if row["task"] == task]

    if groups := {name: shown for name, tasks in GROUPS.items() if (shown := rows_of(tasks))}:
        report.print_summary(groups)
        for shown in groups.values():
            report.print_differences(shown, ["native", *VARIANTS])
        report.plot(groups, work / "comparison.png", "calls")
        print(work / "comparison.png", end="\n\n")
    if shown := rows_of(SMALL_PROPOSER_TASKS):
        report.print_scores(shown)
        report.print_differences(shown, ["native"])
        report.plot({"Small proposer": shown}, work / "small-proposer.png", "budget")
        print(work / "small-proposer.png", end="\n\n")
    if shown := rows_of(TUNING_TASKS):
        report.print_scores(shown)

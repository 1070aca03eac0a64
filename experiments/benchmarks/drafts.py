"""Drafts cases from the first prompt alone, for an English task and a Chinese one.

The English prompt is then optimised on the drafts, and on as many real cases. Both winners meet real test cases.
Every reply is recorded, so a run that was killed is soon back where it stopped.
"""

import json
import sys
from multiprocessing.pool import ThreadPool
from random import Random
from statistics import fmean

import yaml
from rapidfuzz import fuzz

from experiments.benchmarks.harness.commands import PATIENT_RUN, promptvet_without_mlflow, run_command
from experiments.benchmarks.harness.files import (
    PUBLISHED,
    BenchmarkError,
    absolute_path,
    add_data_argument,
    add_port_option,
    add_recording_options,
    new_run_folder,
    print_table,
    read_jsonl,
)
from experiments.benchmarks.harness.frontier import FrontierModel
from experiments.benchmarks.harness.search_runs import SearchRun, search_and_test
from experiments.benchmarks.harness.servers import RecordingProxy
from experiments.benchmarks.tasks import Split, settings_of, write_experiment
from promptvet.cases.identity import bare

ENGLISH = "snips-intents"
CHINESE = "assistant-intents-zh"
REAL_CASES = {ENGLISH: "snips/train", CHINESE: "xsid-zh/test"}
TEST_CASES = "snips/validate"
# Looser than promptvet's own rule for near copies, so that it measures what that rule lets through.
ALIKE_PERCENT = 80
SECOND_MODEL = "HuggingFaceTB/SmolLM3-3B"
# Given the bare input, the second model would answer the user.
QUESTIONS = {ENGLISH: 'Request: "{{input}}"\nReply with the label alone.', CHINESE: "这句话：“{{input}}”\n只回答意图。"}


def add_arguments(parser):
    """Adds the benchmark's options."""
    add_data_argument(parser)
    parser.add_argument("--count", type=int, default=100, help="drafts, real train cases and test cases")
    parser.add_argument("--calls", type=int, default=600, help="for each search")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0], help="give none to draft, and not to search")
    parser.add_argument("--results", type=absolute_path, default=PUBLISHED / "drafts.json")
    add_recording_options(parser)
    add_port_option(parser)


def run(options):
    """Prints the figures and saves them. A replay raises BenchmarkError if they differ from those saved."""
    with ThreadPool(len(REAL_CASES)) as threads:
        drafted = dict(zip(REAL_CASES, threads.map(lambda task: _draft(task, options), REAL_CASES), strict=True))
    figures = {task: of_task for task, (_, of_task) in drafted.items()}
    _print_drafts(figures)
    english_drafts, _ = drafted[ENGLISH]
    searches = [_search_on_both(english_drafts, seed, options) for seed in options.seeds]
    _print_searches(searches)

    results = {"drafts": figures, "searches": searches}
    if not (options.replay and options.results.exists()):
        options.results.write_text(json.dumps(results, ensure_ascii=False) + "\n", encoding="utf-8")
    elif json.loads(options.results.read_bytes()) == results:
        print(f"The replay matches {options.results}.", file=sys.stderr)
    else:
        raise BenchmarkError(f"The replay differs from {options.results}.")


def alike_share(rows):
    """Returns the share of the rows whose text much resembles an earlier one's."""
    texts = [bare(row.get("text") or row["input"]) for row in rows]
    return fmean(
        any(fuzz.ratio(text, earlier) >= ALIKE_PERCENT for earlier in texts[:index]) for index, text in enumerate(texts)
    )


def _real_cases(file, seed, options):
    return Random(seed).sample(read_jsonl(options.data / f"{file}.jsonl"), options.count)


def _draft(task, options):
    """Returns the drafts, and their figures. The experiment's case files are empty."""
    folder = new_run_folder(options.work, f"{task}-drafts")
    frontier = FrontierModel.from_options(options, task, "generate", folder / "generator")
    models = {"frontier": {"name": "frontier", "command": frontier.command()}}
    write_experiment(task, folder, Split([], []), models=models, generator="frontier", run=PATIENT_RUN)
    arguments = "--count", options.count, "--out", "new.jsonl"
    result = run_command(folder, "cases generate", *arguments, program=promptvet_without_mlflow()).result
    print(f"{task}: the drafts are in {folder / 'new.jsonl'}", file=sys.stderr)
    drafts = read_jsonl(folder / "new.jsonl")
    copies = result["duplicates"] + result["near_copies"]
    return drafts, {
        **{name: result[name] for name in ("drafts", "coverage", "unusable", "agreed", "disagreed", "unchecked")},
        "cells": len(result["plan"]),
        "calls": result["spent"]["calls"],
        "copies_dropped": copies / (copies + len(drafts)),
        "second_model_agrees": _second_model_agreement(task, drafts, options),
        "alike": alike_share(drafts),
        "alike_in_real_cases": alike_share(_real_cases(REAL_CASES[task], 0, options)),
    }


def _second_model_agreement(task, drafts, options):
    """Returns the share of the drafts to which another model than the generator gives the same label."""
    folder = new_run_folder(options.work, f"{task}-second")
    with RecordingProxy(options, task) as proxy:
        write_experiment(
            task,
            folder,
            Split(drafts, []),
            cases={"path": "train.jsonl", "holdout": 0, "columns": settings_of(task)["cases"].get("columns", {})},
            models={"second": proxy.model(SECOND_MODEL)},
            model="second",
            params={"temperature": 0, "max_tokens": 8},
            run=PATIENT_RUN,
        )
        prompt = yaml.safe_load((folder / "prompt.yaml").read_bytes())
        prompt.append({"role": "user", "content": QUESTIONS[task]})
        (folder / "prompt.yaml").write_text(yaml.safe_dump(prompt), encoding="utf-8")
        result = run_command(folder, "eval", program=promptvet_without_mlflow()).result
    return fmean(bare(case["output"]) == bare(case["expected"]) for case in result["cases"])


def _search_on_both(drafts, seed, options):
    """Returns the results of a search on the drafts, and of one on as many real cases."""
    test = _real_cases(TEST_CASES, seed, options)
    train_sets = {"drafts": drafts, "real": _real_cases(REAL_CASES[ENGLISH], seed, options)[: len(drafts)]}
    search = SearchRun(ENGLISH, "native", seed, options.calls)
    with ThreadPool(len(train_sets)) as threads:
        rows = threads.map(lambda train: search_and_test(search, Split(train, test), options), train_sets.values())

    test_texts = {bare(case["text"]) for case in test}
    results = {"seed": seed, "first_score": rows[0]["first_score"]}
    for (name, train), row in zip(train_sets.items(), rows, strict=True):
        results[name] = {key: row[key] for key in ("score", "verdict", "calls", "examples", "scores")}
        results[name]["repeats_of_test_cases"] = sum(bare(case["text"]) in test_texts for case in train)
    return results


def _print_drafts(figures_by_task):
    header = ["Task", "Drafts", "Calls", "Plan covered", "Copies", "Alike (in real cases)", "Check agrees", "3B agrees"]
    rows = [
        [
            task,
            figures["drafts"],
            figures["calls"],
            f"{figures['coverage']:.0%} of {figures['cells']}",
            f"{figures['copies_dropped']:.0%}",
            f"{figures['alike']:.0%} ({figures['alike_in_real_cases']:.0%})",
            f"{figures['agreed']} of {figures['agreed'] + figures['disagreed']}",
            f"{figures['second_model_agrees']:.0%}",
        ]
        for task, figures in figures_by_task.items()
    ]
    print_table(header, rows)


def _print_searches(searches):
    rows = []
    for search in searches:
        first = search["first_score"]
        on_drafts = search["drafts"]["score"]
        on_real = search["real"]["score"]
        share = f"{(on_drafts - first) / (on_real - first):.0%}" if on_real > first else "–"
        rows.append([search["seed"], f"{first:.3f}", f"{on_drafts:.3f}", f"{on_real:.3f}", share])
    print_table(["Seed", "First prompt", "Optimised on drafts", "Optimised on real cases", "Share of the gain"], rows)

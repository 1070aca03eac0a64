"""Drafts 100 cases from the first prompt alone, for an English task and a Chinese one.

The English prompt is then optimised on the drafts, and on as many real cases. Both winners meet real test cases.
Every reply is recorded, so a run that was killed is soon back where it stopped.
"""

import argparse
import json
import sys
from argparse import Namespace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from random import Random
from statistics import fmean
from tempfile import mkdtemp

import yaml
from ask_by_file import Exchange
from bridge import Bridge
from common import HERE, read_jsonl
from contest import RUNNING, THIS_CHECKOUT, Run, Unfinished, perform, run_promptvet, served
from model_server import PORT, RECORDED, Recording
from rapidfuzz import fuzz
from tasks import SNIPS, settings_of, write_experiment

from promptvet.cases.identity import bare

ENGLISH, CHINESE = "snips-intents", "assistant-intents-zh"
REAL_CASES = {ENGLISH: SNIPS[0], CHINESE: "xsid-zh/test"}
# Looser than promptvet's own rule for near copies, so that it measures what that rule lets through.
ALIKE_PERCENT = 80
SECOND_MODEL = "HuggingFaceTB/SmolLM3-3B"
# Given the bare input, the second model would answer the user.
QUESTION = {ENGLISH: 'Request: "{{input}}"\nReply with the label alone.', CHINESE: "这句话：“{{input}}”\n只回答意图。"}


def arguments(words: list[str] | None) -> Namespace:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=path, help="the folder that holds the data sets")
    parser.add_argument("--count", type=int, default=100, help="drafts, real train cases and test cases")
    parser.add_argument("--calls", type=int, default=600, help="for each search")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0], help="give none to draft, and not to search")
    parser.add_argument("--replay", action="store_true", help="ask no model: a missing reply is an error")
    parser.add_argument("--port", type=int, default=PORT, help="of model_server.py")
    parser.add_argument("--work", type=path, default=HERE / "work", help="for requests and runs")
    parser.add_argument("--recorded", type=path, default=RECORDED, help="the folder of recorded replies")
    parser.add_argument("--results", type=path, default=HERE / "published" / "drafts.json")
    return parser.parse_args(words)


def real(file: str, options: Namespace, seed: int) -> list[dict]:
    return Random(seed).sample(read_jsonl(options.data / f"{file}.jsonl"), options.count)


def alike_share(rows: list[dict]) -> float:
    """The share of the texts that much resemble an earlier one."""
    texts = [bare(row.get("text") or row["input"]) for row in rows]
    return fmean(any(fuzz.ratio(text, each) >= ALIKE_PERCENT for each in texts[:n]) for n, text in enumerate(texts))


def draft(task: str, options: Namespace) -> tuple[list[dict], dict]:
    """The drafts, and their figures. The experiment's case files are empty."""
    folder = Path(mkdtemp(prefix=f"{task}-drafts-", dir=options.work / "runs"))
    places = options.work / "requests", options.recorded / "proposer", folder / "generator"
    exchange = Exchange(f"drafts-{task}", "generate", *places, options.replay)
    models = {"frontier": {"name": "frontier", "command": exchange.command()}}
    write_experiment(task, folder, ([], []), models=models, generator="frontier", **RUNNING)
    result = run_promptvet(THIS_CHECKOUT, folder, "cases generate", "--count", str(options.count), "--out", "new.jsonl")
    rows, copies = read_jsonl(folder / "new.jsonl"), result["duplicates"] + result["near_copies"]
    print(f"{task}: the drafts are in {folder / 'new.jsonl'}", file=sys.stderr, flush=True)
    return rows, {
        **{name: result[name] for name in ("drafts", "coverage", "unusable", "agreed", "disagreed", "unchecked")},
        "cells": len(result["plan"]),
        "calls": result["spent"]["calls"],
        "copies_dropped": copies / (copies + len(rows)),
        "second_model_agrees": second_opinion(task, rows, exchange, options),
        "alike": alike_share(rows),
        "alike_in_real_cases": alike_share(real(REAL_CASES[task], options, 0)),
    }


def second_opinion(task: str, rows: list[dict], exchange: Exchange, options: Namespace) -> float:
    """The share of the drafts to which another model than the generator gives the same label."""
    folder = Path(mkdtemp(prefix=f"{task}-second-", dir=options.work / "runs"))
    bridge, params = Bridge(exchange, Recording(options.recorded), options.port), {"temperature": 0, "max_tokens": 8}
    with bridge.serving() as url:
        settings = {"models": {"second": served(SECOND_MODEL, url)}, "model": "second", "params": params, **RUNNING}
        cases = {"path": "train.jsonl", "holdout": 0, "columns": settings_of(task)["cases"].get("columns", {})}
        write_experiment(task, folder, (rows, []), cases=cases, **settings)
        prompt = [*yaml.safe_load((folder / "prompt.yaml").read_bytes()), {"role": "user", "content": QUESTION[task]}]
        (folder / "prompt.yaml").write_text(yaml.safe_dump(prompt), encoding="utf-8")
        answered = run_promptvet(THIS_CHECKOUT, folder, "eval")["cases"]
    return fmean(bare(case["output"]) == bare(case["expected"]) for case in answered)


def search(drafts: list[dict], seed: int, options: Namespace) -> dict:
    test = real(SNIPS[1], options, seed)
    sides = {"drafts": drafts, "real": real(SNIPS[0], options, seed)[: len(drafts)]}
    run, tested = Run(ENGLISH, "native", seed, options.calls), {bare(row["text"]) for row in test}
    with ThreadPool(len(sides)) as threads:
        finished = threads.map(lambda train: perform(run, options, (train, test)), sides.values())
    rows = dict(zip(sides, finished, strict=True))
    return {"seed": seed, "first_score": rows["real"]["first_score"]} | {
        name: {key: row[key] for key in ("score", "verdict", "calls", "examples", "scores")}
        | {"repeats_of_test_cases": sum(bare(each["text"]) in tested for each in sides[name])}
        for name, row in rows.items()
    }


def print_drafts(figures: dict[str, dict]) -> None:
    print(
        "| Task | Drafts | Calls | Plan covered | Copies dropped | Alike (in real cases) | Check agrees | 3B agrees |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for task, each in figures.items():
        print(
            f"| {task} | {each['drafts']} | {each['calls']} | {each['coverage']:.0%} of {each['cells']} "
            f"| {each['copies_dropped']:.0%} | {each['alike']:.0%} ({each['alike_in_real_cases']:.0%}) "
            f"| {each['agreed']} of {each['agreed'] + each['disagreed']} | {each['second_model_agrees']:.0%} |",
            flush=True,
        )


def print_searches(searches: list[dict]) -> None:
    print("\n| Seed | First prompt | Optimised on drafts | Optimised on real cases | Share of the gain |")
    print("|---|---|---|---|---|")
    for each in searches:
        first, on_drafts, on_real = each["first_score"], each["drafts"]["score"], each["real"]["score"]
        share = f"{(on_drafts - first) / (on_real - first):.0%}" if on_real > first else "–"
        print(f"| {each['seed']} | {first:.3f} | {on_drafts:.3f} | {on_real:.3f} | {share} |")


def main(words: list[str] | None = None) -> int:
    options = arguments(words)
    (options.work / "runs").mkdir(parents=True, exist_ok=True)
    try:
        with ThreadPool(len(REAL_CASES)) as threads:
            drafted = dict(zip(REAL_CASES, threads.map(lambda task: draft(task, options), REAL_CASES), strict=True))
        print_drafts(figures := {task: each for task, (_, each) in drafted.items()})
        print_searches(searches := [search(drafted[ENGLISH][0], seed, options) for seed in options.seeds])
    except Unfinished as error:
        print(error, file=sys.stderr)
        return 1
    results = {"drafts": figures, "searches": searches}
    if options.replay and options.results.exists():
        is_same = json.loads(options.results.read_bytes()) == results
        print(f"The replay {'matches' if is_same else 'differs from'} {options.results}.", file=sys.stderr)
        return 0 if is_same else 1
    options.results.write_text(json.dumps(results, ensure_ascii=False) + "\n", encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())

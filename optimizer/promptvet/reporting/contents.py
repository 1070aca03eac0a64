"""What a report shows, in no language and no format."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from promptvet.journal.records import Run
from promptvet.prompts.content import diff, readable
from promptvet.results import CaseResult, EvalResult, OptimizeResult, Summary, changed_settings
from promptvet.results.attempts import worst_by_id
from promptvet.results.vetting import Challenger, VetResult

MOST_CASES = 500
KINDS = ("broken", "fixed", "failing")


@dataclass(frozen=True)
class Line:
    """A row of a table. A `name` that `is_word` is the report's own, and is translated."""

    name: str
    values: list[float | int | None]
    is_word: bool = False


@dataclass(frozen=True)
class Shown:
    kind: str
    split: str
    before: CaseResult | None
    after: CaseResult


def contents(run: Run) -> dict[str, Any]:
    assert run.result
    own = _of_eval(run.result) if isinstance(run.result, EvalResult) else _of_search(run, run.result)
    summaries = list(own["columns"].values())
    cases = sorted(own["cases"], key=lambda each: (KINDS.index(each.kind), each.split != "holdout"))
    return own | {
        "run": run,
        "cells": _cells,
        "result": run.result,
        "date": time.strftime("%Y-%m-%d", time.localtime(run.started)),
        "figures": list(_figures(summaries, run.objective)),
        "vetoes": [Line(name, [each.vetoes.get(name) for each in summaries]) for name in summaries[0].vetoes],
        "slices": _slices(summaries),
        "cases": cases[:MOST_CASES],
        "omitted": max(0, len(cases) - MOST_CASES),
        "counts": {kind: sum(each.kind == kind for each in cases) for kind in KINDS},
    }


def _of_eval(result: EvalResult) -> dict[str, Any]:
    failing = [each for each in worst_by_id(result.cases).values() if not each.passed]
    return {
        "verdict": result.outcome,
        "columns": {(result.split, None): result.summary},
        "cases": [Shown("failing", result.split, None, each) for each in failing],
        "gain": None,
        "challengers": [],
        "tested": result.summary.cases,
        "breaches": [],
        "settings": [],
        "diff": [],
        "prompt": readable(result.prompts).strip(),
    }


def _of_search(run: Run, result: OptimizeResult) -> dict[str, Any]:
    assert run.findings
    baseline, winner, findings = result.baseline, result.winner or result.baseline, run.findings
    columns: dict[tuple[str, str | None], Summary] = {("train", None): baseline.train}
    if baseline.holdout and winner.holdout:
        columns = {("train", "before"): baseline.train, ("train", "after"): winner.train}
        columns |= {("holdout", "before"): baseline.holdout, ("holdout", "after"): winner.holdout}
    return {
        "verdict": _headline(result),
        "gain_text": "change_text" if result.claim == "no_worse" else "gain_text",
        "challengers": result.challengers if isinstance(result, VetResult) else [],
        "columns": columns,
        "cases": [*_flips("holdout", findings.holdout), *_flips("train", findings.train)],
        "gain": result.gain,
        "train_gain": findings.train_gain,
        "tested": (winner.holdout or winner.train).cases,
        "breaches": findings.decision.breaches,
        "settings": changed_settings(baseline, winner),
        "diff": diff(baseline.prompts, winner.prompts).splitlines()[2:],
        "prompt": readable(winner.prompts).strip(),
    }


def _headline(result: OptimizeResult) -> str:
    """The key of the words for this verdict on this claim."""
    if result.verdict == "confirmed" and result.claim != "better":
        return result.claim
    if result.verdict == "inconclusive" and not result.winner:
        return "tried"
    return "unsettled" if result.verdict == "inconclusive" and result.claim == "no_worse" else result.verdict


def _cells(row: Challenger) -> list[str]:
    figures = [
        (row.train.objective, ".3f"),
        (row.gain.mean if row.gain else None, "+.3f"),
        (sum(row.train.vetoes.values()), "d"),
        (row.usd_per_1000, ",.4g"),
        (row.latency_ms, ",.0f"),
    ]
    return ["–" if value is None else format(value, form) for value, form in figures]


def _flips(split: str, sides: dict[str, list[CaseResult]]) -> Iterator[Shown]:
    before = worst_by_id(sides.get("baseline", []))
    for name, new in worst_by_id(sides.get("winner", sides.get("baseline", []))).items():
        old = before[name]
        if not new.passed or old.passed is False:
            kind = "fixed" if new.passed else "broken" if old.passed else "failing"
            yield Shown(kind, split, old if "winner" in sides else None, new)


def _figures(summaries: Sequence[Summary], objective: str) -> Iterator[Line]:
    if objective not in ("score", "pass_rate"):
        yield Line(objective, [each.objective for each in summaries])
    for name in ("score", "pass_rate"):
        yield Line(name, [getattr(each, name) for each in summaries], is_word=True)
    yield from (Line(name, [each.metrics.get(name) for each in summaries]) for name in summaries[0].metrics)
    for name in ("cases", "errors") if any(each.errors for each in summaries) else ("cases",):
        yield Line(name, [getattr(each, name) for each in summaries], is_word=True)


def _slices(summaries: Sequence[Summary]) -> list[Line]:
    values = sorted({(field, value) for each in summaries for field in each.slices for value in each.slices[field]})
    return [
        Line(
            f"{field} = {value}", [one.score if (one := each.slices[field].get(value)) else None for each in summaries]
        )
        for field, value in values
    ]

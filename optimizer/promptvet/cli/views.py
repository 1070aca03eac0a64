"""Each result as a person reads it."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from promptvet.cli import calibration_view, case_views, history_views, search_view, vet_view
from promptvet.cli.language import tell
from promptvet.cli.wording import PRICE_SOURCES, Lines, changes, dollars, figure, gain_line, plain, shares, spending
from promptvet.errors import some
from promptvet.prompts.content import diff
from promptvet.results import (
    Cause,
    EvalResult,
    ExportResult,
    ModelPrice,
    OptimizeResult,
    Record,
    Summary,
    Validation,
    changed_settings,
)
from promptvet.results.calibration import Calibration, Sheet
from promptvet.results.cases import Added, Imported
from promptvet.results.history import Comparison, History
from promptvet.results.next_step import next_step
from promptvet.results.reasons import words
from promptvet.results.vetting import VetResult
from promptvet_metrics.values import one_line, quote

FAILURES_SHOWN = 5
SLICES_SHOWN = 12
COLOURS = {"confirmed": "green", "vetoed": "red", "regressed": "red"}


def display(result: Record, file: Path | None) -> None:
    console = Console(highlight=False)
    name = shlex.quote(str(file)) if file else None
    match result:
        case Validation():
            lines = _validation(result, name)
        case EvalResult():
            lines = _evaluation(result, name)
        case OptimizeResult():
            lines = _optimization(result)
        case ExportResult():
            lines = _export(result)
        case Calibration():
            lines = calibration_view.calibration(result)
        case Added():
            lines = case_views.added(result, name)
        case Imported():
            lines = case_views.imported(result)
        case History():
            lines = history_views.history(result)
        case Comparison():
            lines = history_views.comparison(result)
        case Sheet():
            lines = calibration_view.sheet(result, name)
    for line in lines:
        console.print(plain(line) if isinstance(line, str) else line, soft_wrap=not isinstance(line, Table))


def _validation(result: Validation, file: str | None) -> Lines:
    if result.ready_for:
        yield plain(f"{result.name} is valid{' for `eval` only' * (result.ready_for == 'eval')}.", "bold green")
    else:
        yield plain(f"{result.name} is not ready to optimise.", "bold red")
    yield f"Cases:   {result.cases}: {result.train} train and {result.holdout} held out (commit {result.lock})"
    yield f"Metrics: {', '.join(name + ' (veto)' * (name in result.vetoes) for name in result.metrics)}"
    if result.ready_for != "eval":
        yield from _search_outlook(result)
    yield from _prices(result.prices)
    for index, each in enumerate(result.pings):
        who = f"{each.model} answered as the {each.role}" if each.model else "the agent answered"
        yield f"{'' if index else 'Ping:':9}{who}, in {each.latency_ms / 1000:.1f} s"
    yield from (plain(f"Warning: {each}", "yellow") for each in result.warnings)
    step = f"promptvet {result.ready_for}" if result.ready_for else "correct what stops it, then promptvet validate"
    if result.ready_for == "optimize":
        yield f"To see where it fails first: promptvet eval {file}"
    yield f"Next:    {step} {file}"


def _prices(prices: Sequence[ModelPrice]) -> Lines:
    for index, each in enumerate(prices):
        price = "unknown; give it a `price` under `models`"
        if each.source:
            price = f"${each.input:g} in and ${each.output:g} out, per million tokens ({PRICE_SOURCES[each.source]})"
        yield f"{'' if index else 'Prices:':9}{each.model}: {price}"


def _search_outlook(result: Validation) -> Lines:
    likely, most = ("" if usd is None else f" and {dollars(usd)}" for usd in (result.expected_usd, result.max_usd))
    lengths = "your earlier replies" if result.expected_from == "journal" else "typical replies"
    basis = f", going by {lengths}" if likely else ""
    yield f"Cost:    expect `optimize` to take about {result.expected_calls:,} calls{likely}{basis}"
    if result.expected_usd and result.expected_calls and result.expected_calls < result.max_calls:
        whole = min(result.expected_usd * result.max_calls / result.expected_calls, result.max_usd or math.inf)
        yield f"         if it keeps gaining and uses all its calls, about {dollars(whole)}"
    yield f"         it needs at least {result.min_calls:,} calls, and makes at most {result.max_calls:,}{most}"
    if result.smallest_gain is not None:
        yield f"Proof:   the smallest gain it can confirm is {result.smallest_gain:.3f} (alpha {result.alpha:.3g})"
    if result.veto_rate_bound is not None:
        yield f"         a veto that holds on every held-out case has a true rate below {result.veto_rate_bound:.1%}"


def _evaluation(result: EvalResult, file: str | None) -> Lines:
    summary = result.summary
    word, colour = result.outcome.capitalize(), "green" if result.passed else "red"
    headline = f" The score is {figure(summary.score)} on {summary.cases} cases ({result.split})."
    yield Text.assemble(("\n" + word + ".", f"bold {colour}"), headline)
    yield from result.reasons
    yield from (plain(f"Warning: {each}", "yellow") for each in result.warnings)
    if result.passed and summary.pass_rate != 1:
        yield plain(
            "Failing cases fail `eval` only through a veto, a limit in `gate`, or a drop from `--baseline`.", "dim"
        )
    yield _table({result.split: summary})
    yield from _confusion(summary)
    yield from _flaky(summary)
    if result.newly_failing and result.passed:
        yield f"Newly failing, within noise: {some(result.newly_failing)}."
    yield from _diagnosis(result.diagnosis)
    diagnosed = {each for cause in result.diagnosis for each in cause.cases}
    failures = [case for case in result.cases if not case.passed and case.id not in diagnosed]
    for case in failures[:FAILURES_SHOWN]:
        yield from _failure(case.id, case.input, case.why)
    if len(failures) > FAILURES_SHOWN:
        yield f"… and {len(failures) - FAILURES_SHOWN} more: promptvet show {result.run} --json"
    yield f"\nRun {result.run}: {spending(result.spent)}"
    yield from shares(result.spent)
    yield tell("next.line", step=next_step(result, file or "FILE"))


def _diagnosis(causes: Sequence[Cause]) -> Lines:
    for cause in causes[:FAILURES_SHOWN]:
        where = words("report")["where"][cause.where]
        failed = ", ".join(f"`{each}`" for each in cause.metrics) or "the threshold"
        yield plain(f"{len(cause.cases)} fail {failed}. {where}.", "bold")
        for each in cause.examples:
            yield from _failure(each.id, each.input, each.reason)
    shown = sum(len(each.examples) for each in causes[:FAILURES_SHOWN])
    if more := sum(len(each.cases) for each in causes) - shown:
        yield f"… and {more} more failures. To read them all: promptvet report --out report.html"


def _failure(case_id: str, said: object, why: str) -> Lines:
    yield f"✗ {case_id} {one_line(quote(said, 70))}"
    yield plain(f"    {one_line(why)}", "dim")


def _optimization(result: OptimizeResult) -> Lines:
    baseline, winner = result.baseline, result.winner
    style = f"bold {COLOURS.get(result.verdict, 'yellow')}"
    yield Text.assemble((f"\n{result.verdict.capitalize()}. ", style), plain(result.reasons[0]))
    if gain := result.gain:
        yield gain_line(gain, result.claim == "no_worse")
    yield from result.reasons[1:]
    yield from (plain(f"Warning: {each}", "yellow") for each in result.warnings if each not in result.reasons)
    if isinstance(result, VetResult):
        yield from vet_view.challengers(result.challengers)
    if winner and winner.holdout and baseline.holdout:
        yield _table(
            {
                "train\nbefore": baseline.train,
                "train\nafter": winner.train,
                "held out\nbefore": baseline.holdout,
                "held out\nafter": winner.holdout,
            }
        )
        yield from _confusion(winner.holdout)
        yield from _flaky(winner.holdout)
        yield from changes(changed_settings(baseline, winner), diff(baseline.prompts, winner.prompts))
        yield from search_view.learned(result.learned)
        yield from search_view.pieces(result.pieces)
    else:
        yield _table({"baseline\non train" if isinstance(result, VetResult) else "train": baseline.train})
    yield from search_view.suspects(result.suspects)
    yield from search_view.front(result.front)
    yield f"\nRun {result.run}: {result.trials} trials, {spending(result.spent)}"
    yield from shares(result.spent)
    if result.winner_trial is not None:
        yield f"The winner is trial {result.winner_trial}."
    yield plain(tell("next.line", step=next_step(result)), "bold")
    yield "To read the cases, or hand over: promptvet report --out report.html. Every trial is in MLflow: promptvet ui"


def _rows(summary: Summary) -> Iterator[tuple[str, str]]:
    if summary.objective not in (summary.score, summary.pass_rate):
        yield "objective", figure(summary.objective)
    yield "score", figure(summary.score)
    yield "pass rate", figure(summary.pass_rate)
    for k in list(summary.pass_hat_k)[1:]:
        yield f"pass@{k} / pass^{k}", f"{figure(summary.pass_at_k[k])} / {figure(summary.pass_hat_k[k])}"
    yield from ((f"  {name}", figure(mean)) for name, mean in summary.metrics.items())
    yield from ((f"veto {name}: violations", str(count)) for name, count in summary.vetoes.items())
    yield from ((f"judges differ on {name}", str(count)) for name, count in summary.disagreements.items())
    for field, values in summary.slices.items():
        if len(values) <= SLICES_SHOWN:
            yield from ((f"{field} = {value}", figure(each.score)) for value, each in values.items())
    yield "cases", f"{summary.cases}" + f" ({summary.errors} errors)" * bool(summary.errors)


def _table(summaries: Mapping[str, Summary]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD)
    columns = [dict(_rows(summary)) for summary in summaries.values()]
    if any("objective" in column for column in columns):
        columns = [{"objective": figure(s.objective)} | c for s, c in zip(summaries.values(), columns, strict=True)]
    for heading in summaries:
        table.add_column(heading, justify="right")
    for name in {name: None for column in columns for name in column}:
        table.add_row(plain(name), *(column.get(name, "–") for column in columns))
    return table


def _flaky(summary: Summary) -> Lines:
    if flaky := summary.flaky:
        yield f"{len(flaky)} cases flip between attempts: {some(flaky)}"


def _confusion(summary: Summary) -> Lines:
    if summary.confusion and len(summary.confusion) <= SLICES_SHOWN:
        given = list(dict.fromkeys([*summary.confusion, *(each for row in summary.confusion.values() for each in row)]))
        table = Table("expected ↓  given →", box=box.SIMPLE_HEAD)
        for label in given:
            table.add_column(plain(label), justify="right")
        for label, row in summary.confusion.items():
            table.add_row(plain(label), *(str(row.get(each, 0)) for each in given))
        yield table


def _export(result: ExportResult) -> Lines:
    folder = Path(result.to)
    for name in result.changed:
        yield plain(f"{folder / name}: no longer matches promptvet.json. Restore it, or export again.", "red")
    if result.branch and result.commit:
        yield f"Branch {result.branch} ({result.commit[:8]}) has the winner of run {result.run} ({result.verdict})."
        yield f"Next: git merge {shlex.quote(result.branch)}, or push it for review"
    elif not result.changed:
        yield f"{folder} holds the winner of run {result.run} ({result.verdict}): {', '.join(result.files)}"
    if keys := " and ".join(f"`{each}`" for each in result.experiment_keys):
        if result.experiment_updated:
            yield f"{result.experiment} has the winner's {keys} too."
        else:
            advice = "so `eval` would test the old version. Export with --update-experiment to change that too"
            yield plain(f"{result.experiment} does not have the winner's {keys}, {advice}.", "yellow")

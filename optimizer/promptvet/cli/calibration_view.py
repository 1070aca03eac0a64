"""A calibration as a person reads it."""

import shlex
from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from promptvet.cli.language import retold, tell
from promptvet.cli.wording import Lines, counted, figure, headword, plain, spending, warnings
from promptvet.results.calibration import Calibration, JudgeResult, Sheet
from promptvet_metrics.values import one_line, quote

DIFFERENCES_SHOWN = 10


def calibration(result: Calibration) -> Lines:
    if result.passed:
        yield Text.assemble(headword("passed", "green"), tell("terminal.judges_agree"))
    else:
        word = headword("errors" if any(each.errors for each in result.metrics) else "failed", "red")
        word.rstrip()
        yield word
    yield from map(retold, result.reasons)
    yield from warnings(result.warnings)
    for each in result.metrics:
        table = Table(box=box.SIMPLE_HEAD)
        table.add_column(
            plain(tell("terminal.judged_by", metric=each.metric, kind=each.kind, judges=", ".join(each.judges)))
        )
        table.add_column(justify="right")
        for name, value in _figures(each):
            table.add_row(tell(name), value)
        yield table
        yield from _differences(each)
    skipped = tell("terminal.skipped_rows", count=result.skipped) * bool(result.skipped)
    yield f"\n{skipped}{tell('terminal.calibration_spent', spent=spending(result.spent))}"


def _figures(result: JudgeResult) -> Iterator[tuple[str, str]]:
    yield "heading.rows", counted(result.rows, result.errors)
    yield "calibration.measure_agreement", figure(result.agreement)
    yield "heading.kappa", figure(result.kappa)
    yield "calibration.measure_correlation", figure(result.correlation)
    if orders := result.orders:
        yield "heading.right_in_orders", f"{orders.right_as_given}, {orders.right_swapped}, {orders.right_in_both}"
        yield "heading.consistent", str(orders.consistent)
    for name, bias in result.biases.items():
        shift = tell("terminal.shift", shift=bias.shift, rows=bias.rows) if bias else tell("terminal.not_measured")
        yield f"heading.bias_{name}", shift


def _differences(result: JudgeResult) -> Lines:
    for each in result.differences[:DIFFERENCES_SHOWN]:
        if result.kind == "pairs":
            views = tell("terminal.pair_differs", output=2 - int(each.label), score=figure(each.score))
        else:
            views = tell("terminal.label_differs", label=each.label, score=figure(each.score))
        yield f"✗ {retold(each.place, 'phrase.place')} {one_line(quote(each.input, 50))}: {views}"
        among = "error" if each.score is None else "calibration.order" if result.kind == "pairs" else "judged"
        yield plain(f"    {one_line(retold(each.reason, among))[:300]}", "dim")
    if (hidden := len(result.differences) - DIFFERENCES_SHOWN) > 0:
        yield tell("terminal.more_differences", count=hidden)


def sheet(result: Sheet, file: str) -> Lines:
    yield tell("terminal.wrote_sheet", rows=result.rows, file=result.out, spent=spending(result.spent))
    yield tell("terminal.fill_in")
    yield plain(tell("terminal.next", command=f"promptvet calibrate {file} --labels {shlex.quote(result.out)}"), "bold")

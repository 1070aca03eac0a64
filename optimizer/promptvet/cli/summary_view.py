"""Scores as tables: one column for each set of cases."""

from collections.abc import Iterator, Mapping

from rich import box
from rich.table import Table

from promptvet.cli.language import retold, tell
from promptvet.cli.wording import Lines, counted, figure, plain
from promptvet.errors import some
from promptvet.results import Summary

SLICES_SHOWN = 12


def scores(summaries: Mapping[str, Summary]) -> Table:
    table, objective = Table("", box=box.SIMPLE_HEAD), tell("heading.objective")
    columns = [dict(_rows(summary)) for summary in summaries.values()]
    if any(each.objective not in (each.score, each.pass_rate) for each in summaries.values()):
        columns = [{objective: figure(s.objective)} | c for s, c in zip(summaries.values(), columns, strict=True)]
    for heading in summaries:
        table.add_column(heading, justify="right")
    for name in {name: None for column in columns for name in column}:
        table.add_row(plain(name), *(column.get(name, "–") for column in columns))
    return table


def _rows(summary: Summary) -> Iterator[tuple[str, str]]:
    yield tell("heading.score"), figure(summary.score)
    yield tell("heading.pass_rate"), figure(summary.pass_rate)
    for k in list(summary.pass_hat_k)[1:]:
        yield f"pass@{k} / pass^{k}", f"{figure(summary.pass_at_k[k])} / {figure(summary.pass_hat_k[k])}"
    yield from ((f"  {name}", figure(mean)) for name, mean in summary.metrics.items())
    yield from ((tell("heading.violations_of", name=name), str(n)) for name, n in summary.vetoes.items())
    yield from ((tell("heading.judges_differ", name=name), str(n)) for name, n in summary.disagreements.items())
    for field, values in summary.slices.items():
        if len(values) <= SLICES_SHOWN:
            yield from ((f"{field} = {value}", figure(each.score)) for value, each in values.items())
    yield tell("heading.cases"), counted(summary.cases, summary.errors)


def confusion(summary: Summary) -> Lines:
    if summary.confusion and len(summary.confusion) <= SLICES_SHOWN:
        given = list(dict.fromkeys([*summary.confusion, *(each for row in summary.confusion.values() for each in row)]))
        table = Table(tell("heading.confusion"), box=box.SIMPLE_HEAD)
        for label in given:
            table.add_column(plain(retold(label, "phrase.no_label")), justify="right")
        for label, row in summary.confusion.items():
            table.add_row(plain(label), *(str(row.get(each, 0)) for each in given))
        yield table


def flaky(summary: Summary) -> Lines:
    if summary.flaky:
        yield tell("terminal.flaky", count=len(summary.flaky), cases=some(summary.flaky))

"""What the search learnt beside its winner: its findings, what each piece is worth, and the front."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from promptvet.cli.wording import Lines, dollars, figure, plain
from promptvet.errors import some
from promptvet.results import FrontPoint, Worth
from promptvet.results.search import Lesson, Suspect
from promptvet_metrics.values import one_line, quote

MOST_IDS = 6


def learned(lessons: Sequence[Lesson]) -> Lines:
    if lessons:
        yield plain("\nHow the winner came about, on train:", "bold")
    for each in lessons:
        yield plain(f"Trial {each.trial}, {each.proposer}: {each.findings or each.change}")
        for verb, ids in (("Fixed", each.fixed), ("Broke", each.broke)):
            if ids:
                yield plain(f"  {verb} {len(ids)}: {some(ids, MOST_IDS)}", "dim")


def suspects(found: Sequence[Suspect]) -> Lines:
    if found:
        yield plain("\nThe proposer doubts the expected answers of these train cases. Check them:", "bold")
    for each in found:
        yield plain(f"  {each.id}: {quote(each.input, 60)} expects {quote(each.expected, 40)}. {one_line(each.why)}")


def pieces(worths: Sequence[Worth]) -> Lines:
    weighed = [each for each in worths if each.gain is not None]
    if weighed:
        table = _table("worth on train", "cases")
        table.add_column("of")
        for each in sorted(weighed, key=lambda each: -(each.gain or 0)):
            guards = f"; prevents {each.violations} veto violations" * (each.violations > 0)
            what = f"{each.kind} {one_line(quote(each.text, 60))}{guards}"
            table.add_row(f"{each.gain:+.3f}", str(each.cases), plain(what))
        yield table
    if left := len(worths) - len(weighed):
        yield plain(
            f"The budget left too few calls to weigh {left} of the added rules and examples, so some may be needless.",
            "dim",
        )


def front(points: Sequence[FrontPoint]) -> Lines:
    if len(points) < 2:
        return
    priced = points[0].usd is not None
    yield "\nNo other trial is as good, cheap and fast as these, on train:"
    table = _table("trial", "model", "score", "cases", "USD per 1,000" if priced else "tokens", "latency")
    for each in points:
        cost = f"{each.tokens:,.0f}" if each.usd is None else dollars(1000 * each.usd)
        latency = "–" if each.latency_ms is None else f"{each.latency_ms:,.0f} ms"
        table.add_row(str(each.trial), plain(each.model or "–"), figure(each.objective), str(each.cases), cost, latency)
    yield table


def _table(*headings: str) -> Table:
    return Table(*(Column(each, justify="right") for each in headings), box=box.SIMPLE_HEAD)

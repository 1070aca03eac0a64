"""What the search learnt beside its winner: its findings, what each piece is worth, and the front."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from promptvet.cli.language import chosen, tell
from promptvet.cli.wording import Lines, dollars, figure, milliseconds, plain
from promptvet.errors import some
from promptvet.results import FrontPoint, Worth
from promptvet.results.retelling import proposer_name, trial_change
from promptvet.results.search import Lesson, Suspect
from promptvet_metrics.values import one_line, quote

MOST_IDS = 6


def learned(lessons: Sequence[Lesson]) -> Lines:
    if lessons:
        yield plain("\n" + tell("terminal.learned"), "bold")
    for each in lessons:
        proposer, what = proposer_name(each.proposer, chosen()), each.findings or trial_change(each.change, chosen())
        yield plain(tell("terminal.lesson", trial=each.trial, proposer=proposer, what=what))
        for kind, ids in (("terminal.fixed", each.fixed), ("terminal.broke", each.broke)):
            if ids:
                yield plain("  " + tell(kind, count=len(ids), cases=some(ids, MOST_IDS)), "dim")


def suspects(found: Sequence[Suspect]) -> Lines:
    if found:
        yield plain("\n" + tell("terminal.suspects"), "bold")
    for each in found:
        asked, expected = quote(each.input, 60), quote(each.expected, 40)
        yield "  " + tell("terminal.suspect", case=each.id, input=asked, expected=expected, why=one_line(each.why))


def pieces(worths: Sequence[Worth]) -> Lines:
    weighed = [each for each in worths if each.gain is not None]
    if weighed:
        table = _table("worth", "cases")
        table.add_column(tell("heading.piece"))
        for each in sorted(weighed, key=lambda each: -(each.gain or 0)):
            piece = tell(f"terminal.piece_{each.kind}", text=one_line(quote(each.text, 60)))
            if each.violations > 0:
                piece = tell("terminal.prevents", piece=piece, violations=each.violations)
            table.add_row(f"{each.gain:+.3f}", str(each.cases), plain(piece))
        yield table
    if left := len(worths) - len(weighed):
        yield plain(tell("terminal.not_weighed", count=left), "dim")


def front(points: Sequence[FrontPoint]) -> Lines:
    if len(points) < 2:
        return
    yield "\n" + tell("terminal.front")
    table = _table("trial", "model", "score", "cases", "tokens" if points[0].usd is None else "usd", "latency")
    for each in points:
        cost = f"{each.tokens:,.0f}" if each.usd is None else dollars(1000 * each.usd)
        latency = milliseconds(each.latency_ms)
        table.add_row(str(each.trial), plain(each.model or "–"), figure(each.objective), str(each.cases), cost, latency)
    yield table


def _table(*headings: str) -> Table:
    return Table(*(Column(tell(f"heading.{each}"), justify="right") for each in headings), box=box.SIMPLE_HEAD)

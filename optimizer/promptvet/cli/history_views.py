"""What `runs` and `compare` print."""

from collections import defaultdict

from rich import box
from rich.table import Table
from rich.text import Text

from promptvet.cli.language import retold, tell
from promptvet.cli.wording import Lines, changes, figure, gain_line, plain, warnings
from promptvet.results.history import Comparison, History, Version
from promptvet_metrics.values import one_line, quote

FLIPS_SHOWN = 10
METRICS_SHOWN = 6


def history(result: History) -> Lines:
    by_experiment = defaultdict(list)
    for each in result.runs:
        by_experiment[each.experiment].append(each)
    for name, versions in by_experiment.items():
        metrics = list({k: None for each in versions if each.summary for k in each.summary.metrics})[:METRICS_SHOWN]
        table = Table(box=box.SIMPLE_HEAD, title=plain(name, "bold"), title_justify="left", collapse_padding=True)
        for heading in (tell("heading.run"), tell("heading.cases"), tell("heading.score"), *metrics):
            table.add_column(plain(heading), overflow="fold", no_wrap=not table.columns)
        for each in versions:
            outcome = retold(each.outcome, "outcome")
            table.add_row(f"{each.run}\n{each.version or ''} {outcome}", *_cells(each, metrics))
        yield table
        for each in [each for each in versions if each.regressed]:
            yield plain(tell("terminal.regressed", run=each.run, what=", ".join(map(_measure, each.regressed))), "red")
    yield plain(tell("terminal.marks"), "dim")


def _measure(name: str) -> str:
    """The score, the objective or a metric. A slice's name is the user's own."""
    return name if " = " in name else retold(name, "heading.score", "heading.objective", "terminal.metric")


def _cells(version: Version, metrics: list[str]) -> list[Text]:
    if not (summary := version.summary):
        return []
    cells = [plain(f"{summary.cases}\n{retold(str(version.split), 'phrase.split')}")]
    for name, value in {"score": summary.score, **{f"metric {k}": summary.metrics.get(k) for k in metrics}}.items():
        mark, style = (
            (" ▼", "red") if name in version.regressed else (" ↓", "yellow") if name in version.lower else ("", "")
        )
        cells.append(plain(figure(value) + mark, style))
    return cells


def comparison(result: Comparison) -> Lines:
    yield plain(tell("terminal.compared", before=result.before.run, after=result.after.run, cases=result.cases), "bold")
    yield gain_line(result.gain)
    yield from warnings(result.warnings)
    table = Table("", tell("heading.before"), tell("heading.after"), box=box.SIMPLE_HEAD)
    for name, move in result.changes.items():
        after = plain(f"{figure(move.after)} ▼", "red") if move.regressed else figure(move.after)
        table.add_row(plain(_measure(name)), figure(move.before), after)
    yield table
    for kind, flips, style in (("broken", result.broken, "red"), ("fixed", result.fixed, "green")):
        yield plain(tell(f"terminal.flips_{kind}", count=len(flips)), f"bold {style}")
        for each in flips[:FLIPS_SHOWN]:
            yield one_line(f"{each.id} {quote(each.input, 50)}: {quote(each.before, 30)} → {quote(each.after, 30)}")
        yield from [tell("terminal.all_in_json")] * (len(flips) > FLIPS_SHOWN)
    yield from changes(result.settings, result.diff)

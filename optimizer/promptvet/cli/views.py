"""What the other commands print, and which view fits a result."""

import math
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich import box
from rich.cells import set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from promptvet.cli import run_views
from promptvet.cli.language import named, retold, tell
from promptvet.cli.terminal import (
    Lines,
    changes,
    counted,
    dollars,
    figure,
    gain_line,
    headword,
    plain,
    spending,
    warnings,
)
from promptvet.commands.cases_add import Added
from promptvet.commands.cases_generate import Generated, PlannedCell
from promptvet.commands.cases_import import Imported
from promptvet.commands.history import Cleaned, Comparison, History, Version
from promptvet.errors import some
from promptvet.evaluation.calibration.assessment import Calibration, JudgeResult, Sheet
from promptvet.records import Record
from promptvet.results import EvalResult, ExportResult, ModelPrice, OptimizeResult, Ping, Validation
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
        yield f"✗ {retold(each.place)} {one_line(quote(each.input, 50))}: {views}"
        yield plain(f"    {one_line(retold(each.reason))[:300]}", "dim")
    if (hidden := len(result.differences) - DIFFERENCES_SHOWN) > 0:
        yield tell("terminal.more_differences", count=hidden)


def sheet(result: Sheet, file: str) -> Lines:
    yield tell("terminal.wrote_sheet", rows=result.rows, file=result.out, spent=spending(result.spent))
    yield tell("terminal.fill_in")
    yield plain(tell("terminal.next", command=f"promptvet calibrate {file} --labels {shlex.quote(result.out)}"), "bold")


def added(result: Added, file: str) -> Lines:
    if train := [each for each in result.added if each not in result.held_out]:
        yield plain(tell("adding.train", file=result.file, cases=some(train)), "green")
    if result.held_out:
        yield plain(tell("adding.held_out", count=len(result.held_out)), "green")
    if result.drafts:
        yield tell("adding.drafts", count=len(result.drafts))
    if result.moved:
        yield plain(tell("adding.moved", cases=some(result.moved)), "green")
    if result.already:
        yield tell("adding.already", count=len(result.already))
    if result.skipped:
        yield tell("adding.skipped", count=result.skipped)
    # An `eval` would use the drafts, and they could then never be held out.
    command = f"promptvet {'review' if result.drafts else 'eval'} {file}"
    changed = result.added or result.moved or result.already
    yield tell("adding.next", command=command) if changed else tell("adding.nothing")


def imported(result: Imported) -> Lines:
    for each in result.left_out:
        kind = "importing.skipped" if each.whole_row else "importing.left_out"
        yield plain(tell(kind, place=each.place, what=each.what), "yellow")
    yield plain(tell("importing.wrote", cases=result.cases, file=result.out, rows=result.rows), "bold green")
    if result.duplicates:
        yield tell("importing.duplicates", count=result.duplicates)
    if result.masked:
        yield tell("importing.masked", **result.masked)


def exported(result: ExportResult) -> Lines:
    folder, winner = Path(result.to), {"run": result.run, "verdict": result.verdict}
    for name in result.changed:
        yield plain(tell("terminal.export_changed", file=str(folder / name)), "red")
    if result.branch and result.commit:
        yield tell("terminal.export_branch", branch=result.branch, commit=result.commit[:8], **winner)
        yield tell("terminal.export_merge", branch=shlex.quote(result.branch))
    elif not result.changed:
        yield tell("terminal.export_folder", folder=str(folder), files=", ".join(result.files), **winner)
    if keys := tell("terminal.and").join(f"`{each}`" for each in result.experiment_keys):
        if result.experiment_updated:
            yield tell("terminal.export_updated", file=str(result.experiment), keys=keys)
        else:
            yield plain(tell("terminal.export_not_updated", file=str(result.experiment), keys=keys), "yellow")


def cleaned(result: Cleaned, days: float) -> str:
    before, after, size = (f"{n / 1e6:,.1f} MB" for n in (result.bytes_before, result.bytes_after, result.mlflow_bytes))
    removal, room = ("would_remove", "holds") if result.dry_run else ("removed", "held")
    lines = [
        tell(f"terminal.{removal}", replies=result.replies, evals=result.evals, days=days),
        tell(f"terminal.{room}", folder=result.folder, before=before, after=after),
    ]
    return "\n".join([*lines, tell("terminal.in_mlflow", size=size)] if result.mlflow_bytes else lines)


def generated(result: Generated, file: str) -> Lines:
    yield _plan(result.plan)
    yield plain(tell("generate.wrote", drafts=result.drafts, file=result.out), "bold green")
    covered = sum(bool(cell.written) for cell in result.plan)
    yield tell("generate.coverage", covered=covered, cells=len(result.plan), share=result.coverage)
    if result.passages:
        yield tell("generate.passages", used=result.passages_used, passages=result.passages)
    yield tell(
        "generate.dropped", duplicates=result.duplicates, near_copies=result.near_copies, unusable=result.unusable
    )
    yield tell("generate.checked", agreed=result.agreed, disagreed=result.disagreed, unchecked=result.unchecked)
    yield tell("generate.spent", spent=spending(result.spent))
    yield tell("generate.review_first")
    if result.in_experiment:
        yield tell("terminal.next", command=f"promptvet review {file}")
    else:
        yield tell("generate.next_add", file=file, out=shlex.quote(result.out))


def _plan(cells: list[PlannedCell]) -> Table:
    kinds, topics = list(dict.fromkeys(cell.kind for cell in cells)), defaultdict[str, dict[str, int]](dict)
    for cell in cells:
        topics[cell.topic][cell.kind] = cell.written
    table = Table(tell("generate.topic"), box=None, pad_edge=False)
    for kind in kinds:
        table.add_column(tell(f"generate.kind_{kind}"), justify="right")
    for topic, written in topics.items():
        table.add_row(plain(topic), *(str(written.get(kind, "–")) for kind in kinds))
    return table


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
            outcome = named("outcome", each.outcome)
            table.add_row(f"{each.run}\n{each.version or ''} {outcome}", *_cells(each, metrics))
        yield table
        for each in [each for each in versions if each.regressed]:
            yield plain(tell("terminal.regressed", run=each.run, what=", ".join(map(_measure, each.regressed))), "red")
    yield plain(tell("terminal.marks"), "dim")


def _measure(name: str) -> str:
    """The score, the objective or a metric. A slice's name is the user's own."""
    if name.startswith("metric "):
        return tell("terminal.metric", name=name.removeprefix("metric "))
    return name if " = " in name else tell(f"heading.{name}")


def _cells(version: Version, metrics: list[str]) -> list[Text]:
    if not (summary := version.summary):
        return []
    cells = [plain(f"{summary.cases}\n{tell(f'phrase.split_{version.split}')}")]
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


LABEL_WIDTH = 9


def validation(result: Validation, file: str) -> Lines:
    headline = {"optimize": "valid", "eval": "valid_for_eval", None: "not_ready"}[result.ready_for]
    yield plain(tell(f"terminal.{headline}", name=result.name), "bold green" if result.ready_for else "bold red")
    split = tell("terminal.split", cases=result.cases, train=result.train, holdout=result.holdout, lock=result.lock)
    yield from _labelled("cases", [split])
    metrics = [tell("terminal.veto", name=name) if name in result.vetoes else name for name in result.metrics]
    yield from _labelled("metrics", [", ".join(metrics)])
    if result.ready_for != "eval":
        yield from _labelled("cost", _cost(result))
        yield from _labelled("proof", _proof(result))
    yield from _labelled("prices", map(_price, result.prices))
    yield from _labelled("ping", map(_ping, result.pings))
    yield from warnings(result.warnings)
    if result.ready_for == "optimize":
        yield tell("terminal.eval_first", file=file)
    step = f"promptvet {result.ready_for} {file}" if result.ready_for else tell("terminal.correct_it", file=file)
    yield from _labelled("next", [step])


def _labelled(label: str, lines: Iterable[str]) -> Lines:
    for index, line in enumerate(lines):
        yield set_cell_size("" if index else tell(f"terminal.label_{label}"), LABEL_WIDTH) + line


def _price(price: ModelPrice) -> str:
    if not price.source:
        return f"{price.model}: {tell('terminal.no_price')}"
    rates = tell("terminal.price", input=price.input or 0, output=price.output or 0)
    return f"{price.model}: {tell(f'terminal.price_{price.source}', price=rates)}"


def _ping(ping: Ping) -> str:
    if not ping.model:
        return tell("terminal.agent_answered", seconds=ping.latency_ms / 1000)
    return tell("terminal.model_answered", model=ping.model, role=ping.role, seconds=ping.latency_ms / 1000)


def _cost(result: Validation) -> Iterator[str]:
    calls, usd = result.expected_calls, result.expected_usd
    if usd is None:
        yield tell("terminal.expected_calls", calls=calls)
    else:
        yield tell(f"terminal.expected_{result.expected_from}", calls=calls, usd=dollars(usd))
    if usd and calls and calls < result.max_calls:
        yield tell("terminal.all_calls", usd=dollars(min(usd * result.max_calls / calls, result.max_usd or math.inf)))
    if result.max_usd is None:
        yield tell("terminal.calls_range", least=result.min_calls, most=result.max_calls)
    else:
        yield tell(
            "terminal.calls_range_usd", least=result.min_calls, most=result.max_calls, usd=dollars(result.max_usd)
        )


def _proof(result: Validation) -> Iterator[str]:
    if result.smallest_gain is not None:
        yield tell("terminal.smallest_gain", gain=result.smallest_gain, alpha=result.alpha)
    if result.veto_rate_bound is not None:
        yield tell("terminal.veto_bound", rate=result.veto_rate_bound)


def display(result: Record, file: Path | None) -> None:
    console = Console(highlight=False)
    name = shlex.quote(str(file)) if file else "FILE"
    match result:
        case Validation():
            lines = validation(result, name)
        case EvalResult():
            lines = run_views.evaluation(result, name)
        case OptimizeResult():
            lines = run_views.verdict(result)
        case ExportResult():
            lines = exported(result)
        case Calibration():
            lines = calibration(result)
        case Added():
            lines = added(result, name)
        case Generated():
            lines = generated(result, name)
        case Imported():
            lines = imported(result)
        case History():
            lines = history(result)
        case Comparison():
            lines = comparison(result)
        case Sheet():
            lines = sheet(result, name)
    for line in lines:
        console.print(plain(line) if isinstance(line, str) else line, soft_wrap=not isinstance(line, Table))

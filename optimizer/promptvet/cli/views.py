"""Lays out the results of the commands for the terminal, except those of a run, which are in `run_views.py`.

A view is a function `(result, terminal)` that yields lines and Rich tables. `VIEWS`, at the end of this file, maps each
result type to its view, and `app.print_result` prints `VIEWS[type(result)](result, terminal)`. `initialised` and
`cleaned` need more than a result, so their commands call them directly.
"""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.cells import set_cell_size
from rich.table import Table
from rich.text import Text

from promptvet.cli import run_views
from promptvet.cli.terminal import NO_VALUE, Lines, Terminal, change_lines, dollars, figure, plain
from promptvet.commands.cases_add import Added
from promptvet.commands.cases_generate import Generated, PlannedCell
from promptvet.commands.cases_import import Imported
from promptvet.commands.history import Cleaned, Comparison, Flip, History, RunRow
from promptvet.commands.init import DRAFTS_FILE, NO_ENTRY
from promptvet.commands.sealing import Sealed
from promptvet.config.loading import Source, read_source
from promptvet.config.prompts import text_of
from promptvet.errors import some
from promptvet.evaluation.calibration.assessment import Calibration, Improvement, JudgeResult, Sheet
from promptvet.notices import Notice, kind_of
from promptvet.outputs.wording import listed, step_after_tuning
from promptvet.records import Record
from promptvet.results import EvalResult, ExportResult, ModelPrice, OptimizeResult, Ping, Validation, VetResult
from promptvet_metrics.records import one_line, quote

MAX_DISAGREEMENTS = 10
MAX_FLIPS = 10
MAX_METRIC_COLUMNS = 6
MAX_OPENING_CHARS = 70
MAX_REASON_CHARS = 300
LABEL_WIDTH = 9

VALIDATION_HEADLINES = {
    "optimize": "terminal.valid",
    "vet": "terminal.valid",
    "eval": "terminal.valid_for_eval",
    None: "terminal.not_ready",
}
LABEL_KINDS = {"yes/no": "heading.kind_yes_or_no", "score": "heading.kind_score", "pairs": "heading.kind_pairs"}


def initialised(path: Path, terminal: Terminal, from_prompt: bool, from_cases: bool) -> str:
    """Returns what `init` prints: the strings that it found, the file that it wrote, and a next step."""
    file = shlex.quote(str(path))
    source = read_source(path, {})
    if from_prompt and (from_cases or source.settings.agent.workspace):
        step = terminal.message("terminal.next_after_draft", file=file)
    elif from_prompt:
        drafts = shlex.quote(str(path.with_name(DRAFTS_FILE)))
        step = terminal.message("generate.next_after_init", file=file, out=drafts)
    else:
        step = terminal.message("terminal.next", command=f"promptvet optimize {file}")
    found = _strings_found(source, terminal) if from_prompt else []
    return "\n".join([*found, terminal.message("terminal.wrote", path=str(path)), step])


def _strings_found(source: Source, terminal: Terminal) -> Iterator[str]:
    """Yields the name, place and opening words of each part that is a string in source, and how the agent is called."""
    places, agent = source.settings.prompt, source.settings.agent.python
    if not all(source.parts.place(part).key for part in places):
        return
    yield terminal.message("terminal.strings_found")
    for part, content in source.parts.read().items():
        yield plain(f"  {part}: {places[part]}").plain
        yield plain(f"      {quote(one_line(text_of(content)), MAX_OPENING_CHARS)}").plain
    if not agent:
        yield terminal.message("terminal.no_agent_needed")
    elif agent.endswith(NO_ENTRY):
        yield terminal.message("terminal.no_agent_found")
    else:
        yield terminal.message("terminal.agent_found", agent=agent)


def validation(result: Validation, terminal: Terminal) -> Lines:
    """Yields the result of `validate`: the split, the metrics, what a search would cost, and what it could prove."""
    lacks_key = "sealing.locked_away" in map(kind_of, result.warnings)
    headline = terminal.message(VALIDATION_HEADLINES["vet" if lacks_key else result.ready_for], name=result.name)
    yield plain(headline, "bold green" if result.ready_for else "bold red")
    split = terminal.message(
        "terminal.split", cases=result.cases, train=result.train, holdout=result.holdout, lock=result.lock
    )
    yield from _labelled("cases", [split], terminal)
    metrics = [
        terminal.message("terminal.veto", name=name) if name in result.vetoes else name for name in result.metrics
    ]
    yield from _labelled("metrics", [", ".join(metrics)], terminal)
    if result.ready_for != "eval":
        yield from _labelled("cost", _expected_cost(result, terminal), terminal)
        yield from _labelled("proof", _statistical_power(result, terminal), terminal)
    yield from _labelled("prices", [_price(price, terminal) for price in result.prices], terminal)
    yield from _labelled("ping", [_ping(ping, terminal) for ping in result.pings], terminal)
    yield from map(terminal.warning, result.warnings)

    if lacks_key and not result.train:
        return
    if result.ready_for == "optimize":
        yield terminal.message("terminal.eval_first", file=terminal.file)
    if result.ready_for:
        option = " --prompt FILE" if result.ready_for == "vet" else ""
        step = f"promptvet {result.ready_for} {terminal.file}{option}"
    else:
        step = terminal.message("terminal.correct_it", file=terminal.file)
    yield from _labelled("next", [step], terminal)


def _labelled(label: str, lines: Iterable[str], terminal: Terminal) -> Lines:
    """Yields indented lines, with a label in the margin of the first."""
    margin = terminal.message(f"terminal.label_{label}")
    for line in lines:
        yield set_cell_size(margin, LABEL_WIDTH) + line
        margin = ""


def _expected_cost(result: Validation, terminal: Terminal) -> Iterator[str]:
    """Yields a search's expected calls and cost, its cost if it used every allowed call, and its limits."""
    calls = result.expected_calls
    usd = result.expected_usd
    if not result.train:
        cost = (
            Notice("advice.calls_and_usd", calls=calls, usd=max(usd, 0.01))
            if usd
            else Notice("advice.calls", calls=calls)
        )
        yield terminal.message("terminal.expected_for_vet", cost=cost)
        return
    if usd is None:
        yield terminal.message("terminal.expected_calls", calls=calls)
    else:
        yield terminal.message(f"terminal.expected_{result.expected_from}", calls=calls, usd=dollars(usd))
    if usd and 0 < calls < result.max_calls:
        usd_for_all_calls = min(usd * result.max_calls / calls, result.max_usd or math.inf)
        yield terminal.message("terminal.all_calls", usd=dollars(usd_for_all_calls))
    call_range = {"least": result.min_calls, "most": result.max_calls}
    if result.max_usd is None:
        yield terminal.message("terminal.calls_range", **call_range)
    else:
        yield terminal.message("terminal.calls_range_usd", usd=dollars(result.max_usd), **call_range)


def _statistical_power(result: Validation, terminal: Terminal) -> Iterator[str]:
    """Yields the smallest gain that the held-out cases could confirm, and the veto rate that they could miss."""
    if result.smallest_gain is not None:
        yield terminal.message("terminal.smallest_gain", gain=result.smallest_gain, alpha=result.alpha)
    if result.veto_rate_bound is not None:
        yield terminal.message("terminal.veto_bound", rate=result.veto_rate_bound)


def _price(price: ModelPrice, terminal: Terminal) -> str:
    if not price.source:
        return f"{price.model}: {terminal.message('terminal.no_price')}"
    rates = terminal.message("terminal.price", input=price.input or 0, output=price.output or 0)
    return f"{price.model}: {terminal.message(f'terminal.price_{price.source}', price=rates)}"


def _ping(ping: Ping, terminal: Terminal) -> str:
    seconds = ping.latency_ms / 1000
    if not ping.model:
        return terminal.message("terminal.agent_answered", seconds=seconds)
    role = terminal.term("phrase", ping.role, prefix="role_")
    return terminal.message("terminal.model_answered", model=ping.model, role=role, seconds=seconds)


def calibration(result: Calibration, terminal: Terminal) -> Lines:
    """Yields the result of `calibrate --labels`: each judged metric's agreement with the labels, and its biases."""
    if result.passed:
        yield Text.assemble(terminal.headword("passed", "green"), terminal.message("terminal.judges_agree"))
    else:
        has_errors = any(metric.errors for metric in result.metrics)
        headword = terminal.headword("errors" if has_errors else "failed", "red")
        headword.rstrip()
        yield headword
    yield from map(terminal.say, result.reasons)
    yield from map(terminal.warning, result.warnings)
    for metric in result.metrics:
        yield _agreement_table(metric, terminal)
        yield from _disagreements(metric, terminal)
    skipped = terminal.message("terminal.skipped_rows", count=result.skipped) if result.skipped else ""
    yield "\n" + skipped + terminal.message("terminal.calibration_spent", spent=terminal.spending(result.spent))


def _agreement_table(result: JudgeResult, terminal: Terminal) -> Table:
    """Returns the table for one judged metric: how well its judges agree with the labels, and each measured bias."""
    kind = terminal.message(LABEL_KINDS[result.kind])
    heading = terminal.message("terminal.judged_by", metric=result.metric, kind=kind, judges=", ".join(result.judges))
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(plain(heading))
    table.add_column(justify="right")
    table.add_row(terminal.message("heading.rows"), terminal.count(result.rows, result.errors))
    table.add_row(terminal.message("calibration.measure_agreement"), figure(result.agreement))
    table.add_row(terminal.message("heading.kappa"), figure(result.kappa))
    table.add_row(terminal.message("calibration.measure_correlation"), figure(result.correlation))
    if orders := result.orders:
        right = f"{orders.right_as_given}, {orders.right_swapped}, {orders.right_in_both}"
        table.add_row(terminal.message("heading.right_in_orders"), right)
        table.add_row(terminal.message("heading.consistent"), str(orders.consistent))
    for name, bias in result.biases.items():
        if bias:
            shift = terminal.message("terminal.shift", shift=bias.shift, rows=bias.rows)
        else:
            shift = terminal.message("terminal.not_measured")
        table.add_row(terminal.message(f"heading.bias_{name}"), shift)
    return table


def _disagreements(result: JudgeResult, terminal: Terminal) -> Lines:
    for row in result.differences[:MAX_DISAGREEMENTS]:
        if result.kind == "pairs":
            # A pair's label is 1 if the person preferred output 1, and 0 if they preferred output 2.
            preferred = 2 - int(row.label)
            opinions = terminal.message("terminal.pair_differs", output=preferred, score=figure(row.score))
        else:
            opinions = terminal.message("terminal.label_differs", label=row.label, score=figure(row.score))
        yield f"✗ {terminal.say(row.place)} {one_line(quote(row.input, 50))}: {opinions}"
        yield plain(f"    {one_line(terminal.say(row.reason))[:MAX_REASON_CHARS]}", "dim")
    if len(result.differences) > MAX_DISAGREEMENTS:
        yield terminal.message("terminal.more_differences", count=len(result.differences) - MAX_DISAGREEMENTS)


def improvement(result: Improvement, terminal: Terminal) -> Lines:
    """Yields the result of `calibrate --improve`: the verdict, the agreement before and after, and the new rubric."""
    yield terminal.verdict(result.verdict, result.reasons[0])
    yield from map(terminal.say, result.reasons[1:])
    yield from map(terminal.warning, result.warnings)
    sides = {"before": result.before, "after": result.after} if result.after else {"on_train": result.before}
    for name, side in sides.items():
        figures = {"agreement": figure(side.agreement), "kappa": figure(side.kappa)}
        yield terminal.message(f"calibration.{name}", rows=terminal.count(side.rows, side.errors), **figures)
    if result.rubric:
        yield "\n" + terminal.message("calibration.new_rubric", metric=result.before.metric)
        yield result.rubric
    yield "\n" + terminal.message("terminal.run", run=result.run, spent=terminal.spending(result.spent))
    yield plain(terminal.message("next.line", step=step_after_tuning(result.verdict, result.run)), "bold")


def label_sheet(result: Sheet, terminal: Terminal) -> Lines:
    """Yields the result of `calibrate --sample`: the file to label, and how to fill it in."""
    spending = terminal.spending(result.spent)
    yield terminal.message("terminal.wrote_sheet", rows=result.rows, file=result.out, spent=spending)
    yield from map(terminal.warning, result.warnings)
    yield terminal.message("terminal.fill_in")
    command = f"promptvet calibrate {terminal.file} --labels {shlex.quote(result.out)}"
    yield plain(terminal.message("terminal.next", command=command), "bold")


def sealed(result: Sealed, terminal: Terminal) -> Lines:
    yield plain(terminal.message("sealing.sealed", count=result.cases, added=result.added, file=result.file), "green")
    if result.accepted:
        yield plain(terminal.message("sealing.accepted", changes=", ".join(result.accepted)))
    if result.key:
        yield terminal.message("sealing.new_key")
        yield f"PROMPTVET_KEY={result.key}"
    yield terminal.message("sealing.next")


def added(result: Added, terminal: Terminal) -> Lines:
    """Yields the result of `cases add`: where each case went."""
    train = [case_id for case_id in result.added if case_id not in result.held_out]
    if train:
        yield plain(terminal.message("adding.train", file=result.file, cases=some(train)), "green")
    if result.held_out:
        yield plain(terminal.message("adding.held_out", count=len(result.held_out)), "green")
    if result.drafts:
        yield terminal.message("adding.drafts", count=len(result.drafts))
    if result.moved:
        yield plain(terminal.message("adding.moved", cases=some(result.moved)), "green")
    if result.already:
        yield terminal.message("adding.already", count=len(result.already))
    if result.skipped:
        yield terminal.message("adding.skipped", count=result.skipped)
    if result.added or result.moved or result.already:
        # Drafts should be reviewed first: once an `eval` has scored a draft, it can never become a held-out case.
        command = "review" if result.drafts else "eval"
        yield terminal.message("adding.next", command=f"promptvet {command} {terminal.file}")
    else:
        yield terminal.message("adding.nothing")


def generated(result: Generated, terminal: Terminal) -> Lines:
    """Yields the result of `cases generate`: the drafts by topic and kind, and how they were checked."""
    yield _plan_table(result.plan, terminal)
    yield plain(terminal.message("generate.wrote", drafts=result.drafts, file=result.out), "bold green")
    covered = sum(1 for cell in result.plan if cell.written)
    yield terminal.message("generate.coverage", covered=covered, cells=len(result.plan), share=result.coverage)
    if result.passages:
        yield terminal.message("generate.passages", used=result.passages_used, passages=result.passages)
    yield terminal.message(
        "generate.dropped", duplicates=result.duplicates, near_copies=result.near_copies, unusable=result.unusable
    )
    yield terminal.message(
        "generate.checked", agreed=result.agreed, disagreed=result.disagreed, unchecked=result.unchecked
    )
    yield terminal.message("generate.spent", spent=terminal.spending(result.spent))
    yield terminal.message("generate.review_first")
    if result.in_experiment:
        yield terminal.message("terminal.next", command=f"promptvet review {terminal.file}")
    else:
        yield terminal.message("generate.next_add", file=terminal.file, out=shlex.quote(result.out))


def _plan_table(cells: Sequence[PlannedCell], terminal: Terminal) -> Table:
    """Returns the number of drafts written, with a row for each topic and a column for each kind of input."""
    kinds = list(dict.fromkeys(cell.kind for cell in cells))
    written_by_topic: dict[str, dict[str, int]] = defaultdict(dict)
    for cell in cells:
        written_by_topic[cell.topic][cell.kind] = cell.written
    table = Table(terminal.message("generate.topic"), box=None, pad_edge=False)
    for kind in kinds:
        table.add_column(terminal.message(f"generate.kind_{kind}"), justify="right")
    for topic, written in written_by_topic.items():
        table.add_row(plain(topic), *(str(written.get(kind, NO_VALUE)) for kind in kinds))
    return table


def imported(result: Imported, terminal: Terminal) -> Lines:
    """Yields the result of `cases import`: what was left out, written and masked."""
    for omission in result.left_out:
        kind = "importing.skipped" if omission.whole_row else "importing.left_out"
        yield plain(terminal.message(kind, place=omission.place, what=omission.what), "yellow")
    yield plain(
        terminal.message("importing.wrote", cases=result.cases, file=result.out, rows=result.rows), "bold green"
    )
    if result.duplicates:
        yield terminal.message("importing.duplicates", count=result.duplicates)
    if result.masked:
        yield terminal.message("importing.masked", **result.masked)


def exported(result: ExportResult, terminal: Terminal) -> Lines:
    """Yields the result of `export`: where the winner is, or which files `--check` found changed."""
    folder = Path(result.to)
    winner = {"run": result.run, "verdict": terminal.message(f"outcome.{result.verdict}")}
    for name in result.changed:
        yield plain(terminal.message("terminal.export_changed", file=os.path.normpath(folder / name)), "red")
    if result.branch and result.commit:
        yield terminal.message("terminal.export_branch", branch=result.branch, commit=result.commit[:8], **winner)
        yield terminal.message("terminal.export_merge", branch=shlex.quote(result.branch))
    elif not result.changed:
        yield terminal.message("terminal.export_folder", folder=str(folder), files=listed(result.files), **winner)
    if result.experiment_keys:
        keys = terminal.message("terminal.and").join(f"`{key}`" for key in result.experiment_keys)
        file = str(result.experiment)
        if result.experiment_updated:
            yield terminal.message("terminal.export_updated", file=file, keys=keys)
        else:
            yield plain(terminal.message("terminal.export_not_updated", file=file, keys=keys), "yellow")


def history(result: History, terminal: Terminal) -> Lines:
    """Yields the result of `runs`: a table for each experiment, with its regressions below it."""
    by_experiment = defaultdict(list)
    for row in result.runs:
        by_experiment[row.experiment].append(row)
    for experiment, rows in by_experiment.items():
        yield _runs_table(experiment, rows, terminal)
        for row in rows:
            if row.regressed:
                what = ", ".join(_figure_name(name, terminal) for name in row.regressed)
                yield plain(terminal.message("terminal.regressed", run=row.run, what=what), "red")
    yield plain(terminal.message("terminal.marks"), "dim")


def _runs_table(experiment: str, rows: Sequence[RunRow], terminal: Terminal) -> Table:
    """Returns one experiment's runs, with a row for each run and a column for each of the first few metrics."""
    all_metrics = dict.fromkeys(name for row in rows if row.summary for name in row.summary.metrics)
    metrics = list(all_metrics)[:MAX_METRIC_COLUMNS]
    table = Table(box=box.SIMPLE_HEAD, title=plain(experiment, "bold"), title_justify="left", collapse_padding=True)
    table.add_column(plain(terminal.message("heading.run")), overflow="fold", no_wrap=True)
    for heading in (terminal.message("heading.cases"), terminal.message("heading.score"), *metrics):
        table.add_column(plain(heading), overflow="fold")
    for row in rows:
        cells = [plain(f"{row.run}\n{row.version or ''} {terminal.term('outcome', row.outcome)}")]
        if summary := row.summary:
            split = terminal.message(f"phrase.split_{row.split}")
            cells.append(plain(f"{summary.cases}\n{split}"))
            cells.append(_marked_figure(summary.score, "score", row))
            cells += [_marked_figure(summary.metrics.get(name), f"metric {name}", row) for name in metrics]
        table.add_row(*cells)
    return table


def _marked_figure(value: float | None, name: str, row: RunRow) -> Text:
    """Formats a figure, marked ▼ if it fell by more than noise since the previous run, or ↓ if it fell by less."""
    if name in row.regressed:
        return plain(f"{figure(value)} ▼", "red")
    if name in row.lower:
        return plain(f"{figure(value)} ↓", "yellow")
    return plain(figure(value))


def _figure_name(key: str, terminal: Terminal) -> str:
    """Translates a figure's key, such as "score" or "metric tone". A slice's key, "FIELD = VALUE", is left as it is."""
    if " = " in key:
        return key
    if key.startswith("metric "):
        return terminal.message("terminal.metric", name=key.removeprefix("metric "))
    return terminal.message(f"heading.{key}")


def comparison(result: Comparison, terminal: Terminal) -> Lines:
    """Yields the result of `compare`: both runs' figures, the cases that flipped, and what changed between them."""
    title = terminal.message("terminal.compared", before=result.before.run, after=result.after.run, cases=result.cases)
    yield plain(title, "bold")
    yield terminal.gain(result.gain)
    yield from map(terminal.warning, result.warnings)
    table = Table("", terminal.message("heading.before"), terminal.message("heading.after"), box=box.SIMPLE_HEAD)
    for key, move in result.changes.items():
        after = plain(f"{figure(move.after)} ▼", "red") if move.regressed else figure(move.after)
        table.add_row(plain(_figure_name(key, terminal)), figure(move.before), after)
    yield table
    yield from _flips("terminal.flips_broken", result.broken, "red", terminal)
    yield from _flips("terminal.flips_fixed", result.fixed, "green", terminal)
    yield from change_lines(result.settings, result.diff)


def _flips(heading: str, flips: Sequence[Flip], colour: str, terminal: Terminal) -> Lines:
    """Yields the first few cases that pass in only one of two runs, each with its output before and after."""
    yield plain(terminal.message(heading, count=len(flips)), f"bold {colour}")
    for flip in flips[:MAX_FLIPS]:
        if flip.after is None:
            yield one_line(f"{flip.id} {terminal.say(flip.reason)}")
        else:
            yield one_line(f"{flip.id} {quote(flip.input, 50)}: {quote(flip.before, 30)} → {quote(flip.after, 30)}")
    if len(flips) > MAX_FLIPS:
        yield terminal.message("terminal.all_in_json")


def cleaned(result: Cleaned, terminal: Terminal, days: float) -> str:
    """Returns what `clean` prints: what it removed of runs over `days` old, and the folder's size."""
    removal = terminal.message(
        "terminal.would_remove" if result.dry_run else "terminal.removed",
        replies=result.replies,
        evals=result.evals,
        days=days,
    )
    size = terminal.message(
        "terminal.holds" if result.dry_run else "terminal.held",
        folder=result.folder,
        before=_megabytes(result.bytes_before),
        after=_megabytes(result.bytes_after),
    )
    lines = [removal, size]
    if result.mlflow_bytes:
        lines.append(terminal.message("terminal.in_mlflow", size=_megabytes(result.mlflow_bytes)))
    return "\n".join(lines)


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"


VIEWS: dict[type[Record], Callable[[Any, Terminal], Lines]] = {
    Validation: validation,
    EvalResult: run_views.evaluation,
    OptimizeResult: run_views.verdict,
    VetResult: run_views.verdict,
    Calibration: calibration,
    Improvement: improvement,
    Sheet: label_sheet,
    Added: added,
    Sealed: sealed,
    Generated: generated,
    Imported: imported,
    ExportResult: exported,
    History: history,
    Comparison: comparison,
}

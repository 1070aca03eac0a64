"""What `eval`, `optimize`, `vet` and `confirm` print."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from promptvet.cli.language import chosen, named, retold, tell
from promptvet.cli.terminal import (
    Lines,
    changes,
    counted,
    dollars,
    figure,
    gain_line,
    headword,
    milliseconds,
    plain,
    shares,
    spending,
    warnings,
)
from promptvet.config.prompts import diff
from promptvet.errors import some
from promptvet.evaluation.scoring import NO_LABEL
from promptvet.notices import is_in_doubt, words
from promptvet.outputs.wording import next_step
from promptvet.records import Attempt
from promptvet.results import (
    Challenger,
    EvalResult,
    Failure,
    FrontPoint,
    Lesson,
    OptimizeResult,
    Summary,
    Suspect,
    VetResult,
    Worth,
    changed_settings,
)
from promptvet_metrics.values import one_line, quote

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
            table.add_column(plain(tell("phrase.no_label") if label == NO_LABEL else label), justify="right")
        for label, row in summary.confusion.items():
            table.add_row(plain(label), *(str(row.get(each, 0)) for each in given))
        yield table


def flaky(summary: Summary) -> Lines:
    if summary.flaky:
        yield tell("terminal.flaky", count=len(summary.flaky), cases=some(summary.flaky))


MOST_IDS = 6


def learned(lessons: Sequence[Lesson]) -> Lines:
    if lessons:
        yield plain("\n" + tell("terminal.learned"), "bold")
    for each in lessons:
        proposer, what = named("proposer", each.proposer), each.findings or retold(each.change)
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


def challengers(rows: Sequence[Challenger]) -> Lines:
    priced = all(each.usd_per_1000 is not None for each in rows)
    headings = "score", "gain", "violations", "errors", "usd_per_1000" if priced else "tokens_per_1000", "latency"
    columns = (Column(tell(f"heading.{each}"), justify="right") for each in headings)
    table = Table("", Column(tell("heading.challenger"), overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for each in rows:
        table.add_row(
            "✓" * each.chosen,
            plain(retold(each.name)),
            figure(each.train.objective),
            f"{each.gain.mean:+.3f}" if each.gain else "–",
            str(sum(each.train.vetoes.values())),
            str(each.train.errors),
            dollars(each.usd_per_1000 or 0) if priced else f"{each.tokens_per_1000:,}" if each.tokens_per_1000 else "–",
            milliseconds(each.latency_ms),
        )
    yield table
    for each in [each for each in rows if each.chosen]:
        for kind, ids in (("terminal.fixed_on_train", each.fixed), ("terminal.broke_on_train", each.broke)):
            if ids:
                yield tell(kind, count=len(ids), cases=some(ids))


FAILURES_SHOWN = 5


def evaluation(result: EvalResult, file: str) -> Lines:
    summary = result.summary
    score = tell("terminal.score", score=figure(summary.score), cases=summary.cases, split=result.split)
    yield Text.assemble(headword(result.outcome, "green" if result.passed else "red"), score)
    yield from map(retold, result.reasons)
    yield from warnings(result.warnings)
    if result.passed and summary.pass_rate != 1:
        yield plain(tell("terminal.what_fails"), "dim")
    yield scores({tell(f"phrase.split_{result.split}"): summary})
    yield from confusion(summary)
    yield from flaky(summary)
    if result.newly_failing and result.passed:
        yield tell("terminal.within_noise", cases=some(result.newly_failing))
    yield from _diagnosis(result)
    diagnosed = {each for cause in result.diagnosis for each in cause.cases}
    failures = [case for case in result.cases if not case.passed and case.id not in diagnosed]
    for case in failures[:FAILURES_SHOWN]:
        yield from _failure(case, retold(case.why))
    if len(failures) > FAILURES_SHOWN:
        yield tell("terminal.more_in_json", count=len(failures) - FAILURES_SHOWN, run=result.run)
    yield "\n" + tell("terminal.run", run=result.run, spent=spending(result.spent))
    yield from shares(result.spent)
    yield tell("next.line", step=next_step(result, file))


def _diagnosis(result: EvalResult) -> Lines:
    causes = result.diagnosis
    for cause in causes[:FAILURES_SHOWN]:
        kind = "terminal.cause" if cause.metrics else "terminal.cause_threshold"
        where, metrics = words("report", chosen())["where"][cause.where], ", ".join(f"`{m}`" for m in cause.metrics)
        yield plain(tell(kind, count=len(cause.cases), metrics=metrics, where=where), "bold")
        for each in cause.examples:
            yield from _failure(each, retold(each.reason))
    shown = sum(len(each.examples) for each in causes[:FAILURES_SHOWN])
    if more := sum(len(each.cases) for each in causes) - shown:
        yield tell("terminal.more_failures", count=more)


def _failure(case: Attempt | Failure, why: str) -> Lines:
    yield f"✗ {case.id} {one_line(quote(case.input, 70))}"
    yield plain(f"    {one_line(why)}", "dim")


COLOURS = {"confirmed": "green", "vetoed": "red", "regressed": "red"}


def verdict(result: OptimizeResult) -> Lines:
    baseline, winner = result.baseline, result.winner
    is_doubted = result.verdict == "confirmed" and is_in_doubt(result.warnings)
    word = headword(result.verdict, "yellow" if is_doubted else COLOURS.get(result.verdict, "yellow"))
    yield Text.assemble(word, plain(retold(result.reasons[0])))
    if gain := result.gain:
        yield gain_line(gain, result.claim == "no_worse")
    yield from map(retold, result.reasons[1:])
    yield from warnings(each for each in result.warnings if each not in result.reasons)
    if isinstance(result, VetResult):
        yield from challengers(result.challengers)
    if winner and winner.holdout and baseline.holdout:
        yield scores(
            {
                tell("heading.train_before"): baseline.train,
                tell("heading.train_after"): winner.train,
                tell("heading.holdout_before"): baseline.holdout,
                tell("heading.holdout_after"): winner.holdout,
            }
        )
        yield from confusion(winner.holdout)
        yield from flaky(winner.holdout)
        yield from changes(changed_settings(baseline, winner), diff(baseline.prompts, winner.prompts))
        yield from learned(result.learned)
        yield from pieces(result.pieces)
    else:
        heading = "heading.baseline" if isinstance(result, VetResult) else "phrase.split_train"
        yield scores({tell(heading): baseline.train})
    yield from suspects(result.suspects)
    yield from front(result.front)
    yield "\n" + tell("terminal.run_of_trials", run=result.run, trials=result.trials, spent=spending(result.spent))
    yield from shares(result.spent)
    if result.winner_trial is not None:
        yield tell("terminal.winner_trial", trial=result.winner_trial)
    yield plain(tell("next.line", step=next_step(result)), "bold")
    yield tell("terminal.hand_over")

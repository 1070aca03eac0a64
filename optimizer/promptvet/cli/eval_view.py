"""What `eval` prints."""

from collections.abc import Sequence

from rich.text import Text

from promptvet.cli import summary_view
from promptvet.cli.language import chosen, retold, tell
from promptvet.cli.wording import Lines, figure, headword, plain, shares, spending, warnings
from promptvet.commands.language import python_metrics_of
from promptvet.errors import some
from promptvet.results import CaseResult, EvalResult, Failure
from promptvet.results.next_step import next_step
from promptvet.results.reasons import words
from promptvet.results.retelling import why_it_failed
from promptvet_metrics.values import one_line, quote

FAILURES_SHOWN = 5


def evaluation(result: EvalResult, file: str) -> Lines:
    summary = result.summary
    score = tell("terminal.score", score=figure(summary.score), cases=summary.cases, split=result.split)
    yield Text.assemble(headword(result.outcome, "green" if result.passed else "red"), score)
    yield from map(retold, result.reasons)
    yield from warnings(result.warnings)
    if result.passed and summary.pass_rate != 1:
        yield plain(tell("terminal.what_fails"), "dim")
    yield summary_view.scores({retold(result.split, "phrase.split"): summary})
    yield from summary_view.confusion(summary)
    yield from summary_view.flaky(summary)
    if result.newly_failing and result.passed:
        yield tell("terminal.within_noise", cases=some(result.newly_failing))
    python_metrics = python_metrics_of(result.run)
    yield from _diagnosis(result, python_metrics)
    diagnosed = {each for cause in result.diagnosis for each in cause.cases}
    failures = [case for case in result.cases if not case.passed and case.id not in diagnosed]
    for case in failures[:FAILURES_SHOWN]:
        yield from _failure(case, why_it_failed(case, chosen(), python_metrics))
    if len(failures) > FAILURES_SHOWN:
        yield tell("terminal.more_in_json", count=len(failures) - FAILURES_SHOWN, run=result.run)
    yield "\n" + tell("terminal.run", run=result.run, spent=spending(result.spent))
    yield from shares(result.spent)
    yield tell("next.line", step=next_step(result, file))


def _diagnosis(result: EvalResult, python_metrics: Sequence[str]) -> Lines:
    causes, failed = result.diagnosis, {(each.id, each.why): each for each in result.cases if not each.passed}
    for cause in causes[:FAILURES_SHOWN]:
        kind = "terminal.cause" if cause.metrics else "terminal.cause_threshold"
        where, metrics = words("report", chosen())["where"][cause.where], ", ".join(f"`{m}`" for m in cause.metrics)
        yield plain(tell(kind, count=len(cause.cases), metrics=metrics, where=where), "bold")
        for each in cause.examples:
            case = failed.get((each.id, each.reason))
            yield from _failure(each, why_it_failed(case, chosen(), python_metrics) if case else each.reason)
    shown = sum(len(each.examples) for each in causes[:FAILURES_SHOWN])
    if more := sum(len(each.cases) for each in causes) - shown:
        yield tell("terminal.more_failures", count=more)


def _failure(case: CaseResult | Failure, why: str) -> Lines:
    yield f"✗ {case.id} {one_line(quote(case.input, 70))}"
    yield plain(f"    {one_line(why)}", "dim")

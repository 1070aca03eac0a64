"""How a result appears in a notebook: as HTML, and as DataFrames. Both come from what is `visible` of a run."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from promptvet.config.prompts import diff, readable
from promptvet.errors import InputError
from promptvet.notices import Language, Notice, say
from promptvet.outputs import wording
from promptvet.records import Attempt, CaseResult, attempts_by_id
from promptvet.results import EvalResult, OptimizeResult, Summary, TrialResult
from promptvet.runs.journal.hiding import is_hidden
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import open_journal
from promptvet_metrics.records import as_text

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_DIFF_LINES = 200
# These can be read on a light page and on a dark one.
GOOD, BAD, UNPROVEN = "#2da44e", "#e5534b", "#bf8700"
COLOURS = {"confirmed": GOOD, "passed": GOOD, "vetoed": BAD, "regressed": BAD, "failed": BAD, "errors": BAD}
DIFF_BACKGROUNDS = {"+": f"{GOOD}33", "-": f"{BAD}33"}
TRIAL_COLUMNS = ("number", "parent", "proposer", "change", "kept", "why", "model", "params", "calls", "tokens", "usd")


# --- DataFrames ---


def attempts_frame(attempts: Sequence[Attempt]) -> "DataFrame":
    """Returns a row for each attempt."""
    return _frame(
        [
            {"id": attempt.id, "attempt": attempt.attempt, **_question(attempt), "passed": attempt.passed}
            | _answer(CaseResult.from_attempts([attempt], {}))
            | {"score": attempt.score}
            for attempt in attempts
        ]
    )


def frame_of_run(run_id: str, rows: str) -> "DataFrame":
    """Returns a row for each of the "cases" or the "trials" of a run that has a verdict."""
    if rows not in ("cases", "trials"):
        raise InputError(Notice("python.no_such_rows", rows=str(rows)))
    with open_journal(create=False) as journal:
        run = journal.run(run_id).visible()
        trials = journal.trials(run.search or run.id)
    return _frame(list(_case_rows(run, trials) if rows == "cases" else map(_trial_row, trials)))


def _frame(rows: list[dict[str, Any]]) -> "DataFrame":
    # Imported late, as it takes a second.
    from pandas import DataFrame

    return DataFrame(rows)


def _case_rows(run: Run, trials: Sequence[TrialResult]) -> Iterator[dict[str, Any]]:
    assert run.findings and isinstance(run.result, OptimizeResult)
    for split, evaluations in (("train", run.findings.train), ("holdout", run.findings.holdout)):
        sides = {side: evaluation.results for side, evaluation in evaluations.items()}
        if split == "train" and wording.is_train_only(run.result):
            chosen = attempts_by_id([trial for trial in trials if trial.kept][-1].cases)
            sides["winner"] = {case_id: CaseResult.from_attempts(attempts, {}) for case_id, attempts in chosen.items()}
        for case_id in sorted({case_id for results in sides.values() for case_id in results}):
            answers = {side: results[case_id] for side, results in sides.items() if case_id in results}
            row = {"id": case_id, "split": split} | _question([*answers.values()][-1].worst)
            cells = {side: _answer(result) for side, result in answers.items()}
            keys = dict.fromkeys(key for of_side in cells.values() for key in of_side)
            yield row | {f"{side}_{key}": cells[side].get(key) for key in keys for side in cells}


def _question(attempt: Attempt) -> dict[str, Any]:
    return {"input": None if is_hidden(attempt) else attempt.input, "expected": attempt.expected}


def _answer(result: CaseResult) -> dict[str, Any]:
    """Returns a case's mean scores, and the output and the reason of its worst attempt."""
    reason = result.error or (None if is_hidden(result.worst) else result.worst.why)
    row = {"score": result.score, "output": result.worst.output, "reason": str(reason) if reason else None}
    return row | {f"metric_{name}": score for name, score in result.metrics.items()}


def _trial_row(trial: TrialResult) -> dict[str, Any]:
    figures = trial.summary.model_dump(include={"cases", "score", "objective"})
    return trial.model_dump(include=set(TRIAL_COLUMNS)) | figures | {"prompt": readable(trial.prompts).rstrip("\n")}


# --- HTML ---


def as_html(result: EvalResult | OptimizeResult) -> str:
    """Returns a result's outcome, reasons and scores and, after a verdict, the change."""
    experiment = wording.experiment_of(result.run) or ""
    language = wording.choose_language(None, experiment)
    outcome = wording.eval_outcome(result) if isinstance(result, EvalResult) else result.verdict
    colour = COLOURS.get(outcome, UNPROVEN)
    lines = list(result.reasons)
    if isinstance(result, EvalResult):
        details = _scores({Notice(f"phrase.split_{result.split}"): result.summary}, language)
    else:
        if gain := result.gain:
            kind = "terminal.change" if wording.is_worded_neutrally(result) else "terminal.gain"
            lines.insert(1, Notice(kind, level=100 - 200 * gain.alpha, **gain.model_dump()))
        details = _scores(_summaries(result), language) + _change(result)
    lines += [Notice("terminal.warning", text=warning) for warning in result.warnings if warning not in lines]
    lines = [wording.advice_for(experiment, line) for line in lines]
    headline = _text(Notice(f"outcome.{outcome}"), language).capitalize()
    footer = _text(Notice("python.run", run=result.run, calls=result.spent.calls), language)
    # The classes keep MathJax from reading dollar signs as formulas.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="border-left:4px solid {colour};padding:2px 12px">'
        f'<div style="color:{colour};font-size:1.3em;font-weight:bold">{headline}</div>'
        + "".join(f'<div style="margin:4px 0">{_text(line, language)}</div>' for line in lines)
        + f'{details}<div style="opacity:.7;margin-top:8px">{footer}</div></div>'
    )


def _text(text: str, language: Language = "en") -> str:
    return escape(say(text, language)).encode(errors="replace").decode()


def _summaries(result: OptimizeResult) -> dict[str, Summary]:
    before, after = result.baseline, result.winner
    summaries = {
        "train_before": before.train,
        "train_after": after and after.train,
        "holdout_before": before.holdout,
        "holdout_after": after and after.holdout,
    }
    if wording.is_train_only(result):
        summaries["train_after"] = next(row.train for row in getattr(result, "challengers", ()) if row.chosen)
    return {Notice(f"heading.{name}"): summary for name, summary in summaries.items() if summary and summary.cases}


def _scores(summaries: dict[str, Summary], language: Language) -> str:
    """Returns a table with a column for each summary."""
    columns = list(summaries.values())
    rows: list[tuple[str, list[Any]]] = [(Notice("heading.score"), [summary.score for summary in columns])]
    if any(summary.objective != summary.score for summary in columns):
        rows.append((Notice("heading.objective"), [summary.objective for summary in columns]))
    for name in dict.fromkeys(name for summary in columns for name in summary.metrics):
        rows.append((name, [summary.metrics.get(name) for summary in columns]))
    rows.append((Notice("heading.cases"), [summary.cases for summary in columns]))
    if any(summary.errors for summary in columns):
        rows.append((Notice("heading.errors"), [summary.errors for summary in columns]))

    def cell(value: float | None) -> str:
        return f"<td>{'–' if value is None else value if isinstance(value, int) else f'{value:.3f}'}</td>"

    head = "".join(f"<th>{_text(heading, language)}</th>" for heading in ["", *summaries])
    body = "".join(f"<tr><th>{_text(name, language)}</th>{''.join(map(cell, values))}</tr>" for name, values in rows)
    return f'<table style="margin:8px 0;width:auto"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _change(result: OptimizeResult) -> str:
    if not result.winner:
        return ""
    settings = wording.changed_settings(result.baseline, result.winner)
    lines = [f"{name}: {as_text(old)} → {as_text(new)}" for name, old, new in settings]
    lines += diff(result.baseline.prompts, result.winner.prompts).splitlines()[3:]
    if len(lines) > MAX_DIFF_LINES:
        lines[MAX_DIFF_LINES:] = ["…"]
    rows = [f'<div style="background:{DIFF_BACKGROUNDS.get(line[:1], "none")}">{_text(line)}</div>' for line in lines]
    return f'<div style="font-family:monospace;white-space:pre-wrap;overflow-wrap:anywhere">{"".join(rows)}</div>'

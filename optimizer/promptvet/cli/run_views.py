"""Lays out the results of `eval`, `optimize`, `vet` and `confirm` for the terminal.

There are two views, `evaluation` and `verdict`. Each private function yields one section, or nothing if the result has
no data for it. `results.py` describes every field that is shown here.
"""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from promptvet.cli.terminal import NO_VALUE, Lines, Terminal, change_lines, dollars, figure, plain
from promptvet.config.prompts import diff, text_of
from promptvet.errors import some
from promptvet.evaluation.summary import NO_LABEL
from promptvet.notices import words
from promptvet.outputs.report.code_change import file_diffs, first_lines
from promptvet.outputs.wording import (
    blind_score,
    changed_settings,
    eval_outcome,
    is_worded_neutrally,
    next_step,
    unspent_budget,
)
from promptvet.records import Attempt
from promptvet.results import (
    Cause,
    Challenger,
    EvalResult,
    Failure,
    FrontPoint,
    Lesson,
    OptimizeResult,
    Prompts,
    Spent,
    Summary,
    Suspect,
    VetResult,
    Worth,
)
from promptvet.runs.journal.hiding import is_hidden, why_it_failed
from promptvet_metrics.attachments import with_names
from promptvet_metrics.records import one_line, quote

MAX_FAILURES = 5
MAX_CAUSES = 5
# A slice field with more values, or a confusion matrix with more labels, is left to the report and the JSON.
MAX_SLICE_VALUES = 12
MAX_LABELS = 12
MAX_IDS_PER_LESSON = 6
MAX_FILES = 10
MAX_DIFF_LINES = 30
# Of a structured answer's fields, the worst are listed first.
MAX_FIELDS = 20
# Of a reason with many lines, such as the output of tests, this much of each end is shown.
REASON_END_CHARS = 150


def evaluation(result: EvalResult, terminal: Terminal) -> Lines:
    """Yields the result of `eval`: its outcome, its scores, the cases that fail, and what to do next."""
    summary = result.summary
    split = terminal.message(f"phrase.split_{result.split}")
    outcome = eval_outcome(result)
    headword = terminal.headword(outcome, {"passed": "green", "scored": "yellow"}.get(outcome, "red"))
    score = terminal.message("terminal.score", score=figure(summary.score), cases=summary.cases, split=split)
    yield Text.assemble(headword, score)
    yield from map(terminal.say, result.reasons)
    yield from map(terminal.warning, result.warnings)
    if result.passed and summary.pass_rate != 1:
        yield plain(terminal.message("terminal.what_fails"), "dim")

    yield _score_table({split: summary}, terminal)
    yield from _confusion_matrix(summary, terminal)
    yield from _flaky_cases(summary, terminal)
    if result.newly_failing and result.passed:
        yield terminal.message("terminal.within_noise", cases=some(result.newly_failing))
    yield from _diagnosis(result.diagnosis, terminal)
    yield from _undiagnosed_failures(result, terminal)

    yield "\n" + terminal.message("terminal.run", run=result.run, spent=terminal.spending(result.spent))
    yield from _cost_by_model(result.spent, terminal)
    yield terminal.message("next.line", step=next_step(result, terminal.file))


def verdict(result: OptimizeResult, terminal: Terminal) -> Lines:
    """Yields the result of `optimize`, `vet` or `confirm`: the verdict, the winner, and what to do next."""
    yield terminal.verdict(result.verdict, result.reasons[0])
    if result.gain:
        yield terminal.gain(result.gain, neutral=is_worded_neutrally(result))
    yield from map(terminal.say, result.reasons[1:])
    for warning in result.warnings:
        if warning not in result.reasons:
            yield terminal.warning(warning)

    if isinstance(result, VetResult) and result.baseline.train.cases:
        yield from _challengers(result.challengers, terminal)
    yield from _winner_or_baseline(result, terminal)
    yield from _code_changes(result.code_diff or "", terminal)
    yield from _suspects(result.suspects, terminal)
    yield from _pareto_front(result.front, terminal)

    spending = terminal.spending(result.spent)
    yield "\n" + terminal.message("terminal.run_of_trials", run=result.run, trials=result.trials, spent=spending)
    yield from _cost_by_model(result.spent, terminal)
    if unspent := unspent_budget(result):
        yield terminal.say(unspent)
    if result.winner_trial is not None:
        yield terminal.message("terminal.winner_trial", trial=result.winner_trial)
    yield plain(terminal.message("next.line", step=next_step(result)), "bold")
    yield terminal.message("terminal.hand_over" if result.baseline.train.cases else "terminal.hand_over_no_train")


def _score_table(summaries: Mapping[str, Summary], terminal: Terminal) -> Table:
    """Returns a table with a column for each summary, and a row for each figure that any of the summaries has.

    The objective gets a row only if it differs from both the score and the pass rate.
    """
    has_own_objective = any(
        summary.objective not in (summary.score, summary.pass_rate) for summary in summaries.values()
    )
    table = Table("", box=box.SIMPLE_HEAD)
    columns = []
    for heading, summary in summaries.items():
        table.add_column(heading, justify="right")
        columns.append(dict(_score_cells(summary, has_own_objective, terminal)))
    for name in dict.fromkeys(name for column in columns for name in column):
        table.add_row(plain(name), *(column.get(name, NO_VALUE) for column in columns))
    return table


def _score_cells(summary: Summary, with_objective: bool, terminal: Terminal) -> Iterator[tuple[str, str]]:
    """Yields one column of the score table, as pairs of a row's name and its formatted value."""
    if with_objective:
        yield terminal.message("heading.objective"), figure(summary.objective)
    yield terminal.message("heading.score"), figure(summary.score)
    yield terminal.message("heading.pass_rate"), figure(summary.pass_rate)
    # For k = 1, both are the pass rate.
    for k in list(summary.pass_hat_k)[1:]:
        yield f"pass@{k} / pass^{k}", f"{figure(summary.pass_at_k[k])} / {figure(summary.pass_hat_k[k])}"
    for name, mean in summary.metrics.items():
        yield f"  {name}", figure(mean)
        for field, accuracy in sorted(summary.fields.get(name, {}).items(), key=lambda pair: pair[1])[:MAX_FIELDS]:
            yield f"    {name} · {field}", figure(accuracy)
    for name, violations in summary.vetoes.items():
        yield terminal.message("heading.violations_of", name=name), str(violations)
    for name, disagreements in summary.disagreements.items():
        yield terminal.message("heading.judges_differ", name=name), str(disagreements)
    for field, slices in summary.slices.items():
        if len(slices) <= MAX_SLICE_VALUES:
            for value, slice_summary in slices.items():
                yield f"{field} = {value}", figure(slice_summary.score)
    yield terminal.message("heading.cases"), terminal.count(summary.cases, summary.errors)


def _confusion_matrix(summary: Summary, terminal: Terminal) -> Lines:
    """Yields a table with a row for each expected label and a column for each label that the agent gave."""
    matrix = summary.confusion
    if not matrix or len(matrix) > MAX_LABELS:
        return
    given_labels = [label for counts in matrix.values() for label in counts]
    columns = list(dict.fromkeys([*matrix, *given_labels]))
    table = Table(terminal.message("heading.confusion"), box=box.SIMPLE_HEAD)
    for label in columns:
        table.add_column(plain(terminal.message("phrase.no_label") if label == NO_LABEL else label), justify="right")
    for expected, counts in matrix.items():
        table.add_row(plain(expected), *(str(counts.get(label, 0)) for label in columns))
    yield table


def _flaky_cases(summary: Summary, terminal: Terminal) -> Lines:
    if summary.flaky:
        yield terminal.message("terminal.flaky", count=len(summary.flaky), cases=some(summary.flaky))


def _diagnosis(causes: Sequence[Cause], terminal: Terminal) -> Lines:
    """Yields the first few causes of failure with their examples, and then the number of failures not shown."""
    examples_shown = 0
    for cause in causes[:MAX_CAUSES]:
        heading = terminal.message(
            "terminal.cause" if cause.metrics else "terminal.cause_threshold",
            count=len(cause.cases),
            metrics=", ".join(f"`{name}`" for name in cause.metrics),
            where=words("report", terminal.language)["where"][cause.where],
        )
        yield plain(heading, "bold")
        for example in cause.examples:
            yield from _failure(example, example.reason, terminal)
        examples_shown += len(cause.examples)
    not_shown = sum(len(cause.cases) for cause in causes) - examples_shown
    if not_shown:
        yield terminal.message("terminal.more_failures", count=not_shown)


def _undiagnosed_failures(result: EvalResult, terminal: Terminal) -> Lines:
    """Yields the first few failed attempts that the diagnosis does not cover."""
    diagnosed = {case_id for cause in result.diagnosis for case_id in cause.cases}
    failures = [attempt for attempt in result.cases if not attempt.passed and attempt.id not in diagnosed]
    for attempt in failures[:MAX_FAILURES]:
        if is_hidden(attempt):
            yield one_line(f"✗ {attempt.id} {terminal.say(why_it_failed(attempt))}")
        else:
            yield from _failure(attempt, attempt.why, terminal)
    if len(failures) > MAX_FAILURES:
        yield terminal.message("terminal.more_in_json", count=len(failures) - MAX_FAILURES, run=result.run)


def _failure(case: Attempt | Failure, why: str, terminal: Terminal) -> Lines:
    yield f"✗ {case.id} {one_line(quote(with_names(case.input), 70))}"
    reason = one_line(terminal.say(why))
    if "\n" in why and len(reason) > 2 * REASON_END_CHARS:
        reason = f"{reason[:REASON_END_CHARS]} … {reason[-REASON_END_CHARS:]}"
    yield plain(f"    {reason}", "dim")


def _challengers(challengers: Sequence[Challenger], terminal: Terminal) -> Lines:
    """Yields the table of the candidates that `vet` tried, and the train cases that the chosen one fixed and broke."""
    priced = any(challenger.usd_per_1000 is not None for challenger in challengers)
    cost_heading = "usd_per_1000" if priced else "tokens_per_1000"
    table = Table(
        "",
        Column(terminal.message("heading.challenger"), overflow="fold"),
        *_figure_columns(["score", "gain", "violations", "errors", cost_heading, "latency"], terminal),
        box=box.SIMPLE_HEAD,
    )
    for challenger in challengers:
        tokens = f"{challenger.tokens_per_1000:,}" if challenger.tokens_per_1000 else NO_VALUE
        usd = NO_VALUE if challenger.usd_per_1000 is None else dollars(challenger.usd_per_1000)
        table.add_row(
            "✓" if challenger.chosen else "",
            plain(terminal.say(challenger.name)),
            figure(challenger.train.objective),
            f"{challenger.gain.mean:+.3f}" if challenger.gain else NO_VALUE,
            str(sum(challenger.train.vetoes.values())),
            str(challenger.train.errors),
            usd if priced else tokens,
            terminal.latency(challenger.latency_ms),
        )
    yield table
    for challenger in challengers:
        for kind, ids in (("terminal.fixed_on_train", challenger.fixed), ("terminal.broke_on_train", challenger.broke)):
            if challenger.chosen and ids:
                yield terminal.message(kind, count=len(ids), cases=some(ids))


def _winner_or_baseline(result: OptimizeResult, terminal: Terminal) -> Lines:
    """Yields the winner beside the baseline, with what it changed. With no winner, yields the baseline's scores."""
    baseline = result.baseline
    winner = result.winner
    if not (winner and winner.holdout and baseline.holdout):
        heading = terminal.message("heading.baseline" if isinstance(result, VetResult) else "phrase.split_train")
        if baseline.train.cases:
            yield _score_table({heading: baseline.train}, terminal)
        return
    summaries = {
        terminal.message("heading.train_before"): baseline.train,
        terminal.message("heading.train_after"): winner.train,
        terminal.message("heading.holdout_before"): baseline.holdout,
        terminal.message("heading.holdout_after"): winner.holdout,
    }
    yield _score_table({heading: summary for heading, summary in summaries.items() if summary.cases}, terminal)
    if blind := blind_score(result, result.winner_trial):
        yield terminal.say(blind)
    yield from _confusion_matrix(winner.holdout, terminal)
    yield from _flaky_cases(winner.holdout, terminal)
    yield from change_lines(changed_settings(baseline, winner), diff="")
    yield from _prompt_changes(baseline.prompts, winner.prompts, terminal)
    yield from _lessons(result.learned, terminal)
    yield from _added_pieces(result.pieces, terminal)


def _prompt_changes(before: Prompts, after: Prompts, terminal: Terminal) -> Lines:
    """Yields the diff of the prompts, file by file for a folder. A part that only one side has is just named."""
    names = list(before | after)
    in_both = [name for name in names if all(text_of(side.get(name, "")).strip() for side in (before, after))]
    if any("/" in name for name in names):
        for name in in_both:
            if before[name] != after[name]:
                yield plain(name, "bold")
                yield from change_lines([], diff({name: before[name]}, {name: after[name]}))
    else:
        yield from change_lines([], diff(*({name: side[name] for name in in_both} for side in (before, after))))

    on_one_side = [name for name in names if name not in in_both and before.get(name, "") != after.get(name, "")]
    for name in on_one_side[:MAX_FILES]:
        old, new = (len(text_of(side.get(name, "")).strip()) for side in (before, after))
        yield terminal.message("terminal.only_new" if new else "terminal.only_old", part=name, chars=old + new)
    if on_one_side[MAX_FILES:]:
        yield terminal.message("terminal.more_files", count=len(on_one_side) - MAX_FILES)


def _code_changes(code_diff: str, terminal: Terminal) -> Lines:
    """Yields the files of the agent's code that changed, and the first lines of their diff."""
    files = file_diffs(code_diff)
    if not files:
        return
    yield plain("\n" + terminal.message("terminal.code_changes"), "bold")
    named = [file for file in files if file.name]
    for file in named[:MAX_FILES]:
        yield plain(f"  {file.name}  {file.counts}")
    if named[MAX_FILES:]:
        yield "  " + terminal.message("terminal.more_files", count=len(named) - MAX_FILES)
    lines, more_lines = first_lines(files, MAX_DIFF_LINES)
    for line in lines:
        yield plain(line.text, {"added": "green", "removed": "red"}.get(line.kind, "dim"))
    if more_lines:
        yield terminal.message("terminal.more_diff", count=more_lines)


def _lessons(lessons: Sequence[Lesson], terminal: Terminal) -> Lines:
    if lessons:
        yield plain("\n" + terminal.message("terminal.learned"), "bold")
    for lesson in lessons:
        proposer = terminal.term("proposer", lesson.proposer)
        what = lesson.findings or lesson.change
        yield terminal.message("terminal.lesson", trial=lesson.trial, proposer=proposer, what=what)
        for kind, ids in (("terminal.fixed", lesson.fixed), ("terminal.broke", lesson.broke)):
            if ids:
                yield plain("  " + terminal.message(kind, count=len(ids), cases=some(ids, MAX_IDS_PER_LESSON)), "dim")


def _added_pieces(pieces: Sequence[Worth], terminal: Terminal) -> Lines:
    """Yields the rules and few-shot examples that the search added, ordered by how much score each contributes."""
    measured = [piece for piece in pieces if piece.gain is not None]
    if measured:
        table = Table(*_figure_columns(["worth", "cases"], terminal), box=box.SIMPLE_HEAD)
        table.add_column(terminal.message("heading.piece"))
        for piece in sorted(measured, key=lambda piece: -(piece.gain or 0)):
            text = terminal.message(f"terminal.piece_{piece.kind}", text=one_line(quote(piece.text, 60)))
            if piece.violations > 0:
                text = terminal.message("terminal.prevents", piece=text, violations=piece.violations)
            table.add_row(f"{piece.gain:+.3f}", str(piece.cases), plain(text))
        yield table
    if len(pieces) > len(measured):
        yield plain(terminal.message("terminal.not_weighed", count=len(pieces) - len(measured)), "dim")


def _suspects(suspects: Sequence[Suspect], terminal: Terminal) -> Lines:
    if suspects:
        yield plain("\n" + terminal.message("terminal.suspects"), "bold")
    for suspect in suspects:
        yield "  " + terminal.message(
            "terminal.suspect",
            case=suspect.id,
            input=quote(suspect.input, 60),
            expected=quote(suspect.expected, 40),
            why=one_line(terminal.say(suspect.why)),
        )


def _pareto_front(points: Sequence[FrontPoint], terminal: Terminal) -> Lines:
    """Yields the trials on the Pareto front of quality, cost and latency, if there are at least two."""
    if len(points) < 2:
        return
    yield "\n" + terminal.message("terminal.front")
    cost_heading = "tokens" if points[0].usd is None else "usd"
    headings = ["trial", "model", "score", "cases", cost_heading, "latency"]
    table = Table(*_figure_columns(headings, terminal), box=box.SIMPLE_HEAD)
    for point in points:
        table.add_row(
            str(point.trial),
            plain(point.model or NO_VALUE),
            figure(point.objective),
            str(point.cases),
            f"{point.tokens:,.0f}" if point.usd is None else dollars(1000 * point.usd),
            terminal.latency(point.latency_ms),
        )
    yield table


def _cost_by_model(spent: Spent, terminal: Terminal) -> Lines:
    """Yields each model's share of the cost.

    A single share would only repeat the total, so it is shown only if it can say where its price came from.
    """
    if len(spent.shares) < 2 and not any(share.price_source for share in spent.shares):
        return
    for share in spent.shares:
        cost = terminal.cost(share)
        if share.price_source and share.usd is not None:
            cost = terminal.message(f"terminal.price_{share.price_source}", price=cost)
        role = terminal.term("phrase", share.role, prefix="role_")
        who = f"{role} {share.model}" if share.model else role
        yield plain("  " + terminal.message("terminal.share", who=who, calls=share.calls, cost=cost), "dim")


def _figure_columns(headings: Sequence[str], terminal: Terminal) -> list[Column]:
    return [Column(terminal.message(f"heading.{name}"), justify="right") for name in headings]

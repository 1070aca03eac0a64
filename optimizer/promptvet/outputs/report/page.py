"""Renders a finished run as an HTML page or as short Markdown, for `promptvet report`.

`render_html` and `render_markdown` fill the Jinja templates in `templates/` from the same `_context`. The rest of the
file escapes text from users and models, so that it cannot become markup.
"""

import base64
import hashlib
import re
import shlex
import time
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from promptvet.config.prompts import readable
from promptvet.notices import Language, Notice, kind_of, say, weight_of, words
from promptvet.outputs import wording
from promptvet.outputs.attachments import Gallery
from promptvet.outputs.report import answers, case_list, figures, summary
from promptvet.outputs.report.code_change import file_diffs, first_lines
from promptvet.outputs.report.prompt_change import prompt_changes
from promptvet.results import OptimizeResult, TrialResult
from promptvet.runs.journal.records import Run
from promptvet_metrics.records import as_text, one_line

TEMPLATES = Path(__file__).parent / "templates"
MARK = "<!-- A promptvet report -->"
"""Text that every report contains. `report` refuses to overwrite a file that lacks it."""

# How much of a change to code the short report shows. A comment on a pull request holds 65,536 characters.
MAX_SHORT_DIFF_LINES = 120
MAX_SHORT_DIFF_FILES = 30


def render_html(
    run: Run, trials: Sequence[TrialResult], latest: Run, language: Language, reveal: bool, earlier: Sequence[Run] = ()
) -> str:
    """Returns a finished run's report as one page that needs no network.

    `latest` is the most recent run that tested the same winner. It is `run` itself unless the winner was tested again.
    With `reveal` the page has the hidden cases' text, which the caller must record in the lock. `earlier` are the
    runs whose scores make up the history.
    """
    # Imported late: matplotlib is slow to load, and the Markdown has no charts.
    from promptvet.outputs.report.charts import draw_charts

    context = _context(run, trials, latest, language, reveal, earlier)
    script = (TEMPLATES / "filter.js").read_text("utf-8")
    page = _environment(is_html=True).get_template("page.html")
    return _printable(
        page.render(
            context,
            charts=draw_charts(context["run"], trials, context["words"]),
            script=script,
            # The page's security policy lets only the script with this hash run.
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def render_markdown(
    run: Run, trials: Sequence[TrialResult], latest: Run, language: Language, reveal: bool, earlier: Sequence[Run] = ()
) -> str:
    """Returns the short version of a report, for a pull request. The arguments are those of `render_html`."""
    page = _environment(is_html=False).get_template("short.md")
    context = _context(run, trials, latest, language, reveal, earlier)
    lines, more_lines = first_lines(context["code_changes"], MAX_SHORT_DIFF_LINES)
    code = _fenced("\n".join(line.text for line in lines))
    return _printable(page.render(context, code=code, more_lines=more_lines, max_files=MAX_SHORT_DIFF_FILES))


def _context(
    whole: Run, trials: Sequence[TrialResult], latest: Run, language: Language, reveal: bool, earlier: Sequence[Run]
) -> dict[str, Any]:
    """Returns the variables for both templates. Notices stay untranslated until a template passes them to `say`."""
    run = whole if reveal else whole.visible()
    result = run.result
    assert result
    search = result if isinstance(result, OptimizeResult) else None
    versions = figures.versions_in(run, trials)
    tables = figures.ReportTables(versions, trials, run.objective)
    rows = case_list.case_rows(whole, figures.versions_in(whole, trials), versions, reveal)
    filters = case_list.CaseFilters(rows)
    unsafe_trials = figures.unsafe_trials(versions, trials)
    headline = summary.headline_of(run, latest, versions, tables)
    next_step = headline.next_step or wording.next_step(result, _path_for_command(Path(run.experiment)))
    # An earlier release stored no reason for this, so its next step would be to search for longer.
    if next_step.kind.startswith("next.unchanged") and unsafe_trials and len(unsafe_trials) == len(trials) - 1:
        next_step = Notice("next.vetoed")

    report_words = words("report", language)
    if search and wording.is_worded_neutrally(search):
        report_words = report_words | report_words["if_no_worse"]
    # After `--against`, `--without` or `--baseline`, the baseline is not what the user's files hold.
    is_current = search and not (run.against or search.without or search.saved_scores)
    baseline_name = report_words["current_version" if is_current else "old_version"]
    if search and search.baseline.model:
        baseline_name += f" · {search.baseline.model}"
    history = figures.history_rows([*earlier, run]) if earlier else []
    history_splits = [name for name in ("holdout", "train", "all") if any(name in row.scores for row in history)]
    blocks = run.findings.example_blocks if run.findings else {}

    # An "aside" is not about the result, and is listed separately.
    warnings = [warning for warning in run.warnings if weight_of(warning) != "aside"]
    reasons = [headline.lead, *result.reasons] if headline.lead else result.reasons
    names = {*versions.new.prompts, *(versions.old.prompts if versions.old else ())}
    winner = run.findings.train.get("winner") if run.findings else None
    winner_trial = next((trial.number for trial in trials if winner and trial.candidate == winner.candidate.id), None)

    return {
        "mark": MARK,
        "language": language,
        "say": partial(say, language=language),
        "words": report_words,
        "directions": report_words["directions"] | (report_words["if_compared"] if versions.old else {}),
        "proposers": words("proposer", language),
        "run": run,
        "date": time.strftime("%Y-%m-%d", time.localtime(run.started)),
        "result": result,
        "search": search,
        "gain": search.gain if search else None,
        "blind": wording.blind_score(search, winner_trial) if search else None,
        "unspent": wording.unspent_budget(search) if search else None,
        "headline": headline,
        "summary": summary.in_plain_words(run, headline, tables, unsafe_trials),
        "objective": summary.objective_name(run, report_words),
        "cautions": summary.cautions(warnings),
        "key_figures": list(summary.key_figures(run, versions, tables, filters, report_words)),
        "metric_flips": summary.metric_flips(versions.splits[0]),
        "history": history,
        "history_splits": history_splits,
        "history_columns": [report_words[name] for name in ("version", *history_splits)],
        "outcomes": words("outcome", language),
        "unsafe_trials": unsafe_trials,
        "reasons": [wording.advice_for(run.experiment, reason) for reason in reasons if reason not in warnings],
        "warnings": warnings,
        "other_warnings": [warning for warning in run.warnings if weight_of(warning) == "aside"],
        "next_step": next_step,
        "breaches": run.findings.decision.breaches if run.findings else [],
        "challengers": figures.challenger_rows(run, tables, baseline_name),
        "versions": versions,
        "settings": wording.changed_settings(versions.old, versions.new) if versions.old else [],
        "changes": prompt_changes(versions.old.prompts, versions.new.prompts, blocks) if versions.old else [],
        "names_parts": len(names) > 1 or any("/" in name for name in names),
        "code_changes": file_diffs(search.code_diff or "") if search else [],
        "prompt": readable({name: content for name, content in versions.new.prompts.items() if content}).strip(),
        "tables": tables,
        "answers": answers,
        "gallery": Gallery(language, Path(run.experiment).parent),
        "hidden_count": len(whole.hidden_cases().ids),
        "reveal": reveal,
        "rows": rows,
        "filters": filters,
    }


def _path_for_command(file: Path) -> str:
    """Returns a shell-quoted relative path. A file elsewhere gets only its name, because reports are shared."""
    here = Path.cwd().resolve()
    return shlex.quote(file.relative_to(here).as_posix() if file.is_relative_to(here) else file.name)


# The templates' filters, and escaping

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)")
# A config key or a command between backticks, such as `confirm.min_gain`. It has no character that could be markup.
_INLINE_CODE = re.compile(r"(?<!`)`(\w[\w .:=-]*|--[\w -]+)`(?!`)")
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]|#!~$]")
# The position after the "@" of a mention, or before the "//" of a URL.
_INSIDE_MENTION_OR_URL = re.compile(r"(?<=@)|(?<=:)(?=//)")


@cache
def _environment(is_html: bool) -> jinja2.Environment:
    """Returns the Jinja environment. HTML is escaped automatically, but Markdown templates must use the `md` filter."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=is_html,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    environment.filters |= {
        "printable": _printable,
        "text": as_text,
        "one_line": one_line,
        "figure": summary.figure,
        "kind": kind_of,
        "say": say,
        "md": _as_markdown,
        "message": _message_as_html if is_html else _message_as_markdown,
    }
    return environment


def _printable(text: str) -> str:
    return _CONTROL_CHARACTER.sub("�", text)


def _as_markdown(value: object) -> str:
    """Returns any value as one line of Markdown that holds no markup, link or mention."""
    return _escape_markdown(one_line(as_text(value)))


def _fenced(diff: str) -> str:
    """Returns a diff as a Markdown code block, whose fence is longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", diff))])
    return f"{fence}diff\n{diff}\n{fence}"


def _message_as_html(text: str) -> Markup:
    """Returns a message as escaped HTML, with its keys and commands set as code."""
    return Markup(_INLINE_CODE.sub(r"<code>\1</code>", str(escape(text))))


def _message_as_markdown(text: str) -> str:
    """Returns a message as one line of escaped Markdown, with its keys and commands set as code."""
    # The split puts each piece of code at an odd index.
    pieces = _INLINE_CODE.split(one_line(text))
    return "".join(f"`{piece}`" if index % 2 else _escape_markdown(piece) for index, piece in enumerate(pieces))


def _escape_markdown(text: str) -> str:
    """Escapes Markdown and HTML, and inserts a zero-width space so that no @mention or URL becomes a link."""
    text = _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text.replace("&", "&amp;"))
    text = text.replace("<", "&lt;").replace(">", "&gt;")
    return _INSIDE_MENTION_OR_URL.sub("\u200b", text)

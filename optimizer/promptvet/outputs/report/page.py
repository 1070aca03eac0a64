"""Renders a finished run as an HTML page or as short Markdown, for `promptvet report`.

`render_html` and `render_markdown` fill the Jinja templates in `templates/` from the same `_context`. The rest of the
file has two subjects: choosing the headline, which tells the reader whether to ship the winning prompt, and escaping
text from users and models, so that it cannot become markup.

A `Notice` is a message from the catalogue, which can be shown in English or Chinese. A trial is one candidate prompt
that the run scored, and a veto is a metric that no answer may fail.
"""

import base64
import hashlib
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import jinja2
from markupsafe import Markup, escape

from promptvet.config.prompts import readable
from promptvet.notices import Language, Notice, say, weight_of, words
from promptvet.outputs import wording
from promptvet.outputs.attachments import Gallery
from promptvet.outputs.report import case_list
from promptvet.outputs.report.code_change import file_diffs, first_lines
from promptvet.outputs.report.figures import ReportTables, Versions, draw_charts, versions_in
from promptvet.outputs.report.prompt_change import prompt_changes
from promptvet.records import worst_by_id
from promptvet.results import EvalResult, OptimizeResult, TrialResult, VetResult
from promptvet.runs.journal.records import Run
from promptvet.verdict.decision import way_to_ship
from promptvet_metrics.records import as_text, one_line

TEMPLATES = Path(__file__).parent / "templates"
MARK = "<!-- A promptvet report -->"
"""Text that every report contains. `report` refuses to overwrite a file that lacks it."""

HARMFUL_VERDICTS = ("vetoed", "regressed")
# How much of a change to code the short report shows. A comment on a pull request holds 65,536 characters.
MAX_SHORT_DIFF_LINES = 120
MAX_SHORT_DIFF_FILES = 30


@dataclass(frozen=True)
class Headline:
    """The top of a report: the conclusion in a few words.

    Attributes:
        tone: Sets the page's accent colour.
        lead: A sentence to show before the result's own reasons.
        shows_gain: Whether to show the gain in large type, because it decided the verdict.
        next_step: Advice to show instead of the usual advice for the result.
    """

    title: Notice
    tone: Literal["good", "unproven", "bad", "plain"]
    lead: Notice | None = None
    shows_gain: bool = False
    next_step: Notice | None = None


def render_html(run: Run, trials: Sequence[TrialResult], latest: Run, language: Language, reveal: bool) -> str:
    """Returns a finished run's report as one page that needs no network.

    `latest` is the most recent run that tested the same winner. It is `run` itself unless the winner was tested again.
    With `reveal` the page has the hidden cases' text, which the caller must record in the lock.
    """
    context = _context(run, trials, latest, language, reveal)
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


def render_markdown(run: Run, trials: Sequence[TrialResult], latest: Run, language: Language, reveal: bool) -> str:
    """Returns the short version of a report, for a pull request. The arguments are those of `render_html`."""
    page = _environment(is_html=False).get_template("short.md")
    context = _context(run, trials, latest, language, reveal)
    lines, more_lines = first_lines(context["code_changes"], MAX_SHORT_DIFF_LINES)
    code = _fenced("\n".join(line.text for line in lines))
    return _printable(page.render(context, code=code, more_lines=more_lines, max_files=MAX_SHORT_DIFF_FILES))


def _context(
    whole: Run, trials: Sequence[TrialResult], latest: Run, language: Language, reveal: bool
) -> dict[str, Any]:
    """Returns the variables for both templates. Notices stay untranslated until a template passes them to `say`."""
    run = whole if reveal else whole.visible()
    result = run.result
    assert result
    search = result if isinstance(result, OptimizeResult) else None
    versions = versions_in(run, trials)
    rows = case_list.case_rows(whole, versions_in(whole, trials), versions, reveal)
    headline = _overturned_headline(run, latest) or _headline(run, versions)
    if search and run.tunes_rubric:
        headline = replace(headline, next_step=headline.next_step or wording.step_after_tuning(search.verdict, run.id))

    report_words = words("report", language)
    if search and wording.is_worded_neutrally(search):
        report_words = report_words | report_words["if_no_worse"]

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
        "proposers": words("proposer", language),
        "run": run,
        "date": time.strftime("%Y-%m-%d", time.localtime(run.started)),
        "result": result,
        "search": search,
        "gain": search.gain if search else None,
        "blind": wording.blind_score(search, winner_trial) if search else None,
        "unspent": wording.unspent_budget(search) if search else None,
        "lacks_sought_saving": search is not None and wording.lacks_sought_saving(search),
        "headline": headline,
        "reasons": [reason for reason in reasons if reason not in warnings],
        "warnings": warnings,
        "other_warnings": [warning for warning in run.warnings if weight_of(warning) == "aside"],
        "next_step": headline.next_step or wording.next_step(result, _path_for_command(Path(run.experiment))),
        "breaches": run.findings.decision.breaches if run.findings else [],
        "challengers": result.challengers if isinstance(result, VetResult) and result.baseline.train.cases else [],
        "versions": versions,
        "settings": wording.changed_settings(versions.old, versions.new) if versions.old else [],
        "changes": prompt_changes(versions.old.prompts, versions.new.prompts) if versions.old else [],
        "names_parts": len(names) > 1 or any("/" in name for name in names),
        "code_changes": file_diffs(search.code_diff or "") if search else [],
        "prompt": readable({name: content for name, content in versions.new.prompts.items() if content}).strip(),
        "tables": ReportTables(versions, trials, run.objective),
        "case_list": case_list,
        "gallery": Gallery(language, Path(run.experiment).parent),
        "hidden_count": len(whole.hidden_cases().ids),
        "reveal": reveal,
        "rows": rows,
        "filters": case_list.CaseFilters(rows),
    }


def _path_for_command(file: Path) -> str:
    """Returns a shell-quoted relative path. A file elsewhere gets only its name, because reports are shared."""
    here = Path.cwd().resolve()
    return shlex.quote(file.relative_to(here).as_posix() if file.is_relative_to(here) else file.name)


def _overturned_headline(run: Run, latest: Run) -> Headline | None:
    """Returns a warning headline if a later run found the same winner harmful, and otherwise None.

    `export` refuses such a winner, so the report must not advise shipping it.
    """
    if not run.findings or not latest.findings:
        return None
    later_verdict = latest.findings.decision.verdict
    if later_verdict not in HARMFUL_VERDICTS:
        return None
    could_ship, can_ship = (way_to_ship(found.decision, run.id) for found in (run.findings, latest.findings))
    if run.findings.decision.verdict in HARMFUL_VERDICTS and (can_ship or not could_ship):
        return None
    lead = Notice("headline.later_verdict", run=latest.id, verdict=Notice(f"outcome.{later_verdict}"))
    return Headline(Notice("headline.overturned"), "bad", lead, next_step=Notice("next.overturned", run=latest.id))


def _headline(run: Run, versions: Versions) -> Headline:
    """Returns the headline for the run's own verdict, or for an `eval`'s outcome."""
    result = run.result
    if isinstance(result, EvalResult):
        return _eval_headline(result)
    assert result and run.findings
    match result.verdict:
        case "confirmed":
            return Headline(Notice(f"headline.{result.claim}"), "good", shows_gain=True)
        case "vetoed":
            vetoes = ", ".join(dict.fromkeys(breach.veto for breach in run.findings.decision.breaches))
            if wording.lesser_harm(result):
                return Headline(Notice("headline.lesser_harm", vetoes=vetoes), "bad")
            if wording.is_vetoed_by_errors(result):
                return Headline(Notice("headline.vetoed_by_errors", vetoes=vetoes), "bad")
            return Headline(Notice("headline.vetoed" if versions.old else "headline.own_veto", vetoes=vetoes), "bad")
        case "regressed":
            # The verdict may rest on one slice or on an earlier run, while the overall gain is positive.
            is_overall_loss = result.gain is not None and result.gain.high < 0
            return Headline(Notice("headline.regressed"), "bad", shows_gain=is_overall_loss)
        case "unchanged":
            return Headline(Notice("headline.unchanged"), "plain")
        case "inconclusive" if not result.winner:
            return Headline(Notice("headline.train_only"), "unproven")
        case "inconclusive" if result.gain and wording.is_short_of_min_gain(result):
            lead = Notice("headline.short_of_min_gain", low=result.gain.low)
            return Headline(Notice("headline.inconclusive"), "unproven", lead, shows_gain=True)
        case verdict:
            return Headline(Notice(f"headline.{verdict}"), "unproven", shows_gain=True)


def _eval_headline(result: EvalResult) -> Headline:
    if result.outcome != "passed":
        return Headline(Notice(f"headline.{result.outcome}"), "bad")
    failing = sum(not attempt.passed for attempt in worst_by_id(result.cases).values())
    lead = Notice("headline.some_fail" if failing else "headline.all_pass", cases=result.summary.cases, failing=failing)
    if failing == result.summary.cases:
        return Headline(Notice("headline.all_fail"), "bad", lead)
    if not result.gated:
        return Headline(Notice("headline.scored"), "plain", lead)
    return Headline(Notice("headline.passed"), "plain" if failing else "good", lead)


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
        "figure": _figure,
        "md": _as_markdown,
        "message": _message_as_html if is_html else _message_as_markdown,
    }
    return environment


def _printable(text: str) -> str:
    return _CONTROL_CHARACTER.sub("�", text)


def _figure(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form)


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

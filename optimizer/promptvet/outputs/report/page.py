"""Renders a report, with its headline, from the templates."""

import base64
import hashlib
import re
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

import jinja2
from markupsafe import Markup, escape

from promptvet.config.prompts import readable
from promptvet.notices import Language, Notice, is_in_doubt, say, weight_of, words
from promptvet.outputs.report import case_list as chat
from promptvet.outputs.report import figures
from promptvet.outputs.report.case_list import Filters, case_list, tags_of
from promptvet.outputs.report.figures import Compared, Tables, compared_in
from promptvet.outputs.report.prompt_change import prompt_changes
from promptvet.outputs.wording import is_short_of_min_gain, is_vetoed_by_errors, next_step
from promptvet.records import worst_by_id
from promptvet.results import EvalResult, OptimizeResult, TrialResult, VetResult, changed_settings
from promptvet.runs.journal.records import Run
from promptvet_metrics.values import as_text, one_line

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)")
# A key or a command between backticks. It has no character that could be markup.
_CODE = re.compile(r"(?<!`)`(\w[\w .:=-]*|--[\w -]+)`(?!`)")


def printable(text: str) -> str:
    return _CONTROL.sub("�", text)


def message_as_html(text: str) -> Markup:
    return Markup(_CODE.sub(r"<code>\1</code>", str(escape(text))))


def as_markdown(text: object) -> str:
    """On one line, with no markup, link or mention."""
    return _inert(one_line(as_text(text)))


def message_as_markdown(text: str) -> str:
    pieces = _CODE.split(one_line(text))
    return "".join(f"`{each}`" if number % 2 else _inert(each) for number, each in enumerate(pieces))


def _inert(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|#!~$]", r"\\\g<0>", text.replace("&", "&amp;"))
    return re.sub(r"(?<=@)|(?<=:)(?=//)", "\u200b", escaped.replace("<", "&lt;").replace(">", "&gt;"))


Tone = Literal["good", "doubt", "bad", "plain"]
HARMFUL = ("vetoed", "regressed")


@dataclass(frozen=True)
class Headline:
    """A `lead` says what the result's own reasons leave unsaid. With `shows_gain`, the gain is what decided it."""

    title: Notice
    tone: Tone
    lead: Notice | None = None
    shows_gain: bool = False
    next_step: Notice | None = None


def overturned(run: Run, latest: Run) -> Headline | None:
    """`export` refuses a winner that a later look found harmful, so no earlier report may recommend it."""
    first, last = (each.findings.decision.verdict if each.findings else None for each in (run, latest))
    if first in HARMFUL or last not in HARMFUL:
        return None
    lead = Notice("headline.later_verdict", run=latest.id, verdict=Notice(f"outcome.{last}"))
    return Headline(Notice("headline.overturned"), "bad", lead, next_step=Notice("next.overturned", run=latest.id))


def headline_of(run: Run, compared: Compared) -> Headline:
    result = run.result
    if isinstance(result, EvalResult):
        return _of_eval(result)
    assert result and run.findings
    match result.verdict:
        case "confirmed" if is_in_doubt(result.warnings):
            return Headline(Notice("headline.doubted"), "doubt", shows_gain=True)
        case "confirmed":
            return Headline(Notice(f"headline.{result.claim}"), "good", shows_gain=True)
        case "vetoed":
            vetoes = ", ".join(dict.fromkeys(each.veto for each in run.findings.decision.breaches))
            key = "vetoed_by_errors" if is_vetoed_by_errors(result) else "vetoed" if compared.old else "own_veto"
            return Headline(Notice(f"headline.{key}", vetoes=vetoes), "bad")
        case "regressed":
            # A loss on one slice, or in an earlier run, can come with a gain overall.
            return Headline(Notice("headline.regressed"), "bad", shows_gain=bool(result.gain and result.gain.high < 0))
        case "unchanged":
            return Headline(Notice("headline.unchanged"), "plain")
        case "inconclusive" if not result.winner:
            return Headline(Notice("headline.train_only"), "doubt")
        case "inconclusive" if result.gain and is_short_of_min_gain(result):
            lead = Notice("headline.short_of_min_gain", low=result.gain.low)
            return Headline(Notice("headline.inconclusive"), "doubt", lead, shows_gain=True)
        case verdict:
            return Headline(Notice(f"headline.{verdict}"), "doubt", shows_gain=True)


def _of_eval(result: EvalResult) -> Headline:
    if result.outcome != "passed":
        return Headline(Notice(f"headline.{result.outcome}"), "bad")
    cases, failing = result.summary.cases, sum(not each.passed for each in worst_by_id(result.cases).values())
    lead = Notice("headline.some_fail" if failing else "headline.all_pass", cases=cases, failing=failing)
    if is_in_doubt(result.warnings):
        return Headline(Notice("headline.passed_in_doubt"), "doubt", lead)
    return Headline(Notice("headline.passed"), "plain" if failing else "good", lead)


def contents(run: Run, trials: Sequence[TrialResult], latest: Run, language: Language) -> dict[str, Any]:
    """`latest` is the last run that tested this one's winner, which may be this one."""
    assert run.result
    result, compared = run.result, compared_in(run, trials)
    search = result if isinstance(result, OptimizeResult) else None
    old, new, rows = compared.old, compared.new, case_list(run, compared)
    headline, own_words = overturned(run, latest) or headline_of(run, compared), words("report", language)
    if search and search.claim == "no_worse":
        # Such a run never calls anything better.
        own_words = own_words | own_words["if_no_worse"]
    doubts_first = sorted(run.warnings, key=lambda each: not is_in_doubt([each]))
    warnings = {say(each, language): weight_of(each) != "aside" for each in doubts_first}
    lead = [headline.lead.say(language)] if headline.lead else []
    return {
        "w": own_words,
        "language": language,
        "run": run,
        "date": time.strftime("%Y-%m-%d", time.localtime(run.started)),
        "result": result,
        "search": search,
        "gain": search and search.gain,
        "headline": headline,
        "title": headline.title.say(language),
        "reasons": [
            each for each in lead + [say(reason, language) for reason in result.reasons] if not warnings.get(each)
        ],
        "warnings": [each for each, bears in warnings.items() if bears],
        "other_warnings": [each for each, bears in warnings.items() if not bears],
        "next_step": (headline.next_step or next_step(result, _as_typed(Path(run.experiment)))).say(language),
        "breaches": run.findings.decision.breaches if run.findings else [],
        "challengers": result.challengers if isinstance(result, VetResult) else [],
        "compared": compared,
        "settings": changed_settings(old, new) if old else [],
        "changes": prompt_changes(old.prompts, new.prompts) if old else [],
        "prompt": readable(new.prompts).strip(),
        "tables": Tables(compared, run.objective),
        "rows": rows,
        "filters": Filters(rows),
    }


def _as_typed(file: Path) -> str:
    """From the current folder. Of a file elsewhere only the name, since a report is passed on."""
    here = Path.cwd().resolve()
    return shlex.quote(file.relative_to(here).as_posix() if file.is_relative_to(here) else file.name)


TEMPLATES = Path(__file__).parent / "templates"
MARK = "<!-- A promptvet report -->"


def html(run: Run, trials: Sequence[TrialResult], latest: Run, language: Language) -> str:
    found, script = contents(run, trials, latest, language), (TEMPLATES / "filter.js").read_text("utf-8")
    own = {
        "charts": figures.of_run(run, trials, found["w"]),
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "chat": chat,
        "tags_of": tags_of,
    }
    return _render("page.html", run, language, found | own)


def markdown(run: Run, trials: Sequence[TrialResult], latest: Run, language: Language) -> str:
    return _render("short.md", run, language, contents(run, trials, latest, language))


def _render(template: str, run: Run, language: Language, values: dict[str, Any]) -> str:
    page = (
        _environment(is_page=template.endswith(".html"))
        .get_template(template)
        .render(
            values,
            mark=MARK,
            say=partial(say, language=language),
            proposers=words("proposer", language),
        )
    )
    return printable(page)


@cache
def _environment(is_page: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=is_page,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False}
    environment.filters |= {
        "printable": printable,
        "text": as_text,
        "one_line": one_line,
        "figure": _figure,
        "md": as_markdown,
        "message": message_as_html if is_page else message_as_markdown,
    }
    return environment


def _figure(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form)

"""A run as one HTML file that needs no network, or as short Markdown for a pull request."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2

from promptvet.journal.records import Run
from promptvet.reporting import charts, chat, escaping
from promptvet.reporting.contents import contents
from promptvet.reporting.filters import tags_of
from promptvet.results import TrialResult, retelling
from promptvet.results.reasons import Language
from promptvet_metrics.values import as_text, one_line

TEMPLATES = Path(__file__).parent / "templates"
MARK = "<!-- A promptvet report -->"


def html(run: Run, trials: Sequence[TrialResult], latest: Run, language: Language) -> str:
    found, script = contents(run, trials, latest, language), (TEMPLATES / "filter.js").read_text("utf-8")
    own = {
        "charts": charts.of_run(run, trials, found["w"]),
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
            retold=partial(retelling.case_in, language=language, python_metrics=run.python_metrics),
            trial_change=partial(retelling.trial_change, language=language),
            challenger_name=partial(retelling.challenger_name, language=language),
            proposer_name=partial(retelling.proposer_name, language=language),
        )
    )
    return escaping.printable(page)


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
        "printable": escaping.printable,
        "text": as_text,
        "one_line": one_line,
        "figure": _figure,
        "md": escaping.as_markdown,
        "message": escaping.message_as_html if is_page else escaping.message_as_markdown,
    }
    return environment


def _figure(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form)

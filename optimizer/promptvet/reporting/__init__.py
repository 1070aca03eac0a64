"""A run as one HTML file that needs no network, or as short Markdown for a pull request."""

import base64
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from promptvet.journal.records import Run
from promptvet.reporting import charts
from promptvet.reporting.contents import contents
from promptvet.results import TrialResult
from promptvet.results.reasons import Language, words
from promptvet_metrics.values import as_text, one_line

HERE = Path(__file__).parent
MARK = "<!-- A promptvet report -->"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]")


def html(run: Run, trials: Sequence[TrialResult], language: Language) -> str:
    own_words, script = words("report", language), (HERE / "filter.js").read_text("utf-8")
    allowed = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _template("page.html", autoescape=True).render(
        contents(run),
        w=own_words,
        reasons=run.reasons(language) + [each.say(language) for each in run.warnings],
        language=language,
        charts=charts.of_run(run, trials, own_words),
        script=script,
        allowed=allowed,
    )
    return _CONTROL.sub("�", page)


def markdown(run: Run, language: Language) -> str:
    found = contents(run)
    fence = "`" * max([3, *(len(each) + 1 for line in found["diff"] for each in re.findall("`+", line))])
    page = _template("short.md", autoescape=False).render(
        found,
        w=words("report", language),
        reasons=run.reasons(language) + [each.say(language) for each in run.warnings],
        language=language,
        fence=fence,
    )
    return _CONTROL.sub("�", page)


def _template(name: str, autoescape: bool) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(HERE),
        autoescape=autoescape,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"text": as_text, "md": _as_markdown, "figure": _figure}
    return environment.get_template(name, globals={"mark": MARK})


def _figure(value: float | None, form: str = ".3f") -> str:
    return "–" if value is None else format(value, form if isinstance(value, float) else "d")


def _as_markdown(text: object) -> str:
    """On one line, with no markup, link or mention."""
    escaped = re.sub(r"[\\`*_\[\]|#!~$]", r"\\\g<0>", one_line(as_text(text)).replace("&", "&amp;"))
    return re.sub(r"(?<=@)|(?<=:)(?=//)", "\u200b", escaped.replace("<", "&lt;").replace(">", "&gt;"))

"""`report`: a run as a file to hand over."""

from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.commands.language import choose_language
from promptvet.errors import InputError
from promptvet.files.text import check_replaceable, write_files
from promptvet.journal.lookup import find_run, finished_result
from promptvet.journal.store import open_journal
from promptvet.verdict.objections import latest_look_at_winner


def report(run: str | None = None, *, out: str | PathLike[str], lang: Literal["en", "zh"] | None = None) -> Path:
    """Writes HTML, or a short version if `out` ends in .md. Returns its path."""
    from promptvet.reporting import MARK, html, markdown

    if (path := Path(out)).suffix.lower() not in (".html", ".htm", ".md"):
        raise InputError(f"--out: {path} is neither a page nor Markdown. End its name in .html or .md.")
    check_replaceable(path, MARK, "promptvet report")
    with open_journal(create=False) as journal:
        found = find_run(journal, run)
        finished_result(journal, found)
        trials = journal.trials(found.search or found.id)
        latest = latest_look_at_winner(found, journal.searches()) if found.findings else found
    lang = choose_language(lang, found.experiment)
    render = markdown if path.suffix.lower() == ".md" else html
    write_files({path: render(found, trials, latest, lang)})
    return path

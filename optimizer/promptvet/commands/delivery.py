"""The commands that show or hand over a result: `report`, `export`, `ui` and `review`."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import Context
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases.writing import check_writable
from promptvet.config.files import check_replaceable, encoding_option, write_files
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet.outputs.export import allowed_verdict, check_export, export_winner
from promptvet.outputs.wording import choose_language
from promptvet.results import ExportResult, OptimizeResult
from promptvet.runs.journal.records import Run
from promptvet.runs.journal.store import Journal, find_run, finished_result, open_journal, stored_result
from promptvet.runs.tracking.launcher import (
    OWED,
    REGISTRY,
    chosen_names,
    experiment_name,
    has_old_layout,
    is_databricks,
    is_owed,
    is_ranked,
    prompt_problem,
    send_what_is_owed,
    uri_of,
)
from promptvet.runs.tracking.viewer import link, serve, workspace_link


def report(run: str | None = None, *, out: str | PathLike[str], lang: Literal["en", "zh"] | None = None) -> Path:
    """Writes HTML, or a short version if `out` ends in .md. Returns its path."""
    from promptvet.outputs.report.page import MARK, html, markdown

    if (path := Path(out)).suffix.lower() not in (".html", ".htm", ".md"):
        raise InputError(f"--out: {path} is neither a page nor Markdown. End its name in .html or .md.")
    check_replaceable(path, MARK, "promptvet report")
    with open_journal(create=False) as journal:
        found = find_run(journal, run)
        finished_result(journal, found)
        trials = journal.trials(found.search or found.id)
        latest = journal.latest_test_of_winner(found)
    lang = choose_language(lang, found.experiment)
    render = markdown if path.suffix.lower() == ".md" else html
    write_files({path: render(found, trials, latest, lang)})
    return path


log = logging.getLogger(__name__)


def export(
    run: str | None = None,
    *,
    to: str | PathLike[str] | None = None,
    unconfirmed: bool = False,
    accept_veto: Collection[str] = (),
    force: bool = False,
    check: bool = False,
    git_branch: str | None = None,
    update_experiment: bool = False,
) -> ExportResult:
    """Writes the winner, or raises ExportRefused. With `check`, only lists the files that have `changed` since.

    `update_experiment` also writes the winner's model and parameters into the experiment file.
    """
    if check and update_experiment:
        raise InputError("--check: writes nothing, so it updates no experiment. Give one of the two.")
    if check and git_branch:
        raise InputError("--check: writes nothing, so it makes no branch. Give one of the two.")
    if check and to is not None:
        return check_export(Path(to))
    with open_journal(create=False) as journal:
        found = find_run(journal, run, with_verdict=True)
        stored_result(journal, found, OptimizeResult)
        if (folder := found.export_to if to is None else to) is None:
            raise InputError(
                "--to: is required, as the experiment has no `export.to`. Give your agent's prompt folder."
            )
        if check:
            return check_export(Path(folder))
        if (latest := journal.latest_test_of_winner(found)).id != found.id and latest.findings:
            allowed_verdict(latest.id, latest.findings, unconfirmed=True, accepted=accept_veto)
        result = export_winner(
            found,
            Path(folder),
            unconfirmed=unconfirmed,
            accepted=accept_veto,
            force=force,
            branch=git_branch,
            update_experiment=update_experiment,
        )
        journal.save_export(found.experiment, Path(folder))
        if REGISTRY not in journal.mirrored(found.id):
            _register(journal, found)
    return result


def _register(journal: Journal, run: Run) -> None:
    name = chosen_names(run).prompt
    if problem := prompt_problem(run.tracking_uri, name):
        log.warning(Notice("warning.not_registered", file=run.experiment, problem=problem))
        return
    journal.save_mirrored(run.id, REGISTRY, name or "", OWED)
    send_what_is_owed(journal, run)


@contextmanager
def ui(*, port: int | None = None) -> Iterator[str]:
    """Yields the link to the latest run in MLflow. A store on disk is served on loopback until the block ends."""
    with open_journal(create=False) as journal:
        run = find_run(journal, None)
        if has_old_layout(journal.mirrored(run.id)) or any(
            is_owed(journal.mirrored(each)) for each in journal.run_ids()
        ):
            # In a context of its own, where no wait is put off: the link needs it all.
            Context().run(send_what_is_owed, journal, run)
        uri, tracking, ranked = uri_of(run), journal.tracking(run), is_ranked(journal.mirrored(run.id))
    if is_databricks(uri):
        yield workspace_link(experiment_name(run), tracking)
    elif uri.startswith(("http://", "https://")):
        yield link(run.tracking_uri, run, tracking, ranked)
    else:
        with serve(uri, journal.home, port) as address:
            yield link(address, run, tracking, ranked)


@contextmanager
def review(
    experiment: str | PathLike[str],
    *,
    port: int | None = None,
    labels: str | PathLike[str] | None = None,
    encoding: str = "utf-8",
    lang: str | None = None,
) -> Iterator[str]:
    """Yields the page's link, and serves it on loopback until the block ends. It calls no model.

    `labels` is the file of answers to label, in this `encoding`.
    """
    # Imported late, so that no other command waits for Flask.
    from promptvet.outputs.review.queues import LabelFile
    from promptvet.outputs.review.server import Desk, create_app, serve

    if (path := Path(labels) if labels else None) and not path.exists():
        check_writable(path)
    if (encoding := encoding_option(encoding)) != "utf-8-sig" and not (path and path.exists()):
        raise InputError("--encoding: is for a label file that exists. Name it in `--labels`, or leave the option out.")
    desk = Desk(Path(experiment), LabelFile(path, encoding))
    if path and desk.label_problem:
        raise InputError(desk.label_problem)
    with serve(create_app(desk, choose_language(lang, experiment)), port) as link:
        yield link

"""`export`: hands the winner to the agent's repository, and to MLflow's registry."""

import logging
from collections.abc import Collection
from os import PathLike
from pathlib import Path

from promptvet.errors import InputError
from promptvet.exporting.winner import allowed_verdict, check_export, export_winner
from promptvet.journal.lookup import find_run, stored_result
from promptvet.journal.records import Run
from promptvet.journal.store import Journal, open_journal
from promptvet.results import ExportResult, OptimizeResult
from promptvet.results.reasons import reason
from promptvet.tracking.launcher import OWED, REGISTRY, send_what_is_owed
from promptvet.tracking.names import chosen_names, prompt_problem
from promptvet.verdict.objections import latest_look_at_winner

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
        found = find_run(journal, run, searches=True)
        stored_result(journal, found, OptimizeResult)
        if (folder := found.export_to if to is None else to) is None:
            raise InputError(
                "--to: is required, as the experiment has no `export.to`. Give your agent's prompt folder."
            )
        if check:
            return check_export(Path(folder))
        if (latest := latest_look_at_winner(found, journal.searches())).id != found.id and latest.findings:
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
        log.warning(reason("warning.not_registered", file=run.experiment, problem=problem))
        return
    journal.save_mirrored(run.id, REGISTRY, name or "", OWED)
    send_what_is_owed(journal, run)

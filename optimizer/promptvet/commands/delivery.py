"""The commands that show or hand over a result: `report`, `export`, `ui` and `review`.

The command line and the Python API both call these functions. Each checks its options, reads any run that it needs from
the journal (promptvet's own database), and leaves the work to `outputs/` or `runs/tracking/`. None calls a model. A
run's winner is its best candidate prompt, and its verdict says whether the held-out cases confirmed the gain.

A typical sequence after `optimize`:

    report(out="report.html")
    export()
    export(check=True).changed  # [] until someone edits an exported text
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from os import PathLike
from pathlib import Path
from typing import Literal

from promptvet.cases.files import check_writable
from promptvet.cases.lock import lock_path, read_lock
from promptvet.commands.history import fingerprint_now, run_of
from promptvet.config.files import check_replaceable, encoding_option, read_bytes, write_files
from promptvet.config.keys import KEY_VARIABLE, Cipher, holders_key
from promptvet.config.loading import AnyExperiment, Experiment, file_of, read_source
from promptvet.config.objects import is_in_python
from promptvet.config.parts import SOURCE_SUFFIXES
from promptvet.errors import ExportRefused, InputError
from promptvet.notices import Notice, Warn, log, log_warning
from promptvet.outputs.export import allowed_verdict, check_breach, check_latest_export, export_winner
from promptvet.outputs.export_manifest import check_exports, read_exports
from promptvet.outputs.wording import choose_language, listed
from promptvet.results import ExportResult, OptimizeResult
from promptvet.runs.journal.records import VERDICT_RUNS, Run, RunHeader
from promptvet.runs.journal.store import Journal, find_run, finished_result, has_journal, open_journal, stored_result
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
from promptvet.verdict.findings import looks_at, objections
from promptvet.verdict.locks import read_locks
from promptvet_metrics.records import digest


def report(
    run: str | Experiment | None = None,
    *,
    out: str | PathLike[str],
    lang: Literal["en", "zh"] | None = None,
    reveal: bool = False,
) -> Path:
    """Writes the report of a run, by default the latest, and returns its path.

    The report is one HTML page, or a short version in Markdown if `out` ends in .md. Raises InputError if the run has
    not finished, or if `out` would overwrite a file that is not a promptvet report.

    A held-out case appears as its id and scores. With `reveal` it appears in full, and the lock records that: the case
    then counts as train for every later `vet`, and for a search with `guidance`, `prompts` or an edited prompt. If that
    cannot be recorded, this raises InputError and writes no report. Sealed cases need the key, and where a veto
    is broken only those that break it are revealed.
    """
    # Imported late, so that no other command waits for matplotlib, or for the loading of experiments.
    from promptvet.outputs.report.figures import earlier_runs
    from promptvet.outputs.report.page import MARK, render_html, render_markdown
    from promptvet.runs.showing import record_reveal

    path = Path(out)
    renderers = {".html": render_html, ".htm": render_html, ".md": render_markdown}
    render = renderers.get(path.suffix.lower())
    if not render:
        raise InputError(Notice("option.report_format", path=path))
    check_replaceable(path, MARK, Notice("file.kind_report"))

    with open_journal(create=False) as journal:
        stored = run_of(journal, run)
        finished_result(journal, stored)  # Raises if there is none.
        # A `confirm` run has no trials of its own, and uses those of the search that it retests.
        trials = journal.trials(stored.search or stored.id)
        latest = journal.latest_test_of_winner(stored)
        earlier = earlier_runs(journal, stored)
        shown = stored
        ids = stored.hidden_cases().ids if reveal else ()
        if ids and stored.seal:
            if not (key := holders_key()):
                raise InputError(Notice("option.reveal_sealed", run=stored.id, variable=KEY_VARIABLE))
            journal.cipher = Cipher(key, stored.seal)
            shown = stored = find_run(journal, stored.id)
            ids = stored.hidden_violators() if stored.broken_vetoes() else stored.hidden_cases().ids
            if stored.broken_vetoes():
                shown, reveal = stored.model_copy(update={"revealed": ids}), False
    text = render(shown, trials, latest, choose_language(lang, stored.experiment), reveal, earlier)
    if ids:
        _try_writing(path)
        record_reveal(stored, ids)
    write_files({path: text})
    return path


def export(
    run: str | Experiment | None = None,
    *,
    to: str | PathLike[str] | None = None,
    unconfirmed: bool = False,
    accept_veto: Collection[str] = (),
    force: bool = False,
    check: bool = False,
    git_branch: str | None = None,
    update_experiment: bool = False,
) -> ExportResult:
    """Writes a winner's parts and `promptvet.json`. Raises ExportRefused if the verdict or a file forbids it.

    Args:
        run: The run's id. By default, the latest that has a verdict, or that of an `Experiment`.
        to: The folder. By default, the experiment's `export.to`, or else each part goes back where it came from.
        unconfirmed: Also allow a winner that is `inconclusive` or `overfit`.
        accept_veto: The names of vetoes (metrics that must never fail) to export in spite of. This is allowed only
            if the baseline fails the veto at least as often as the winner.
        force: Overwrite a file or a string that someone has edited.
        check: Write nothing, and only list the files and strings that have `changed` since the export.
        git_branch: Commit the changes on this new branch, and leave the working tree as it is.
        update_experiment: Also write the winner's model and parameters into the experiment file.
    """
    if check and update_experiment:
        raise InputError(Notice("option.check_with_update"))
    if check and git_branch:
        raise InputError(Notice("option.check_with_branch"))
    if check and (to is not None or not (run or _has_verdicts())):
        # This needs no journal, so it works in any checkout.
        return check_exports(Path(to or ""), read_exports(Path(to or "")))

    with open_journal(create=False) as journal:
        stored = run_of(journal, run, with_verdict=True)
        stored_result(journal, stored, OptimizeResult)  # Raises if there is none.
        if update_experiment and is_in_python(stored.experiment):
            raise InputError(Notice("python.nothing_to_update", name=stored.name))
        own_runs = {stored.id, *journal.run_ids(experiment=stored.experiment)}
        if check:
            return check_latest_export(stored, own_runs, journal.run_ids(), journal.exported_to(stored.experiment))

        latest = journal.latest_test_of_winner(stored)
        if latest.id != stored.id and latest.findings:
            # Raises if a later run found this same winner harmful.
            allowed_verdict(latest.id, latest.findings, unconfirmed=True, accepted=accept_veto)
        _check_other_clones(journal, stored, accept_veto)
        if stored.search:
            # A `confirm` exports the winner of an earlier run, whose options name the challenger's file.
            stored.options = journal.run(stored.search).options
        folder = stored.export_to if to is None else to
        result = export_winner(
            stored,
            None if folder is None else Path(folder),
            own_runs=own_runs,
            unconfirmed=unconfirmed,
            accepted=accept_veto,
            force=force,
            branch_name=git_branch,
            update_experiment=update_experiment,
            warn=log_warning,
        )
        if "code" in stored.fingerprint:
            _warn_of_other_code(journal.header(stored.search or stored.id), is_on_branch=bool(git_branch))
        if is_in_python(stored.experiment) and (now := fingerprint_now(stored.experiment)):
            for part in ("agent", "metrics"):
                if now[part] != stored.fingerprint[part]:
                    log_warning(Notice("python.changed_since_run", key=part, run=stored.id))
        journal.save_export(stored.experiment, Path(result.to))
        if REGISTRY not in journal.mirrored(stored.id):
            _register_prompt(journal, stored, log_warning)
    return result


@contextmanager
def ui(*, port: int | None = None) -> Iterator[str]:
    """Yields the link to the latest run in MLflow. A store on disk is served on loopback until the block ends."""
    with open_journal(create=False) as journal:
        run = find_run(journal, None)
        if _is_mlflow_behind(journal, run):
            log.info(Notice("terminal.copying_to_mlflow"))
            # The link needs the copy to be finished. The command line defers waits for MLflow through a context
            # variable, so an empty context makes this call block.
            Context().run(send_what_is_owed, journal, run)
        tracking = journal.tracking(run)
        ranked = is_ranked(journal.mirrored(run.id))

    uri = uri_of(run)
    if is_databricks(uri):
        yield workspace_link(experiment_name(run), tracking)
    elif uri.startswith(("http://", "https://")):
        yield link(run.tracking_uri, run, tracking, ranked)
    else:
        with serve(uri, journal.home, port) as address:
            yield link(address, run, tracking, ranked)


@contextmanager
def review(
    experiment: AnyExperiment,
    *,
    port: int | None = None,
    labels: str | PathLike[str] | None = None,
    encoding: str = "utf-8",
    lang: str | None = None,
) -> Iterator[str]:
    """Serves the review page on loopback until the block ends, and yields its link.

    On that page a person approves generated cases, checks doubtful expected answers, and labels answers for
    `calibrate`. `labels` is the file of answers to label, in this `encoding`. Raises InputError if that file cannot be
    read or written.
    """
    # Imported late, so that no other command waits for Flask.
    from promptvet.outputs.review.queues import LabelFile
    from promptvet.outputs.review.server import create_app, serve
    from promptvet.outputs.review.session import ReviewSession

    experiment = file_of(experiment, "review")
    path = Path(labels) if labels else None
    has_label_file = path is not None and path.exists()
    if path and not has_label_file:
        check_writable(path)
    encoding = encoding_option(encoding)
    # `encoding_option` turns the default, "utf-8", into "utf-8-sig".
    if encoding != "utf-8-sig" and not has_label_file:
        raise InputError(Notice("option.encoding_without_labels"))

    session = ReviewSession(Path(experiment), LabelFile(path, encoding))
    if path and session.label_problem:
        raise InputError(session.label_problem)
    with serve(create_app(session, choose_language(lang, experiment)), port) as address:
        yield address


def _warn_of_other_code(run: RunHeader, is_on_branch: bool) -> None:
    """Warns if the agent's code is no longer what the run tested, or if a branch lacks untracked code that it had."""
    from promptvet.runs.preflight.code import with_code
    from promptvet.runs.preflight.loading import load_experiment

    with suppress(InputError):
        source = read_source(Path(run.experiment), {})
        lock = read_lock(lock_path(source.path))
        experiment = with_code(load_experiment(source, lock, searching=False, calling=False, warn=lambda _: None), run)
        assert experiment.code
        if experiment.fingerprint()["code"] != run.fingerprint["code"]:
            log_warning(Notice("export.code_changed", run=run.id))
        untracked = experiment.code.repository.untracked & experiment.code.today.tree.keys()
        if is_on_branch and (files := sorted(name for name in untracked if name.endswith(SOURCE_SUFFIXES))):
            log_warning(Notice("export.uncommitted", files=listed(files)))


def _has_verdicts() -> bool:
    """Returns whether there is a journal with a run that could have been exported."""
    if not has_journal():
        return False
    with open_journal() as journal:
        return any(not run.tunes_rubric for run in journal.headers(VERDICT_RUNS))


def _check_other_clones(journal: Journal, run: Run, accepted: Collection[str]) -> None:
    """Raises ExportRefused if a look that only the lock files know of, as one in CI, found the winner harmful."""
    if not run.findings or not (look := run.findings.look):
        return
    own_runs = set(journal.run_ids())
    locks = read_locks(lock_path(Path(run.experiment))).all
    # `export` has checked the journal's own looks already, except those at the same version under another key.
    others = looks_at(look.finalist_key, look.version, (other for lock in locks for other in lock.looks))
    others = [other for other in others if other.run not in own_runs or other.finalist != look.finalist_key]
    found = objections(others, look.baseline_id, digest(look.scored_by), look.veto_rules.values())
    for other_run, breach in found.breaches:
        check_breach(other_run, breach, accepted)
    if found.regressed_in:
        raise ExportRefused(Notice("export.regressed", run=found.regressed_in))


def _try_writing(path: Path) -> None:
    """Raises InputError if a file cannot be written, before any case is revealed for it. It changes nothing."""
    if path.is_file():
        write_files({path: read_bytes(path)})
    else:
        write_files({path: b""})
        path.resolve().unlink()


def _register_prompt(journal: Journal, run: Run, warn: Warn) -> None:
    """Puts an exported winner in MLflow's prompt registry. The export has succeeded, so a problem is only a warning."""
    name = chosen_names(run).prompt
    if problem := prompt_problem(run.tracking_uri, name):
        warn(Notice("warning.not_registered", file=run.experiment, problem=problem))
        return
    journal.save_mirrored(run.id, REGISTRY, name or "", OWED)
    send_what_is_owed(journal, run)


def _is_mlflow_behind(journal: Journal, latest: Run) -> bool:
    """Returns whether any run has yet to be copied to MLflow, or the latest was copied in an older layout."""
    if has_old_layout(journal.mirrored(latest.id)):
        return True
    return any(is_owed(journal.mirrored(run_id)) for run_id in journal.run_ids())

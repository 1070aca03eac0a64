"""Starts a search or a `vet`, or finds the one to go on with."""

import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

from promptvet.errors import EvaluationError, InputError
from promptvet.journal.lookup import adopt_moved_runs
from promptvet.journal.records import Run
from promptvet.journal.store import Journal
from promptvet.results.reasons import reason
from promptvet.runtime.session import new_run, tracking_uri
from promptvet.runtime.setup import Setup
from promptvet.tracking.launcher import without_password

log = logging.getLogger(__name__)

Kind = Literal["optimize", "vet"]


def run_for(kind: Kind, setup: Setup, journal: Journal, *, resume: bool, options: Sequence[str], alpha: float) -> Run:
    """It has a result if it was resumed and has finished. `alpha` is that of the next look at the held-out cases."""
    if resume and (run := _run_to_resume(kind, setup, journal)):
        if run.result:
            log.warning(reason("warning.finished", run=run.id))
        else:
            _inherit(run, journal)
            # A run is a function of its replies, so a resume runs it again over the stored ones.
            journal.forget_trials(run.id)
        return run
    run = new_run(kind, setup, journal)
    if setup.claim != "better":
        # The finalist is chosen for this alpha, and a repeat that chose another would cost a look.
        earlier = (journal.run(each) for each in journal.run_ids([kind], run.experiment))
        alpha = next((each.alpha for each in earlier if each.alpha and each.fingerprint == run.fingerprint), alpha)
    return run.model_copy(update={"options": list(options), "alpha": alpha, "against": setup.against})


def _inherit(run: Run, journal: Journal) -> None:
    """An earlier release searched another way, so its path is not walked again. Its best, which is paid for, races."""
    if run.alpha is None and not run.inherited:
        kept = [each for each in journal.trials(run.id) if each.kept and each.number]
        run.inherited = kept[-1].prompts if kept else None
        journal.save_run(run)


@contextmanager
def advice_to_resume(run: Run, experiment: object) -> Iterator[None]:
    try:
        yield
    except EvaluationError as error:
        command = shlex.join(["promptvet", run.kind, str(experiment), *run.options, "--resume"])
        raise EvaluationError(f"{error}\nEvery answered call is kept: go on with `{command}`.") from None


def _run_to_resume(kind: Kind, setup: Setup, journal: Journal) -> Run | None:
    path, now = setup.source.path.resolve(), setup.fingerprint()
    adopt_moved_runs(journal, path, now)
    if not (earlier := journal.run_ids([kind], str(path))):
        log.warning(reason("warning.nothing_to_resume"))
        return None
    run = journal.run(earlier[0])
    parts = [*run.fingerprint, *(each for each in now if each.startswith("--") and each not in run.fingerprint)]
    if changed := [part for part in parts if now.get(part) != run.fingerprint.get(part)]:
        options = f" Its options were `{shlex.join(run.options)}`." if run.options else ""
        raise InputError(
            f"{setup.source.path}: {', '.join(changed)} changed since run {run.id}, and results must not be mixed."
            f"{options} Undo that, or leave out --resume: a new run still uses the cached replies."
        )
    if not journal.mirrored(run.id):
        run.tracking_uri = without_password(tracking_uri(setup, journal))
    return run

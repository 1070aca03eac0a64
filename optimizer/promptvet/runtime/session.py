"""One run: its record in the journal, its budget, its agent and its mirror."""

import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from promptvet.analysis.summary import summarize
from promptvet.errors import EvaluationError, InputError
from promptvet.evaluation.outcome import Evaluation
from promptvet.experiment.fields import checked_store
from promptvet.experiment.run import Budget
from promptvet.journal.lookup import adopt_moved_runs
from promptvet.journal.records import Kind, Run, VerdictRecord
from promptvet.journal.store import DISK_ADVICE, Journal
from promptvet.models.gateway import Gateway
from promptvet.models.receipts import priced
from promptvet.results import EvalResult, OptimizeResult, Summary
from promptvet.results.reasons import reason
from promptvet.runtime.ledger import Ledger
from promptvet.runtime.replies import ScopedReplies
from promptvet.runtime.setup import Setup
from promptvet.runtime.warning_log import warnings_so_far
from promptvet.runtime.watcher import Watcher
from promptvet.runtime.workers import Workers
from promptvet.tracking.launcher import Mirror, local_uri, without_password

log = logging.getLogger(__name__)


def tracking_uri(setup: Setup, journal: Journal) -> str:
    try:
        return checked_store(
            setup.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri(journal.home)
        )
    except ValueError as error:
        raise InputError(f"MLFLOW_TRACKING_URI: {error}.") from None


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def new_run(kind: Kind, setup: Setup, journal: Journal) -> Run:
    source, to, fingerprint = setup.source, setup.settings.export.to, setup.fingerprint()
    adopt_moved_runs(journal, source.path.resolve(), fingerprint)
    return Run(
        id=new_id(),
        kind=kind,
        name=source.name,
        experiment=str(source.path.resolve()),
        started=time.time(),
        fingerprint=fingerprint,
        objective=setup.scoring.objective.name,
        objective_fields=asdict(setup.scoring.objective),
        files={part: Path(file).name for part, file in setup.settings.prompt.items()},
        python_metrics=[name for name, each in setup.scoring.names.items() if each.type == "python"],
        export_to=str((source.folder / to).resolve()) if to else None,
        tracking_uri=without_password(tracking_uri(setup, journal)),
    )


class Session(Workers):
    def __init__(
        self, setup: Setup, journal: Journal, run: Run, budget: Budget, watcher: Watcher, reuse: bool, stack: ExitStack
    ) -> None:
        ledger = Ledger(budget, [priced(each, setup.settings) for each in journal.receipts(run.id)], run.seconds)
        self.replies = ScopedReplies(journal)
        super().__init__(
            setup, Gateway(setup.source, ledger, self.replies, run.id, reuse), ledger, watcher, stack, journal
        )
        self.journal = journal
        self.run = run
        self.mirror = Mirror(journal.home, tracking_uri(setup, journal))

    def summarize(self, evaluation: Evaluation) -> Summary:
        return summarize(evaluation, self.setup.scoring, self.setup.settings.cases.slices)

    def save(self, state: Literal["running", "stopped", "finished"]) -> None:
        self.run.state, self.run.seconds = state, self.ledger.seconds
        self.run.add_warnings(warnings_so_far())
        self.journal.save_run(self.run)
        self.mirror.poke(self.run.id)

    def _progress(self, done: int, total: int) -> None:
        """Keeps the time too, or a run that is killed would get its minutes back."""
        super()._progress(done, total)
        if self.ledger.budget.minutes and self.ledger.seconds > self.run.seconds + 1:
            self.run.seconds = self.ledger.seconds
            self.journal.save_run(self.run)

    def finish(self, result: EvalResult | OptimizeResult, findings: VerdictRecord | None = None) -> None:
        self.run.result, self.run.findings = result, findings
        self.save("finished")


@contextmanager
def open_session(
    setup: Setup, journal: Journal, run: Run, budget: Budget, watcher: Watcher | None, reuse: bool = True
) -> Iterator[Session]:
    """On the way out, MLflow is complete, unless the user interrupted; then its process finishes alone."""
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(journal.home / "running" / run.id, timeout=0))
        except Timeout:
            raise InputError(f"Run {run.id} is still going in another process. Wait for it, or stop it.") from None
        except OSError as error:
            raise EvaluationError(f"{journal.home}: {error.strerror}. {DISK_ADVICE}.") from None
        session = Session(setup, journal, run, budget, watcher or Watcher(), reuse, stack)
        interrupted = False
        try:
            session.save("running")
            yield session
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            session.gateway.close()
            if run.state == "running":
                # On a full disk this fails too, and the first error is the one to show.
                with suppress(EvaluationError):
                    session.save("stopped")
            raise
        finally:
            session.mirror.finish(wait=not interrupted)
        # What goes wrong with MLflow, or with a file to write, is known only after the result.
        if run.add_warnings(warnings_so_far()):
            journal.save_run(run)


def warn_of_truncation(evaluation: Evaluation) -> None:
    if unfinished := sum(each.out_of_turns for each in evaluation.transcripts):
        log.warning(reason("simulation.out_of_turns", count=unfinished, conversations=len(evaluation.transcripts)))
    if cut := sum(each.truncated and not each.out_of_turns for each in evaluation.transcripts):
        log.warning(reason("warning.truncated", count=cut, replies=len(evaluation.transcripts)))

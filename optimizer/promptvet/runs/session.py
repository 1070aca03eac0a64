"""One run: its record in the journal, its gateway, its agent and its mirror in MLflow."""

import logging
import os
import secrets
import shlex
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from promptvet.cases.split import record_use
from promptvet.config.settings import Budget
from promptvet.config.validation import checked_store
from promptvet.errors import EvaluationError, InputError
from promptvet.evaluation.agents.kinds import open_agent
from promptvet.evaluation.agents.protocol import fresh_state_for
from promptvet.evaluation.conversation import user_for
from promptvet.evaluation.evaluator import AskAgain, Evaluator, Pool
from promptvet.evaluation.records import Evaluation, Work
from promptvet.evaluation.summary import summarize
from promptvet.models.gateway import Gateway, ReplyStore
from promptvet.models.prices import Receipt, priced
from promptvet.notices import Notice, log_warning
from promptvet.results import EvalResult, OptimizeResult, Spent, Summary, TrialResult
from promptvet.runs.journal.lookup import adopt_moved_runs
from promptvet.runs.journal.moves import local_uri
from promptvet.runs.journal.records import Kind, Run, VerdictRecord
from promptvet.runs.journal.store import DISK_ADVICE, Journal
from promptvet.runs.ledger import Ledger
from promptvet.runs.setup import Experiment
from promptvet.runs.tracking.launcher import Mirror, without_password
from promptvet.runs.warning_log import warnings_so_far
from promptvet_metrics import Judges


class Watcher:
    """Override the methods that you need. All are called on the thread that started the run."""

    def progress(self, phase: str, done: int, total: int, spent: Spent) -> None:
        """`done` and `total` count the current batch.

        The phase is "eval", "baseline", "search", "vet", "confirm", "calibrate" or "probe".
        Drafting cases has the phases "plan", "write", "check" and "compare".
        """

    def trial(self, trial: TrialResult) -> None:
        """A trial has left a race. It is reported again if it joins a later one."""

    def dropped(self, proposer: str, why: str) -> None:
        """A child was dropped before any call was spent on it."""


class ScopedReplies:
    def __init__(self, store: ReplyStore) -> None:
        self._store = store
        self._prefix = ""
        self._runs: Collection[str] = ()

    @contextmanager
    def scope(self, name: str, runs: Collection[str]) -> Iterator[None]:
        """Within the block, the only replies found are those saved under `name`, and those that `runs` paid for."""
        self._prefix, self._runs = f"{name} ", runs
        try:
            yield
        finally:
            self._prefix, self._runs = "", ()

    def find_reply(self, key: str, run: str) -> Receipt | None:
        if found := self._store.find_reply(self._prefix + key, run):
            return found
        unscoped = ((each, self._store.find_reply(key, each)) for each in self._runs)
        return next((found for each, found in unscoped if found and found.run == each), None)

    def save_reply(self, key: str, receipt: Receipt) -> None:
        # A failure is only ever read by the run that paid for it, under its plain key.
        self._store.save_reply(key if receipt.error else self._prefix + key, receipt)

    def failures(self, run: str) -> dict[str, Receipt]:
        return self._store.failures(run)


class Workers:
    def __init__(
        self,
        setup: Experiment,
        gateway: Gateway,
        ledger: Ledger,
        watcher: Watcher,
        stack: ExitStack,
        journal: Journal | None = None,
    ) -> None:
        """`stack` closes what this opens."""
        settings = setup.settings
        self.setup = setup
        self.gateway = gateway
        self.ledger = ledger
        self.watcher = watcher
        self.phase = ""
        cluster = None
        if settings.run.executor == "ray" and settings.run.address:
            from promptvet.evaluation.agents.cluster import Cluster

            cluster = Cluster(settings.run.address, settings.run.concurrency, gateway.retrier)
            stack.callback(cluster.close)
        first_path = journal.first_path(setup.source.folder.resolve()) if journal else None
        agent = stack.enter_context(closing(open_agent(setup.source, gateway, cluster, first_path)))
        stack.callback(gateway.close)
        self.pool = stack.enter_context(closing(Pool(settings.run.concurrency, self._progress)))
        cosines = partial(gateway.cosines, settings.embedder) if settings.embedder else None
        elsewhere = cluster.score if cluster else None
        self.judges = Judges(gateway.ask_judge, settings.judge_models, elsewhere=elsewhere, cosines=cosines)
        self.evaluator = Evaluator(
            agent=agent,
            user=user_for(settings, gateway),
            fresh_state=fresh_state_for(setup.source),
            scoring=setup.scoring,
            judges=self.judges,
            baseline=setup.baseline,
            settings=settings,
            secrets=gateway.secrets,
            pool=self.pool,
        )

    def evaluate(self, phase: str, work: Work, ask_again: AskAgain | None = None) -> list[Evaluation]:
        """`phase` labels the progress."""
        self.phase = phase
        record_use((case for _, each in work for case in each), self.setup.cases, self.setup.lock_path)
        return self.evaluator.evaluate(work, ask_again)

    def _progress(self, done: int, total: int) -> None:
        self.watcher.progress(self.phase, done, total, self.ledger.spent())


log = logging.getLogger(__name__)


def tracking_uri(setup: Experiment, journal: Journal) -> str:
    try:
        return checked_store(
            setup.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri(journal.home)
        )
    except ValueError as error:
        raise InputError(f"MLFLOW_TRACKING_URI: {error}.") from None


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def new_run(kind: Kind, setup: Experiment, journal: Journal) -> Run:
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
        self,
        setup: Experiment,
        journal: Journal,
        run: Run,
        budget: Budget,
        watcher: Watcher,
        reuse: bool,
        stack: ExitStack,
    ) -> None:
        ledger = Ledger(budget, [priced(each, setup.settings) for each in journal.receipts(run.id)], run.seconds)
        self.replies = ScopedReplies(journal)
        super().__init__(
            setup,
            Gateway(setup.source, ledger, self.replies, run.id, reuse, warn=log_warning),
            ledger,
            watcher,
            stack,
            journal,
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
    setup: Experiment, journal: Journal, run: Run, budget: Budget, watcher: Watcher | None, reuse: bool = True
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
        log.warning(Notice("simulation.out_of_turns", count=unfinished, conversations=len(evaluation.transcripts)))
    if cut := sum(each.truncated and not each.out_of_turns for each in evaluation.transcripts):
        log.warning(Notice("warning.truncated", count=cut, replies=len(evaluation.transcripts)))


ResumableKind = Literal["optimize", "vet"]


def run_for(
    kind: ResumableKind, setup: Experiment, journal: Journal, *, resume: bool, options: Sequence[str], alpha: float
) -> Run:
    """It has a result if it was resumed and has finished. `alpha` is that of the next look at the held-out cases."""
    if resume and (run := _run_to_resume(kind, setup, journal)):
        if run.result:
            log.warning(Notice("warning.finished", run=run.id))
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


def _run_to_resume(kind: ResumableKind, setup: Experiment, journal: Journal) -> Run | None:
    path, now = setup.source.path.resolve(), setup.fingerprint()
    adopt_moved_runs(journal, path, now)
    if not (earlier := journal.run_ids([kind], str(path))):
        log.warning(Notice("warning.nothing_to_resume"))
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

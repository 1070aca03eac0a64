"""The resources of a run in progress: its agent, judges and budget, its record in the journal, and its MLflow copy.

The journal is the SQLite database of runs and cached replies. A trial is one candidate prompt with its results on the
train cases. `Workers` holds what any command needs to make calls, and `Session` adds the recording of a run:

    run = new_run("eval", experiment, journal)
    with open_session(experiment, journal, run, budget, warnings, watcher) as session:
        (run.evaluation,) = session.evaluate("eval", [(experiment.baseline, cases)])
        session.finish(result)
"""

import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from filelock import Timeout

from promptvet.cases.split import record_train_use
from promptvet.config.loading import command_for, save_outline
from promptvet.config.objects import is_in_python
from promptvet.config.settings import Budget
from promptvet.config.validation import checked_tracking_uri
from promptvet.errors import EvaluationError, InputError
from promptvet.evaluation.agents.builtin import open_builtin_agent
from promptvet.evaluation.agents.copies import remove_abandoned_copies
from promptvet.evaluation.agents.external import ExternalAgent
from promptvet.evaluation.agents.protocol import Agent, fresh_state_for
from promptvet.evaluation.conversation import ModelUser
from promptvet.evaluation.evaluator import AskAgain, Evaluator, Pool
from promptvet.models.gateway import Gateway
from promptvet.models.prices import Receipt, repriced
from promptvet.notices import Notice, Warnings, kind_of, log
from promptvet.records import Evaluation, Work
from promptvet.results import EvalResult, OptimizeResult, Spent, TrialResult
from promptvet.runs.experiment import Experiment
from promptvet.runs.journal.hiding import silenced, without_cause
from promptvet.runs.journal.records import Dropped, Kind, Run, local_uri, run_lock
from promptvet.runs.journal.store import Journal
from promptvet.runs.ledger import Ledger
from promptvet.runs.notebook_bar import notebook_bar
from promptvet.runs.tracking.launcher import Mirror, without_password
from promptvet_metrics import Judges
from promptvet_metrics.custom import borrowing_running_loop
from promptvet_metrics.function_hash import in_use

if TYPE_CHECKING:
    from promptvet.evaluation.agents.cluster import Cluster


class Watcher:
    """Follows a run's progress. Override the methods that you need. All are called on the thread that started it."""

    def progress(self, phase: str, done: int, total: int, spent: Spent) -> None:
        """Reports how far the current batch of calls is: `done` of `total`.

        The phase is "eval", "baseline", "search", "vet", "confirm", "calibrate" or "probe".
        Drafting cases has the phases "plan", "write", "check" and "compare".
        """

    def trial(self, trial: TrialResult) -> None:
        """Reports a candidate that has been kept or dropped. It is reported again if it competes in a later round."""

    def dropped(self, proposer: str, why: str) -> None:
        """Reports a proposal that was dropped before any call was spent on it."""


class Workers:
    """The model gateway, the agent, the judges and the thread pool of one command.

    `ledger` counts spending against the budget. Everything opened here is registered on `stack` to be closed.
    """

    def __init__(
        self, experiment: Experiment, gateway: Gateway, ledger: Ledger, watcher: Watcher, stack: ExitStack
    ) -> None:
        settings = experiment.settings
        self.experiment = experiment
        self.gateway = gateway
        self.ledger = ledger
        self.watcher = watcher
        self.phase = ""

        if is_in_python(experiment.source.path):
            stack.enter_context(borrowing_running_loop())
        for function in experiment.source.objects.functions:
            stack.enter_context(in_use(function))
        # A watcher of the user's own takes the place of the bar.
        self._bar = notebook_bar(settings.lang, stack) if type(watcher) is Watcher else None
        cluster = None
        if settings.run.executor == "ray" and settings.run.address:
            from promptvet.evaluation.agents.cluster import Cluster

            cluster = Cluster(settings.run.address, settings.run.concurrency, gateway.retrier)
            stack.callback(cluster.close)
        remove_abandoned_copies()
        agent = stack.enter_context(closing(open_agent(experiment, gateway, cluster)))
        stack.callback(gateway.close)

        self.pool = stack.enter_context(closing(Pool(settings.run.concurrency, self._progress)))
        self.judges = Judges(
            gateway.ask_judge,
            settings.judge_models,
            elsewhere=cluster.score if cluster else None,
            cosines=partial(gateway.cosines, settings.embedder) if settings.embedder else None,
        )
        user = None
        if settings.simulated_user and settings.user_model:
            user = ModelUser(gateway, settings.user_model, settings.simulated_user.stop)
        self.evaluator = Evaluator(
            agent=agent,
            user=user,
            fresh_state=fresh_state_for(experiment.source),
            scoring=experiment.scoring,
            judges=self.judges,
            baseline=experiment.baseline,
            settings=settings,
            identity=experiment.cases.identity,
            secrets=gateway.secrets,
            pool=self.pool,
        )

    def evaluate(
        self, phase: str, work: Work, ask_again: AskAgain | None = None, repeat: int | None = None
    ) -> list[Evaluation]:
        """Scores candidates on cases. `phase` labels the progress reports.

        A train case is noted in the lock file, so that it is never held out afterwards.
        """
        self.phase = phase
        record_train_use(
            [case for _, cases in work for case in cases], self.experiment.cases, self.experiment.lock_path
        )
        return self.evaluator.evaluate(work, ask_again, repeat)

    def _progress(self, done: int, total: int) -> None:
        (self._bar or self.watcher).progress(self.phase, done, total, self.ledger.spent())


def open_agent(experiment: Experiment, gateway: Gateway, cluster: "Cluster | None" = None) -> Agent:
    """Returns the experiment's agent, which the caller must close. Raises InputError if it cannot start in a copy."""
    source = experiment.source
    if not (source.settings.agent.is_code or source.settings.agent.url):
        return open_builtin_agent(source, gateway)
    agent = ExternalAgent(source, gateway, experiment.scoring, experiment.hidden, experiment.code, cluster)
    if experiment.baseline_version:
        agent.known_versions[experiment.baseline.id] = experiment.baseline_version
    return agent


class ScopedReplies:
    """The journal's reply cache, with an optional namespace, or scope.

    A hosted model can change while keeping its name, so a reply cached at another time is no fair control. The held-out
    test therefore runs in a scope named for its baseline and finalist, where it finds only the replies of certain runs.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._prefix = ""
        self._reused_runs: Sequence[str] = ()
        self._migrated_runs: Sequence[str] = ()

    @contextmanager
    def scope(self, name: str, reused_runs: Sequence[str]) -> Iterator[None]:
        """Within the block, replies go under `name`, and only those of this run and the `reused_runs` are found."""
        self._prefix = f"{name} "
        self._reused_runs = reused_runs
        self._migrated_runs = self._journal.runs_in_scope(name) if reused_runs else ()
        try:
            yield
        finally:
            self._prefix = ""

    def find_reply(self, key: str, run: str) -> Receipt | None:
        """Returns the reply to a request, if the current scope has one."""
        if not self._prefix:
            return self._journal.find_reply(key, run)
        places = [(self._prefix + key, payer) for payer in (run, *self._reused_runs)]
        # Some replies have no prefix: this run's failures, and the replies of runs migrated from an older journal.
        places += [(key, payer) for payer in (run, *self._migrated_runs)]
        for stored_key, payer in places:
            receipt = self._journal.find_reply(stored_key, payer)
            if receipt and receipt.run == payer:
                return receipt
        return None

    def save_reply(self, key: str, receipt: Receipt) -> None:
        """Stores a reply in the current scope."""
        # A failure is only ever read by the run that paid for it, under its plain key.
        self._journal.save_reply(key if receipt.error else self._prefix + key, receipt)

    def failures(self, run: str) -> dict[str, Receipt]:
        """Returns the failures that a run has paid for, by key."""
        return self._journal.failures(run)


class Session(Workers):
    """The workers of a run that the journal records. Get one from `open_session`."""

    def __init__(
        self,
        experiment: Experiment,
        journal: Journal,
        run: Run,
        budget: Budget,
        warnings: Warnings,
        watcher: Watcher,
        reuse: bool,
        stack: ExitStack,
    ) -> None:
        journal.cipher = experiment.cipher
        run.seal = experiment.cipher.salt if experiment.cipher else None
        self._is_at_sealed = False
        paid_before = [repriced(receipt, experiment.settings) for receipt in journal.receipts(run.id)]
        ledger = Ledger(budget, paid_before, run.seconds)
        self.replies = ScopedReplies(journal)
        first_path = journal.first_path(experiment.source.folder.resolve())
        gateway = Gateway(experiment.source, ledger, self.replies, run.id, reuse, self._warn_of_call, first_path)
        super().__init__(experiment, gateway, ledger, watcher, stack)
        self.journal = journal
        self.run = run
        self.warn = warnings.add
        self._warnings = warnings
        self.mirror = Mirror(journal.home, tracking_uri(experiment, journal), warnings.add)
        self.trials: dict[int, TrialResult] = {}
        """The latest result of each trial, by number."""
        self.dropped: list[Dropped] = []

    def evaluate(
        self, phase: str, work: Work, ask_again: AskAgain | None = None, repeat: int | None = None
    ) -> list[Evaluation]:
        """Scores candidates on cases, as `Workers.evaluate` does, and `at_held_out` unless all are in train."""
        train = {case.id: case for case in self.experiment.cases.train} if self.run.seal else {}
        if not self.run.seal or all(train.get(case.id) == case for _, cases in work for case in cases):
            return super().evaluate(phase, work, ask_again, repeat)
        log.info(Notice("warning.scoring_sealed"))
        with self.at_held_out():
            return super().evaluate(phase, work, ask_again, repeat)

    @contextmanager
    def at_held_out(self) -> Iterator[None]:
        """A block that scores held-out cases. If they are sealed, it prints nothing, and no failure gives its cause."""
        if not self.run.seal or self._is_at_sealed:
            yield
            return
        self._is_at_sealed = True
        try:
            with silenced(), without_cause(Exception):
                yield
        finally:
            self._is_at_sealed = False

    def record_trial(
        self,
        evaluation: Evaluation,
        *,
        number: int,
        parent: int | None,
        proposer: str,
        change: str,
        kept: bool,
        why: str,
    ) -> None:
        """Saves a candidate's results on train to the journal, and reports them to the watcher.

        `change` says how the candidate differs from trial `parent`, and `why` says why it was `kept` or dropped.
        """
        candidate = evaluation.candidate
        self.trials[number] = trial = TrialResult(
            number=number,
            candidate=candidate.id,
            parent=parent,
            proposer=proposer,
            change=change,
            prompts=candidate.prompts,
            model=candidate.model,
            params=candidate.params,
            calls=self.ledger.used.calls,
            kept=kept,
            why=why,
            **self._figures_of(evaluation),
        )
        self.journal.save_trial(self.run.id, trial, evaluation)
        self.save("running")
        if evaluation.results:
            self.watcher.trial(trial)

    def update_trial(self, number: int, evaluation: Evaluation) -> None:
        """Saves the results of a trial that has been scored on more cases since it was recorded."""
        if len(evaluation.results) > self.trials[number].summary.cases:
            self.trials[number] = self.trials[number].model_copy(update=self._figures_of(evaluation))
            self.journal.save_trial(self.run.id, self.trials[number], evaluation)

    def _figures_of(self, evaluation: Evaluation) -> dict[str, Any]:
        """Returns the fields of a `TrialResult` that follow from its results."""
        return {
            "summary": self.experiment.summarize(evaluation),
            "tokens": evaluation.tokens,
            "usd": evaluation.usd,
            "cases": evaluation.attempts,
        }

    def record_drop(self, proposer: str, why: str) -> None:
        """Notes a proposal that was refused before it became a trial."""
        self.dropped.append(Dropped(proposer=proposer, why=why))
        self.watcher.dropped(proposer, why)

    def save(self, state: Literal["running", "stopped", "finished"]) -> None:
        """Writes the run to the journal with its warnings so far, and asks the MLflow mirror to catch up."""
        self.run.state = state
        self.run.seconds = self.ledger.seconds
        self.run.add_warnings(self._warnings.so_far())
        if state == "finished":
            self.journal.save_finished(self.run)
        else:
            self.journal.save_header(self.run)
        self.mirror.poke(self.run.id)

    def finish(self, result: EvalResult | OptimizeResult) -> None:
        """Ends the run with its result. Set the run's `findings` or `evaluation` first."""
        self.run.result = result
        if self.run.seal and (violators := self.run.hidden_violators()):
            notice = Notice("verdict.sealed_violators", cases=", ".join(violators), run=self.run.id)
            self.run.result = result.model_copy(update={"reasons": [*result.reasons, notice]})
        self.save("finished")

    def _warn_of_call(self, warning: str) -> None:
        if not (self._is_at_sealed and kind_of(warning) == "warning.useless_reply"):
            self.warn(warning)

    def _progress(self, done: int, total: int) -> None:
        """Also saves the elapsed time about once a second, so that killing a run does not refund its minutes."""
        super()._progress(done, total)
        if self.ledger.budget.minutes and self.ledger.seconds > self.run.seconds + 1:
            self.run.seconds = self.ledger.seconds
            self.journal.save_header(self.run)


@contextmanager
def open_session(
    experiment: Experiment,
    journal: Journal,
    run: Run,
    budget: Budget,
    warnings: Warnings,
    watcher: Watcher | None,
    reuse: bool = True,
) -> Iterator[Session]:
    """Starts or resumes a run. If the block raises, the run is saved as stopped.

    With `reuse=False`, the cached replies of other runs are ignored. On exit it waits until MLflow has the whole run.
    After Ctrl-C it does not wait, and the mirror's process finishes in the background.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(run_lock(run.id, journal.home))
        except Timeout:
            raise InputError(Notice("journal.still_going", run=run.id)) from None
        except OSError as error:
            raise EvaluationError(Notice("journal.disk", path=journal.home, cause=str(error.strerror))) from None
        session = Session(experiment, journal, run, budget, warnings, watcher or Watcher(), reuse, stack)
        interrupted = False
        try:
            session.save("running")
            yield session
        except BaseException as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            if interrupted and run.kind in ("optimize", "vet"):
                command = command_for(run.kind, experiment.source.path, run.options, "resume")
                error.add_note(Notice("python.interrupted", command=command))
            session.gateway.close()
            if run.state == "running":
                # On a full disk this fails too, and the first error is the one to show.
                with suppress(EvaluationError):
                    session.save("stopped")
            raise
        finally:
            session.mirror.finish(wait=not interrupted)
        # Warnings about MLflow or an output file can arise after the result was saved.
        if run.add_warnings(warnings.so_far()):
            journal.save_header(run)


def new_id() -> str:
    """Returns an id for a run, which starts with the time."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def new_run(kind: Kind, experiment: Experiment, journal: Journal) -> Run:
    """Returns a run of an experiment that has not started, and is not in the journal yet."""
    source, settings = experiment.source, experiment.settings
    journal.adopt_moved_runs(source.path.resolve(), experiment.fingerprint())
    save_outline(source)
    # A `Prompt` has no file to be written back to, so by default it is exported to a new one.
    has_text = any(source.parts.place(part).file.absolute() in source.objects.prompts for part in settings.prompt)
    export_to = settings.export.to or ("." if has_text else None)
    run_id = new_id()
    # Two runs that start in one second can draw the same id, and the second would take over the first one's record.
    while run_id in journal.run_ids():
        run_id = new_id()
    return Run(
        id=run_id,
        kind=kind,
        name=source.name,
        experiment=str(source.path.resolve()),
        started=time.time(),
        fingerprint=experiment.fingerprint(),
        objective=experiment.scoring.objective.name,
        objective_fields=asdict(experiment.scoring.objective),
        files=source.parts.file_names(experiment.part_names),
        places=settings.prompt,
        export_to=str((source.folder / export_to).resolve()) if export_to else None,
        tracking_uri=without_password(tracking_uri(experiment, journal)),
    )


def tracking_uri(experiment: Experiment, journal: Journal) -> str:
    """Returns the MLflow store: the experiment's, or else the environment's, or else the one beside the journal."""
    uri = experiment.settings.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or local_uri(journal.home)
    try:
        return checked_tracking_uri(uri)
    except ValueError as error:
        raise InputError(Notice("input.sentence_at", place="MLFLOW_TRACKING_URI", problem=error)) from None

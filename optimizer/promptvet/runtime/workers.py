"""All that makes calls for one command: its budget, its gateway, its agent and its judges."""

from contextlib import ExitStack, closing
from functools import partial

from promptvet.agents.kinds import open_agent
from promptvet.agents.state import fresh_state_for
from promptvet.cases.drafts import record_use
from promptvet.evaluation.evaluator import AskAgain, Evaluator
from promptvet.evaluation.outcome import Evaluation, Work
from promptvet.evaluation.pool import Pool
from promptvet.evaluation.simulated_user import user_for
from promptvet.journal.store import Journal
from promptvet.models.gateway import Gateway
from promptvet.runtime.ledger import Ledger
from promptvet.runtime.setup import Setup
from promptvet.runtime.watcher import Watcher
from promptvet_metrics import Judges


class Workers:
    def __init__(
        self,
        setup: Setup,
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
            from promptvet.agents.cluster import Cluster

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

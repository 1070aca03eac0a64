"""The generator's calls: cached, counted and held to the budget, like those of any run."""

import logging
from collections.abc import Sequence
from functools import partial

from promptvet.cases.generation.plan import objects_with
from promptvet.config.loading import Source
from promptvet.errors import CaseError, EvaluationError
from promptvet.evaluation.evaluator import Pool
from promptvet.models.gateway import Gateway
from promptvet.notices import Notice, log_warning
from promptvet.results import Spent
from promptvet.runs.journal.store import Journal
from promptvet.runs.ledger import Ledger
from promptvet.runs.session import Watcher, new_id

log = logging.getLogger(__name__)

TO_GO_ON = "Every answered call is kept: run the same command again to go on."


class Generator:
    def __init__(self, source: Source, journal: Journal, watcher: Watcher) -> None:
        settings = source.settings
        assert settings.generator_model
        self._alias = settings.generator_model
        self.name = settings.endpoint(self._alias).name or self._alias
        self._ledger = Ledger(settings.budget)
        self._gateway = Gateway(source, self._ledger, journal, new_id(), reuse=True, warn=log_warning)
        self._phase = ""
        self._pool = Pool(
            settings.run.concurrency, lambda done, total: watcher.progress(self._phase, done, total, self.spent())
        )

    def ask(self, phase: str, requests: Sequence[str], keys: list[str]) -> list[str]:
        """A call that fails by itself, as a refusal does, gives an empty reply. An outage ends the run."""
        self._phase = phase
        try:
            return self._pool.map(partial(self._ask, keys), requests)
        except EvaluationError as error:
            raise type(error)(f"{error}\n{TO_GO_ON}") from None

    def spent(self) -> Spent:
        return self._ledger.spent()

    def close(self) -> None:
        self._gateway.close()
        self._pool.close()

    def _ask(self, keys: list[str], request: str) -> str:
        try:
            return self._gateway.chat(
                self._alias,
                [{"role": "user", "content": request}],
                self._gateway.own_params(self._alias),
                role="generator",
                usable=lambda reply: bool(objects_with(keys, reply.output)),
            ).output
        except CaseError as error:
            if error.outage:
                raise EvaluationError(f'Model "{self._alias}", as the generator: {error}') from None
            log.warning(Notice("generate.call_failed", model=self._alias, error=str(error)))
            return ""

"""A view of the stored replies that can be narrowed, so that a held-out pair meets only its own."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from promptvet.models.gateway import ReplyStore
from promptvet.models.receipts import Receipt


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

"""Runs jobs several at a time."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

from promptvet.errors import EvaluationError

PROGRESS_SECONDS = 0.1

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool:
    """Starts no more threads than it has had items at once. They last, since each may own an agent's process."""

    def __init__(self, size: int, on_progress: Callable[[int, int], None]) -> None:
        self._size = size
        self._on_progress = on_progress
        self._closed = False
        self._threads = 0
        self._work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """After a failure no new item starts, and those under way finish, since they are paid for."""
        results: dict[int, Result] = {}
        failures: list[BaseException] = []
        indexes = itertools.count()
        ended = threading.Semaphore(0)

        def run() -> None:
            try:
                while not failures and not self._closed and (index := next(indexes)) < len(items):
                    results[index] = function(items[index])
            except BaseException as error:
                failures.append(error)
            ended.release()

        self._on_progress(0, len(items))
        self._grow_to(running := min(self._size, len(items)))
        for _ in range(running):
            self._work.put(run)
        while running:
            deadline = time.monotonic() + PROGRESS_SECONDS
            while running and ended.acquire(timeout=max(0, deadline - time.monotonic())):
                running -= 1
            self._on_progress(len(results), len(items))
        if failures:
            raise failures[0]
        return [results[index] for index in range(len(items))]

    def close(self) -> None:
        self._closed = True
        for _ in range(self._threads):
            self._work.put(None)

    def _grow_to(self, threads: int) -> None:
        while self._threads < threads:
            try:
                # Unlike ThreadPoolExecutor's, these threads do not keep the process alive after Ctrl-C.
                threading.Thread(target=self._serve, daemon=True).start()
            except RuntimeError:
                raise EvaluationError(
                    f"This machine could start only {self._threads} of {threads} threads. Lower `run.concurrency`."
                ) from None
            self._threads += 1

    def _serve(self) -> None:
        while job := self._work.get():
            job()

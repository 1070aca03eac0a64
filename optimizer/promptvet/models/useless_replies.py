"""Stops a run in which a model has yet to give one reply that can be used."""

import logging
import threading
from collections import Counter

from promptvet.errors import EvaluationError
from promptvet.results.reasons import reason

log = logging.getLogger(__name__)

MOST_USELESS = 8
# A proposer makes only a few calls in each round.
MOST_USELESS_PROPOSALS = 3


class UselessReplies:
    """Cached replies count too, or a resume that sends only the hard cases would look hopeless."""

    def __init__(self) -> None:
        self._useful: set[tuple[str, str]] = set()
        self._useless: Counter[tuple[str, str]] = Counter()
        self._guard = threading.Lock()

    def note_useful(self, alias: str, role: str) -> None:
        self._useful.add((alias, role))

    def note_useless(self, alias: str, role: str, why: str, may_stop: bool = True) -> None:
        """Warns of the first, and raises EvaluationError after a few."""
        if (alias, role) in self._useful:
            return
        with self._guard:
            self._useless[alias, role] += 1
            count = self._useless[alias, role]
        if may_stop and count >= (MOST_USELESS_PROPOSALS if role == "proposer" else MOST_USELESS):
            raise EvaluationError(f'Model "{alias}" has given no usable reply as the {role}: {why}')
        if count == 1:
            log.warning(reason("warning.useless_reply", alias=alias, role=role, why=why))

"""How a caller follows a run."""

from promptvet.results import Spent, TrialResult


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

"""The `miprov2` strategy, which runs DSPy's MIPROv2 optimiser.

MIPROv2 drafts instructions and sets of few-shot examples, and searches their combinations with Optuna. This file sizes
the run to the budget, which is counted in scorings (one candidate on one case). The code that needs DSPy is in
`miprov2_program.py`.
"""

from typing import NamedTuple

from promptvet.search.sampling import split_train
from promptvet.search.scorer import Scorer
from promptvet.search.strategies.peer import Peer, PeerRun
from promptvet.search.strategy import Choice
from promptvet.search.task import Task


class _Preset(NamedTuple):
    """One of DSPy's `auto` settings. `trials` is how many it runs on a prompt of one part."""

    trials: int
    max_validation: int


# These values mirror DSPy's. Above 50 validation cases, it scores each trial on a minibatch, and only now and then
# scores one on all the cases.
PRESETS = {"heavy": _Preset(27, 1000), "medium": _Preset(18, 300), "light": _Preset(10, 100)}
VALIDATION_SHARE = 0.8
MINIBATCH = 35
MAX_CASES_WITHOUT_MINIBATCHES = 50
TRIALS_PER_FULL_SCORING = 5
# The calls that MIPROv2 needs to summarise the cases and draft the instructions.
PROPOSER_CALLS = 20


class MiproV2(Peer):
    """The `miprov2` strategy."""

    def min_scorings(self, cases: int, variants: int) -> int:
        """Returns the cost of drafting, and of one candidate on every case."""
        return PROPOSER_CALLS + cases

    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Runs MIPROv2 with the largest preset that the budget can finish, and returns its choice."""
        # Imported late: DSPy takes a second to load.
        from promptvet.search.strategies.miprov2_program import optimise

        cases = int(len(task.train) * VALIDATION_SHARE)
        preset = _largest_preset(cases, scorer.remaining() - PROPOSER_CALLS)
        size = min(cases, PRESETS[preset].max_validation)
        learning, validation = split_train(task.train, task.settings.seed, task.group_of, size)
        validation = validation or learning
        peer = PeerRun(task, scorer, validation, min_seen=_cases_per_trial(len(validation)))
        return peer.search(lambda: optimise(peer, learning, preset))


def _cases_per_trial(cases: int) -> int:
    return MINIBATCH if cases > MAX_CASES_WITHOUT_MINIBATCHES else cases


def _largest_preset(cases: int, scorings: int) -> str:
    """Returns the largest preset that the budget can finish, or else the smallest, which the budget cuts short."""
    scorings_per_trial: float = _cases_per_trial(cases)
    if cases > MAX_CASES_WITHOUT_MINIBATCHES:
        scorings_per_trial += cases / TRIALS_PER_FULL_SCORING
    for name, preset in PRESETS.items():
        if preset.trials * scorings_per_trial <= scorings:
            return name
    return "light"

"""MIPROv2, by DSPy: it drafts instructions and sets of examples, and searches their pairings with Optuna."""

from promptvet.search.scorer import Scorer
from promptvet.search.strategies.peer import PeerRun, divided
from promptvet.search.strategy import Choice
from promptvet.search.task import Task

# These are DSPy's own: the share of cases to validate on, the size of a minibatch, and the cases that call for one.
VALIDATION_SHARE = 0.8
MINIBATCH = 35
MOST_WITHOUT_MINIBATCHES = 50
# For each of DSPy's presets, its trials on a prompt of one part, and its most validation cases.
PRESETS = {"heavy": (27, 1000), "medium": (18, 300), "light": (10, 100)}
TRIALS_FOR_EACH_FULL_SCORING = 5
# To sum up the cases, and to draft the instructions.
PROPOSER_CALLS = 20


class MiproV2:
    def least_scorings(self, train: int, variants: int) -> int:
        return PROPOSER_CALLS + train

    def run(self, task: Task, scorer: Scorer) -> Choice:
        # DSPy takes a second to import.
        from promptvet.search.strategies.miprov2_program import optimise

        cases = int(len(task.train) * VALIDATION_SHARE)
        preset = _largest_preset(cases, scorer.remaining() - PROPOSER_CALLS)
        learning, validation = divided(task, min(cases, PRESETS[preset][1]))
        peer = PeerRun(task, scorer, validation, least_seen=_trial_size(len(validation)))
        return peer.search(lambda: optimise(peer, learning, preset))


def _trial_size(cases: int) -> int:
    return MINIBATCH if cases > MOST_WITHOUT_MINIBATCHES else cases


def _largest_preset(cases: int, scorings: int) -> str:
    """That the budget can finish. Failing that, the smallest, which the budget cuts short."""
    full_scorings = cases / TRIALS_FOR_EACH_FULL_SCORING * (cases > MOST_WITHOUT_MINIBATCHES)
    each = _trial_size(cases) + full_scorings
    return next((name for name, (trials, _) in PRESETS.items() if trials * each <= scorings), "light")

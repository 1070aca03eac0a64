"""A run as a version of the prompt, beside the one before it."""

import time

from promptvet.experiment.schema import Confirm
from promptvet.gate.pairing import Pairing
from promptvet.gate.standing import BY_SCORE, standings
from promptvet.journal.objective import objective_of
from promptvet.journal.records import Run
from promptvet.prompts.candidate import Candidate
from promptvet.results import EvalResult, Side
from promptvet.results.history import Version

ALPHA = Confirm().alpha


def best_of(run: Run) -> EvalResult | Side:
    assert run.result
    return run.result if isinstance(run.result, EvalResult) else run.result.winner or run.result.baseline


def pair_runs(old: Run, new: Run) -> Pairing:
    objective = objective_of(new) if old.scored_by == new.scored_by else BY_SCORE
    return Pairing(standings(old.final_cases(), objective), new.final_cases(), objective)


def version_of(run: Run, previous: Run | None) -> Version:
    started = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(run.started))
    version = Version(run=run.id, command=run.kind, experiment=run.name, started=started, outcome="unfinished")
    if not (result := run.result):
        return version
    best = best_of(run)
    if isinstance(result, EvalResult):
        split, summary, outcome = result.split, result.summary, result.outcome
    else:
        assert isinstance(best, Side)
        split, summary, outcome = "holdout" if best.holdout else "train", best.holdout or best.train, result.verdict
    own = {"version": Candidate(best.prompts, best.model, best.params).id[:8], "model": best.model}
    own_figures = {"outcome": outcome, "split": split, "summary": summary}
    if not previous or previous.scored_by != run.scored_by:
        return version.model_copy(update=own | own_figures)
    pairing = pair_runs(previous, run)
    lower = [name for name, each in pairing.changes.items() if each.after < each.before]
    return version.model_copy(update=own | own_figures | {"lower": lower, "regressed": list(pairing.drops(ALPHA))})

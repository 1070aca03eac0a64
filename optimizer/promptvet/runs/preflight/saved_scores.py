"""`--baseline F`: reads saved scores as the outcomes of a baseline that is never called."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path

from promptvet.cases.identity import expectation_hash
from promptvet.config.prompts import Candidate
from promptvet.errors import InputError
from promptvet.evaluation.objectives import SAVED_LABEL, LabelObjective, MacroF1
from promptvet.evaluation.records import Attempt, Evaluation, Outcome
from promptvet.evaluation.scoring import Scoring
from promptvet.hashing import digest
from promptvet.results import SavedScores
from promptvet.runs.setup import Experiment, SavedBaseline
from promptvet.verdict.baseline_file import BY_SCORE, Baseline, Standing, read_baseline_file
from promptvet_metrics import Case, Grade, Mark, Transcript
from promptvet_metrics.rubrics import Pairwise

SAVE_AGAIN = "save the old model's scores again, with `eval --split all --save-baseline`"
MOST_ATTEMPTS = 200
# The file rounds its figures.
ROUNDING = 1e-5
NO_SCORE = Attempt(None, None, "has no saved score")


def with_saved_scores(setup: Experiment, path: Path) -> Experiment:
    """Raises InputError unless they can stand in for the baseline, on most train and most held-out cases."""
    file, scoring = read_baseline_file(path), setup.scoring
    _check_comparable(setup, file, path)
    cases = {case.id: case for case in setup.cases.all}
    standings = {k: each for k, each in file.cases.items() if k in cases and each.content == expectation_hash(cases[k])}
    for name, side in (("train", setup.cases.train), ("held-out", setup.cases.holdout)):
        if 2 * (held := sum(case.id in standings for case in side)) < len(side):
            cause = f"has scores for only {held} of the {len(side)} {name} cases; the rest are new, changed or left out"
            raise InputError(f"{path}: {cause}. Restore the cases, or {SAVE_AGAIN}.")
    outcomes, labels = {}, _labels_by_hash(setup)
    for name, case in cases.items():
        attempts = _attempts(standings[name], case, scoring, labels) if name in standings else [NO_SCORE]
        if not attempts:
            raise InputError(f"{path}: is of an older format, with no {scoring.objective.name}. Please {SAVE_AGAIN}.")
        outcomes[name] = scoring.outcome(case, attempts)
    # A checkout makes a file look new, so its time counts only if that is the earlier.
    day = min(date.fromtimestamp(path.stat().st_mtime), file.saved_on or date.max)
    origin = SavedScores(file=str(path), model=file.model, saved_on=day.isoformat(), days_old=(date.today() - day).days)
    scores = digest({name: each.model_dump(exclude={"added"}) for name, each in sorted(file.cases.items())}, 8)
    candidate = Candidate({}, f"{file.model or 'the old model'} (saved scores {scores})")
    return replace(setup, saved=SavedBaseline(Evaluation(candidate, outcomes), frozenset(standings), origin))


def _check_comparable(setup: Experiment, file: Baseline, path: Path) -> None:
    now = setup.fingerprint()
    if changed := [part for part, saved in file.scored_by.items() if now.get(part) != saved]:
        judge = " With no `judge`, the experiment's `model` judges." if "judge" in changed else ""
        raise InputError(
            f"{path}: {' and '.join(changed)} changed since it was saved.{judge} Undo that, or {SAVE_AGAIN}."
        )
    if setup.claim == "cheaper":
        raise InputError(f"{path}: holds no costs, so `goal: cost` cannot be tested against it. Add `--no-worse`.")
    for name, metric in setup.scoring.judged:
        if isinstance(metric, Pairwise) and metric.against == "baseline":
            cause = f"needs the baseline's answers, and {path} holds only scores"
            raise InputError(f"{setup.source.place('metrics', name)}: {cause}. Leave out `--baseline`.")


def _labels_by_hash(setup: Experiment) -> dict[str, str]:
    objective = setup.scoring.objective
    if not isinstance(objective, MacroF1):
        return {}
    labels = {objective.label_text(case.expected) for case in setup.cases.all if objective.counts(case)}
    return {digest(each, 8): each for each in labels}


def _attempts(saved: Standing, case: Case, scoring: Scoring, labels: Mapping[str, str]) -> list[Attempt]:
    """The fewest attempts that give the saved score and share in the objective. None do if that share is missing."""
    objective = scoring.objective
    marks = {
        name: Mark(score, score >= scoring.names[name].threshold and name not in saved.vetoes, "a saved score")
        for name, score in saved.metrics.items()
        if name in scoring.names
    }

    def attempt(passed: bool, label: str | None = None) -> Attempt:
        transcript = None if label is None else Transcript("", data={SAVED_LABEL: label})
        return Attempt(transcript, Grade(saved.score, passed, marks, tuple(saved.vetoes)))

    if objective == BY_SCORE or not objective.counts(case):
        return [attempt(saved.passed)]
    if isinstance(objective, MacroF1):
        return [attempt(saved.passed, labels.get(each, "")) for each in saved.given]
    if saved.point is None:
        return []
    right, wrong = attempt(True), attempt(False)
    if isinstance(objective, LabelObjective):
        right, wrong = attempt(saved.passed, objective.label_text(case.expected)), attempt(saved.passed, "")
    counts = range(objective.attempts_needed, MOST_ATTEMPTS)
    tries = ([right] * hits + [wrong] * (count - hits) for count in counts for hits in range(count + 1))
    points = ((each, objective.point(Outcome(case, tuple(each), {}))) for each in tries)
    return next((each for each, point in points if abs(point - saved.point) < ROUNDING), [])

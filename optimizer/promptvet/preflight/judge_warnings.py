"""Reasons to doubt an experiment's judges."""

from collections import Counter
from collections.abc import Iterator, Sequence

from promptvet.cases.lock import Calibrated, Lock, open_lock
from promptvet.cases.shapes import steps_of
from promptvet.evaluation.scoring import Scoring
from promptvet.experiment.schema import Experiment
from promptvet.hashing import digest
from promptvet.models.routing import model_id
from promptvet.results.reasons import Reason, reason
from promptvet.runtime.setup import Setup
from promptvet_metrics import Case
from promptvet_metrics.grading import judged_in
from promptvet_metrics.judging.judged import Judged


def calibration_key(metric: Judged, settings: Experiment) -> str:
    """A calibration holds until the question, the threshold or a judge changes."""
    models = [settings.endpoint(alias) for alias in metric.panel(settings.judge_models)]
    question = metric.model_dump(mode="json", exclude_defaults=True, exclude={"weight", "veto", "judge", "part"})
    return digest([question, [[each.name, each.params] for each in models]])


def judge_warnings(setup: Setup) -> list[Reason]:
    """Those of a run that is to give a verdict."""
    settings, scoring = setup.settings, setup.scoring
    with open_lock(setup.lock_path) as lock:
        return [*self_judging(settings, scoring), *uncalibrated(settings, scoring, setup.cases.train, lock)]


def self_judging(settings: Experiment, scoring: Scoring) -> Iterator[Reason]:
    tested = {model_id(settings.endpoint(alias)) for alias in settings.searched_models}
    for alias in scoring.judge_models:
        if model_id(settings.endpoint(alias)) in tested:
            yield reason("warning.self_judging", alias=alias)


def uncalibrated(settings: Experiment, scoring: Scoring, train: Sequence[Case], lock: Lock) -> Iterator[Reason]:
    """Speaks of the judges that carry a veto, or that together carry most of the weight."""
    shares: Counter[str] = Counter()
    states, vetoes = {}, set()
    steps = [step for case in train for step in steps_of(case)] if scoring.judged else []
    for step in steps:
        applying = {name: each for name, each in scoring.metrics_for(step).items() if each.applies(step)}
        total = sum(each.weight for each in applying.values()) or 1
        for name, metric in applying.items():
            records = [
                lock.calibrations.get(calibration_key(each, settings))
                for each in judged_in(name, metric, step).values()
            ]
            if doubt := next(filter(None, map(_doubt, records)), None):
                states[name] = doubt
                shares.update({name: metric.weight / total / len(steps)})
                vetoes |= {name} if metric.veto else set()
    for name, state in states.items():
        if name in vetoes or (shares[name] and round(shares.total(), 9) > 0.5):
            kind = "warning.judge_of_veto" if name in vetoes else "warning.judge_of_weight"
            yield reason(kind, metric=name, share=shares[name], doubt=state)


def _doubt(record: Calibrated | None) -> Reason | None:
    if record and record.passed:
        return reason("calibration.doubt_weak", weakness=record.weakness) if record.weakness else None
    return reason("calibration.doubt_failed" if record else "calibration.doubt_uncalibrated")

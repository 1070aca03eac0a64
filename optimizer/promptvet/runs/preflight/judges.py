"""Checks an experiment's judges, the models that grade outputs, before a run that ends in a verdict.

A calibration compares a judge with labels, and the lock file keeps its outcome. A judge could decide the verdict if its
metric is a veto, or if it and others like it carry over half of the score's weight. If such a judge has failed its
calibration, the run is refused. If it has only never passed one, or is the model under test, the result names it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from promptvet.cases.fields import steps_of
from promptvet.cases.lock import LockedCalibration
from promptvet.config.settings import Settings
from promptvet.errors import InputError
from promptvet.evaluation.scoring import Scoring
from promptvet.models.routing import model_id
from promptvet.notices import Notice
from promptvet.runs.experiment import Experiment
from promptvet.verdict.locks import read_locks
from promptvet_metrics.grading import judged_in
from promptvet_metrics.judged import Judged
from promptvet_metrics.records import digest

FindFault = Callable[[LockedCalibration | None], Notice | None]
"""Returns what is wrong with a judge's calibration, if anything."""


def check_judges(experiment: Experiment) -> None:
    """Raises InputError if judges that have failed their calibration could decide the verdict."""
    if problems := list(_deciding_judges(experiment, _failure)):
        raise InputError(
            *(Notice("list.named", name=experiment.source.place("metrics"), reason=why) for why in problems)
        )


def judge_warnings(experiment: Experiment, models: Iterable[str] = ()) -> list[Notice]:
    """Returns the warnings about judges that lack a good calibration, or grade their own model's output.

    `models` are the aliases of any models under test besides the experiment's own.
    """
    own_output = self_judging(experiment.settings, experiment.scoring, models)
    return [*own_output, *_deciding_judges(experiment, _weakness)]


def self_judging(settings: Settings, scoring: Scoring, models: Iterable[str] = ()) -> Iterator[Notice]:
    """Yields a warning for each judge that is also a model under test: one of the experiment's, or of `models`."""
    tested = {model_id(settings.endpoint(alias)) for alias in [*settings.searched_models, *models]}
    for alias in scoring.judge_models:
        if model_id(settings.endpoint(alias)) in tested:
            yield Notice("warning.self_judging", alias=alias)


def calibration_key(metric: Judged, settings: Settings) -> str:
    """Returns the key under which the lock file stores a judged metric's calibration.

    The key changes with the question, the threshold or the judges, so an outdated calibration is never used.
    """
    judges = [settings.endpoint(alias) for alias in metric.panel(settings.judge_models)]
    question = metric.model_dump(mode="json", exclude_defaults=True, exclude={"weight", "veto", "judge", "part"})
    return digest([question, [[judge.name, judge.params] for judge in judges]])


def _deciding_judges(experiment: Experiment, find_fault: FindFault) -> Iterator[Notice]:
    """Yields a notice for each judged metric whose calibration has a fault, and that could decide the verdict."""
    scoring = experiment.scoring
    if not scoring.judged:
        return
    # A copy of the experiment has the same judges, so the other locks count too, after its own.
    locks = reversed(read_locks(experiment.lock_path).all)
    calibrations = {key: calibration for lock in locks for key, calibration in lock.calibrations.items()}
    steps = [step for case in experiment.cases.all for step in steps_of(case)]
    faults = {}
    # Each such metric's share of the score's weight, averaged over the steps (cases, or turns of conversations).
    shares: Counter[str] = Counter()
    with_veto = set()
    for step in steps:
        metrics = {name: metric for name, metric in scoring.metrics_for(step).items() if metric.applies(step)}
        total_weight = sum(metric.weight for metric in metrics.values()) or 1
        for name, metric in metrics.items():
            keys = [calibration_key(judged, experiment.settings) for judged in judged_in(name, metric, step).values()]
            reasons = [find_fault(calibrations.get(key)) for key in keys]
            if fault := next(filter(None, reasons), None):
                faults[name] = fault
                shares.update({name: metric.weight / total_weight / len(steps)})
                if metric.veto:
                    with_veto.add(name)

    have_most_weight = round(shares.total(), 9) > 0.5
    for name, fault in faults.items():
        if name in with_veto:
            yield Notice("warning.judge_of_veto", metric=name, doubt=fault)
        elif have_most_weight and shares[name]:
            yield Notice("warning.judge_of_weight", metric=name, share=shares[name], doubt=fault)


def _failure(calibration: LockedCalibration | None) -> Notice | None:
    return Notice("calibration.doubt_failed") if calibration and not calibration.passed else None


def _weakness(calibration: LockedCalibration | None) -> Notice | None:
    """Returns why a calibration does not vouch for its judge, or None if it does."""
    if not calibration:
        return Notice("calibration.doubt_uncalibrated")
    if calibration.passed and calibration.weakness:
        return Notice("calibration.doubt_weak", weakness=calibration.weakness)
    return _failure(calibration)

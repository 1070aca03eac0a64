"""What to warn of before a run: faults in the case set, and reasons to doubt the judges."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from promptvet.cases.fields import DRAFT, PASSAGE, slice_value, source_of, status_of, steps_of
from promptvet.cases.identity import bare
from promptvet.cases.lock import Calibrated, Lock, open_lock
from promptvet.cases.split import CaseSet
from promptvet.config.settings import Settings
from promptvet.evaluation.scoring import Scoring
from promptvet.hashing import digest
from promptvet.models.routing import model_id
from promptvet.notices import Notice
from promptvet.runs.experiment import Experiment
from promptvet.stats import cases_to_show_a_loss
from promptvet_metrics import Case
from promptvet_metrics.grading import judged_in
from promptvet_metrics.judged import Judged
from promptvet_metrics.records import labels_of
from promptvet_metrics.values import normal, quote

SHOWN = 3


def case_warnings(cases: CaseSet, alpha: float) -> Iterator[Notice]:
    if drafts := sum(status_of(case) == DRAFT for case in cases.train):
        yield Notice("generate.drafts_in_train", count=drafts)
    yield from _copies(cases)
    yield from _near_copies(cases)
    yield from _leaks(cases)
    yield from _unknown_sources(cases)
    yield from _spellings(cases)
    yield from _small_slices(cases, alpha)


def _some(items: Sequence[str]) -> str:
    return "; ".join([*items[:SHOWN], *["…"] * (len(items) > SHOWN)])


def _locations(cases: CaseSet, sets: Sequence[Sequence[str]]) -> str:
    return _some([" and ".join(cases.locations[each] for each in ids[:2]) for ids in sets])


def _copies(cases: CaseSet) -> Iterator[Notice]:
    by_content, by_question = defaultdict(list), defaultdict(list)
    for case in cases.all:
        by_content[cases.identity.content(case)].append(case)
        by_question[cases.identity.question(case)].append(case)
    copies = [each for each in by_content.values() if len(each) > 1]
    answers = [
        {normal(case.expected): case.id for case in each if case.expected is not None} for each in by_question.values()
    ]
    if conflicts := [list(each.values()) for each in answers if len(each) > 1]:
        yield (Notice("warning.conflicts", count=len(conflicts), places=_locations(cases, conflicts)))
    if copies:
        yield (
            Notice(
                "warning.duplicates",
                count=sum(len(each) - 1 for each in copies),
                places=_locations(cases, [[case.id for case in each] for each in copies]),
            )
        )


def _leaks(cases: CaseSet) -> Iterator[Notice]:
    unrepeated, confirmable = cases.identity.unrepeated(cases.holdout, cases.train), cases.confirmable
    for found, kept, kind in (
        (cases.holdout, unrepeated, "warning.leaks"),
        (unrepeated, confirmable, "warning.near_leaks"),
    ):
        ids = {case.id for case in kept}
        if locations := [cases.locations[case.id] for case in found if case.id not in ids]:
            yield Notice(kind, count=len(locations), places=_some(locations))


def _unknown_sources(cases: CaseSet) -> Iterator[Notice]:
    """A mistyped id would let a paraphrase of a train case into the verdict."""
    known = {None, *(case.id for case in [*cases.all, *cases.rejected])}
    if lost := [case for case in cases.confirmable if source_of(case) not in known and not case.get(PASSAGE)]:
        yield Notice("warning.unknown_sources", count=len(lost), places=_some([cases.locations[c.id] for c in lost]))


def _near_copies(cases: CaseSet) -> Iterator[Notice]:
    by_id = {case.id: case for case in cases.all}
    wordings = [{cases.identity.content(by_id[each]): each for each in ids} for ids in cases.near]
    if near := [list(each.values()) for each in wordings if len(each) > 1]:
        yield Notice(
            "warning.near_duplicates", count=sum(len(each) - 1 for each in near), places=_locations(cases, near)
        )


def _spellings(cases: CaseSet) -> Iterator[Notice]:
    labels, spellings = labels_of(cases.all), defaultdict[str, dict[str, str]](dict)
    for each, label in labels.items():
        if any(map(str.isalpha, label)):
            spellings[bare(label)].setdefault(label, each)
    if several := [each for each in spellings.values() if len(each) > 1]:
        found = [" and ".join(f"{quote(k)} at {cases.locations[v]}" for k, v in each.items()) for each in several]
        yield Notice("warning.spellings", labels=_some(found))


def _small_slices(cases: CaseSet, alpha: float) -> Iterator[Notice]:
    fields = cases.identity.settings.cases.slices
    groups = {(f, slice_value(case, f), cases.observations[case.id]) for f in fields for case in cases.confirmable}
    sizes = Counter(each[:2] for each in groups)
    if sizes:
        # Holm's correction tests the worst slice at this share of alpha.
        least = cases_to_show_a_loss(alpha / len(sizes))
        values = sorted({(field, slice_value(case, field)) for field in fields for case in cases.all})
        if small := [
            f"{field} = {value} has {sizes[field, value]}" for field, value in values if sizes[field, value] < least
        ]:
            yield (Notice("warning.small_slices", count=len(small), least=least, slices=_some(small)))


def calibration_key(metric: Judged, settings: Settings) -> str:
    """A calibration holds until the question, the threshold or a judge changes."""
    models = [settings.endpoint(alias) for alias in metric.panel(settings.judge_models)]
    question = metric.model_dump(mode="json", exclude_defaults=True, exclude={"weight", "veto", "judge", "part"})
    return digest([question, [[each.name, each.params] for each in models]])


def judge_warnings(setup: Experiment) -> list[Notice]:
    """Those of a run that is to give a verdict."""
    settings, scoring = setup.settings, setup.scoring
    with open_lock(setup.lock_path) as lock:
        return [*self_judging(settings, scoring), *uncalibrated(settings, scoring, setup.cases.train, lock)]


def self_judging(settings: Settings, scoring: Scoring) -> Iterator[Notice]:
    tested = {model_id(settings.endpoint(alias)) for alias in settings.searched_models}
    for alias in scoring.judge_models:
        if model_id(settings.endpoint(alias)) in tested:
            yield Notice("warning.self_judging", alias=alias)


def uncalibrated(settings: Settings, scoring: Scoring, train: Sequence[Case], lock: Lock) -> Iterator[Notice]:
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
            yield Notice(kind, metric=name, share=shares[name], doubt=state)


def _doubt(record: Calibrated | None) -> Notice | None:
    if record and record.passed:
        return Notice("calibration.doubt_weak", weakness=record.weakness) if record.weakness else None
    return Notice("calibration.doubt_failed" if record else "calibration.doubt_uncalibrated")

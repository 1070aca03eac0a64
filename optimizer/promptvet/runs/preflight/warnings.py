"""What a user is told before `optimize` or `vet` spends anything. `validate` gives the warnings of `optimize`.

The file has three sections:

1. Errors for a run that could give no verdict.
2. Statistical power, and the lists of warnings for each command. A look is one significance test of a finalist on the
   held-out cases. Each further look at the same cases halves alpha.
3. Warnings about the cases, such as duplicates, or held-out cases that repeat train cases.

A `Plan` is an experiment with the claim to be tested and its baseline. A `Notice` is a translatable message.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from promptvet.cases.fields import (
    DRAFT,
    PASSAGE_FIELD,
    Conversation,
    SimulatedCase,
    slice_value,
    source_of,
    status_of,
)
from promptvet.cases.identity import bare
from promptvet.cases.lock import open_lock
from promptvet.cases.split import CaseSet, excluding
from promptvet.config.files import MAX_REPEATED_ATTEMPTS
from promptvet.config.settings import AgentSettings
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet.runs.budget import check_search_budget
from promptvet.runs.experiment import Experiment, Plan
from promptvet.runs.preflight.case_checks import template_warnings
from promptvet.runs.preflight.judges import judge_warnings
from promptvet.stats import cases_to_show_a_loss, smallest_gain, unseen_rate
from promptvet.verdict.anchor import anchor_for, is_outdated, score_key
from promptvet.verdict.locks import read_locks
from promptvet.verdict.looks import LookCounter, PastRuns, alpha_at, scoring_parts, version_key
from promptvet_metrics import Case
from promptvet_metrics.records import digest, excerpt, labels_of, normal

# Held-out cases get a warning if the smallest gain that they can confirm exceeds `confirm.min_gain` by more than this.
LARGE_GAIN = 0.15
# The most places or examples that one warning lists.
MAX_LISTED = 3


# Errors for a run that could give no verdict


def check_can_optimize(plan: Plan) -> None:
    """Raises InputError unless there is a prompt to change, a case to confirm on, and a budget for both."""
    check_can_change(plan.experiment)
    check_has_train(plan.experiment, fix=Notice("warning.no_train_to_search"))
    check_can_confirm(plan)
    check_search_budget(plan)


def check_can_change(experiment: Experiment) -> None:
    """Raises InputError unless the experiment has a live agent and a prompt."""
    if experiment.settings.agent.recorded:
        raise InputError(Notice("warning.recorded", place=experiment.source.place("agent")))
    if not experiment.baseline.prompts:
        raise InputError(Notice("warning.no_prompt", place=experiment.source.place("prompt")))


def check_has_train(experiment: Experiment, fix: Notice) -> None:
    """Raises InputError if every case is held out."""
    if not experiment.cases.train:
        raise InputError(Notice("warning.no_train", fix=fix))


def check_repeat(experiment: Experiment) -> None:
    """Raises InputError if `confirm.repeat` is too low for the objective or a veto's allowance, or far too high."""
    settings, scoring = experiment.settings, experiment.scoring
    repeat = settings.confirm.repeat
    if not repeat:
        return
    if repeat < scoring.objective.attempts_needed:
        raise InputError(Notice("warning.repeat_for_objective", needed=scoring.objective.attempts_needed))
    if repeat < settings.run.repeat and any(rule is not True for rule in scoring.vetoes.values()):
        raise InputError(Notice("warning.repeat_for_veto", needed=settings.run.repeat))
    if repeat > 1 and repeat * len(experiment.cases.holdout) > MAX_REPEATED_ATTEMPTS:
        raise InputError(Notice("warning.repeat_too_high", most=MAX_REPEATED_ATTEMPTS))


def check_can_confirm(plan: Plan) -> None:
    """Raises InputError unless some held-out case is unseen and counts for the objective, and any anchor is usable."""
    experiment = plan.experiment
    if any(map(experiment.scoring.objective.counts, plan.testable)):
        _check_anchor(plan)
        return
    place = experiment.source.place("cases", "holdout")
    if experiment.shown:
        raise InputError(Notice("warning.all_shown", place=place, count=len(experiment.shown)))
    problem = Notice("warning.none_held_out", place=place)
    if any(status_of(case) == DRAFT for case in experiment.cases.train):
        problem = Notice("list.sentences", items=[problem, Notice("warning.approve_drafts")])
    raise InputError(problem)


def _check_anchor(plan: Plan) -> None:
    """Raises InputError if the claim must hold against an anchor whose scores are from other metrics."""
    if plan.claim.needs_gain or plan.resets_anchor:
        return
    experiment = plan.experiment
    baseline = version_key(plan.baseline.candidate, experiment.settings)
    scoring = digest(scoring_parts(experiment.fingerprint()))
    keys = (score_key(experiment.cases.identity.as_text(case)) for case in plan.testable)
    anchor = anchor_for(read_locks(experiment.lock_path), baseline, scoring, keys)
    if anchor and is_outdated(anchor, baseline, scoring):
        raise InputError(Notice("verdict.anchor_outdated", lock=str(experiment.lock_path), run=anchor.run))


# Statistical power, and each command's warnings


@dataclass(frozen=True)
class PlannedLook:
    """The look at the held-out cases that a new finalist would get.

    Attributes:
        number: Which look at these cases it is, from 1.
        alpha: The level that it is tested at, which falls with each look.
        cases: How many independent cases count for the objective.
        fresh: How many cases must be added for it to be a first look again.
    """

    number: int
    alpha: float
    cases: int
    fresh: int


def next_look(plan: Plan, past: PastRuns) -> PlannedLook:
    """Returns the look that a new finalist would get, counting the earlier looks in the lock files and the journal."""
    experiment = plan.experiment
    cases = plan.testable
    # Opening the lock creates its file, which is then there to commit even before the first look.
    with open_lock(experiment.lock_path):
        counter = LookCounter(cases, experiment.cases.identity, read_locks(experiment.lock_path), past.looks())
    number = counter.next_number
    groups = {experiment.cases.observations[case.id] for case in cases if experiment.scoring.objective.counts(case)}
    alpha = alpha_at(number, experiment.settings.confirm.alpha)
    return PlannedLook(number=number, alpha=alpha, cases=len(groups), fresh=counter.new_cases_needed)


def describe_power(plan: Plan, look: PlannedLook) -> tuple[Notice, bool]:
    """Returns a message on what a look can confirm, and whether to show the message as a warning.

    It is a warning if the cases were looked at before, or are too few to confirm the claim at all. How many more are
    needed depends on the scores, so that is left to the result (`runs/advice.py`).
    """
    if plan.experiment.locked_away:
        return Notice("sealing.locked_away", count=plan.experiment.locked_away), False
    confirm = plan.experiment.settings.confirm
    notes = [Notice("vet.look", number=look.number, alpha=look.alpha, cases=look.cases)]
    if plan.claim.needs_gain:
        gain = smallest_gain(look.cases, look.alpha, confirm.min_gain)
        can_confirm = gain is not None
        notes.append(Notice("vet.no_gain") if gain is None else Notice("vet.smallest_gain", gain=gain))
    else:
        # Even identical outputs leave room for this loss on cases that were not seen.
        loss = unseen_rate(look.cases, look.alpha)
        can_confirm = loss < confirm.margin
        notes.append(
            Notice("vet.fits_margin" if can_confirm else "vet.misses_margin", loss=loss, margin=confirm.margin)
        )
    if look.number > 1:
        notes.append(Notice("vet.restore_at_half", alpha=confirm.alpha))
        if plan.experiment.cases.train:
            notes.append(Notice("vet.try_on_train"))
    return Notice("vet.outlook", notes=notes), look.number > 1 or not can_confirm


def vet_warnings(plan: Plan, look: PlannedLook, models: Iterable[str]) -> list[Notice]:
    """Returns the warnings before a `vet` of these `models`, apart from the one that `describe_power` gives."""
    experiment = plan.experiment
    # A baseline from a git revision is not the prompt that the user's files hold.
    about_the_prompt = [] if plan.baseline.revision else template_warnings(experiment)
    about_the_cases = [*_shown(experiment), *case_warnings(experiment.cases, look.alpha, experiment.is_sealed)]
    return [*about_the_prompt, *about_the_cases, *judge_warnings(experiment, models)]


def search_warnings(plan: Plan, look: PlannedLook) -> list[Notice]:
    """Returns the warnings before a search, which `validate` gives too."""
    experiment = plan.experiment
    return [
        *template_warnings(experiment),
        *_shown(experiment),
        *case_warnings(experiment.cases, look.alpha, experiment.is_sealed),
        *_power_warnings(plan, look),
        *judge_warnings(experiment),
        *_missing_goals(experiment),
        *_examples_inside_text(experiment),
    ]


def _shown(experiment: Experiment) -> Iterator[Notice]:
    if experiment.shown:
        yield Notice("warning.shown", count=len(experiment.shown))


def _power_warnings(plan: Plan, look: PlannedLook) -> Iterator[Notice]:
    """Yields a warning if the held-out cases have been looked at before, or are too few to confirm much."""
    if look.number > 1:
        yield Notice("warning.looks", looks=look.number - 1, alpha=look.alpha)
    gain = smallest_gain(look.cases, look.alpha, plan.claim.bar)
    if gain is None:
        yield Notice("warning.too_few", cases=look.cases)
    elif not plan.claim.needs_gain and gain > 0:
        yield Notice("warning.too_few_for_margin", cases=look.cases)
    elif gain > LARGE_GAIN + plan.experiment.settings.confirm.min_gain:
        yield Notice("warning.only_large_gain", cases=look.cases, gain=gain)


def _missing_goals(experiment: Experiment) -> Iterator[Notice]:
    """Yields a warning if there is a simulated user, and some cases give it no goal."""
    field = experiment.settings.goal_field
    ids = [case.id for case in experiment.cases.all if not isinstance(case, (SimulatedCase, Conversation))]
    if field and ids:
        yield Notice("simulation.no_goal", count=len(ids), field=field, place=experiment.cases.locations[ids[0]])


def _examples_inside_text(experiment: Experiment) -> Iterator[Notice]:
    """Yields a warning if the search's examples would go inside a text prompt, and not be chat turns."""
    settings = experiment.settings
    is_text = any(isinstance(content, str) for content in experiment.baseline.prompts.values())
    has_examples = settings.search.examples and not all(case.attachments for case in experiment.cases.all)
    if is_text and settings.agent == AgentSettings() and has_examples:
        yield Notice("warning.text_prompt")


# Warnings about the cases


def case_warnings(cases: CaseSet, alpha: float, is_sealed: bool = False) -> Iterator[Notice]:
    """Yields a warning for each kind of fault in the cases. `alpha` is the level that the verdict will test at."""
    if drafts := sum(status_of(case) == DRAFT for case in cases.train):
        yield Notice("generate.drafts_in_train", count=drafts)
    yield from _conflicts(cases)
    yield from _duplicates(cases)
    yield from _near_duplicates(cases)
    yield from _leaks(cases)
    yield from _unknown_sources(cases)
    yield from _label_spellings(cases)
    yield from _small_slices(cases, alpha, is_sealed)


def _conflicts(cases: CaseSet) -> Iterator[Notice]:
    """Yields a warning if one input has several expected answers."""
    ids_by_answer: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for case in cases.all:
        answers = ids_by_answer[cases.identity.question(case)]
        if case.expected is not None:
            answers[normal(case.expected)] = case.id
    if groups := [list(ids.values()) for ids in ids_by_answer.values() if len(ids) > 1]:
        yield Notice("warning.conflicts", count=len(groups), places=_pairs_of_places(cases, groups))


def _duplicates(cases: CaseSet) -> Iterator[Notice]:
    ids_by_content = defaultdict(list)
    for case in cases.all:
        ids_by_content[cases.identity.content(case)].append(case.id)
    if groups := [ids for ids in ids_by_content.values() if len(ids) > 1]:
        copies = sum(len(ids) - 1 for ids in groups)
        yield Notice("warning.duplicates", count=copies, places=_pairs_of_places(cases, groups))


def _near_duplicates(cases: CaseSet) -> Iterator[Notice]:
    """Yields a warning if some cases are nearly, but not exactly, the same."""
    by_id = {case.id: case for case in cases.all}
    groups = []
    for ids in cases.near:
        # Exact copies have their own warning, so each distinct content counts once here.
        id_by_content = {cases.identity.content(by_id[case_id]): case_id for case_id in ids}
        if len(id_by_content) > 1:
            groups.append(list(id_by_content.values()))
    if groups:
        copies = sum(len(ids) - 1 for ids in groups)
        yield Notice("warning.near_duplicates", count=copies, places=_pairs_of_places(cases, groups))


def _leaks(cases: CaseSet) -> Iterator[Notice]:
    """Yields a warning for the held-out cases that repeat a train case, and another for those that nearly do."""
    unrepeated = cases.identity.unrepeated(cases.holdout, cases.train)
    if repeats := excluding(cases.holdout, unrepeated):
        yield Notice("warning.leaks", count=len(repeats), places=_places(cases, repeats))
    if near_repeats := excluding(unrepeated, cases.confirmable):
        yield Notice("warning.near_leaks", count=len(near_repeats), places=_places(cases, near_repeats))


def _unknown_sources(cases: CaseSet) -> Iterator[Notice]:
    """Yields a warning for held-out cases whose `promptvet_source` (the case that they derive from) names no case.

    With a mistyped source, a paraphrase of a train case would count as unseen in the verdict.
    """
    known = {None, *(case.id for case in [*cases.all, *cases.rejected])}
    if orphans := [case for case in cases.confirmable if source_of(case) not in known and not case.get(PASSAGE_FIELD)]:
        yield Notice("warning.unknown_sources", count=len(orphans), places=_places(cases, orphans))


def _label_spellings(cases: CaseSet) -> Iterator[Notice]:
    """Yields a warning if a label is spelled in several ways, with the first case that has each.

    A spelling that only held-out cases have is not quoted.
    """
    first_ids: defaultdict[str, dict[str, str]] = defaultdict(dict)
    labels = labels_of(cases.all)
    for case_id, label in labels.items():
        if any(map(str.isalpha, label)):
            first_ids[bare(label)].setdefault(label, case_id)
    in_train = {labels[case.id] for case in cases.train}
    listed = []
    for id_by_spelling in first_ids.values():
        if len(id_by_spelling) > 1:
            spellings = [
                Notice(
                    "phrase.spelling",
                    label=excerpt(label) if label in in_train else "…",
                    place=cases.locations[case_id],
                )
                for label, case_id in id_by_spelling.items()
            ]
            listed.append(Notice("phrase.spellings", spellings=spellings))
    if listed:
        yield Notice("warning.spellings", labels=_first_few(listed))


def _small_slices(cases: CaseSet, alpha: float, is_sealed: bool) -> Iterator[Notice]:
    """Yields a warning if a slice has too few independent held-out cases to show a loss.

    A slice is the set of cases that share one value of a field in `cases.slices`, such as "language = fr".
    """
    fields = cases.identity.settings.cases.slices
    groups_by_slice = defaultdict(set)
    for field in fields:
        for case in cases.confirmable:
            groups_by_slice[field, slice_value(case, field)].add(cases.observations[case.id])
    if not groups_by_slice:
        return
    # Holm's correction tests the worst slice at this share of alpha.
    min_size = cases_to_show_a_loss(alpha / len(groups_by_slice))
    small = []
    # A value that only one held-out case has, or only sealed ones, would show that case's field.
    in_train = {(field, slice_value(case, field)) for field in fields for case in cases.train}
    shared = {name for name, groups in groups_by_slice.items() if len(groups) > 1 and not is_sealed}
    for field, value in sorted(in_train | shared):
        size = len(groups_by_slice[field, value])
        if size < min_size:
            small.append(Notice("phrase.slice_size", slice=f"{field} = {value}", cases=size))
    if small:
        yield Notice("warning.small_slices", count=len(small), least=min_size, slices=_first_few(small))


def _places(cases: CaseSet, listed: Sequence[Case]) -> Notice:
    return _first_few([cases.locations[case.id] for case in listed])


def _pairs_of_places(cases: CaseSet, groups: Sequence[Sequence[str]]) -> Notice:
    """Returns where the first two cases of each group of ids are."""
    places = cases.locations
    return _first_few([Notice("phrase.place_pair", first=places[ids[0]], rest=places[ids[1]]) for ids in groups])


def _first_few(items: Sequence[str]) -> Notice:
    """Joins the first `MAX_LISTED` items, and marks any further ones with an ellipsis: "a; b; c; …"."""
    shown = list(items[:MAX_LISTED])
    if len(items) > MAX_LISTED:
        shown.append("…")
    return Notice("list.semicolons", items=shown)

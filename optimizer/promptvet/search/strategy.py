"""The `Strategy` interface, and `run_search`, which runs a strategy and summarises what it found.

A strategy tries candidates (trials) on the train cases, and chooses a finalist: the one trial that goes on to be tested
on the held-out cases. `runs/search_selector.py` calls `run_search`. The functions after it build the summary: the
Pareto front, the changes that led to the finalist, and the cases whose expected answers look wrong.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from promptvet.config.settings import Settings
from promptvet.errors import OutOfBudget
from promptvet.evaluation.comparison import compare
from promptvet.evaluation.objectives import failures_of
from promptvet.notices import Notice
from promptvet.records import Evaluation
from promptvet.results import BlindScore, FrontPoint, Lesson, Suspect, Worth
from promptvet.search.ranking import Ranking, ranking_for
from promptvet.search.recipe import Trial
from promptvet.search.sampling import Opening
from promptvet.search.scorer import Scorer
from promptvet.search.task import Task

# Latencies within this ratio count as equal, as they vary from call to call.
LATENCY_NOISE = 1.25
# The share of the agent's calls whose prompt has few-shot examples, in a search that tries few sets of them, or many.
SHARE_WITH_FEW_EXAMPLE_SETS = 0.15
SHARE_WITH_MANY_EXAMPLE_SETS = 0.5


@dataclass(frozen=True)
class Choice:
    """What a strategy returns.

    Attributes:
        finalist: A trial that the strategy settled as `kept`, or the baseline if nothing beat it.
        out_of_budget: Whether the budget ended the search.
        pieces: The rules and examples that the search added to the finalist, each with its measured gain.
        remarks: Messages for the user about how the search went.
    """

    finalist: Trial
    out_of_budget: bool = False
    pieces: Sequence[Worth] = ()
    remarks: Sequence[Notice] = ()


class Outline(NamedTuple):
    """What is known of a search before it starts.

    The baseline is first scored on so many `cases`. The user gives `variants` other prompts, there are `parts` main
    parts to rewrite, and a prompt may show `examples`. The budget has `room` for so many scorings.
    """

    settings: Settings
    cases: int
    variants: int
    parts: int
    examples: int
    room: float


class Forecast(NamedTuple):
    """What a strategy typically does, from which `validate` estimates its cost."""

    scorings: float
    """How often it scores a candidate other than the baseline on a case."""
    proposals: float
    """How often it asks the proposer model."""
    example_share: float
    """The share of the agent's calls whose prompt has few-shot examples."""
    finalist_chance: float = 1
    read_share: float = 1
    """The share of the train cases that the proposer model reads."""
    reads_answers: bool = True
    """Whether it reads the agent's answers too."""


class Strategy(ABC):
    """A search algorithm. `RandomExamples`, in `strategies/__init__.py`, is a short example.

    Its choices must depend only on the task, the seed and the scores, because `--resume` runs it again from the start.
    """

    opening: Opening | None = None
    """The sample on which it needs the baseline scored before it starts, or None for every train case.

    It may be given more. With a veto it always is: a winner must keep that on every train case.
    """
    needs_proposer = False
    """Whether it works through the proposer model, and so can only change the prompt, to raise the score."""
    quotes_cases = False
    """Whether it gives examples by having an instruction quote train cases."""

    def min_scorings(self, cases: int, variants: int) -> int:
        """Returns the smallest useful budget, in scorings (one candidate on one case), not counting the baseline's.

        `cases` is the number that the baseline is first scored on, and `variants` of the user's own prompts to try.
        """
        return cases

    def forecast(self, outline: Outline) -> Forecast:
        """Returns what it typically does. By default, it uses all its room, and never asks the proposer model."""
        return Forecast(outline.room, proposals=0, example_share=SHARE_WITH_MANY_EXAMPLE_SETS)

    @abstractmethod
    def run(self, task: Task, scorer: Scorer) -> Choice:
        """Searches, and returns the finalist. If OutOfBudget escapes, the trial kept last becomes the finalist."""


@dataclass(frozen=True)
class SearchResult:
    """What a search found."""

    best: Trial
    gain: float
    """The best trial's lead over the baseline, on the train cases that are not its examples."""
    blind: BlindScore | None
    trials: list[Trial]
    """The trials that were scored on at least one case, the baseline first."""
    out_of_budget: bool
    pieces: list[Worth]
    front: list[FrontPoint]
    """The Pareto front of objective, cost and latency."""
    remarks: list[Notice]
    learned: list[Lesson]
    """Each change on the way from the baseline to the best trial."""
    suspects: list[Suspect]
    """The failing cases whose expected answer the proposer model doubts."""


def run_search(strategy: Strategy, task: Task, scorer: Scorer) -> SearchResult:
    """Runs a strategy until it ends or the budget does. Raises ValueError if it did not keep its finalist."""
    try:
        choice = strategy.run(task, scorer)
    except OutOfBudget:
        choice = Choice(scorer.best, out_of_budget=True)
    best = choice.finalist
    if scorer.settled_as(best) != "kept":
        raise ValueError("A strategy's finalist must be a trial that it kept.")

    trials = [trial for trial in scorer.trials if trial.scored_ids]
    for trial in trials:
        if trial.state == "racing" or not scorer.settled_as(trial):
            scorer.settle(trial, "dropped", Notice("trial.why_out_of_budget"))

    ranking = ranking_for(task, scorer.baseline)
    return SearchResult(
        best=best,
        gain=ranking.lead(best, scorer.baseline, best.scored_ids).gain,
        blind=_blind_score(task, best, scorer.trials),
        trials=trials,
        out_of_budget=choice.out_of_budget,
        pieces=list(choice.pieces),
        front=pareto_front(task, trials, best, ranking),
        remarks=list(choice.remarks),
        learned=_lessons(task, best, scorer.trials),
        suspects=_suspects(task, best, scorer.trials),
    )


def _blind_score(task: Task, best: Trial, trials: Sequence[Trial]) -> BlindScore | None:
    """Returns the score of the last trial, on the way to the best, that was written without reading the blind cases."""
    baseline, trial = trials[0], best
    while trial.read_ids:
        known_ids = trial.read_ids | trial.example_ids
        blind_ids = [case_id for case_id in trial.scored_ids if case_id not in known_ids]
        paired = compare(baseline.evaluation, trial.evaluation.on(blind_ids), task.objective)
        if paired.counted.pairs:
            before, after = paired.values
            return BlindScore(trial=trial.number, cases=len(paired.pairs), baseline=before, winner=after)
        trial = trials[trial.parent or 0]
    return None


def pareto_front(task: Task, trials: Sequence[Trial], best: Trial, ranking: Ranking) -> list[FrontPoint]:
    """Returns the trials that break no veto (hard constraint) and that no other trial dominates, cheapest first.

    The best trial is always included. Only fully scored trials compete, except that a model with no such trial is
    represented by its trial with the most scored cases. All are measured on the baseline's cases.
    """
    eligible = [trial for trial in trials if trial is best or not ranking.excess_violations(trial, trial.scored_ids)]
    baseline = trials[0].evaluation
    evaluations = {trial.number: trial.evaluation.on_cases_of(baseline) for trial in eligible}
    points = [_front_point(task, number, scored) for number, scored in evaluations.items() if scored.answered]

    finished = [point for point in points if point.cases == len(baseline.results)]
    finished_models = {point.model for point in finished}
    furthest_by_model = {}
    for point in sorted(points, key=lambda point: (point.cases, point.objective)):
        if point.model not in finished_models:
            furthest_by_model[point.model] = point

    contenders = [*finished, *furthest_by_model.values()]
    front = [
        point
        for point in contenders
        if point.trial == best.number or not any(dominates(other, point) for other in contenders)
    ]
    return sorted(front, key=lambda point: (_cost(point), point.trial))


def dominates(point: FrontPoint, other: FrontPoint) -> bool:
    """Returns whether `point` is better than `other` in objective or cost, and no worse in either or in latency.

    A trial never dominates one that was scored on more cases. Of two equal trials, the earlier dominates.
    """
    if point.objective < other.objective or _cost(point) > _cost(other) or point.cases < other.cases:
        return False
    if (point.latency_ms or 0) > LATENCY_NOISE * (other.latency_ms or 0):
        return False
    return point.objective > other.objective or _cost(point) < _cost(other) or point.trial < other.trial


def _front_point(task: Task, number: int, evaluation: Evaluation) -> FrontPoint:
    return FrontPoint(
        trial=number,
        model=evaluation.candidate.model,
        objective=task.objective.value(list(evaluation.results.values())) or 0,
        cases=len(evaluation.results),
        tokens=evaluation.cost(priced=False),
        usd=evaluation.cost(priced=True) if task.priced else None,
        latency_ms=evaluation.latency_ms,
    )


def _cost(point: FrontPoint) -> float:
    return point.tokens if point.usd is None else point.usd


def _lessons(task: Task, best: Trial, trials: Sequence[Trial]) -> list[Lesson]:
    """Returns each change on the way from the baseline to the best trial. `trials` are all of them, by number."""
    lessons: list[Lesson] = []
    trial = best
    while trial.parent is not None:
        parent = trials[trial.parent]
        paired = compare(parent.evaluation, trial.evaluation, task.objective)
        lesson = Lesson(
            trial=trial.number,
            proposer=trial.proposer,
            change=trial.change,
            findings=trial.insight.findings if trial.insight else "",
            fixed=[case_id for case_id in paired.fixed if case_id not in trial.example_ids],
            broke=paired.broken,
        )
        lessons.insert(0, lesson)
        trial = parent
    return lessons


def _suspects(task: Task, best: Trial, trials: Sequence[Trial]) -> list[Suspect]:
    """Returns the cases whose expected answer the proposer doubts, unless the best trial has passed them."""
    doubts: dict[str, str] = {}
    for trial in trials:
        if trial.insight:
            doubts.update(trial.insight.suspects)
    failed = [failure.case for failure in failures_of(best.evaluation, task.objective)]
    not_run = [case for case in task.train if case.id not in best.scored_ids]
    return [
        Suspect(id=case.id, input=case.input, expected=case.expected, why=doubts[case.id])
        for case in failed + not_run
        if case.id in doubts
    ]

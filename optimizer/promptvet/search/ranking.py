"""Decides which of two trials (scored candidates) is better: by vetoes first, then by the search's goal, then by cost.

Every strategy compares trials through a `Ranking`, which `ranking_for` picks by `search.goal`. The terms used here:

- The baseline is the user's current prompt. The incumbent is the best trial so far, which a new trial must beat.
- A veto is a metric that acts as a hard constraint. A trial breaks a veto by violating it more often than is allowed,
  and repairs a veto by violating it less often than a rival that breaks it.
- The finalist is confirmed if it passes a significance test on the held-out cases, after the search. For `goal: cost`,
  that test allows a loss of up to the margin.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from promptvet.evaluation.comparison import VetoCount, compare, count_vetoes
from promptvet.evaluation.objectives import FALSE_POSITIVES
from promptvet.notices import Notice
from promptvet.search.recipe import Trial
from promptvet.search.task import Task
from promptvet.stats import LIKELY, shortfall, spread, standard_error
from promptvet_metrics.metric import MaxRate


@dataclass(frozen=True)
class Lead:
    """A paired comparison of two trials. `gain` is how far the first is ahead in the objective, over `cases` cases."""

    gain: float
    error_on_train: float
    """The gain's standard error as an estimate for all the rival's cases. It is 0 once they are all scored."""
    error_on_new_cases: float
    """The gain's standard error as an estimate for other cases of the same kind."""
    spread: float
    """The standard deviation of the paired differences."""
    cases: int
    worse: int
    """The number of cases on which the first trial does worse."""


class Rank(NamedTuple):
    """A trial's sort key. Lower is better, and the fields are compared in order.

    So `Rank(0, -0.02, 900, 400)` beats `Rank(1, -0.30, 500, 200)`: no gain or saving makes up for a broken veto.
    """

    excess_violations: int
    shortfall: float
    """For `goal: quality`, the loss against the incumbent. For `goal: cost`, see `CostRanking._doubt`."""
    cost: float
    prompt_chars: int

    def beats(self, other: "Rank") -> bool:
        """Returns whether this rank is better. A shorter prompt alone is not enough."""
        return self._replace(prompt_chars=0) < other._replace(prompt_chars=0)


class Ranking(ABC):
    """Compares the trials of one search. In every method, `ids` are train cases that the trial has been scored on."""

    wants_shorter_prompts: ClassVar[bool]
    """Whether it pays to ask the proposer model to shorten the instruction."""
    resumes_paused_settings: ClassVar[bool]
    """Whether a paused trial of another model or other parameters races again, even when it is behind."""

    def __init__(self, task: Task, baseline: Trial) -> None:
        self._task = task
        self._baseline = baseline
        self._usd_per_token = (baseline.evaluation.usd or 0) / max(1, baseline.evaluation.tokens)
        counts = self._veto_counts(baseline, baseline.scored_ids)
        self._allowed_violations = {count.name: _allowed_on_train(count) for count in counts}

    def lead(self, trial: Trial, rival: Trial, ids: Collection[str]) -> Lead:
        """Returns the trial's lead over the rival, on the cases that both have seen, except their examples."""
        examples = trial.example_ids | rival.example_ids
        fair_ids = [case_id for case_id in ids if case_id not in examples]
        paired = compare(rival.evaluation, trial.evaluation.on(fair_ids), self._task.objective)
        differences = paired.differences()
        unseen_share = 1 - len(set(fair_ids)) / max(1, len(set(rival.scored_ids) - examples))
        return Lead(
            gain=paired.gain,
            error_on_train=standard_error(differences, max(0, unseen_share)),
            error_on_new_cases=standard_error(differences),
            spread=spread(differences),
            cases=len(differences),
            worse=sum(difference < 0 for difference in differences),
        )

    def excess_violations(self, trial: Trial, ids: Collection[str]) -> int:
        """Returns by how many violations the trial exceeds the vetoes' limits on these cases.

        The limits are those for the whole train set, so scoring more cases never lowers the result.
        """
        return sum(self._over_limit(count) for count in self._veto_counts(trial, ids))

    def cost_ratio(self, trial: Trial, incumbent: Trial) -> float:
        """Returns the incumbent's cost divided by the trial's: above 1 if the trial is cheaper, 0 if it has no cost."""
        cost = self._cost(trial, trial.scored_ids)
        return self._cost(incumbent, trial.scored_ids) / cost if cost else 0

    def rank(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> Rank:
        """Returns the key by which the trial is sorted among the incumbent's other challengers."""
        trial_shortfall = self._shortfall(trial, incumbent, ids)
        return Rank(self.excess_violations(trial, ids), trial_shortfall, *self._cost_and_length(trial, ids))

    def rejection(self, trial: Trial, incumbent: Trial, ids: Collection[str], must_gain: bool = False) -> Notice | None:
        """Returns why the trial cannot replace the incumbent, or None.

        Mid-race, only a clear loss counts, unless the goal is quality and the trial `must_gain` on these cases.
        """
        if why := self.veto_rejection(trial, incumbent, ids):
            return why
        if self._repairs_a_veto(trial, incumbent, ids):
            return None
        return self._rejection_by_goal(trial, incumbent, ids, must_gain)

    def veto_rejection(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> Notice | None:
        """Returns why no score could let the trial replace the incumbent: a veto, or that it is refuted. Or None."""
        if self.excess_violations(trial, ids) <= self.excess_violations(incumbent, incumbent.scored_ids):
            return trial.why_refuted
        worst = max(self._veto_counts(trial, ids), key=self._over_limit)
        return Notice("trial.why_veto", veto=worst.name, violations=len(worst.violators), cases=len(ids))

    def why_it_wins(self, trial: Trial, incumbent: Trial) -> Notice:
        """Returns why a trial that was not rejected replaces the incumbent."""
        gain = self.lead(trial, incumbent, trial.scored_ids).gain
        if self._repairs_a_veto(trial, incumbent, trial.scored_ids):
            return Notice("trial.why_repairs", trial=incumbent.number, gain=gain)
        return self._why_it_wins_by_goal(trial, incumbent, gain)

    @abstractmethod
    def is_perfect(self, trial: Trial) -> bool:
        """Returns whether no trial could be better, so that the search can end."""

    @abstractmethod
    def is_model_within_reach(self, trials_on_model: Sequence[Trial]) -> bool:
        """Returns whether the model of these trials is good enough to get further trials without a limit."""

    @abstractmethod
    def parent_for_more_text(
        self, incumbent: Trial, trials: Sequence[Trial], may_have_children: Callable[[Trial], bool]
    ) -> Trial | None:
        """Returns the trial that new rules or examples should be added to, or None if no trial is worth extending."""

    @abstractmethod
    def _shortfall(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> float:
        """Returns `Rank.shortfall`."""

    @abstractmethod
    def _rejection_by_goal(
        self, trial: Trial, incumbent: Trial, ids: Collection[str], must_gain: bool
    ) -> Notice | None:
        """Returns the `rejection` of a trial that the vetoes do not decide."""

    @abstractmethod
    def _why_it_wins_by_goal(self, trial: Trial, incumbent: Trial, gain: float) -> Notice:
        """Returns `why_it_wins` for a trial that the vetoes do not decide."""

    def _repairs_a_veto(self, trial: Trial, rival: Trial, ids: Collection[str]) -> bool:
        """Returns whether the trial violates the vetoes that the rival breaks less often than the rival does.

        The trial's own examples are ignored. A fully scored trial must also have fewer excess violations in total.
        """
        if not self._task.vetoes:
            return False
        is_finished = len(ids) == len(rival.scored_ids)
        if is_finished and self.excess_violations(trial, ids) >= self.excess_violations(rival, ids):
            return False
        broken = {count.name for count in self._veto_counts(rival, rival.scored_ids) if self._over_limit(count)}
        fair_ids = [case_id for case_id in ids if case_id not in trial.example_ids]

        def violations(scored: Trial) -> int:
            return sum(len(count.violators) for count in self._veto_counts(scored, fair_ids) if count.name in broken)

        return violations(trial) < violations(rival)

    def _over_limit(self, count: VetoCount) -> int:
        return max(0, len(count.violators) - self._allowed_violations.get(count.name, count.allowed))

    def _veto_counts(self, trial: Trial, ids: Collection[str]) -> list[VetoCount]:
        return count_vetoes(self._task.vetoes, trial.evaluation.on(ids), self._baseline.evaluation)

    def _cost_and_length(self, trial: Trial, ids: Collection[str]) -> tuple[float, int]:
        return self._cost(trial, ids), len(trial.recipe.candidate.text)

    def _cost(self, trial: Trial, ids: Collection[str]) -> float:
        """Returns a reply's mean cost. Beside a baseline with a price, a model with none is taken to have the same."""
        evaluation = trial.evaluation.on(ids)
        if self._task.priced or (self._usd_per_token and evaluation.usd is not None):
            return round(evaluation.cost(priced=True), 12)
        return round(evaluation.cost(priced=False) * (self._usd_per_token or 1), 12)


# A lead of this many standard errors is seldom luck.
CLEAR_LEAD = 1.65
# Short of that, a rewrite's gain on blind cases must be this share of its gain on the cases that its author read.
MIN_SHARE_OF_READ_GAIN = 0.5


class QualityRanking(Ranking):
    """The ranking for `goal: quality`. The higher objective wins, and a tie goes to the cheaper trial."""

    wants_shorter_prompts = False
    resumes_paused_settings = False

    def is_perfect(self, trial: Trial) -> bool:
        """Returns whether the trial has the top objective and breaks no veto."""
        value = self._task.objective.value(list(trial.evaluation.results.values()))
        return value == 1 and not self.excess_violations(trial, trial.scored_ids)

    def is_model_within_reach(self, trials_on_model: Sequence[Trial]) -> bool:
        """Returns True: children are built on the incumbent, so a weak model gets few trials anyway."""
        return True

    def parent_for_more_text(
        self, incumbent: Trial, trials: Sequence[Trial], may_have_children: Callable[[Trial], bool]
    ) -> Trial:
        """Returns the incumbent, so that the gains of instruction and examples add up."""
        return incumbent

    def _shortfall(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> float:
        return -self.lead(trial, incumbent, ids).gain

    def _rejection_by_goal(
        self, trial: Trial, incumbent: Trial, ids: Collection[str], must_gain: bool
    ) -> Notice | None:
        """Rejects a trial that is over one standard error behind the incumbent.

        A fully scored trial must also beat the baseline, and wins a tie with the incumbent only if cheaper or shorter.
        """
        if must_gain and trial.insight and (why := self._rejection_on_blind_cases(trial, incumbent, ids)):
            return why
        lead = self.lead(trial, incumbent, ids)
        if lead.gain + lead.error_on_train < 0:
            return Notice("trial.why_behind", loss=-lead.gain, trial=incumbent.number, cases=len(ids))
        if must_gain and lead.gain <= 0:
            return Notice("trial.why_no_better_on", trial=incumbent.number, cases=len(ids))
        if len(ids) != len(incumbent.scored_ids):
            return None
        if lead.gain == 0 and self._cost_and_length(trial, ids) >= self._cost_and_length(incumbent, ids):
            return Notice("trial.why_no_better", trial=incumbent.number)
        if self.lead(trial, self._baseline, ids).gain > 0 or self._repairs_a_veto(trial, self._baseline, ids):
            return None
        return Notice("trial.why_no_better_than_baseline")

    def _rejection_on_blind_cases(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> Notice | None:
        """Rejects a rewrite that gains nothing on the cases that its author has not read, or seems to memorise.

        With a noisy agent, memorised rules lead there half the time. Their mark is a far larger gain on the read cases.
        """
        read_ids = trial.read_ids | incumbent.read_ids
        blind_ids = [case_id for case_id in ids if case_id not in read_ids]
        if not blind_ids:
            return None
        blind = self.lead(trial, incumbent, blind_ids)
        if blind.gain <= 0:
            return Notice("trial.why_no_better_blind", trial=incumbent.number, cases=len(blind_ids))
        read = self.lead(trial, incumbent, [case_id for case_id in ids if case_id in read_ids])
        may_be_luck = blind.worse and blind.gain < CLEAR_LEAD * blind.error_on_new_cases
        if may_be_luck and blind.gain < MIN_SHARE_OF_READ_GAIN * read.gain:
            return Notice("trial.why_memorises", read=read.gain, blind=blind.gain)
        return None

    def _why_it_wins_by_goal(self, trial: Trial, incumbent: Trial, gain: float) -> Notice:
        if gain > 0:
            return Notice("trial.why_ahead", trial=incumbent.number, gain=gain)
        return Notice("trial.why_cheaper", trial=incumbent.number, gain=gain)


# With a lower chance of being confirmed than this, a cheaper candidate is not worth testing on the held-out cases.
MIN_CHANCE = 0.1
# An unfinished trial is dropped only if it would still lose with this many standard errors added to its gain.
BENEFIT_OF_DOUBT = 2
# A model is worth more trials only if one of its trials loses no more than the margin plus this.
MAX_LOSS_BEYOND_MARGIN = 0.05
# Two rungs of a race. One rung has too few cases to judge a model.
MIN_CASES_TO_JUDGE_A_MODEL = 32


class CostRanking(Ranking):
    """The ranking for `goal: cost`.

    Among the trials that are likely to be confirmed as no worse than the baseline, the cheapest wins. If no trial is
    likely to be confirmed, the trial with the best chance wins.
    """

    wants_shorter_prompts = True
    # A cheaper model may have only one trial, so bad luck on its first cases must not rule the model out.
    resumes_paused_settings = True

    def is_perfect(self, trial: Trial) -> bool:
        """Returns False: another trial could always be cheaper."""
        return False

    def is_model_within_reach(self, trials_on_model: Sequence[Trial]) -> bool:
        """Returns whether any trial on the model has come close to the baseline, on enough cases to tell."""
        min_cases = min(MIN_CASES_TO_JUDGE_A_MODEL, len(self._task.train))
        min_gain = -self._task.look.margin - MAX_LOSS_BEYOND_MARGIN
        return any(
            len(trial.scored_ids) >= min_cases and self.lead(trial, self._baseline, trial.scored_ids).gain >= min_gain
            for trial in trials_on_model
        )

    def parent_for_more_text(
        self, incumbent: Trial, trials: Sequence[Trial], may_have_children: Callable[[Trial], bool]
    ) -> Trial | None:
        """Returns the most promising trial that is cheaper than the incumbent, since added text costs tokens.

        But if the incumbent's confirmation is possible and not yet likely, returns the incumbent, to improve it first.
        """
        if 0 < self._doubt(incumbent, incumbent.scored_ids) <= LIKELY:
            return incumbent
        cheaper = [trial for trial in trials if trial.scored_ids and self.cost_ratio(trial, incumbent) > 1]
        eligible = filter(may_have_children, cheaper)
        return min(eligible, key=lambda trial: self.rank(trial, incumbent, trial.scored_ids), default=None)

    def _shortfall(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> float:
        return self._doubt(trial, ids)

    def _rejection_by_goal(
        self, trial: Trial, incumbent: Trial, ids: Collection[str], must_gain: bool
    ) -> Notice | None:
        """Rejects a trial with no real chance of confirmation, a lower chance than the incumbent's, or no saving."""
        trial_doubt = self._doubt(trial, ids, BENEFIT_OF_DOUBT)
        incumbent_doubt = self._doubt(incumbent, incumbent.scored_ids)
        if trial_doubt > LIKELY:
            loss = -self.lead(trial, self._baseline, ids).gain
            return Notice("trial.why_hopeless", loss=loss, cases=len(ids))
        if trial_doubt > incumbent_doubt:
            return Notice("trial.why_less_likely", trial=incumbent.number, cases=len(ids))
        # A trial that is likelier than the incumbent need only be cheaper than the baseline.
        rival = incumbent if trial_doubt == incumbent_doubt else self._baseline
        if self._cost(trial, ids) >= self._cost(rival, ids):
            return Notice("trial.why_no_cheaper", trial=rival.number)
        return None

    def _why_it_wins_by_goal(self, trial: Trial, incumbent: Trial, gain: float) -> Notice:
        if self.cost_ratio(trial, incumbent) <= 1:
            return Notice("trial.why_likelier", trial=incumbent.number, gain=gain)
        return Notice("trial.why_cheaper", trial=incumbent.number, gain=gain)

    def _doubt(self, trial: Trial, ids: Collection[str], benefit: float = 0) -> float:
        """Returns how unlikely the trial is to be confirmed, on a scale that sorts trials from best to worst:

            0               likely: its chance is at least `LIKELY`
            up to `LIKELY`  a real chance: `LIKELY` minus that chance
            1               the baseline, which saves nothing
            1 + its loss    no real chance

        `benefit` standard errors are added to the gain, to allow for the train cases that are not scored yet.
        """
        if trial is self._baseline:
            return 1
        look = self._task.look
        lead = self.lead(trial, self._baseline, ids)
        gain = lead.gain + benefit * lead.error_on_train
        cases_when_finished = round(lead.cases * len(self._task.train) / max(1, len(ids)))
        chance = look.chance(gain, lead.spread, cases_when_finished)
        # With very few held-out cases, no trial reaches MIN_CHANCE. A trial within half the margin still counts,
        # since the user can test it on more cases with `promptvet confirm`.
        if chance >= MIN_CHANCE or gain >= -look.margin / 2:
            return shortfall(chance)
        return 1 - gain


def ranking_for(task: Task, baseline: Trial) -> Ranking:
    """Returns the ranking for the task's goal."""
    if task.settings.goal == "cost":
        return CostRanking(task, baseline)
    return QualityRanking(task, baseline)


def _allowed_on_train(count: VetoCount) -> int:
    """Returns how many violations a veto tolerates during the search.

    Optimising recall pushes false positives right up to their cap, which new cases would then often exceed. So on the
    train cases, that cap is one binomial standard error lower.
    """
    if count.name == FALSE_POSITIVES and isinstance(count.rule, MaxRate):
        rate = count.rule.max_rate
        return max(0, math.floor(rate * count.cases - math.sqrt(count.cases * rate * (1 - rate))))
    return count.allowed

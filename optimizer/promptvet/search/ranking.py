"""Which of two candidates is better: by vetoes first, then the objective, then cost."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from promptvet.evaluation.comparison import VetoCount, compare, count_vetoes
from promptvet.evaluation.objectives import FALSE_POSITIVES
from promptvet.notices import Notice
from promptvet.search.recipe import Trial
from promptvet.search.task import Task
from promptvet.stats import LIKELY, doubt, spread, standard_error
from promptvet_metrics.metric import MaxRate

# With less of a chance than this, a cheaper candidate is not worth a look at the held-out cases.
LEAST_CHANCE = 0.1
# With `goal: cost`, a trial is dropped before its last case only if so many standard errors would not save it.
BENEFIT_OF_DOUBT = 2


@dataclass(frozen=True)
class Lead:
    """A gain, and the standard error of what it will be once every case that counts is scored.

    `luck` is its standard error as a guide to other cases. It rests on so many `cases`, whose differences have the
    standard deviation `spread`.
    """

    gain: float
    error: float
    luck: float
    spread: float
    cases: int


class Rank(NamedTuple):
    """Lower is better, and an earlier field counts before a later one.

    `shortfall` is the loss against the incumbent. With `goal: cost`, it is how far the trial is from being likely
    to be confirmed.
    """

    excess_violations: int
    shortfall: float
    cost: float
    prompt_chars: int

    def beats(self, other: "Rank") -> bool:
        """A shorter prompt alone is not enough."""
        return self._replace(prompt_chars=0) < other._replace(prompt_chars=0)


def _allowed(count: VetoCount) -> int:
    """Raising recall pushes false positives up to their cap, so on train the cap is one standard error lower."""
    if count.name == FALSE_POSITIVES and isinstance(count.rule, MaxRate):
        rate = count.rule.max_rate
        return max(0, math.floor(rate * count.cases - math.sqrt(count.cases * rate * (1 - rate))))
    return count.allowed


class Ranking:
    def __init__(self, task: Task, baseline: Trial) -> None:
        self._task = task
        self._baseline = baseline
        self._for_cost = task.settings.goal == "cost"
        self._allowed = {count.name: _allowed(count) for count in self._vetoes(baseline, baseline.evaluation.results)}

    def lead(self, trial: Trial, rival: Trial, ids: Collection[str]) -> Lead:
        """Leaves out the cases that either of them shows as examples, and those that the rival has not seen."""
        seen, examples = rival.evaluation.results, trial.example_ids | rival.example_ids
        fair = [each for each in ids if each in seen and each not in examples]
        paired = compare(rival.evaluation, trial.evaluation.on(fair), self._task.objective)
        changes = paired.differences()
        unseen = 1 - len(set(ids) - examples) / max(1, len(self._task.train) - len(examples))
        errors = standard_error(changes, unseen), standard_error(changes)
        return Lead(paired.gain, *errors, spread(changes), len(changes))

    def excess_violations(self, trial: Trial, ids: Collection[str]) -> int:
        """Violations on these cases, less the number allowed on all train cases. So more cases never lower it."""
        return sum(map(self._over_limit, self._vetoes(trial, ids)))

    def rank(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> Rank:
        shortfall = self.doubt(trial, ids) if self._for_cost else -self.lead(trial, incumbent, ids).gain
        return Rank(self.excess_violations(trial, ids), shortfall, *self._cost_and_length(trial, ids))

    def doubt(self, trial: Trial, ids: Collection[str], benefit: float = 0) -> float:
        """0 if it is likely to be confirmed as cheaper. Above the baseline's if it has no real chance.

        With a `benefit`, the cases still to come are taken to add so many standard errors.
        """
        if trial is self._baseline:
            return 1
        lead, look = self.lead(trial, self._baseline, ids), self._task.look
        gain = lead.gain + benefit * lead.error
        chance = look.chance(gain, lead.spread, round(lead.cases * len(self._task.train) / max(1, len(ids))))
        # Too few held-out cases give no trial a chance, but `confirm` can add more for one that is close enough.
        return doubt(chance) if chance >= LEAST_CHANCE or gain >= -look.margin / 2 else 1 - gain

    def is_in_doubt(self, trial: Trial) -> bool:
        """Whether it has a real chance of being confirmed as cheaper, but is not likely to be."""
        return 0 < self.doubt(trial, trial.evaluation.results) <= LIKELY

    def rejection(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> str | None:
        """Why the trial cannot replace the incumbent. Before the last case, only a clear loss counts."""
        everything = incumbent.evaluation.results
        if self.excess_violations(trial, ids) > self.excess_violations(incumbent, everything):
            worst = max(self._vetoes(trial, ids), key=self._over_limit)
            return Notice("trial.why_veto", veto=worst.name, violations=len(worst.violators), cases=len(ids))
        if self._repairs(trial, incumbent, ids):
            return None
        if self._for_cost:
            return self._rejection_for_cost(trial, incumbent, ids)
        lead, finished = self.lead(trial, incumbent, ids), len(ids) == len(everything)
        if lead.gain + lead.error < 0:
            return Notice("trial.why_behind", loss=-lead.gain, trial=incumbent.number, cases=len(ids))
        if finished and lead.gain == 0 and self._cost_and_length(trial, ids) >= self._cost_and_length(incumbent, ids):
            return Notice("trial.why_no_better", trial=incumbent.number)
        beats_baseline = self.lead(trial, self._baseline, ids).gain > 0 or self._repairs(trial, self._baseline, ids)
        return Notice("trial.why_no_better_than_baseline") if finished and not beats_baseline else None

    def is_clearly_ahead(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> bool:
        """For a trial that no rejection stopped. With `goal: cost`, any such trial is."""
        lead = self.lead(trial, incumbent, ids)
        return self._for_cost or self._repairs(trial, incumbent, ids) or lead.gain > lead.luck

    def why_it_wins(self, trial: Trial, incumbent: Trial) -> str:
        """Why a trial that no rejection stopped replaces the incumbent."""
        ids = trial.evaluation.results
        gain = self.lead(trial, incumbent, ids).gain
        if self._repairs(trial, incumbent, ids):
            return Notice("trial.why_repairs", trial=incumbent.number, gain=gain)
        if gain > 0 and not self._for_cost:
            return Notice("trial.why_ahead", trial=incumbent.number, gain=gain)
        if self._for_cost and self.cost_ratio(trial, incumbent) <= 1:
            return Notice("trial.why_likelier", trial=incumbent.number, gain=gain)
        return Notice("trial.why_cheaper", trial=incumbent.number, gain=gain)

    def cost_ratio(self, trial: Trial, incumbent: Trial) -> float:
        """The incumbent's cost divided by the trial's, so above 1 if the trial is cheaper. 0 if it has no cost."""
        ids = trial.evaluation.results
        return self._cost(incumbent, ids) / cost if (cost := self._cost(trial, ids)) else 0

    def is_perfect(self, trial: Trial) -> bool:
        outcomes = trial.evaluation.results
        value = self._task.objective.value(list(outcomes.values()))
        return not self._for_cost and value == 1 and not self.excess_violations(trial, outcomes)

    def _rejection_for_cost(self, trial: Trial, incumbent: Trial, ids: Collection[str]) -> str | None:
        own, cost = self.doubt(trial, ids, BENEFIT_OF_DOUBT), self._cost(trial, ids)
        rivals = self.doubt(incumbent, incumbent.evaluation.results)
        if own > LIKELY:
            loss = -self.lead(trial, self._baseline, ids).gain
            return Notice("trial.why_hopeless", loss=loss, cases=len(ids))
        if own > rivals:
            return Notice("trial.why_less_likely", trial=incumbent.number, cases=len(ids))
        rival = incumbent if own == rivals else self._baseline
        return Notice("trial.why_no_cheaper", trial=rival.number) if cost >= self._cost(rival, ids) else None

    def _repairs(self, trial: Trial, rival: Trial, ids: Collection[str]) -> bool:
        """Whether it does better on a veto that the rival breaks, on cases that it was not shown."""
        everything = rival.evaluation.results
        if len(ids) == len(everything) and self.excess_violations(trial, ids) >= self.excess_violations(rival, ids):
            return False
        broken = {each.name for each in self._vetoes(rival, everything) if self._over_limit(each)}
        fair = [each for each in ids if each not in trial.example_ids]
        own, rivals = (
            sum(len(each.violators) for each in self._vetoes(side, fair) if each.name in broken)
            for side in (trial, rival)
        )
        return own < rivals

    def _over_limit(self, count: VetoCount) -> int:
        return max(0, len(count.violators) - self._allowed.get(count.name, count.allowed))

    def _vetoes(self, trial: Trial, ids: Collection[str]) -> list[VetoCount]:
        return count_vetoes(self._task.vetoes, trial.evaluation.on(ids), self._baseline.evaluation)

    def _cost_and_length(self, trial: Trial, ids: Collection[str]) -> tuple[float, int]:
        return self._cost(trial, ids), len(trial.recipe.candidate.text)

    def _cost(self, trial: Trial, ids: Collection[str]) -> float:
        return round(trial.evaluation.on(ids).cost(self._task.priced), 12)

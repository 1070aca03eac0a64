"""Until one of its instructions has clearly won, the proposer model gets only a small share of the budget."""

from collections.abc import Collection

from promptvet.results.reasons import english
from promptvet.search.proposers.rewriting.writer import Writer
from promptvet.search.race import FIRST_RUNG
from promptvet.search.ranking import Lead, Ranking
from promptvet.search.scorer import Scorer
from promptvet.search.trial import Insight, Trial

SHARE = 0.1
# On a hard task a strong proposer may need several turns, and a tenth of a small budget pays for one. So a proposer
# that shows promise gets five turns' worth of calls, up to a share of the budget.
SECOND_CHANCE_CALLS = 170
SECOND_CHANCE_SHARE = 0.3


class Probation:
    def __init__(self, scorer: Scorer, ranking: Ranking, writer: Writer) -> None:
        self._scorer = scorer
        self._ranking = ranking
        self._writer = writer
        self._budget = scorer.remaining() + len(scorer.baseline.evaluation.outcomes)
        self._allowance = SHARE * self._budget
        self.is_over = False

    @property
    def spent(self) -> int:
        return self._writer.calls + sum(len(each.evaluation.outcomes) for each in self._scorer.trials if each.insight)

    def room(self, wanted: int) -> int:
        """How many instructions it may write now. Its first turn is whole, however small the budget."""
        if self.is_over or not self._writer.calls:
            return wanted
        return max(0, min(wanted, int(self._allowance - self.spent) // (FIRST_RUNG + 2)))

    def objection(self, trial: Trial, incumbent: Trial, ids: Collection[str], more: int) -> str | None:
        """Why the trial, scored on `ids` so far, is not to be scored on `more` cases."""
        if self.is_over or not trial.insight or self._ranking.is_clearly_ahead(trial, incumbent, ids):
            return None
        lead = self._ranking.lead(trial, incumbent, ids)
        if _shows_promise(trial.insight, lead):
            self._allowance = max(self._allowance, min(SECOND_CHANCE_CALLS, SECOND_CHANCE_SHARE * self._budget))
        if lead.gain <= 0:
            return english("trial.why_no_better_on", trial=incumbent.number, cases=len(ids))
        if self.spent + more > self._allowance:
            return english("trial.why_not_clearly_ahead", trial=incumbent.number, cases=len(ids))
        return None

    def note_win(self, winner: Trial, incumbent: Trial) -> None:
        ids = winner.evaluation.outcomes
        self.is_over |= bool(winner.insight) and self._ranking.is_clearly_ahead(winner, incumbent, ids)


def _shows_promise(insight: Insight, lead: Lead) -> bool:
    """The proposer says what it found, and its instruction changes scores without losing on balance."""
    return bool(insight.findings) and lead.spread > 0 and lead.gain >= 0

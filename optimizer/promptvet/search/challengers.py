"""Which of the user's own challengers goes on to the held-out cases."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import pstdev

from promptvet.config.prompts import quoted_in
from promptvet.evaluation.comparison import count_vetoes
from promptvet.evaluation.objectives import Objective
from promptvet.evaluation.records import Evaluation, pair_up
from promptvet.evaluation.stats import ComingLook, doubt
from promptvet.results import Claim
from promptvet_metrics.metric import Veto


@dataclass(frozen=True)
class Contest:
    """`baseline` is scored on all the train cases."""

    baseline: Evaluation
    objective: Objective
    vetoes: Mapping[str, Veto]
    claim: Claim
    look: ComingLook

    def choose(self, challengers: Sequence[Evaluation]) -> Evaluation:
        """By vetoes, and then the best; or, to be no worse or cheaper, the cheapest that is likely to be confirmed."""
        priced = all(each.usd is not None for each in challengers)
        priced &= self.claim != "cheaper" or self.baseline.usd is not None

        def rank(each: Evaluation) -> tuple[float, ...]:
            counts, cost = count_vetoes(self.vetoes, each, self.baseline), round(each.cost(priced), 12)
            excess = sum(max(0, len(count.violators) - count.allowed) for count in counts)
            if self.claim == "better":
                return excess, -self.gain(each), cost
            is_no_saving = self.claim == "cheaper" and cost >= round(self.baseline.cost(priced), 12)
            return excess, is_no_saving, doubt(self._chance(each)), cost, -self.gain(each)

        return min(challengers, key=rank)

    def fair_part(self, challenger: Evaluation, examples: Collection[str] = ()) -> Evaluation:
        """A prompt earns nothing from the cases that it quotes, or holds as `examples`."""
        cases = [each.case for each in challenger.outcomes.values()]
        quoted = {*examples, *quoted_in(challenger.candidate.text, cases, self.baseline.candidate.text)}
        return challenger.on(each for each in challenger.outcomes if each not in quoted)

    def gain(self, challenger: Evaluation, examples: Collection[str] = ()) -> float:
        return self.objective.gain(pair_up(self.baseline, self.fair_part(challenger, examples)))

    def _chance(self, challenger: Evaluation) -> float:
        pairs, objective = pair_up(self.baseline, self.fair_part(challenger)), self.objective
        changes = [objective.point(new) - objective.point(old) for old, new in pairs if objective.counts(old.case)]
        return self.look.chance(objective.gain(pairs), pstdev(changes or [0]), len(changes))

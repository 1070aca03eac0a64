"""How many calls a case takes, before any is made."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from promptvet.cases.shapes import Conversation, Simulated, steps_of
from promptvet.evaluation.scoring import Scoring
from promptvet.experiment.schema import Experiment
from promptvet.models.routing import is_local
from promptvet.search.task import LOCAL_PROPOSER_TOKENS, PROPOSER_TOKENS
from promptvet_metrics import Case
from promptvet_metrics.grading import VETO_JUDGINGS, judged_in
from promptvet_metrics.similarity import embedding_calls

# Calls, costs and times are estimated from train cases, and the held-out ones may need more.
SAFETY = 1.5
TYPICAL_TURNS = 3
# Judges cost calls, so with them the refusal is scored on a sample.
JUDGED_REFUSALS = 16


@dataclass(frozen=True)
class CaseCalls:
    """Calls for one case.

    `usual` is the average. `vetoed` is the average when judged vetoes fail and are judged again, and `judges` is the
    judges' part of that. `most` is the worst case of the dearest case. A simulated `user`'s calls count with the
    agent's, and the `embedder`'s with the judges'.
    """

    usual: float
    vetoed: float
    judges: float
    most: float
    user: float = 0
    embedder: float = 0

    @property
    def usual_agent(self) -> float:
        return self.vetoed - self.judges

    @property
    def usual_judges(self) -> float:
        return self.usual - self.usual_agent

    def to_judge_refusals(self, train_cases: int) -> float:
        return min(train_cases, JUDGED_REFUSALS) * self.judges

    def to_reserve(self, observed: float = 0) -> float:
        return min(self.most, max(self.vetoed, SAFETY * max(self.usual, observed)))


def calls_per_case(settings: Experiment, scoring: Scoring, train: Sequence[Case]) -> CaseCalls:
    """From the train cases alone, so that the held-out ones change nothing in the search."""
    cases, repeat = [_calls(settings, scoring, case) for case in train], settings.run.repeat
    keys = ("usual", "vetoed", "judges", "user", "embedder")
    means = {key: repeat * fmean(getattr(each, key) for each in cases) for key in keys}
    return CaseCalls(**means, most=repeat * max(each.most for each in cases))


def typical_turns(settings: Experiment) -> int:
    """Of a simulated conversation. A run goes by what it sees, once the baseline is scored."""
    return min(TYPICAL_TURNS, settings.simulated_user.max_turns) if settings.simulated_user else 1


def proposer_tokens(settings: Experiment) -> int:
    """The longest request that the proposer is sent."""
    is_small = settings.proposer_model and is_local(settings.endpoint(settings.proposer_model))
    return settings.search.proposer_tokens or (LOCAL_PROPOSER_TOKENS if is_small else PROPOSER_TOKENS)


def _calls(settings: Experiment, scoring: Scoring, case: Case) -> CaseCalls:
    steps, usual, vetoed, embedder = steps_of(case), 0, 0, 0
    for step in steps:
        for name, metric in scoring.metrics_for(step).items():
            judged = judged_in(name, metric, step).values()
            calls = sum(each.questions * len(each.panel(settings.judge_models)) for each in judged)
            usual += calls
            vetoed += calls * (VETO_JUDGINGS if metric.veto else 1)
            embedder += embedding_calls(metric, step)
    usual, vetoed = usual + embedder, vetoed + embedder
    turns = most_turns = len(steps)
    user = most_user = 0
    if isinstance(case, Simulated) and settings.simulated_user:
        turns, most_turns = typical_turns(settings), settings.simulated_user.max_turns
        user, most_user = case.user_calls(turns), case.user_calls(most_turns)
    loops = settings.agent.kind == "tools" and settings.agent.tools
    # Most turns of a simulated conversation only ask or tell, and use no tool.
    tool_turns = 0 if not loops or settings.agent.max_steps == 1 else 1 if user else turns
    agent = user + turns + tool_turns
    longest = most_user + most_turns * (settings.agent.max_steps if loops else 2 if settings.agent.judge else 1)
    # A turn may be tried twice, and the baseline may have to answer it too.
    again = 3 if isinstance(case, Conversation) and (usual or any(turn.correction for turn in case.turns)) else 1
    return CaseCalls(agent + usual, agent + vetoed, vetoed, again * (longest + 2 * vetoed), user, embedder)

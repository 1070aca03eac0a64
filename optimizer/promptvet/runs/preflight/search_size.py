"""Estimates how many calls a typical search makes in each role.

A scoring is one candidate run and scored on one case. The confirmation is the final test of the search's best
candidate, which takes two scorings for each held-out case.
"""

import math
from typing import NamedTuple

from promptvet.config.settings import Settings
from promptvet.runs.budget import (
    calls_per_case,
    has_tool_loop,
    held_out_scorings,
    opening_cases,
    proposer_tokens,
    search_budget,
    search_cases,
)
from promptvet.runs.experiment import Experiment
from promptvet.search.origins import origins_of
from promptvet.search.proposers.examples import example_limit
from promptvet.search.race import race_cost
from promptvet.search.strategies.native import EXAMPLES, NARROW_WIDTH, REWRITE, SETTINGS, WIDTH
from promptvet.search.task import PromptParts, search_settings

# The turns that each proposer of the native search typically gets. After the first rewrites come one more turn on the
# blind cases, and a last rewrite from every case. Many example sets often find a gain, which earns them a second turn.
LATER_REWRITES = 2
EXAMPLES_TURNS = 1.5
SETTINGS_TURNS = 2
# After the first rewrites a strong agent has little left to gain, so most races end early, at this share of their cost.
SHARE_OF_LATER_RACES = 0.6
# A search that finds nothing has no finalist to confirm.
SHARE_WITH_A_FINALIST = 0.7
# A small budget is not always used up either: the search may be solved, or stop when no further race fits.
TYPICAL_SHARE_OF_BUDGET = 0.6
# A tool loop typically takes one call, plus this many for each declared tool, up to a maximum.
CALLS_PER_DECLARED_TOOL = 0.55
MAX_TYPICAL_TOOL_STEPS = 4


class _SearchSize(NamedTuple):
    """How often a search scores a candidate on a case, and how often it asks the proposer."""

    scorings: float
    proposals: float


def expected_calls(experiment: Experiment) -> dict[str, float]:
    """Returns the calls of a typical search, by role."""
    settings = experiment.settings
    per_case = calls_per_case(settings, experiment.scoring, experiment.cases.typical)
    agent_calls = per_case.usual_agent - per_case.user
    if has_tool_loop(settings):
        # The budget's forecast takes two steps for any tool loop, but one with more tools tends to be longer.
        agent = settings.agent
        steps = min(agent.max_steps, MAX_TYPICAL_TOOL_STEPS, 1 + CALLS_PER_DECLARED_TOOL * len(agent.tools))
        agent_calls *= steps / min(2, agent.max_steps)
    scorings, proposals = _typical_search(experiment, agent_calls + per_case.user + per_case.usual_judges)
    return {
        "agent": 0 if settings.agent.recorded else scorings * agent_calls,
        "judge": scorings * (per_case.usual_judges - per_case.embedder),
        "embedder": scorings * per_case.embedder,
        "user": scorings * per_case.user,
        "proposer": proposals,
    }


def _typical_search(experiment: Experiment, calls_per_scoring: float) -> _SearchSize:
    """Returns the size of a typical search, including the baseline's scoring and the confirmation."""
    train = len(opening_cases(experiment))
    confirmation = held_out_scorings(experiment.settings, 2 * len(experiment.cases.holdout))
    if not train:
        return _SearchSize(confirmation, 0)
    if experiment.settings.search.strategy == "one-rewrite":
        return _SearchSize(2 * train + confirmation, len(prompt_parts(experiment).main))
    affordable = (search_budget(experiment).calls or 0) / calls_per_scoring
    room = TYPICAL_SHARE_OF_BUDGET * max(0, affordable - train - confirmation)
    if experiment.settings.search.strategy == "random-examples":
        return _SearchSize(train + room + confirmation, 0)

    wanted = _native_races(experiment, train)
    raced = min(room, wanted.scorings)
    if not raced:
        return _SearchSize(train, 0)
    proposals = wanted.proposals * raced / wanted.scorings
    return _SearchSize(train + raced + confirmation * SHARE_WITH_A_FINALIST, proposals)


def _native_races(experiment: Experiment, train: int) -> _SearchSize:
    """Returns the size of the native search's races on `train` cases, if the budget does not cut them short.

    A race scores a batch of candidates by successive halving. The user's own prompt variants race once. Then each turn
    of a proposer races as many candidates as that proposer's `WIDTH`, or its `NARROW_WIDTH` once the agent has proved
    strong, as it is assumed to.
    """
    settings = experiment.settings
    first_rewrites, later_rewrites = (WIDTH[REWRITE], LATER_REWRITES) if settings.proposer_model else (0, 0)
    if not examples_tried(experiment):
        on_examples = 0.0
    elif tries_many_example_sets(settings):
        on_examples = EXAMPLES_TURNS * race_cost(WIDTH[EXAMPLES], train)
    else:
        on_examples = SHARE_OF_LATER_RACES * race_cost(NARROW_WIDTH[EXAMPLES], train)

    choices = [
        len(values) if isinstance(values, list) else WIDTH[SETTINGS] for values in settings.search.params.values()
    ]
    other_settings = math.prod(choices) * max(1, len(settings.searched_models)) - 1
    settings_turns = min(SETTINGS_TURNS, math.ceil(other_settings / WIDTH[SETTINGS]))

    scorings = (
        race_cost(len(experiment.variants), train)
        + race_cost(first_rewrites, train)
        + later_rewrites * SHARE_OF_LATER_RACES * race_cost(NARROW_WIDTH[REWRITE], train)
        + on_examples
        + settings_turns * race_cost(min(other_settings, WIDTH[SETTINGS]), train)
    )
    return _SearchSize(scorings, first_rewrites + later_rewrites)


def tries_many_example_sets(settings: Settings) -> bool:
    """Returns whether the search tries many. The native one tries few once its rewrites show the agent to be strong."""
    return not settings.proposer_model or settings.search.goal == "cost" or settings.search.strategy != "native"


def examples_tried(experiment: Experiment) -> int:
    """Returns the most examples that the search gives a candidate."""
    settings = experiment.settings
    if settings.search.strategy == "one-rewrite":
        return 0
    cases = sum(not case.attachments for case in search_cases(experiment))
    return example_limit(search_settings(settings), prompt_parts(experiment), cases, bool(settings.agent.tools))


def prompt_parts(experiment: Experiment) -> PromptParts:
    """Returns the baseline's parts, as the search sees them."""
    settings, baseline = experiment.settings, experiment.baseline
    origins = origins_of(experiment.source.parts, baseline.prompts, settings.syntax, settings.agent.is_own)
    tools = [tool.name for tool in settings.agent.tools]
    metrics = experiment.scoring.metric_by_name
    return PromptParts.of(baseline, settings.search, tools, metrics, origins, proposer_tokens(settings))

"""Estimates how many calls a typical search makes in each role, from its strategy's own forecast.

A scoring is one candidate run and scored on one case. The confirmation is the final test of the search's best
candidate, which takes two scorings for each held-out case.
"""

from dataclasses import dataclass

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
from promptvet.search.strategies import strategy_for
from promptvet.search.strategy import Forecast, Outline
from promptvet.search.task import PromptParts, search_settings
from promptvet_metrics import Case

# Even a small budget is not always used up: the search may be solved, or stop when no further race fits.
TYPICAL_SHARE_OF_BUDGET = 0.6
# A tool loop typically takes one call, plus this many for each declared tool, up to a maximum.
CALLS_PER_DECLARED_TOOL = 0.55
MAX_TYPICAL_TOOL_STEPS = 4


@dataclass(frozen=True)
class TypicalSearch:
    """A search of an experiment's `parts` on these `cases`. `calls` are by role, with the confirmation's."""

    experiment: Experiment
    parts: PromptParts
    cases: list[Case]
    outline: Outline
    forecast: Forecast
    calls: dict[str, float]


def typical_search(experiment: Experiment) -> TypicalSearch:
    """Returns what a search of the experiment is likely to do."""
    settings = experiment.settings
    strategy = strategy_for(settings.search)
    parts, cases = _prompt_parts(experiment), search_cases(experiment)
    opening = len(opening_cases(experiment, strategy))
    per_scoring = _calls_per_scoring(experiment)
    confirmation = held_out_scorings(settings, 2 * len(experiment.cases.holdout))
    affordable = (search_budget(experiment).calls or 0) / sum(per_scoring.values())
    plain_cases = sum(not case.attachments for case in cases)
    outline = Outline(
        settings=settings,
        cases=opening,
        variants=len(experiment.variants),
        parts=len(parts.main),
        examples=example_limit(search_settings(settings), parts, plain_cases, bool(settings.agent.tools)),
        room=TYPICAL_SHARE_OF_BUDGET * max(0, affordable - opening - confirmation),
    )
    forecast = strategy.forecast(outline) if opening else Forecast(scorings=0, proposals=0, example_share=0)

    scorings = opening + forecast.scorings + confirmation * forecast.finalist_chance
    calls = {role: scorings * count for role, count in per_scoring.items()}
    calls["proposer"] = forecast.proposals
    if settings.agent.recorded:
        calls["agent"] = 0
    return TypicalSearch(experiment, parts, cases, outline, forecast, calls)


def _calls_per_scoring(experiment: Experiment) -> dict[str, float]:
    settings = experiment.settings
    per_case = calls_per_case(settings, experiment.scoring, experiment.cases.typical)
    agent_calls = per_case.usual_agent - per_case.user
    if has_tool_loop(settings):
        # The budget's forecast takes two steps for any tool loop, but one with more tools tends to be longer.
        agent = settings.agent
        steps = min(agent.max_steps, MAX_TYPICAL_TOOL_STEPS, 1 + CALLS_PER_DECLARED_TOOL * len(agent.tools))
        agent_calls *= steps / min(2, agent.max_steps)
    judge_calls = per_case.usual_judges - per_case.embedder
    return {"agent": agent_calls, "judge": judge_calls, "embedder": per_case.embedder, "user": per_case.user}


def _prompt_parts(experiment: Experiment) -> PromptParts:
    """Returns the baseline's parts, as the search sees them."""
    settings, baseline = experiment.settings, experiment.baseline
    origins = origins_of(experiment.source.parts, baseline.prompts, settings.syntax, settings.agent.is_own)
    tools = [tool.name for tool in settings.agent.tools]
    metrics = experiment.scoring.metric_by_name
    return PromptParts.of(baseline, settings.search, tools, metrics, origins, proposer_tokens(settings))

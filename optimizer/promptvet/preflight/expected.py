"""What `optimize` is likely to cost, with an empty cache."""

import math
from dataclasses import dataclass
from typing import Literal

from promptvet.models.prices import tariff_of
from promptvet.preflight.lengths import Lengths, examples_tried, journal_lengths, typical_lengths
from promptvet.preflight.roles import Role, roles_of
from promptvet.runtime.budget import search_budget, search_cases
from promptvet.runtime.forecast import calls_per_case
from promptvet.runtime.setup import Setup
from promptvet.search.race import race_cost
from promptvet.search.strategies.native import EXAMPLES, REWRITE, SETTINGS, WIDTH
from promptvet_metrics.records import Transcript

# Many searches end after one turn of each proposer: it solved the task, or gained nothing and was dropped.
# Examples get a second turn, as no model has to prove itself first.
TYPICAL_TURNS = {REWRITE: 1, EXAMPLES: 1.5, SETTINGS: 2}
# A search that finds nothing has no finalist to confirm.
SHARE_WITH_A_FINALIST = 0.7
# A small budget is not always used up either: the search may be solved, or stop when no further race fits.
TYPICAL_SHARE_OF_BUDGET = 0.6
USES_OF_A_TOOL = 0.55
MOST_TYPICAL_STEPS = 4


@dataclass(frozen=True)
class Expected:
    expected_calls: int
    expected_usd: float | None
    expected_from: Literal["typical", "journal"]


@dataclass(frozen=True)
class _Work:
    scorings: float
    proposals: float


def expected_cost(setup: Setup) -> Expected:
    settings, roles, known = setup.settings, roles_of(setup), journal_lengths(setup)
    per_case = calls_per_case(settings, setup.scoring, setup.cases.train)
    agent_calls = (per_case.usual_agent - per_case.user) * _tool_loop_factor(setup)
    work = _typical_work(setup, agent_calls + per_case.user + per_case.usual_judges)
    calls = {
        "agent": 0 if settings.agent.recorded else work.scorings * agent_calls,
        "judge": work.scorings * (per_case.usual_judges - per_case.embedder),
        "embedder": work.scorings * per_case.embedder,
        "user": work.scorings * per_case.user,
        "proposer": work.proposals,
    }
    costs = [_usd_per_call(role, known.get(role.key) or typical_lengths(setup, role)) for role in roles]
    usd = None
    if roles and None not in costs:
        usd = sum(calls[role.name] * _share(role, roles) * (each or 0) for role, each in zip(roles, costs, strict=True))
    total, budget = sum(calls.values()), search_budget(setup)
    # Whichever cap comes first stops the search, and so lowers both figures.
    kept = min(1, (budget.calls or math.inf) / max(1, total), (budget.usd or math.inf) / usd if usd else 1)
    source: Literal["typical", "journal"] = "journal" if any(role.key in known for role in roles) else "typical"
    return Expected(round(kept * total), usd and round(kept * usd, 10), source)


def _tool_loop_factor(setup: Setup) -> float:
    """The budget's forecast takes two steps for any tool loop, but one with more tools tends to be longer."""
    agent = setup.settings.agent
    if agent.kind != "tools" or not agent.tools:
        return 1
    return min(agent.max_steps, MOST_TYPICAL_STEPS, 1 + USES_OF_A_TOOL * len(agent.tools)) / min(2, agent.max_steps)


def _typical_work(setup: Setup, calls_per_scoring: float) -> _Work:
    settings, train, held_out = setup.settings, len(search_cases(setup)), len(setup.cases.holdout)
    search, budget = settings.search, search_budget(setup).calls or 0
    room = TYPICAL_SHARE_OF_BUDGET * max(0, budget / calls_per_scoring - train - 2 * held_out)
    if search.strategy == "random-examples":
        return _Work(train + room + 2 * held_out, 0)
    choices = math.prod(len(each) if isinstance(each, list) else WIDTH[SETTINGS] for each in search.params.values())
    others = choices * max(1, len(settings.searched_models)) - 1
    fields = {
        REWRITE: WIDTH[REWRITE] if settings.proposer_model else 0,
        EXAMPLES: WIDTH[EXAMPLES] if examples_tried(setup) else 0,
        SETTINGS: min(others, WIDTH[SETTINGS]),
    }
    turns = TYPICAL_TURNS | {SETTINGS: min(TYPICAL_TURNS[SETTINGS], math.ceil(others / WIDTH[SETTINGS]))}
    wanted = race_cost(len(setup.variants), train) + sum(
        turns[name] * race_cost(fields[name], train) for name in fields
    )
    searched = min(room, wanted)
    proposals = turns[REWRITE] * fields[REWRITE] * searched / wanted if searched else 0
    return _Work(train + searched + 2 * held_out * SHARE_WITH_A_FINALIST * bool(searched), proposals)


def _share(role: Role, roles: list[Role]) -> float:
    """Of its role's calls. Every candidate starts from the baseline's model, so that one gets half and its part."""
    alike = [each for each in roles if each.name == role.name]
    return 1 / len(alike) if role.name != "agent" else (1 / len(alike) + (role is alike[0])) / 2


def _usd_per_call(role: Role, lengths: Lengths) -> float | None:
    usage = Transcript(
        "",
        input_tokens=round(lengths.input),
        output_tokens=math.ceil(lengths.output),
        cached_input_tokens=round(lengths.cached_input),
        reasoning_tokens=int(lengths.thinks),
    )
    return tariff.of(usage) if (tariff := tariff_of(role.model)) else None

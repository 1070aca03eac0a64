"""What `optimize` is likely to cost, with an empty cache."""

import math
from dataclasses import dataclass
from typing import Literal

from promptvet.models.prices import tariff_of
from promptvet.preflight.lengths import Lengths, journal_lengths, typical_lengths
from promptvet.preflight.roles import Role, roles_of
from promptvet.runtime.budget import search_budget, search_cases
from promptvet.runtime.forecast import calls_per_case
from promptvet.runtime.setup import Setup
from promptvet.search.race import race_cost
from promptvet_metrics.records import Transcript

CHILDREN = 8
# Between a search that is solved in its first round, and one that gains a few times and then runs out of patience.
TYPICAL_ROUNDS = 2.5
# A search stops when no further race fits, which leaves some of its budget.
TYPICAL_SHARE_OF_BUDGET = 0.8
# The part of a round that the proposer model writes, where examples take the rest.
WRITTEN_SHARE = 0.4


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
    per_case, work = calls_per_case(settings, setup.scoring, setup.cases.train), _typical_work(setup)
    calls = {
        "agent": 0 if settings.agent.recorded else work.scorings * per_case.usual_agent,
        "judge": work.scorings * per_case.usual_judges,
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


def _typical_work(setup: Setup) -> _Work:
    settings, train, held_out = setup.settings, len(search_cases(setup)), len(setup.cases.holdout)
    search, budget = settings.search, search_budget(setup).calls or 0
    usual = calls_per_case(settings, setup.scoring, setup.cases.train).usual
    room = TYPICAL_SHARE_OF_BUDGET * max(0, budget / usual - train - 2 * held_out)
    has_examples = bool(search.examples and not settings.agent.judge)
    choices = math.prod(len(each) if isinstance(each, list) else CHILDREN for each in search.params.values())
    fixed = len(setup.variants) + choices * max(1, len(settings.searched_models)) - 1
    is_open = has_examples or settings.proposer_model
    rounds = TYPICAL_ROUNDS if is_open else min(TYPICAL_ROUNDS, math.ceil(fixed / CHILDREN))
    round_cost = race_cost(CHILDREN if is_open else min(CHILDREN, fixed), train)
    searched = min(room, rounds * round_cost)
    if search.strategy == "random-examples":
        return _Work(train + room + 2 * held_out, 0)
    written = (WRITTEN_SHARE if has_examples else 1) if settings.proposer_model else 0
    proposals = written * CHILDREN * searched / round_cost if searched else 0
    return _Work(train + searched + 2 * held_out * bool(searched), proposals)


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

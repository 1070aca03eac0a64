"""Estimates what `promptvet optimize` will cost, for `promptvet validate` to print. It calls no model.

`max_search_usd` gives an upper bound. `expected_cost` gives the likely cost, as a sum over the models' roles:

    the calls of a typical search in that role (`search_size.py`) * the price of a typical call (`call_lengths.py`)
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from promptvet.config.settings import AgentSettings
from promptvet.models.reply_limits import MAX_TOKENS
from promptvet.models.token_bounds import max_output_tokens
from promptvet.runs.budget import proposer_tokens, search_budget
from promptvet.runs.experiment import Experiment
from promptvet.runs.preflight.call_lengths import observed_lengths, usd_per_call
from promptvet.runs.preflight.roles import ModelRole, search_roles
from promptvet.runs.preflight.search_size import typical_search
from promptvet.search.task import BYTES_PER_TOKEN, max_prompt_chars
from promptvet_metrics.records import as_text


@dataclass(frozen=True)
class ExpectedCost:
    """The likely cost of a search. `usd` is None unless every model has a price."""

    calls: int
    usd: float | None
    lengths_from: Literal["typical", "journal"]


def max_search_usd(experiment: Experiment) -> float | None:
    """Returns the most that a search can cost, or None if no bound is known.

    A cap in USD is that bound. Otherwise every call is assumed to be in the most expensive role, with the longest
    prompt and case at one token per byte, and a reply of maximum length. Only a plain prompt with priced models has
    such a bound.
    """
    settings = experiment.settings
    if settings.budget.usd:
        return settings.budget.usd
    roles = search_roles(experiment)
    if settings.agent != AgentSettings() or settings.simulated_user or not roles:
        return None

    text = experiment.baseline.text
    # All lengths here are in bytes. The limit on characters is converted at the baseline's bytes per character.
    prompt = max_prompt_chars(settings.search, experiment.baseline) * len(text.encode()) // len(text)
    longest_case = max(len(as_text(asdict(case)).encode()) for case in experiment.cases.all)
    answer = max((_longest_reply(role) for role in roles if role.name == "agent"), default=0)
    max_call_usd = 0.0
    for role in roles:
        pricing = role.pricing
        if not pricing:
            return None
        request = prompt + longest_case
        if role.name in ("judge", "embedder"):
            # A judge or an embedder reads up to two answers.
            request += 2 * answer
        elif role.name == "proposer":
            # The proposer reads the train cases, each with an answer, and a few earlier prompts.
            everything = 4 * prompt + len(experiment.cases.train) * (longest_case + answer)
            request = min(everything, BYTES_PER_TOKEN * proposer_tokens(settings) + prompt)
        max_call_usd = max(max_call_usd, pricing.most(request, _longest_reply(role)))
    return (search_budget(experiment).calls or 0) * max_call_usd


def expected_cost(experiment: Experiment) -> ExpectedCost:
    """Returns what a search is likely to cost, within its budget."""
    roles = search_roles(experiment)
    search = typical_search(experiment)
    calls = sum(search.calls.values())
    observed = observed_lengths(search)

    costs = []
    for role in roles:
        per_call = usd_per_call(search, role, observed.get((role.name, role.alias)))
        if per_call is not None:
            costs.append(search.calls[role.name] * _share_of_calls(role, roles) * per_call)
    usd = sum(costs) if roles and len(costs) == len(roles) else None

    # Whichever cap comes first stops the search, and so lowers both figures.
    budget = search_budget(experiment) if experiment.cases.train else experiment.settings.budget
    affordable = min(1, (budget.calls or math.inf) / max(1, calls))
    if usd:
        affordable = min(affordable, (budget.usd or math.inf) / usd)
        usd = round(affordable * usd, 10)
    has_observed = any((role.name, role.alias) in observed for role in roles)
    return ExpectedCost(round(affordable * calls), usd, "journal" if has_observed else "typical")


def _share_of_calls(role: ModelRole, roles: Sequence[ModelRole]) -> float:
    """Returns a model's share of the calls in its role."""
    peers = [other for other in roles if other.name == role.name]
    even_share = 1 / len(peers)
    if role.name != "agent":
        return even_share
    # Every candidate starts from the baseline's model, so that one gets half, and the other half is shared evenly.
    return (even_share + 1) / 2 if role is peers[0] else even_share / 2


def _longest_reply(role: ModelRole) -> int:
    return max_output_tokens(role.model, role.params, MAX_TOKENS)

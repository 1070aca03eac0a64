"""The least and the most that `optimize` can cost, and the prices behind that."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from promptvet.experiment.agent import AgentSettings
from promptvet.models.prices import tariff_of
from promptvet.models.reply_limits import MOST_TOKENS, most_output_tokens
from promptvet.preflight.roles import Role, roles_of
from promptvet.results import ModelPrice
from promptvet.results.reasons import Reason, reason
from promptvet.runtime.budget import least_calls, search_budget
from promptvet.runtime.forecast import proposer_tokens
from promptvet.runtime.setup import Setup
from promptvet.search.proposers.rewriting.fitting import BYTES_PER_TOKEN
from promptvet.search.strategies import strategy_for
from promptvet.search.task import max_prompt_chars
from promptvet_metrics.values import as_text


@dataclass(frozen=True)
class Cost:
    min_calls: int
    max_calls: int
    max_usd: float | None


def cost_of(setup: Setup) -> Cost:
    settings, calls = setup.settings, search_budget(setup).calls or 0
    return Cost(
        least_calls(setup, strategy_for(settings.search)), calls, settings.budget.usd or _most_usd(setup, calls)
    )


def prices_of(setup: Setup) -> list[ModelPrice]:
    tariffs = {role.alias: tariff_of(role.model) for role in roles_of(setup)}
    return [
        ModelPrice(model=alias, source=each.source, input=each.tiers[0].input, output=each.tiers[0].output)
        if each
        else ModelPrice(model=alias)
        for alias, each in tariffs.items()
    ]


def cost_warnings(setup: Setup) -> Iterator[Reason]:
    tiered = {role.alias: tariff_of(role.model) for role in roles_of(setup) if role.params.get("service_tier")}
    for alias, tariff in tiered.items():
        if tariff and tariff.source == "table":
            yield reason("warning.service_tier", alias=str(alias))


def _most_usd(setup: Setup, calls: int) -> float | None:
    """Every call in the dearest role, with the longest prompt and case at a token for each byte, and a full reply."""
    settings, roles = setup.settings, roles_of(setup)
    if settings.agent != AgentSettings() or settings.simulated_user or not roles:
        return None
    text = setup.baseline.text
    prompt = max_prompt_chars(settings.search, setup.baseline) * len(text.encode()) // len(text)
    case = max(len(as_text(asdict(each)).encode()) for each in setup.cases.all)
    answer = max((_longest_reply(role) for role in roles if role.name == "agent"), default=0)
    worst = 0.0
    for role in roles:
        if not (tariff := tariff_of(role.model)):
            return None
        # A judge reads up to two answers.
        read = prompt + case + 2 * answer * (role.name in ("judge", "embedder"))
        if role.name == "proposer":
            # It reads the train cases, each with an answer, and a few earlier prompts.
            everything = 4 * prompt + len(setup.cases.train) * (case + answer)
            read = min(everything, BYTES_PER_TOKEN * proposer_tokens(settings) + prompt)
        worst = max(worst, tariff.most(read, _longest_reply(role)))
    return calls * worst


def _longest_reply(role: Role) -> int:
    return most_output_tokens(role.model, role.params, MOST_TOKENS)

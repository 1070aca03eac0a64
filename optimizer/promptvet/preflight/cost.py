"""What `optimize` can cost."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from promptvet.experiment.agent import AgentSettings
from promptvet.models.backend import max_tokens
from promptvet.models.gateway import USUAL_MAX_TOKENS
from promptvet.runtime.budget import least_calls, search_budget
from promptvet.runtime.setup import Setup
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


def cost_warnings(setup: Setup) -> Iterator[str]:
    settings = setup.settings
    if settings.budget.usd and not max_tokens(settings.params):
        yield f"With no `params.max_tokens`, `budget.usd` allows each reply {USUAL_MAX_TOKENS} tokens."


def _most_usd(setup: Setup, calls: int) -> float | None:
    """Every call at the dearest model, with the longest prompt and case, at a token for each byte."""
    settings, judges = setup.settings, setup.scoring.judge_models
    aliases = [*settings.searched_models, *filter(None, [settings.proposer_model]), *judges]
    prices = [settings.endpoint(alias).price for alias in aliases]
    if settings.agent != AgentSettings() or None in prices:
        return None
    text = setup.baseline.text
    prompt = max_prompt_chars(settings.search, setup.baseline) * len(text.encode()) // len(text)
    case = max(len(as_text(asdict(each)).encode()) for each in setup.cases.all)
    limits = [settings.params, *(settings.endpoint(alias).params for alias in judges)]
    output = max(max_tokens(params) or USUAL_MAX_TOKENS for params in limits)
    # A judge reads up to two answers.
    return calls * max(price.of(prompt + case + 2 * output * bool(judges), output) for price in prices if price)

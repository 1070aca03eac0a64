"""Lists the models that a search calls, each in its role: the agent, the proposer, a judge, and so on."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from promptvet.config.settings import Model, Settings
from promptvet.models.prices import Pricing, pricing_of
from promptvet.results import ModelPrice
from promptvet.runs.experiment import Experiment

RoleName = Literal["agent", "proposer", "judge", "user", "embedder", "generator"]


@dataclass(frozen=True)
class ModelRole:
    """One model in one role, with the parameters that it is sent there."""

    name: RoleName
    alias: str
    model: Model
    params: dict[str, Any]

    @classmethod
    def with_own_params(cls, name: RoleName, alias: str, settings: Settings) -> Self:
        """Returns a role in which the model is sent the parameters that it has under `models`."""
        model = settings.endpoint(alias)
        return cls(name, alias, model, model.params)

    @property
    def pricing(self) -> Pricing | None:
        """The model's prices with these parameters, if they are known."""
        return pricing_of(self.model, self.params)


def search_roles(experiment: Experiment) -> list[ModelRole]:
    """Returns every model that a search calls, once for each of its roles. The baseline's model comes first."""
    settings = experiment.settings
    roles = []
    if not settings.agent.recorded:
        for alias in settings.searched_models:
            model = settings.endpoint(alias)
            params = (model.params if settings.agent.judge else {}) | settings.agent_params(alias)
            roles.append(ModelRole("agent", alias, model, params))
        if settings.prompt and settings.proposer_model:
            roles.append(ModelRole.with_own_params("proposer", settings.proposer_model, settings))
    if settings.user_model:
        roles.append(ModelRole.with_own_params("user", settings.user_model, settings))
    if embedder := experiment.scoring.embedder:
        roles.append(ModelRole("embedder", embedder, settings.endpoint(embedder), {}))
    for alias in experiment.scoring.judge_models:
        roles.append(ModelRole.with_own_params("judge", alias, settings))
    return roles


def model_prices(experiment: Experiment) -> list[ModelPrice]:
    """Returns the price of each model that a search calls, as far as it is known."""
    prices: dict[str, ModelPrice] = {}
    for role in search_roles(experiment):
        price = ModelPrice(model=role.alias)
        if pricing := role.pricing:
            rates = pricing.tiers[0]
            price = ModelPrice(model=role.alias, source=pricing.source, input=rates.input, output=rates.output)
        prices.setdefault(role.alias, price)
    return list(prices.values())

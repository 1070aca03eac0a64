"""Which models an experiment calls, and as what."""

from dataclasses import dataclass
from typing import Any, Literal

from promptvet.experiment.models import Model
from promptvet.runtime.setup import Setup


@dataclass(frozen=True)
class Role:
    """One model in one role, with the parameters that it is sent there."""

    name: Literal["agent", "proposer", "judge", "user", "embedder", "generator"]
    alias: str
    model: Model
    params: dict[str, Any]

    @property
    def key(self) -> tuple[str, str]:
        return self.name, self.alias


def roles_of(setup: Setup) -> list[Role]:
    settings, roles = setup.settings, []
    for alias in [] if settings.agent.recorded else settings.searched_models:
        model = settings.endpoint(alias)
        roles.append(Role("agent", alias, model, (model.params if settings.agent.judge else {}) | settings.params))
    if settings.prompt and not settings.agent.recorded and (proposer := settings.proposer_model):
        roles.append(Role("proposer", proposer, settings.endpoint(proposer), settings.endpoint(proposer).params))
    if user := settings.user_model:
        roles.append(Role("user", user, settings.endpoint(user), settings.endpoint(user).params))
    if embedder := setup.scoring.embedder:
        roles.append(Role("embedder", embedder, settings.endpoint(embedder), {}))
    judges = {alias: settings.endpoint(alias) for alias in setup.scoring.judge_models}
    return roles + [Role("judge", alias, model, model.params) for alias, model in judges.items()]

"""The fields that a new case must have, to be asked and scored as the others are."""

from promptvet.evaluation.objectives import LabelObjective
from promptvet.runtime.setup import Setup
from promptvet_metrics.grounding import Grounded
from promptvet_metrics.values import is_empty


def needed_fields(setup: Setup) -> dict[str, str]:
    """Each field, with what needs it. A metric may be for only some cases, so it needs only what all of them have."""
    in_prompt = dict.fromkeys(setup.cases.identity.prompt_fields, "the prompt")
    used = {"expected": "the objective"} if isinstance(setup.scoring.objective, LabelObjective) else {}
    used |= {goal: "the simulated user"} if (goal := setup.settings.goal_field) else {}
    for name, metric in setup.metrics.items():
        used |= dict.fromkeys(metric.fields() + ["context"] * isinstance(metric, Grounded), f'the metric "{name}"')
    needed = {
        field: user
        for field, user in (used | in_prompt).items()
        if not any(is_empty(case.get(field)) for case in setup.cases.all)
    }
    # The user's own agent fills its prompts itself, from whatever it likes. Jinja can do without a field.
    needed |= {} if setup.settings.agent.is_own or setup.settings.template == "jinja" else in_prompt
    return {field: user for field, user in needed.items() if field not in ("input", "id")}

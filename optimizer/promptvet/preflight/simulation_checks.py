"""Checks that a simulated user and a state can apply to this experiment, and to its cases."""

from collections.abc import Iterator, Sequence

from promptvet.cases.reading import Entry
from promptvet.cases.shapes import Conversation, Simulated
from promptvet.errors import suggest
from promptvet.evaluation.scoring import Scoring
from promptvet.experiment.loading import Source
from promptvet.results.reasons import Reason, reason
from promptvet.runtime.setup import Setup
from promptvet_metrics.judging.pairwise import Pairwise


def simulation_problems(source: Source, entries: Sequence[Entry]) -> Iterator[str]:
    settings, first = source.settings, entries[0].case
    if not (user := settings.simulated_user):
        return
    if settings.agent.recorded or settings.agent.judge:
        cause = f"a `{settings.agent.kind}` agent cannot hold a conversation"
        yield f"{source.place('simulated_user')}: {cause}. Remove one of them."
    elif not settings.user_model:
        yield f"{source.place('simulated_user', 'model')}: is required, as the experiment has no `model`. Add it."
    place = source.place("simulated_user", "goal")
    if user.goal in ("input", "id", settings.cases.columns.input, settings.cases.columns.id):
        yield f'{place}: "{user.goal}" reaches the agent, and the goal must not. Give the goal a field of its own.'
    elif not any(isinstance(entry.case, Simulated) for entry in entries):
        advice = "Fill it in." if user.goal in first.fields else suggest(user.goal, first.fields, "fields")
        yield f'{place}: no case has "{user.goal}". {advice}'


def goal_warnings(setup: Setup) -> Iterator[Reason]:
    plain = [case.id for case in setup.cases.all if not isinstance(case, (Simulated, Conversation))]
    if plain and (field := setup.settings.goal_field):
        yield reason("simulation.no_goal", count=len(plain), field=field, place=setup.cases.locations[plain[0]])


def unscorable_conversations(source: Source, scoring: Scoring) -> Iterator[str]:
    judged = scoring.judged if source.settings.simulated_user else []
    for name in dict.fromkeys(name for name, each in judged if isinstance(each, Pairwise) and not each.takes_value):
        cause = "compares two answers to one input, and a simulated user says other things to each prompt"
        yield f"{source.place('metrics', name)}: `against: baseline` {cause}. Use llm-rubric."

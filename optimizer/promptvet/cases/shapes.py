"""Cases that are more than one input: conversations, scripted or simulated, and recorded attempts."""

from dataclasses import dataclass

from promptvet_metrics import Case
from promptvet_metrics.records import Message

TURN_METRICS = "turn_metrics"


@dataclass(frozen=True)
class Turn:
    """`case` has this turn's input and expectations, over the conversation's fields."""

    case: Case
    reference: str | None
    correction: str | None


@dataclass(frozen=True)
class Conversation(Case):
    """Its `input` is all of the user's turns."""

    turns: tuple[Turn, ...] = ()


@dataclass(frozen=True)
class Simulated(Case):
    """A conversation with a simulated user. Its `input` is the first message, and may be empty.

    `goal_field` is the one of its `fields` that holds the `goal`.
    """

    goal: str = ""
    goal_field: str = ""

    def user_calls(self, turns: int) -> int:
        """The user answers each reply, and writes the first message if the case has none."""
        return turns + (not self.input)

    def for_agent(self, messages: list[Message]) -> Conversation:
        """The conversation so far, with neither the goal nor what is expected."""
        fields = {name: value for name, value in self.fields.items() if name != self.goal_field}
        return Conversation(self.id, messages, None, fields)


@dataclass(frozen=True)
class Attempts(Case):
    """Recorded rows that share an id. The first stands for them all."""

    rows: tuple[Case, ...] = ()


def with_goal(case: Case) -> Case:
    """The case as it is told from others: a simulated user's goal is part of its input. It is never for the agent."""
    if not isinstance(case, Simulated):
        return case
    return Case(case.id, f"{case.text}\n{case.goal}".strip(), case.expected, case.fields)


def rows_of(case: Case) -> tuple[Case, ...]:
    return case.rows if isinstance(case, Attempts) else (case,)


def steps_of(case: Case) -> list[Case]:
    """Each part of a case that is scored by itself."""
    return [
        step
        for row in rows_of(case)
        for step in ([t.case for t in row.turns] if isinstance(row, Conversation) else [row])
    ]

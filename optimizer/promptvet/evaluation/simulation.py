"""Lets a simulated user and the agent talk, and joins their turns into one transcript."""

from collections.abc import Callable
from dataclasses import replace

from promptvet.agents.protocol import combined
from promptvet.cases.shapes import Simulated
from promptvet.evaluation.conversation import added_to_history, added_to_transcript, is_tool_work, said_by
from promptvet.evaluation.outcome import Step
from promptvet.evaluation.simulated_user import User
from promptvet_metrics import Case
from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.records import Message
from promptvet_metrics.tools.calls import calls_in


class Simulation:
    def __init__(self, case: Simulated, attempt: int, lists_calls: bool) -> None:
        """With `lists_calls`, `data.called` is the built-in agent's list of the tools that it called."""
        self._case = case
        self._attempt = attempt
        self._lists_calls = lists_calls
        self._exchange: list[Message] = []
        self._out_of_turns = False
        self.turns: list[Step] = []

    def play(self, user: User, answer: Callable[[Case], Step], max_turns: int) -> None:
        """Raises CaseError if either side fails, and keeps the turns so far."""
        history: list[Message] = []
        said = self._case.messages if self._case.input else self._next(user, history)
        while said and len(self.turns) < max_turns:
            # Tool calls in a case's own input are not this agent's.
            self._exchange += [each for each in to_openai_where_known(said) if not is_tool_work(each)]
            self.turns.append(step := answer(self._case.for_agent(history + said)))
            self._exchange += added_to_transcript(step)
            history = [*history, *said, *added_to_history(step)]
            # Asked after the last turn too, as the user may be content by then.
            said = self._next(user, history)
        self._out_of_turns = bool(said)

    def whole(self) -> Step:
        """The turns so far as one, not yet marked. Its case's input is all that the user said."""
        replies = [each.transcript for each in self.turns]
        data = {key: value for each in replies for key, value in each.data.items()}
        if self._lists_calls:
            data["called"] = [call.name for call in calls_in(self._exchange)]
        transcript = replace(
            combined(replies),
            messages=self._exchange,
            data=data,
            replies=tuple(each.output for each in replies),
            out_of_turns=self._out_of_turns,
            truncated=self._out_of_turns or any(each.truncated for each in replies),
        )
        asked = [each for each in self._exchange if each.get("role") == "user"]
        return Step(replace(self._case, input=asked), transcript, {})

    def _next(self, user: User, history: list[Message]) -> list[Message]:
        text = user.say(self._case, history, self._attempt)
        return [said_by("user", text)] if text else []

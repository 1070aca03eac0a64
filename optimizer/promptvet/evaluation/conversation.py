"""Plays a conversation's turns to the agent, and grades them as one case."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean

from promptvet.cases.fields import Conversation, Turn
from promptvet.evaluation.agents.protocol import combined
from promptvet.evaluation.records import Attempt, Step
from promptvet.evaluation.scoring import Scoring
from promptvet_metrics import Case, Judges, Mark, Metric, Transcript
from promptvet_metrics.conversations import text_of, to_openai_where_known
from promptvet_metrics.grading import passes, total
from promptvet_metrics.records import Message
from promptvet_metrics.tools.calls import all_calls_in
from promptvet_metrics.tools.progress import Corrected

Answer = Callable[[Case, Case], Step]
"""Takes the case as the agent may see it, and the case with what is expected. Returns the marked reply."""


class Dialogue:
    def __init__(self, case: Conversation, scoring: Scoring, answer: Answer, own_history: bool) -> None:
        self._case = case
        self._scoring = scoring
        self._answer = answer
        self._own_history = own_history
        self._steps: list[Step] = []
        self._metrics: dict[str, Metric] = {}
        self._marks: dict[str, list[tuple[int, Mark]]] = defaultdict(list)
        self._second_tries: list[str | None] = []
        self._exchange: list[Message] = []

    def play(self, judges: Judges) -> Attempt:
        """Raises CaseError or MetricError at the first turn that cannot be answered or scored."""
        history: list[Message] = []
        for number, turn in enumerate(self._case.turns, 1):
            own = self._take(turn, number, history)
            history = (
                own if self._own_history else [*history, *turn.case.messages, said_by("assistant", turn.reference)]
            )
        marks = {name: _merged(self._metrics[name], each) for name, each in self._marks.items()}
        for name, metric in self._metrics.items():
            # An agent that is right at once gets the mark too, or failing first would score higher.
            earned = metric.weight and any(turn.correction for turn in self._case.turns)
            if isinstance(metric, Corrected) and (self._second_tries or earned):
                score = metric.of_second_tries(self._second_tries)
                marks[name] = Mark(score.value, passes(metric, score.value), score.reason)
        transcript = replace(combined([step.transcript for step in self._steps]), messages=self._exchange)
        whole = replace(self._case.turns[-1].case, id=self._case.id, input=self._case.input)
        marks |= self._scoring.mark(whole, transcript, judges, per="conversation")
        grade = total(self._case, marks, self._metrics, self._scoring.threshold(self._case))
        return Attempt(transcript, grade, steps=tuple(self._steps))

    def _take(self, turn: Turn, number: int, history: list[Message]) -> list[Message]:
        """The history after this turn, with the agent's own replies."""
        metrics = self._scoring.metrics_for(turn.case)
        self._metrics = metrics | self._metrics
        marks, history = self._say(turn, history, turn.case.messages)
        for name, mark in marks.items():
            self._marks[name].append((number, mark))
        if turn.correction and _faults(marks, metrics):
            marks, history = self._say(turn, history, [said_by("user", turn.correction)])
            self._second_tries.append(_faults(marks, metrics) and f"turn {number}: {_faults(marks, metrics)}")
            # A second try is scored only by `corrected` and by the vetoes.
            for name, mark in marks.items():
                self._marks[name] += [(number, mark)] if metrics[name].veto and not mark.passed else []
        return history

    def _say(self, turn: Turn, history: list[Message], said: list[Message]) -> tuple[dict[str, Mark], list[Message]]:
        messages = history + said
        asked = turn.case.input if messages == turn.case.messages else messages
        # The agent gets none of the turn's own fields, which say what is expected of it.
        hidden = replace(self._case, input=asked, expected=None)
        self._steps.append(step := self._answer(hidden, replace(turn.case, id=self._case.id, input=asked)))
        self._exchange += [*said, *added_to_transcript(step)]
        return step.marks, [*messages, *added_to_history(step)]


def added_to_transcript(step: Step) -> list[Message]:
    return [*filter(is_tool_work, step.transcript.messages), said_by("assistant", step.transcript.output)]


def added_to_history(step: Step) -> list[Message]:
    """An agent that writes another shape could not pass OpenAI's tool calls on to its model."""
    return [*filter(_is_sent_back, step.own_messages), said_by("assistant", step.transcript.output)]


def without_history(transcript: Transcript, asked: Case) -> Transcript:
    """An agent may return the whole conversation, and earlier turns' tool calls must not count again."""
    question = asked.messages[-1]
    echoes = [n for n, each in enumerate(transcript.messages) if _repeats(each, question)]
    return replace(transcript, messages=transcript.messages[max(echoes, default=-1) + 1 :])


def _repeats(item: Message, question: Message) -> bool:
    said, asked = to_openai_where_known([item]), to_openai_where_known([question])
    if not said or not asked or said[-1].get("role") != "user":
        return False
    same_text = text_of(asked[-1]) and text_of(said[-1]) == text_of(asked[-1])
    return bool(same_text) or (said[-1].get("content") or "") == (asked[-1].get("content") or "")


def said_by(role: str, content: str | None) -> Message:
    return {"role": role, "content": content or ""}


def is_tool_work(message: Message) -> bool:
    try:
        return bool(all_calls_in([message]))
    except ValueError:
        # A tool's result, or a message that is not understood and may hold a call.
        return True


def _is_sent_back(message: Message) -> bool:
    return (
        isinstance(message, dict) and "role" in message and bool(message.get("tool_calls") or message["role"] == "tool")
    )


def _faults(marks: dict[str, Mark], metrics: dict[str, Metric]) -> str:
    counted = [name for name in marks if metrics[name].weight or metrics[name].veto]
    return "; ".join(f"{name}: {marks[name].reason}" for name in counted if not marks[name].passed)


def _merged(metric: Metric, marks: list[tuple[int, Mark]]) -> Mark:
    """The mean over the turns. A veto must hold on every one."""
    mean = fmean(mark.score for _, mark in marks)
    passed = all(mark.passed for _, mark in marks) or (not metric.veto and passes(metric, mean))
    worst = [each for each in marks if each[1].score < 1] or marks[-1:]
    votes = {
        model: [m.judges[model] for _, m in marks if model in m.judges] for _, each in marks for model in each.judges
    }
    reason = "; ".join(f"turn {number}: {mark.reason}" for number, mark in worst)
    return Mark(mean, passed, reason, {model: fmean(each) for model, each in votes.items()})

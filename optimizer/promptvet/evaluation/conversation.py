"""Plays a conversation to the agent: scripted turns, or a model that simulates the user."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

from promptvet.cases.fields import Conversation, Simulated, Turn
from promptvet.config.settings import Settings
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import combined
from promptvet.evaluation.scoring import Scoring
from promptvet.models.gateway import CUT_SHORT, Gateway
from promptvet.notices import Notice
from promptvet.records import Step, named_reasons
from promptvet_metrics import Case, Grade, Judges, Mark, Metric, Transcript
from promptvet_metrics.conversations import text_of, to_openai_where_known
from promptvet_metrics.grading import passes, total
from promptvet_metrics.progress import Corrected
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import all_calls_in, calls_in
from promptvet_metrics.values import is_chinese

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

    def play(self, judges: Judges) -> tuple[Transcript, Grade]:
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
        return transcript, grade

    def _take(self, turn: Turn, number: int, history: list[Message]) -> list[Message]:
        """The history after this turn, with the agent's own replies."""
        metrics = self._scoring.metrics_for(turn.case)
        self._metrics = metrics | self._metrics
        marks, history = self._say(turn, history, turn.case.messages)
        for name, mark in marks.items():
            self._marks[name].append((number, mark))
        if turn.correction and _faults(marks, metrics):
            marks, history = self._say(turn, history, [said_by("user", turn.correction)])
            faults = _faults(marks, metrics)
            self._second_tries.append(faults and _in_turn(number, faults))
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
    return named_reasons({name: marks[name].reason for name in counted if not marks[name].passed})


def _in_turn(number: int, reason: str) -> Notice:
    return Notice("phrase.fault_in_turn", number=number, faults=reason)


def _merged(metric: Metric, marks: list[tuple[int, Mark]]) -> Mark:
    """The mean over the turns. A veto must hold on every one."""
    mean = fmean(mark.score for _, mark in marks)
    passed = all(mark.passed for _, mark in marks) or (not metric.veto and passes(metric, mean))
    worst = [each for each in marks if each[1].score < 1] or marks[-1:]
    votes = {
        model: [m.judges[model] for _, m in marks if model in m.judges] for _, each in marks for model in each.judges
    }
    reason = Notice("list.semicolons", items=[_in_turn(number, mark.reason) for number, mark in worst])
    return Mark(mean, passed, reason, {model: fmean(each) for model, each in votes.items()})


@dataclass(frozen=True)
class _Wording:
    brief: str
    start: str
    silence: str
    greeting: str


_ENGLISH = _Wording(
    brief="""\
You are a person in a text chat with a company's assistant. You are the one who wants something, and never the \
assistant. Each message that you get is the assistant's, and your reply is sent to it as you write it.

What you want and know:
{goal}

- Write only your next message, in a sentence or two, as such a person would type it.
- The assistant cannot read the text above. Do not recite it: say why you came, and give details when you are asked.
- If it describes your manner or your plans, act on that, and do not say it.
- Make up no facts. If you are asked for something that is not above, say that you do not know.
- When you have what you came for, or it is clear that you will not get it, reply with only this: {stop}
- That ends the chat, and the assistant will not read it. So if you have been asked to confirm, answer first.""",
    start="(The chat is open. Write to the assistant.)",
    silence="(The assistant said nothing.)",
    greeting="Hello, I need some help.",
)
_CHINESE = _Wording(
    brief="""\
你是一位用户，正在和一家公司的客服打字聊天。你是来办事的人，绝不是客服。你收到的每条消息都来自客服，你的回复会原样发给客服。

你的目的和你知道的情况：
{goal}

- 只写你要发的下一条消息，一两句话，像普通人打字那样。
- 客服看不到上面的内容，不要照着念。先用一句话说来意，号码之类的细节等被问到再给。
- 上面如果写了你的性格或打算，照着做就行，不要说出来。
- 不要编造。被问到上面没有的信息，就说不知道。
- 事情办成了，或者确定办不成了，就只回复：{stop}
- 这会结束对话，客服看不到这条回复。所以客服请你确认时，要先回答。""",
    start="（对话已接通，请给客服发消息。）",
    silence="（客服没有说话。）",
    greeting="你好，我想咨询一下。",
)


class User(Protocol):
    def say(self, case: Simulated, history: list[Message], attempt: int) -> str | None:
        """The next message, or None to end the conversation. Raises CaseError."""
        ...


class PassingUser:
    """Says hello if the case has no input, and leaves after one reply. It calls no model."""

    def say(self, case: Simulated, history: list[Message], attempt: int) -> str | None:
        return None if history else greeting(case)


@dataclass(frozen=True)
class ModelUser:
    gateway: Gateway
    alias: str
    stop: str

    def say(self, case: Simulated, history: list[Message], attempt: int) -> str | None:
        def fault(reply: Transcript) -> str | None:
            if self.stop in reply.output:
                return None if history else Notice("error.user_left")
            return CUT_SHORT if reply.truncated else None if reply.output.strip() else Notice("error.user_empty")

        messages, params = self._request(case, history), self.gateway.own_params(self.alias)
        try:
            reply = self.gateway.chat(
                self.alias, messages, params, role="user", attempt=attempt, usable=lambda each: not fault(each)
            )
        except CaseError as error:
            raise CaseError(Notice("error.simulated_user", model=self.alias, cause=str(error)), error.outage) from None
        if why := fault(reply):
            raise CaseError(Notice("error.simulated_user", model=self.alias, cause=why))
        return None if self.stop in reply.output else reply.output.strip()

    def _request(self, case: Simulated, history: list[Message]) -> list[Message]:
        """The roles are swapped, as a chat model writes the assistant's side."""
        wording = _wording(case)
        messages = [
            {"role": "system", "content": wording.brief.format(goal=case.goal, stop=self.stop)},
            {"role": "user", "content": wording.start},
        ]
        for each in to_openai_where_known(history):
            if each.get("role") == "user" and (said := text_of(each)):
                messages.append({"role": "assistant", "content": said})
            elif each.get("role") == "assistant" and not each.get("tool_calls"):
                messages.append({"role": "user", "content": text_of(each).strip() or wording.silence})
        return messages


def user_for(settings: Settings, gateway: Gateway) -> User | None:
    user, alias = settings.simulated_user, settings.user_model
    return ModelUser(gateway, alias, user.stop) if user and alias else None


def greeting(case: Simulated) -> str:
    return _wording(case).greeting


def _wording(case: Simulated) -> _Wording:
    return _CHINESE if is_chinese(case.goal) else _ENGLISH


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

"""Plays a multi-turn conversation with the agent. The evaluator uses it for each attempt at such a case.

There are two kinds. In a `Dialogue`, the case scripts the user's turns. In a `Simulation`, a model plays the user and
pursues the case's goal.

Both kinds keep two lists of messages. The history is what the agent is sent on its next turn, in the agent's own
format. The transcript is what the metrics read, in OpenAI's chat format.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

from promptvet.cases.fields import Conversation, SimulatedCase, Turn
from promptvet.errors import CaseError
from promptvet.evaluation.agents.protocol import combined
from promptvet.evaluation.scoring import Scoring, means_by_name
from promptvet.models.gateway import CUT_SHORT, Gateway
from promptvet.notices import Notice
from promptvet.records import Step, named_reasons
from promptvet_metrics import Case, Grade, Judges, Mark, Metric, Transcript
from promptvet_metrics.conversations import text_of, to_openai_where_known
from promptvet_metrics.grading import total
from promptvet_metrics.metric import passes
from promptvet_metrics.progress import Corrected
from promptvet_metrics.records import REPLY_GAP, Message, is_chinese
from promptvet_metrics.tool_calls import all_calls_in, calls_in

Answer = Callable[[Case, Case], Step]
"""Gets and scores one reply. It takes the case for the agent, then the case for the metrics, with what is expected."""


class Dialogue:
    """One attempt at a scripted conversation. Each turn is scored, and a metric's mark is its mean over the turns.

        turns:
          - I am in Paris.
          - {input: "Where am I?", expected: Paris, correction: "No, read my first message again."}

    If a reply fails and its turn has a `correction`, the correction is sent and the agent gets a second try. With
    `own_history`, later turns follow the agent's own replies. Otherwise they follow the case's reference replies.
    """

    def __init__(self, case: Conversation, scoring: Scoring, answer: Answer, own_history: bool) -> None:
        self._case = case
        self._scoring = scoring
        self._answer = answer
        self._own_history = own_history
        self._steps: list[Step] = []
        self._transcript_messages: list[Message] = []
        self._metrics: dict[str, Metric] = {}
        self._turn_marks: dict[str, list[tuple[int, Mark]]] = defaultdict(list)
        """Each metric's marks, with the number of their turn."""
        self._second_tries: list[str | None] = []
        """For each turn that was corrected, why it still failed, or None if the correction put it right."""

    def play(self, judges: Judges) -> tuple[Transcript, Grade]:
        """Returns the whole conversation and its grade.

        Raises CaseError or MetricError at the first turn that cannot be answered or scored.
        """
        case = self._case
        history: list[Message] = []
        for number, turn in enumerate(case.turns, 1):
            with_own_replies = self._play_turn(turn, number, history)
            if self._own_history:
                history = with_own_replies
            else:
                history = [*history, *turn.case.messages, said_by("assistant", turn.reference)]

        marks = {name: _mark_over_turns(self._metrics[name], marks) for name, marks in self._turn_marks.items()}
        marks |= self._correction_marks()
        transcript = replace(combined([step.transcript for step in self._steps]), messages=self._transcript_messages)
        whole_case = replace(case.turns[-1].case, id=case.id, input=case.input)
        marks |= self._scoring.mark(whole_case, transcript, judges, per="conversation")
        return transcript, total(case, marks, self._metrics, self._scoring.threshold(case))

    def _play_turn(self, turn: Turn, number: int, history: list[Message]) -> list[Message]:
        """Plays a turn, and its correction if the reply fails. Returns the history with the agent's own replies."""
        metrics = self._scoring.metrics_for(turn.case)
        self._metrics = metrics | self._metrics
        marks, history = self._send(turn, history, turn.case.messages)
        for name, mark in marks.items():
            self._turn_marks[name].append((number, mark))
        if not turn.correction or not _faults(marks, metrics):
            return history

        marks, history = self._send(turn, history, [said_by("user", turn.correction)])
        faults = _faults(marks, metrics)
        self._second_tries.append(_in_turn(number, faults) if faults else None)
        # A second try is scored only by `corrected` and by the vetoes.
        for name, mark in marks.items():
            if metrics[name].veto and not mark.passed:
                self._turn_marks[name].append((number, mark))
        return history

    def _send(self, turn: Turn, history: list[Message], said: list[Message]) -> tuple[dict[str, Mark], list[Message]]:
        """Sends the user's messages to the agent. Returns the marks of its reply, and the history after it."""
        messages = history + said
        agent_input = turn.case.input if messages == turn.case.messages else messages
        # The agent gets none of the turn's own fields, which say what is expected of it.
        for_agent = replace(self._case, input=agent_input, expected=None)
        for_metrics = replace(turn.case, id=self._case.id, input=agent_input)
        step = self._answer(for_agent, for_metrics)
        self._steps.append(step)
        self._transcript_messages += [*said, *_added_to_transcript(step)]
        return step.marks, [*messages, *_added_to_history(step)]

    def _correction_marks(self) -> dict[str, Mark]:
        """Returns the marks of the `corrected` metrics, which measure how often a second try succeeded."""
        has_corrections = any(turn.correction for turn in self._case.turns)
        marks = {}
        for name, metric in self._metrics.items():
            # If the metric has weight, an agent that needed no correction is marked too. Otherwise an agent could
            # raise its score by failing first.
            if isinstance(metric, Corrected) and (self._second_tries or (metric.weight and has_corrections)):
                score = metric.of_second_tries(self._second_tries)
                marks[name] = Mark(score.value, passes(metric, score.value), score.reason)
        return marks


def _faults(marks: dict[str, Mark], metrics: dict[str, Metric]) -> Notice | None:
    """Returns why a reply fails, or None if it passes. Only vetoes and metrics with a weight count."""
    counted = [name for name in marks if metrics[name].weight or metrics[name].veto]
    reasons = {name: marks[name].reason for name in counted if not marks[name].passed}
    return named_reasons(reasons) if reasons else None


def _in_turn(number: int, reason: str) -> Notice:
    return Notice("phrase.fault_in_turn", number=number, faults=reason)


def _mark_over_turns(metric: Metric, turn_marks: list[tuple[int, Mark]]) -> Mark:
    """Combines a metric's marks on each turn into one mark, whose score is their mean.

    A veto passes only if every turn does. The reason lists the turns below full marks, or else the last turn.
    """
    marks = [mark for _, mark in turn_marks]
    mean = fmean(mark.score for mark in marks)
    passed = all(mark.passed for mark in marks) or (not metric.veto and passes(metric, mean))

    explained = [(number, mark) for number, mark in turn_marks if mark.score < 1] or turn_marks[-1:]
    reason = Notice("list.semicolons", items=[_in_turn(number, mark.reason) for number, mark in explained])

    judges, fields = means_by_name(mark.judges for mark in marks), means_by_name(mark.fields for mark in marks)
    return Mark(mean, passed, reason, judges, fields)


@dataclass(frozen=True)
class _UserScript:
    """The fixed texts of a simulated user, in one language.

    `brief` is the user model's system prompt, `start` is the first message that it gets, and `silence` stands in for an
    empty reply of the agent. `greeting` is the opening line when no model plays the user.
    """

    brief: str
    start: str
    silence: str
    greeting: str


_ENGLISH = _UserScript(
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
_CHINESE = _UserScript(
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


# A reply that is one question and nothing else, and so is not the agent's answer.
_BARE_QUESTION = re.compile(r"[\w '’]+[?？]")


@dataclass(frozen=True)
class UserTurn:
    """What a simulated user says, which may be nothing, and whether they leave once the agent has replied to it."""

    text: str
    is_last: bool = False


class User(Protocol):
    """The user's side of a simulated conversation."""

    def say(self, case: SimulatedCase, history: list[Message], attempt: int) -> UserTurn:
        """Returns the user's next turn. Raises CaseError if it has none to give."""
        ...


class OneTurnUser:
    """A stand-in user that calls no model. It says hello if the case has no input, and leaves after one reply."""

    def say(self, case: SimulatedCase, history: list[Message], attempt: int) -> UserTurn:
        return UserTurn("" if history else greeting(case))


@dataclass(frozen=True)
class ModelUser:
    """A user played by the model called `alias` in the experiment. It ends the chat by writing the text `stop`."""

    gateway: Gateway
    alias: str
    stop: str

    def say(self, case: SimulatedCase, history: list[Message], attempt: int) -> UserTurn:
        """Returns the model's next turn, without the stop marker. Raises CaseError if its reply cannot be used."""
        try:
            reply = self.gateway.chat(
                self.alias,
                self._request(case, history),
                self.gateway.own_params(self.alias),
                role="user",
                attempt=attempt,
                usable=lambda reply: not self._fault(reply, history),
            )
        except CaseError as error:
            raise CaseError(Notice("error.simulated_user", model=self.alias, cause=str(error)), error.outage) from None
        if why := self._fault(reply, history):
            raise CaseError(Notice("error.simulated_user", model=self.alias, cause=why))
        return self._turn(reply.output)

    def _turn(self, output: str) -> UserTurn:
        if self.stop not in output:
            return UserTurn(output.strip())
        # Models dress the marker up, as in **###DONE###** or "###DONE###".
        pieces = re.split(rf"""(?:[*`"']{{1,3}}|[(\[])?{re.escape(self.stop)}(?:[*`"']{{1,3}}|[)\]])?[.。]?""", output)
        text = " ".join(piece.strip() for piece in pieces).strip()
        return UserTurn(text if text.strip("`*,，.。!！~- ") else "", is_last=True)

    def _fault(self, reply: Transcript, history: list[Message]) -> str | None:
        """Returns why the model's reply cannot be used, or None."""
        if self.stop in reply.output:
            return None if history or self._turn(reply.output).text else Notice("error.user_left")
        if reply.truncated:
            return CUT_SHORT
        if not reply.output.strip():
            return Notice("error.user_empty")
        return None

    def _request(self, case: SimulatedCase, history: list[Message]) -> list[Message]:
        """Returns the user model's messages. The roles are swapped, as a chat model always writes as "assistant"."""
        script = _script_for(case)
        messages = [
            said_by("system", script.brief.format(goal=case.goal, stop=self.stop)),
            said_by("user", script.start),
        ]
        for message in to_openai_where_known(history):
            if message.get("role") == "user" and text_of(message):
                messages.append(said_by("assistant", text_of(message)))
            elif message.get("role") == "assistant" and not message.get("tool_calls"):
                messages.append(said_by("user", text_of(message).strip() or script.silence))
        return messages


def greeting(case: SimulatedCase) -> str:
    """Returns a user's opening line, in the language of the case's goal."""
    return _script_for(case).greeting


def _script_for(case: SimulatedCase) -> _UserScript:
    return _CHINESE if is_chinese(case.goal) else _ENGLISH


class Simulation:
    """One attempt at a conversation with a simulated user. It is scored as a whole, once it has ended.

    With `lists_calls`, the transcript's `data["called"]` names the tools called in all turns. That is for the built-in
    agent, whose replies each list only the calls of their own turn.
    """

    def __init__(self, case: SimulatedCase, attempt: int, lists_calls: bool) -> None:
        self._case = case
        self._attempt = attempt
        self._lists_calls = lists_calls
        self._transcript_messages: list[Message] = []
        self._out_of_turns = False
        self._user_has_left = False
        self._answered_last_words = False
        self.turns: list[Step] = []
        """The agent's replies so far."""
        self.user_calls = 0
        """How often the user has been asked for a message."""

    def play(self, user: User, answer: Callable[[Case], Step], max_turns: int) -> None:
        """Alternates between the user and the agent (`answer`) until the user leaves or `max_turns` is reached.

        Raises CaseError if either fails. The turns that were completed stay in `turns`.
        """
        history: list[Message] = []
        said = self._case.messages if self._case.input else self._ask_user(user, history)
        while said and len(self.turns) < max_turns:
            # Tool calls in the case's input were not made by the agent, so the metrics must not see them.
            self._transcript_messages += [
                message for message in to_openai_where_known(said) if not _is_tool_call_or_result(message)
            ]
            step = answer(self._case.for_agent(history + said))
            self.turns.append(step)
            self._answered_last_words = self._user_has_left
            self._transcript_messages += _added_to_transcript(step)
            history = [*history, *said, *_added_to_history(step)]
            # The user is asked after the last turn too. If they have no more to say, the turns did not run out.
            said = self._ask_user(user, history)
        self._out_of_turns = bool(said) and not self._user_has_left

    def whole(self) -> Step:
        """Returns the turns so far as one step, not yet scored. The step's input is all of the user's messages."""
        messages = self._transcript_messages
        replies = [turn.transcript for turn in self.turns]
        data = {key: value for reply in replies for key, value in reply.data.items()}
        if self._lists_calls:
            data["called"] = [call.name for call in calls_in(messages)]
        transcript = replace(
            combined(replies),
            output=self._output(),
            messages=messages,
            data=data,
            replies=tuple(reply.output for reply in replies),
            out_of_turns=self._out_of_turns,
            truncated=self._out_of_turns or any(reply.truncated for reply in replies),
        )
        user_messages = [message for message in messages if message.get("role") == "user"]
        return Step(replace(self._case, input=user_messages), transcript, {})

    def _output(self) -> str:
        """Returns the agent's answer, which is usually its last reply.

        The user's last words may be a go-ahead, or only a goodbye. So the answer may come after them or before them,
        and the output is both replies.
        """
        replies = [turn.transcript.output for turn in self.turns[-2:]]
        if self._answered_last_words and not _BARE_QUESTION.fullmatch(replies[0].strip()):
            return REPLY_GAP.join(replies)
        return replies[-1]

    def _ask_user(self, user: User, history: list[Message]) -> list[Message]:
        if self._user_has_left:
            return []
        self.user_calls += 1
        turn = user.say(self._case, history, self._attempt)
        self._user_has_left = turn.is_last
        return [said_by("user", turn.text)] if turn.text else []


def said_by(role: str, content: str | None) -> Message:
    """Returns a chat message of plain text."""
    return {"role": role, "content": content or ""}


def without_history(transcript: Transcript, asked: Case) -> Transcript:
    """Returns a reply with only the messages after the user's last one.

    An agent may return the whole conversation, and earlier turns' tool calls must not count again.
    """
    question = asked.messages[-1]
    echoes = [index for index, message in enumerate(transcript.messages) if _is_echo(message, question)]
    start = echoes[-1] + 1 if echoes else 0
    return replace(transcript, messages=transcript.messages[start:])


def _is_echo(message: Message, question: Message) -> bool:
    """Returns whether an agent's message is the user's question, in whatever format."""
    said = to_openai_where_known([message])
    asked = to_openai_where_known([question])
    if not said or not asked or said[-1].get("role") != "user":
        return False
    if text_of(asked[-1]) and text_of(said[-1]) == text_of(asked[-1]):
        return True
    return (said[-1].get("content") or "") == (asked[-1].get("content") or "")


def _added_to_transcript(step: Step) -> list[Message]:
    return [*filter(_is_tool_call_or_result, step.transcript.messages), said_by("assistant", step.transcript.output)]


def _added_to_history(step: Step) -> list[Message]:
    # Only tool messages that the agent itself wrote in OpenAI's format go back to it. An agent that writes another
    # format could not pass them on to its model.
    return [*filter(_is_openai_tool_message, step.own_messages), said_by("assistant", step.transcript.output)]


def _is_tool_call_or_result(message: Message) -> bool:
    try:
        return bool(all_calls_in([message]))
    except ValueError:
        # A tool's result, or a message that is not understood and may hold a call.
        return True


def _is_openai_tool_message(message: Message) -> bool:
    if not isinstance(message, dict) or "role" not in message:
        return False
    return message["role"] == "tool" or bool(message.get("tool_calls"))

"""Picks and checks the agent that an experiment asks for, and replays a recorded one."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from promptvet.cases.reading import as_messages, root
from promptvet.config.loading import Source
from promptvet.config.prompts import Candidate
from promptvet.errors import CaseError, InputError
from promptvet.evaluation.agents.builtin import BuiltinAgent, JudgeAgent, Toolbox
from promptvet.evaluation.agents.external import (
    CommandTransport,
    ExternalAgent,
    PythonTransport,
    Transport,
    UrlTransport,
    Worker,
)
from promptvet.evaluation.agents.protocol import Agent, State, fresh_state_for, read_reply
from promptvet.models.backend import without_thinking
from promptvet.models.command import find_program
from promptvet.models.gateway import Gateway
from promptvet.models.routing import key_obstacle
from promptvet_metrics import Case, Transcript
from promptvet_metrics.conversations import (
    conversation_in,
    hides_call,
    is_broken_log,
    text_of,
    to_openai_where_known,
    with_spelt_calls,
)
from promptvet_metrics.custom import locate
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import calls_in
from promptvet_metrics.values import as_text, from_cell


@dataclass(frozen=True)
class RecordedAgent:
    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Unless the reply has `data` of its own, that is the rest of the row, so `of` can reach it."""
        if (value := case.get(self.field)) is None:
            raise CaseError(f'it has no recorded reply in "{self.field}"')
        transcript = without_thinking(read_reply(_as_reply(value), None, None))
        rest = {key: each for key, each in case.fields.items() if key != root(self.field)}
        messages = _with_spelt_calls(transcript)
        # DeepEval's name. A field called `tool_calls` may as well hold what is expected.
        if (called := rest.get("tools_called")) and not calls_in(messages):
            messages = [{"role": "assistant", "tool_calls": _listed(called)}, *messages]
        return replace(transcript, messages=messages, data=transcript.data or rest)

    def close(self) -> None:
        pass


def _with_spelt_calls(transcript: Transcript) -> list[Message]:
    """Messages that spell out no call stay as they were written."""
    messages = to_openai_where_known(transcript.messages) or [{"role": "assistant", "content": transcript.output}]
    read = [with_spelt_calls(each) for each in messages]
    return transcript.messages if read == messages else read


def _listed(calls: Any) -> list[Any]:
    calls = from_cell(calls)
    if isinstance(calls, str):
        return re.findall(r"[^;,，；、\s]+", calls)
    return calls if isinstance(calls, list) else [calls]


def _as_reply(value: Any) -> Any:
    parsed = from_cell(value)
    if isinstance(parsed, dict) and "output" in parsed and not _holds_conversation(parsed["output"]):
        return parsed
    if items := conversation_in(parsed):
        known = [each for each in to_openai_where_known(items) if isinstance(each, dict)]
        said = [text for each in known if each.get("role") == "assistant" and (text := text_of(each))]
        return {"output": said[-1] if said else "", "messages": as_messages(items) or items}
    if isinstance(parsed, str) and is_broken_log(parsed):
        raise CaseError("its recorded messages are not JSON. Write them with `json.dumps`, and do not cut them short")
    # It may be a structured answer, so it is scored as one. A metric that needs its calls fails on it.
    unread = [{"role": "assistant", "content": {"recorded": parsed}}] if hides_call(parsed) else []
    return {"output": as_text(value), "messages": unread}


def _holds_conversation(output: Any) -> bool:
    """As the `output` of OpenAI's Responses and of Bedrock's Converse does."""
    return not isinstance(output, str) and bool(conversation_in(output))


if TYPE_CHECKING:
    from promptvet.evaluation.agents.cluster import Cluster


def check_agent(source: Source) -> None:
    """Raises InputError unless the agent can start. It is sent no request."""
    agent, runs_here = source.settings.agent, source.settings.run.executor == "local"
    key = agent.kind
    try:
        if agent.python:
            target = locate(agent.python, source.folder)
            if runs_here:
                Worker(*target).close()
        elif agent.command and runs_here:
            find_program(agent.command[0], source.folder)
        elif agent.api_key_env and (obstacle := key_obstacle([agent.api_key_env])):
            raise ValueError(obstacle)
        elif agent.kind == "tools":
            _toolbox(source).check_state(bool(agent.state))
        key = "state"
        fresh_state_for(source)
    except (ValueError, CaseError) as error:
        raise InputError(f"{source.place('agent', key)}: {str(error).rstrip('.')}.") from None


def open_agent(source: Source, gateway: Gateway, cluster: "Cluster | None", first_path: str | None = None) -> Agent:
    """`first_path` is where the experiment's folder was before any move, so that its replies are still found."""
    agent = source.settings.agent
    if agent.judge:
        return JudgeAgent(gateway, agent.judge)
    if agent.recorded:
        return RecordedAgent(agent.recorded)
    if agent.kind == "tools":
        return BuiltinAgent(gateway, _toolbox(source), agent.max_steps, source.settings.syntax)
    identity = agent.url or [first_path or str(source.folder.resolve()), agent.python, agent.command]
    return ExternalAgent(source.settings, _transport(source, cluster), identity, gateway)


def _toolbox(source: Source) -> Toolbox:
    return Toolbox(source.settings.agent.tools, source.folder, source.settings.run.timeout_s)


def _transport(source: Source, cluster: "Cluster | None") -> Transport:
    agent, timeout, folder = source.settings.agent, source.settings.run.timeout_s, source.folder.resolve()
    if agent.url:
        return UrlTransport(agent.url, os.environ[agent.api_key_env].strip() if agent.api_key_env else None, timeout)
    open_transport: Callable[[], Transport]
    if agent.python:
        path, function = locate(agent.python, folder)
        open_transport, code = partial(PythonTransport, path, function, timeout), [path]
    else:
        files = {part: Path(file).name for part, file in source.settings.prompt.items()}
        open_transport = partial(CommandTransport, agent.command, folder, files, timeout)
        code = [
            each for each in folder.iterdir() if each.is_file() and {each.name, f"./{each.name}"} & {*agent.command}
        ]
    return cluster.transport(open_transport, code) if cluster else open_transport()

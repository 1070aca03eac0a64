"""The kinds of agent: checks and opens the one that an experiment asks for, and replays a recorded one."""

import os
import re
from collections.abc import Callable, Sequence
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
from promptvet_metrics import Case, Transcript, conversations
from promptvet_metrics.custom import locate
from promptvet_metrics.records import Message
from promptvet_metrics.tool_calls import calls_in
from promptvet_metrics.values import as_text, from_cell

if TYPE_CHECKING:
    from promptvet.evaluation.agents.cluster import Cluster


def check_agent(source: Source) -> None:
    """Checks that the agent can start, without sending it a request. Raises InputError if it cannot."""
    agent = source.settings.agent
    runs_here = source.settings.run.executor == "local"
    # The setting that an error points to.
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
    """Returns the experiment's agent, for the caller to close.

    `first_path` is where the experiment's folder was before any move, so that its cached replies are still found.
    """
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
    agent = source.settings.agent
    timeout_seconds = source.settings.run.timeout_s
    folder = source.folder.resolve()
    if agent.url:
        key = os.environ[agent.api_key_env].strip() if agent.api_key_env else None
        return UrlTransport(agent.url, key, timeout_seconds)
    open_transport: Callable[[], Transport]
    if agent.python:
        path, function = locate(agent.python, folder)
        open_transport = partial(PythonTransport, path, function, timeout_seconds)
        code_files = [path]
    else:
        files = {part: Path(file).name for part, file in source.settings.prompt.items()}
        open_transport = partial(CommandTransport, agent.command, folder, files, timeout_seconds)
        code_files = _files_named_in(agent.command, folder)
    return cluster.transport(open_transport, code_files) if cluster else open_transport()


def _files_named_in(command: Sequence[str], folder: Path) -> list[Path]:
    files = [path for path in folder.iterdir() if path.is_file()]
    return [file for file in files if file.name in command or f"./{file.name}" in command]


@dataclass(frozen=True)
class RecordedAgent:
    """An agent that makes no call: it replays the reply that each case holds in `field`."""

    field: str

    def run(self, candidate: Candidate, case: Case, attempt: int, state: State | None = None) -> Transcript:
        """Returns the recorded reply. Raises CaseError if the case has none, or it cannot be read.

        Unless the reply has `data` of its own, that is the rest of the case's fields, so a metric's `of` can read them.
        """
        recorded = case.get(self.field)
        if recorded is None:
            raise CaseError(f'it has no recorded reply in "{self.field}"')
        transcript = without_thinking(read_reply(_as_reply(recorded), None, None))
        rest = {key: value for key, value in case.fields.items() if key != root(self.field)}
        messages = _with_calls_from_text(transcript)
        # DeepEval's name. A field called `tool_calls` may as well hold what is expected.
        called = rest.get("tools_called")
        if called and not calls_in(messages):
            messages = [{"role": "assistant", "tool_calls": _as_call_list(called)}, *messages]
        return replace(transcript, messages=messages, data=transcript.data or rest)

    def close(self) -> None:
        """Does nothing, as it opens nothing."""


def _with_calls_from_text(transcript: Transcript) -> list[Message]:
    """Returns the messages, with any tool call that is written out in their text turned into a real one."""
    only_the_output = [{"role": "assistant", "content": transcript.output}]
    messages = conversations.to_openai_where_known(transcript.messages) or only_the_output
    parsed = [conversations.with_calls_from_text(message) for message in messages]
    return transcript.messages if parsed == messages else parsed


def _as_call_list(calls: Any) -> list[Any]:
    """Returns the calls in a field, which holds a list, one call, or names with separators between them."""
    calls = from_cell(calls)
    if isinstance(calls, str):
        return re.findall(r"[^;,，；、\s]+", calls)
    return calls if isinstance(calls, list) else [calls]


def _as_reply(value: Any) -> Any:
    """Returns a recorded reply, conversation or bare answer in the form in which a live agent replies."""
    parsed = from_cell(value)
    if isinstance(parsed, dict) and "output" in parsed and not _holds_conversation(parsed["output"]):
        return parsed
    if items := conversations.conversation_in(parsed):
        messages = [message for message in conversations.to_openai_where_known(items) if isinstance(message, dict)]
        texts = [conversations.text_of(message) for message in messages if message.get("role") == "assistant"]
        said = [text for text in texts if text]
        return {"output": said[-1] if said else "", "messages": as_messages(items) or items}
    if isinstance(parsed, str) and conversations.is_broken_log(parsed):
        raise CaseError("its recorded messages are not JSON. Write them with `json.dumps`, and do not cut them short")
    # It may be a structured answer, so it is scored as one. A metric that needs its calls fails on it.
    unread = [{"role": "assistant", "content": {"recorded": parsed}}] if conversations.hides_call(parsed) else []
    return {"output": as_text(value), "messages": unread}


def _holds_conversation(output: Any) -> bool:
    """Returns whether an `output` is a conversation, as in OpenAI's Responses and Bedrock's Converse."""
    return not isinstance(output, str) and bool(conversations.conversation_in(output))

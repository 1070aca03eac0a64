"""Picks the agent that an experiment asks for."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from promptvet.agents.builtin import BuiltinAgent
from promptvet.agents.command import CommandTransport
from promptvet.agents.external import ExternalAgent, Transport
from promptvet.agents.judge import JudgeAgent
from promptvet.agents.protocol import Agent
from promptvet.agents.python import PythonTransport, Worker
from promptvet.agents.recorded import RecordedAgent
from promptvet.agents.state import fresh_state_for
from promptvet.agents.tools import Toolbox
from promptvet.agents.url import UrlTransport
from promptvet.errors import CaseError, InputError
from promptvet.experiment.loading import Source
from promptvet.models.gateway import Gateway
from promptvet.models.programs import find_program
from promptvet.models.routing import key_obstacle
from promptvet_metrics.custom import locate

if TYPE_CHECKING:
    from promptvet.agents.cluster import Cluster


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

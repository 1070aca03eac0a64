"""Runs the user's agent and metrics on a Ray cluster, when the experiment's `run.executor` asks for one.

Only the user's code runs remotely. The budget, the retries and the stored results stay in the driver: the process that
the user started. Each driver thread has its own `Host`, a Ray actor, which opens a transport on its node:

    ExternalAgent -> RemoteTransport -> Cluster.ask -> Host -> PythonTransport or CommandTransport
"""

import logging
import os
import socket
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from promptvet.config.keys import holders_key
from promptvet.errors import EvaluationError, Transient
from promptvet.evaluation.agents.protocol import Transport
from promptvet.evaluation.agents.python import START_SECONDS
from promptvet.models.retrying import Pace, Retrier
from promptvet.notices import Notice
from promptvet_metrics import Case, MetricError
from promptvet_metrics.records import digest

CONNECT_SECONDS = 10
CLOSE_SECONDS = 2


class Cluster:
    """A connection to a running Ray cluster, with one `Host` actor for each of the driver's threads."""

    def __init__(self, address: str, concurrency: int, retrier: Retrier) -> None:
        """Connects, unless the calling program already has. Raises EvaluationError if the cluster is not running."""
        self._joined = not ray.is_initialized()
        if self._joined:
            _join(address)
        # Hosts reserve no CPU: they last for the whole run, so one that waited for a free CPU would wait for ever.
        # `run.concurrency` limits the load instead.
        self._host_class = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Host)
        self._hosts: dict[int, Any] = {}
        self._retrier = retrier
        self._pace = Pace(concurrency)

    def ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Calls a method of this thread's host. If the host is lost, raises Transient, and a retry starts a new one."""
        thread = threading.get_ident()
        try:
            if thread not in self._hosts:
                self._hosts[thread] = self._host_class.remote()
            return ray.get(getattr(self._hosts[thread], method).remote(*arguments), timeout=timeout)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            self._hosts.pop(thread, None)
            raise Transient(Notice("agent.worker_lost", cause=str(error).strip().splitlines()[-1])) from None

    def transport(self, open_transport: Callable[[], Transport], files: list[Path]) -> Transport:
        """Returns a transport that runs the agent on the cluster. `files` must be the same on every node."""
        return RemoteTransport(self, open_transport, files)

    def score(self, job: Callable[[], Any]) -> Any:
        """Runs a metric's job on the cluster and returns its result. The job is retried if its host is lost."""
        return self._retrier.send(partial(self.ask, "score", job), self._pace, Notice("phrase.who_cluster"))

    def close(self) -> None:
        """Closes the hosts, and disconnects from Ray if this object made the connection."""
        closing = [host.close.remote() for host in list(self._hosts.values())]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
        self._hosts.clear()
        if self._joined:
            ray.shutdown()


class RemoteTransport(Transport):
    """A transport that passes each request to the calling thread's host."""

    def __init__(self, cluster: Cluster, open_transport: Callable[[], Transport], files: list[Path]) -> None:
        self._cluster = cluster
        self._open_transport = open_transport
        self._file_hashes = {path: _file_hash(path) for path in files}

    def prepare(self) -> None:
        self._cluster.ask("prepare", self._open_transport, self._file_hashes, timeout=START_SECONDS)

    def send(self, request: Any, case: Case) -> Any:
        return self._cluster.ask("send", request, case)


class Host:
    """A Ray actor that serves one driver thread, so that all turns of a conversation reach the same agent process."""

    _transport: Transport | None = None

    def prepare(self, open_transport: Callable[[], Transport], files: Mapping[Path, str]) -> None:
        """Starts the agent. Raises EvaluationError unless this node has the `files`, with these hashes."""
        if not self._transport:
            for path, expected in files.items():
                if not path.is_file() or _file_hash(path) != expected:
                    raise EvaluationError(Notice("agent.differs_on_node", path=path, host=socket.gethostname()))
            try:
                self._transport = open_transport()
            except ValueError as error:
                raise EvaluationError(Notice("agent.on_node", host=socket.gethostname(), cause=error)) from None
        self._transport.prepare()

    def send(self, request: Any, case: Case) -> Any:
        assert self._transport
        return self._transport.send(request, case)

    def score(self, job: Callable[[], Any]) -> Any:
        """Runs a metric's job, and returns its result. Raises MetricError for any failure."""
        try:
            return job()
        except MetricError:
            raise
        except Exception as error:
            # The driver could not unpickle the user's exception class, which is imported only in this process.
            raise MetricError(f"{type(error).__name__}: {error}") from None

    def close(self) -> None:
        if self._transport:
            self._transport.close()


def _file_hash(path: Path) -> str:
    return digest(path.read_bytes().hex())


def _join(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    host, _, port = address.rpartition(":")
    try:
        # Test the port first, since `ray.init` would keep retrying a dead address for minutes.
        socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=not holders_key())
    except (OSError, RuntimeError) as error:
        raise EvaluationError(Notice("agent.cannot_join", address=address, cause=error)) from None

"""Runs the user's agent and metrics on a Ray cluster. The budget, the retries and the journal stay here."""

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

from promptvet.errors import EvaluationError, Transient
from promptvet.evaluation.agents.external import Transport
from promptvet.hashing import digest
from promptvet.models.retrying import Pace, Retrier
from promptvet_metrics import MetricError

CONNECT_SECONDS = 10
START_SECONDS = 300


class Host:
    """A process on the cluster. Each thread here has its own, so a conversation stays with one agent."""

    _transport: Transport | None = None

    def prepare(self, open_transport: Callable[[], Transport], files: Mapping[Path, str]) -> None:
        if not self._transport:
            for path, expected in files.items():
                if not path.is_file() or _hash(path) != expected:
                    raise EvaluationError(
                        f"{path} is missing or different on {socket.gethostname()}. "
                        "Give every node the agent's folder, at the same path."
                    )
            try:
                self._transport = open_transport()
            except ValueError as error:
                raise EvaluationError(f"on {socket.gethostname()}, {error}.") from None
        self._transport.prepare()

    def send(self, request: Any) -> Any:
        assert self._transport
        return self._transport.send(request)

    def score(self, job: Callable[[], Any]) -> Any:
        try:
            return job()
        except MetricError:
            raise
        except Exception as error:
            # The user's own exception class exists only in this process.
            raise MetricError(f"{type(error).__name__}: {error}") from None

    def close(self) -> None:
        if self._transport:
            self._transport.close()


class Cluster:
    def __init__(self, address: str, concurrency: int, retrier: Retrier) -> None:
        """Joins the cluster, unless the calling program has. It never starts one."""
        self._joined = not ray.is_initialized()
        if self._joined:
            _join(address)
        # `run.concurrency` sets the load. A host that waited for a free CPU would wait for ever.
        self._host_class = ray.remote(num_cpus=0, scheduling_strategy="SPREAD")(Host)
        self._hosts: dict[int, Any] = {}
        self._retrier = retrier
        self._pace = Pace(concurrency)

    def ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Calls this thread's host. Raises Transient if it is lost, and the next try gets a new one."""
        thread = threading.get_ident()
        try:
            if thread not in self._hosts:
                self._hosts[thread] = self._host_class.remote()
            return ray.get(getattr(self._hosts[thread], method).remote(*arguments), timeout=timeout)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            self._hosts.pop(thread, None)
            raise Transient(f"a Ray worker was lost: {str(error).strip().splitlines()[-1]}") from None

    def transport(self, open_transport: Callable[[], Transport], files: list[Path]) -> Transport:
        """`files` must be the same on every node."""
        return RemoteTransport(self, open_transport, files)

    def score(self, job: Callable[[], Any]) -> Any:
        return self._retrier.send(partial(self.ask, "score", job), self._pace, "The Ray cluster")

    def close(self) -> None:
        if closing := [host.close.remote() for host in list(self._hosts.values())]:
            ray.wait(closing, num_returns=len(closing), timeout=2)
        self._hosts.clear()
        if self._joined:
            ray.shutdown()


class RemoteTransport:
    def __init__(self, cluster: Cluster, open_transport: Callable[[], Transport], files: list[Path]) -> None:
        self._cluster = cluster
        self._start = open_transport, {path: _hash(path) for path in files}

    def prepare(self) -> None:
        self._cluster.ask("prepare", *self._start, timeout=START_SECONDS)

    def send(self, request: Any) -> Any:
        return self._cluster.ask("send", request)

    def close(self) -> None:
        pass


def _hash(path: Path) -> str:
    return digest(path.read_bytes().hex())


def _join(address: str) -> None:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    host, _, port = address.rpartition(":")
    try:
        # Ray itself would go on trying for minutes.
        socket.create_connection((host, int(port)), CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, RuntimeError) as error:
        raise EvaluationError(
            f"Cannot join the Ray cluster at {address}: {error}. Check `run.address`, and that this machine is a node."
        ) from None

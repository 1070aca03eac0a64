"""Starts the processes of models, agents and code under test, and sees to it that none outlives its run.

Each process gets a session of its own, so that it can be killed with its children. That also hides it from the signals
of the terminal, and after `kill -9` no code of ours could end it. So a watchdog, which is this file run as a script,
is told of each process through a pipe. The pipe closes however the run's process ends, and the watchdog then kills
those that are left. No signal is handled, so a Python program keeps its own handlers, and `nohup` works.
"""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_lock = threading.Lock()


class Processes:
    """The running processes of one model or agent. Safe to call from any thread."""

    def __init__(self) -> None:
        self._running: set[subprocess.Popen[bytes]] = set()
        self._closed = False

    def start(self, command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
        """Starts a process, which the caller must `end`. The options are those of `Popen`. Raises OSError."""
        with _lock:
            watchdog = _watchdog()
        process = subprocess.Popen(command, start_new_session=True, **options)
        _tell(watchdog, f"+{process.pid}")
        self._running.add(process)
        # The run may have been interrupted while this thread was on its way here.
        if self._closed:
            self.end(process)
        return process

    def end(self, process: "subprocess.Popen[bytes]") -> None:
        """Kills a process and its descendants, unless that is done already, and waits for it."""
        with _lock:
            if process in self._running:
                self._running.remove(process)
                _kill_groups(_groups_under({process.pid}) if process.poll() is None else {process.pid})
                process.kill()
                _tell(_watchdog(), f"-{process.pid}")
        process.wait()

    def close(self) -> None:
        """Ends every process, and any that is started later."""
        self._closed = True
        for process in list(self._running):
            self.end(process)


@cache
def _watchdog() -> "subprocess.Popen[bytes]":
    # The command line has no folder in it, so that killing by the program's name spares the watchdog.
    script = Path(__file__)
    watchdog = subprocess.Popen(
        [sys.executable, "-I", "-S", script.name],
        cwd=script.parent,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert watchdog.stdin
    if sys.platform != "win32":
        # A fork, as by `multiprocessing`, would hold the pipe open. It starts its own watchdog if it needs one.
        os.register_at_fork(after_in_child=watchdog.stdin.close)
        os.register_at_fork(after_in_child=_watchdog.cache_clear)
    return watchdog


def _tell(watchdog: "subprocess.Popen[bytes]", line: str) -> None:
    assert watchdog.stdin
    with suppress(BrokenPipeError):
        watchdog.stdin.write(f"{line}\n".encode())


def _groups_under(sessions: set[int]) -> set[int]:
    """Returns the process groups in these sessions, and in any session that one of their processes has started.

    A coding agent runs each of its tools in a new session. Only Linux has the /proc that reveals those.
    """
    table = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            # The fields follow the program's name, which is in brackets and may hold anything.
            _state, parent, group, session, *_ = stat.read_bytes().rpartition(b")")[2].split()
            table[int(stat.parent.name)] = int(parent), int(group), int(session)
    groups = set(sessions)
    while sessions:
        members = {pid: table.pop(pid) for pid, (_, _, session) in list(table.items()) if session in sessions}
        groups |= {group for _, group, _ in members.values()}
        sessions = {session for parent, _, session in table.values() if parent in members}
    return groups


def _kill_groups(groups: set[int]) -> None:
    """Kills process groups. Windows has none, so there a process's children live on."""
    if sys.platform != "win32":
        for group in groups:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(group, signal.SIGKILL)


def _watch() -> None:
    """Reads a line for each process that starts ("+12") or ends ("-12"). At the end of the input, kills the rest."""
    running = set()
    for line in sys.stdin:
        if line.startswith("+"):
            running.add(int(line[1:]))
        else:
            running.discard(int(line[1:]))
    if running:
        _kill_groups(_groups_under(running))


if __name__ == "__main__":
    _watch()

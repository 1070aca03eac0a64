"""The recorded replies of a task's models, which let a run be repeated exactly, and with no model.

A local model's rounding depends on what else is in its batch, so asking it again is not enough.
"""

import fcntl
import json
import os
from contextlib import suppress


class Recording:
    """One task's replies: a JSON Lines file, in which each line is a request's hash and the reply to it.

    Every reply has `text`. An agent's also has its `tokens` in and out, and whether it was `cut` short.
    Several threads and processes may add to the file at once.
    """

    def __init__(self, folder, task):
        self.path = folder / f"{task}.jsonl"
        self.replies = {}
        self._bytes_read = 0
        self.refresh()

    def refresh(self):
        """Reads the replies that other runs have added."""
        if self.path.exists():
            with self.path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH)
                self._read_new_lines(file)

    def add(self, key, reply):
        """Records a reply and returns it. If another run has just recorded one, that is returned in its place."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._read_new_lines(file)
            if key not in self.replies:
                _end_last_line(file)
                file.write(f"{json.dumps([key, reply], ensure_ascii=False)}\n".encode())
                self.replies[key] = reply
        return self.replies[key]

    def _read_new_lines(self, file):
        file.seek(self._bytes_read)
        for line in file:
            # A run that was killed may have left half a line.
            with suppress(ValueError):
                key, reply = json.loads(line)
                self.replies.setdefault(key, reply)
        self._bytes_read = file.tell()


def _end_last_line(file):
    if file.tell():
        file.seek(-1, os.SEEK_END)
        if file.read() != b"\n":
            file.write(b"\n")

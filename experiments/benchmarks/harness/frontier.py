"""A frontier model that is asked through files, with no API. Run as a program, this is a `command` model.

A request with no recorded reply appears in `requests/` in the work folder. Whoever puts it to a model saves the reply
under the same name in `replies/`, from where it is recorded.
"""

import hashlib
import json
import os
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from uuid import uuid4

from experiments.benchmarks.harness.files import BenchmarkError
from experiments.benchmarks.harness.recordings import Recording

POLL_SECONDS = 1


@dataclass(frozen=True)
class FrontierModel:
    """One run's frontier model. Runs with the same `task` and `scope` share the reply to an equal request.

    The folder `log` gets each request, and its reply once there is one.
    """

    task: str
    scope: str
    replay: bool
    work: Path
    recorded: Path
    log: Path

    @classmethod
    def from_options(cls, options, task, scope, log):
        """Returns the model with the folders and the `--replay` of the command line."""
        return cls(task, scope, options.replay, options.work, options.recorded, log)

    def command(self):
        """Returns the `command` that asks this model from an experiment."""
        return [sys.executable, "-m", __name__, json.dumps(asdict(self), default=str)]

    def ask(self, request, is_wanted=lambda: True):
        """Returns the reply. Unless it is recorded, waits for it for as long as it `is_wanted`.

        Raises LookupError if none comes, which in a replay is at once.
        """
        key = hashlib.sha256(json.dumps([self.scope, request]).encode()).hexdigest()[:16]
        self._log(key, request, None)
        recording = Recording(self.recorded, self.task)
        if key not in recording.replies:
            if self.replay:
                raise LookupError(f"{recording.path}: no recorded reply to request {key}")
            recording.add(key, {"text": ask_through_files(self.work, f"{self.task}-{key}.txt", request, is_wanted)})
        reply = recording.replies[key]["text"].strip()
        self._log(key, request, reply)
        return reply

    def exchanges(self):
        """Returns each distinct `request` and its `reply`, by key. The reply is None if none came."""
        return {path.stem: json.loads(path.read_bytes()) for path in sorted(self.log.glob("*.json"))}

    def check_answered(self):
        """Raises BenchmarkError if any request got no reply."""
        for key, exchange in self.exchanges().items():
            if not exchange["reply"]:
                raise BenchmarkError(f"{self.recorded / self.task}.jsonl: no recorded reply to request {key}")

    def _log(self, key, request, reply):
        self.log.mkdir(parents=True, exist_ok=True)
        (self.log / f"{key}.json").write_text(json.dumps({"request": request, "reply": reply}), encoding="utf-8")


def ask_through_files(work, name, request, is_wanted):
    """Writes a request file, and returns its reply. Raises LookupError once that no longer `is_wanted`."""
    request_path = work / "requests" / name
    reply_path = work / "replies" / name
    for path in (request_path, reply_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that nobody reads half a request.
    draft = request_path.with_name(f".{name}.{uuid4()}")
    draft.write_text(request, encoding="utf-8")
    draft.replace(request_path)

    previous = ""
    while is_wanted():
        reply = reply_path.read_text(encoding="utf-8-sig") if reply_path.exists() else ""
        # A reply is whole once it has stopped growing.
        if reply.strip() and reply == previous:
            request_path.unlink(missing_ok=True)
            return reply
        previous = reply
        time.sleep(POLL_SECONDS)
    raise LookupError("the run has ended")


def _answer_standard_input():
    fields = json.loads(sys.argv[1])
    folders = {name: Path(fields[name]) for name in ("work", "recorded", "log")}
    model = FrontierModel(**fields | folders)
    parent = os.getppid()
    try:
        reply = model.ask(sys.stdin.buffer.read().decode(), is_wanted=lambda: os.getppid() == parent)
    except LookupError as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(reply.encode())


if __name__ == "__main__":
    _answer_standard_input()

"""A `command` model that writes its request to one folder, and waits for a reply of the same name in another.

Whoever puts the request to a model saves the reply. A reply that is there already is returned at once.
"""

import argparse
import hashlib
import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

POLL_SECONDS = 1


@dataclass(frozen=True)
class Exchange:
    """`run` tells apart runs that must not share replies. `log` gets each request, and again with its reply."""

    task: str
    run: str
    requests: Path
    replies: Path
    log: Path
    replay: bool = False

    def command(self) -> list[str]:
        words = [sys.executable, __file__, self.task, self.run, self.requests, self.replies, self.log]
        return [*map(str, words), *["--replay"] * self.replay]

    def ask(self, request: str) -> str:
        name = f"{self.task}-{hashlib.sha256(json.dumps([self.run, request]).encode()).hexdigest()[:16]}.txt"
        self._note(name, request, None)
        if not (reply := self._reply(name)):
            if self.replay:
                raise LookupError(f"{self.replies / name}: no such recorded reply")
            reply = self._wait_for(name, request)
        (self.requests / name).unlink(missing_ok=True)
        self._note(name, request, reply)
        return reply

    def asked(self) -> dict[str, dict]:
        """By name. One that was never answered has None as its `reply`."""
        return {each.stem: json.loads(each.read_bytes()) for each in sorted(self.log.glob("*.json"))}

    def _wait_for(self, name: str, request: str) -> str:
        """Until the reply has stopped growing, or the run that asked has been killed."""
        self.requests.mkdir(parents=True, exist_ok=True)
        (draft := self.requests / f".{name}.{os.getpid()}").write_text(request, encoding="utf-8")
        draft.replace(self.requests / name)
        parent, reply = os.getppid(), ""
        while not reply or reply != self._reply(name):
            reply = self._reply(name)
            time.sleep(POLL_SECONDS)
            if __name__ == "__main__" and os.getppid() != parent:
                raise LookupError("the run has ended")
        return reply

    def _reply(self, name: str) -> str:
        path = self.replies / name
        return path.read_text(encoding="utf-8-sig", errors="replace").strip() if path.exists() else ""

    def _note(self, name: str, request: str, reply: str | None) -> None:
        self.log.mkdir(parents=True, exist_ok=True)
        (self.log / f"{name}.json").write_text(json.dumps({"request": request, "reply": reply}), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument, kind in {"task": str, "run": str, "requests": Path, "replies": Path, "log": Path}.items():
        parser.add_argument(argument, type=kind)
    parser.add_argument("--replay", action="store_true", help="a missing reply is an error")
    try:
        sys.stdout.buffer.write(Exchange(**vars(parser.parse_args())).ask(sys.stdin.buffer.read().decode()).encode())
    except LookupError as error:
        sys.exit(str(error))

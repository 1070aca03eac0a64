"""Runs a user's Python agent in a process of its own: one JSON line in, one JSON line out."""

import asyncio
import inspect
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from promptvet_metrics.custom import USER_FAULTS, NotJson, as_plain, load_function

MOST_ERROR_CHARS = 10_000


def serve(path: Path, name: str) -> None:
    # The agent's prints and child processes get standard error, and never touch these pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def answer(**message: Any) -> None:
        replies.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")
        replies.flush()

    # One loop for all calls, since a connection is tied to the loop that opened it. Calls come one at a time, so the
    # loop can run on this thread, where the agent's file is imported.
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    try:
        function = load_function(path, name)
    except ValueError as error:
        return answer(error=str(error))
    answer(reply=None)
    for line in requests:
        try:
            reply = function(json.loads(line))
            answer(reply=as_plain(loop.run_until_complete(reply) if inspect.isawaitable(reply) else reply))
        except NotJson as error:
            answer(error=f"the agent's reply {error}", answered=True)
        except USER_FAULTS as error:
            own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            place = f" at {path.name}:{own[-1].lineno}" if own else ""
            answer(error=f"the agent raised {type(error).__name__}{place}: {str(error)[:MOST_ERROR_CHARS]}")
    return None


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2])

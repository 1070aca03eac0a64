"""The subprocess that runs a user's Python agent. `external.Worker` starts it, and is the other end of its pipes.

It reads one JSON request from each line of standard input, and answers each with one of these lines:

    {"reply": "billing"}
    {"error": "the agent's reply …", "answered": true}
    {"raised": {"type": "KeyError", "message": "'plan'", "file": "agent.py", "line": 7}}

Before any request, it writes `{"reply": null}` if the agent's file could be imported, or else an `error`.
"""

import asyncio
import inspect
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from promptvet_metrics.custom import USER_ERRORS, NotJson, as_plain, load_function

MAX_ERROR_CHARS = 10_000


def serve(path: Path, name: str) -> None:
    """Loads the function `name` from a file, and calls it on each request until standard input ends."""
    # Keep private copies of the pipes. Then point standard input at nothing and standard output at standard error, so
    # that the agent's prints and child processes cannot corrupt the protocol.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def answer(**message: Any) -> None:
        replies.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")
        replies.flush()

    # One loop for all calls, since a connection is tied to the loop that opened it. Calls come one at a time, so the
    # loop can run on this thread, where the agent's file is imported.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        function = load_function(path, name)
    except ValueError as error:
        answer(error=str(error))
        return
    answer(reply=None)
    for line in requests:
        try:
            reply = function(json.loads(line))
            if inspect.isawaitable(reply):
                reply = loop.run_until_complete(reply)
            answer(reply=as_plain(reply))
        except NotJson as error:
            answer(error=f"the agent's reply {error}", answered=True)
        except USER_ERRORS as error:
            answer(raised=_describe(error, path))


def _describe(error: BaseException, path: Path) -> dict[str, Any]:
    """Returns an exception's type and message, and the last line of the agent's file that it passed through, if any."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return {
        "type": type(error).__name__,
        "message": str(error)[:MAX_ERROR_CHARS],
        "file": path.name,
        "line": lines[-1] if lines else None,
    }


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2])

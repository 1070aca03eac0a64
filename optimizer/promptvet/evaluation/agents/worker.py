"""The process that runs a user's Python agent. `python.Worker` starts it, and is the other end of its pipes.

It runs as a script in the agent's own Python, so it needs only the standard library of 3.9. It reads one call from each
line of standard input, as `{"request": {…}, "args": null}`, and answers each with one of these lines:

    {"reply": "billing"}
    {"result": {"output": {"team": "billing"}, "messages": [], "models": ["gpt-4o"]}}
    {"not_json": ["shape.no_json_form", "socket"]}
    {"raised": {"type": "KeyError", "message": "'plan'", "file": "agent.py", "line": 7}}

A `reply` is what an agent made of the request. A `result` is what `frameworks.py` has read from any other answer.
Before any call, it writes `{"reply": null}` if the agent could be imported, or else an `error`, which is the kind of
a `Notice`, beside its arguments.
"""

from __future__ import annotations

import asyncio
import importlib.util
import inspect
import json
import os
import re
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from promptvet.evaluation.agents import frameworks
    from promptvet_metrics import plain

MAX_ERROR_CHARS = 10_000
USER_ERRORS = (Exception, SystemExit, asyncio.CancelledError)

# The first two names of an import: "app" and "tools" in both `import app.tools` and `from app import tools`.
_ABSOLUTE_IMPORT = re.compile(r"^[ \t]*(?:from|import) +(\w+)(?:\.| +import[\s(]+)(\w+)", re.MULTILINE)
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from +(\.+)[\w.]* +import\b", re.MULTILINE)


def serve(path: Path, name: str, root: Path) -> None:
    """Loads the agent `name` from a file in the project at `root`, and calls it until standard input ends."""
    # Keep private copies of the pipes. Then point standard input at nothing and standard output at standard error, so
    # that the agent's prints and child processes cannot corrupt the protocol.
    calls = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def answer(**message: Any) -> None:
        replies.write(json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n")
        replies.flush()

    # One loop for all calls, since a connection is tied to the loop that opened it. It runs only while a result is
    # awaited, so a plain function such as `run_sync` is free to run it too.
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    observer = frameworks.Observer()
    try:
        agent: Any = _import(path, root)
        for attribute in name.split("."):
            agent = getattr(agent, attribute, None)
    except USER_ERRORS as error:
        kind = "agent_error.missing_module" if isinstance(error, ModuleNotFoundError) else "metric_option.import_failed"
        answer(error=kind, file=path.name, type=type(error).__name__, message=str(error), python=sys.executable)
        return
    if not callable(agent) and not frameworks.framework_of(agent):
        answer(error="metric_option.no_function", file=path.name, name=name)
        return
    answer(reply=None)
    for line in calls:
        call = json.loads(line)
        # An agent that calls `asyncio.run` leaves the thread without a loop.
        asyncio.set_event_loop(loop)
        try:
            value = frameworks.call(agent, call["request"], call["args"], observer)
            if inspect.isawaitable(value):
                value = loop.run_until_complete(value)
            result = frameworks.read(value, agent, call["args"] is not None, observer.findings())
            if result is None:
                answer(reply=plain.as_plain(value))
            else:
                # The answer must have a JSON form. What only describes the run may be any object.
                output = plain.as_plain(result.pop("output"))
                answer(result={**plain.as_plain(result, otherwise=repr), "output": output})
        except plain.NotJson as error:
            answer(not_json=error.args)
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


# --- Importing the agent ---


def _import(path: Path, root: Path) -> ModuleType:
    """Imports a file once, under the name that its own project knows it by."""
    base = path.parents[_package_depth(path, root)]
    sys.path.insert(0, str(base))
    # These come last, so that a package's own `types.py` or `agents.py` hides no library.
    sys.path += [str(folder) for folder in (path.parent, root, root / "src") if str(folder) not in sys.path]
    package = ".".join(path.parent.relative_to(base).parts)
    if not package:
        return _run_file(path, f"_promptvet_{path.stem}" if path.stem in sys.modules else path.stem)
    parent = importlib.import_module(package)
    if path.stem == "__init__":
        return parent
    name = f"{package}.{path.stem}"
    if name not in sys.modules:
        setattr(parent, path.stem, _run_file(path, name))
    return sys.modules[name]


def _package_depth(path: Path, root: Path) -> int:
    """Returns how many of the folders above a file are part of its module's name: 1 for "app.agent", 0 for a script.

    A package needs no `__init__.py`, so the best evidence is how the file and its neighbours import each other.
    """
    folders = list(path.parents)
    sources = {file: file.read_text("utf-8-sig", "replace") for file in path.parent.glob("*.py") if file.is_file()}
    imports = set(_ABSOLUTE_IMPORT.findall("\n".join(sources.values())))
    dots = max(map(len, _RELATIVE_IMPORT.findall(sources.get(path, ""))), default=0)
    for depth, folder in enumerate(folders, 1):
        members = {member for package, member in imports if package == folder.name}
        # A project's folder often has the name of the package in it.
        if depth >= dots and members and not (folder / folder.name).is_dir():
            modules = {child.stem for child in folder.iterdir() if child.suffix in ("", ".py")}
            if members & modules:
                return depth

    depth = dots
    while folders[depth].name.isidentifier() and (folders[depth] / "__init__.py").is_file():
        depth += 1
    if not depth:
        return 0
    # Folders without `__init__.py` may lie between the package and the place that it is imported from.
    for outer, folder in enumerate(folders[depth:], depth):
        if folder.is_relative_to(root) and (folder.name == "src" or str(folder) in sys.path):
            return outer
    if _is_library(folders[depth - 1], path):
        return depth + 1 if dots else 0
    return depth


def _is_library(package: Path, file: Path) -> bool:
    """Returns whether a package's name, such as `agents`, is taken by another one that does not have this file."""
    spec = importlib.util.find_spec(package.name) if package.name.isidentifier() else None
    return bool(spec and spec.origin and not (Path(spec.origin).parent / file.relative_to(package)).exists())


def _run_file(path: Path, name: str) -> ModuleType:
    """Runs a file as the module `name`. It is compiled afresh, since a .pyc file can miss an edit of the same size."""
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    module.__package__ = name.rpartition(".")[0]
    module.__spec__ = importlib.util.spec_from_file_location(name, path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


if __name__ == "__main__":
    plain_file, agent_file, agent_name, project = sys.argv[1:]
    # An agent that parses its command line finds it empty, and cannot import this folder's files by mistake.
    sys.argv[:] = [agent_file]
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).resolve().parent]
    if not TYPE_CHECKING:
        # Loaded as single files, since promptvet need not be installed in this Python.
        plain = _run_file(Path(plain_file), "_promptvet_plain")
        frameworks = _run_file(Path(__file__).with_name("frameworks.py"), "_promptvet_frameworks")
    serve(Path(agent_file), agent_name, Path(project))

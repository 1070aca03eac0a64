"""The objects that an experiment in Python can hold where a file has a path: prompts, rows of cases and functions.

`copy_of` checks the keys that the user gives. `Objects.take` then puts a name in each object's place, so that the keys
are validated exactly as a file's are, and whoever reads such a name gets the object:

    prompt=Prompt("Route it.")   ->   prompt: {main: router.main.md}
    cases=frame                  ->   cases: {path: <path>}
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from promptvet.config.files import to_json
from promptvet.config.parts import KEY_MARK, Files
from promptvet.config.rows import Rows, are_rows
from promptvet.config.validation import KeyPath, dotted
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.function_hash import function_hash
from promptvet_metrics.plain import NotJson, as_plain
from promptvet_metrics.records import MAX_DEPTH, wrap_in_list

# An experiment in Python has a path with this ending, at which there is no file. Its lock is NAME.promptvet.lock.
PYTHON_SUFFIX = ".promptvet.python"
MAX_NAME_CHARS = 40
MAX_FILE_NAME_BYTES = 255


@dataclass(frozen=True)
class Prompt:
    """A prompt itself, for wherever the path of one can go: a text, or a list of `{role, content}` messages."""

    text: str | Sequence[Mapping[str, str]]


def is_in_python(experiment: str | Path) -> bool:
    """Returns whether a path stands for an experiment that was made in Python."""
    return str(experiment).endswith(PYTHON_SUFFIX)


def file_name(name: object) -> str:
    """Returns a name that is safe as part of a file's."""
    return re.sub(r"[^\w-]+", "_", str(name))[:MAX_NAME_CHARS]


def check_is_path(prompt: object, place: str) -> None:
    """Raises InputError for a string that is evidently a prompt's text, given without `Prompt`."""
    if not isinstance(prompt, str) or os.path.exists(prompt.partition(KEY_MARK)[0]):  # noqa: PTH110 (never raises)
        return
    if re.search(r"[\s。？！]", prompt) or len(prompt.encode(errors="replace")) > MAX_FILE_NAME_BYTES:
        raise InputError(Notice("python.text_as_path", place=place))


def copy_of(value: Any, place: str, keys: KeyPath = ()) -> Any:
    """Returns the keys of an experiment as JSON types, `Prompt`s, `Rows` and functions, with no short forms of those.

    Raises InputError, starting with `place`, for an object that cannot stand where it does.
    """
    match keys:
        case ("agent",) if callable(value):
            return {"python": value}
        case ("metrics", _) if callable(value):
            return {"type": "python", "value": value}
        case ("agent", "python") | ("metrics", _, "value") if callable(value):
            return value
        case ("cases",) if are_rows(value):
            return {"path": Rows.of(value, "cases")}
        case ("cases", "path" | "train" | "holdout" as side) if are_rows(value):
            return Rows.of(value, "cases" if side == "path" else side)
        case ("prompt", *_) | ("search", "prompts", *_) if isinstance(value, Prompt | str):
            check_is_path(value, f"{place}: {dotted(keys)}")
            return value if isinstance(value, Prompt) else as_plain(value)
    try:
        if callable(value) or isinstance(value, Prompt) or len(keys) > MAX_DEPTH:
            raise NotJson
        if isinstance(value, Mapping):
            return {str(key): copy_of(item, place, (*keys, str(key))) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [copy_of(item, place, (*keys, index)) for index, item in enumerate(value)]
        return as_plain(value)
    except NotJson:
        raise InputError(Notice("python.misplaced", place=f"{place}: {dotted(keys)}")) from None


@dataclass
class Objects(Files):
    """An experiment's objects, by the names that its settings have for them. It reads a `Prompt` as a file."""

    prompts: dict[Path, bytes] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    agent: Callable[..., Any] | None = None
    functions: list[Callable[..., Any]] = field(default_factory=list)
    """The agent and the metrics that are functions."""

    def read(self, path: Path) -> bytes:
        """Returns the content of the prompt with this name, or else of the file."""
        return self.prompts[path.absolute()] if path.absolute() in self.prompts else super().read(path)

    def under(self, path: Path) -> list[Path] | None:
        """Returns the files in a folder. A prompt is none."""
        return None if path.absolute() in self.prompts else super().under(path)

    def add_prompt(self, prompt: Prompt, folder: Path, stem: str, text_suffix: str = "") -> str:
        """Keeps a prompt under a name in a folder, and returns that name. Raises InputError if it is no prompt."""
        if not isinstance(prompt.text, str | list | tuple):
            raise InputError(Notice("python.not_a_prompt", place=stem))
        name = stem + (text_suffix if isinstance(prompt.text, str) else ".json")
        text = prompt.text if isinstance(prompt.text, str) else to_json(as_plain(prompt.text, otherwise=repr))
        self.prompts[(folder / name).absolute()] = text.encode(errors="surrogatepass")
        return name

    def take(self, given: Mapping[str, Any], path: Path) -> dict[str, Any]:
        """Keeps the objects among the keys of the experiment at `path`, and returns the keys with names for them."""
        keys = dict(given)
        if isinstance(prompt := keys.get("prompt"), Prompt | dict):
            # An export writes each part to a file of this name.
            stem = path.name.partition(".")[0]
            keys["prompt"] = self._parts(prompt, path.parent, lambda part: f"{stem}.{file_name(part)}", ".md")
        if isinstance(search := keys.get("search"), dict) and search.get("prompts"):
            variants = enumerate(wrap_in_list(search["prompts"]), 1)
            keys["search"] = search | {"prompts": [self._variant(parts, path.parent, n) for n, parts in variants]}
        if isinstance(keys.get("cases"), dict):
            keys["cases"] = self._cases(keys["cases"])
        if isinstance(agent := keys.get("agent"), dict) and callable(agent.get("python")):
            self.agent = agent["python"]
            keys["agent"] = {"worktree": False} | agent | {"python": f"<function {function_hash(agent['python'])}>"}
        metrics = keys["metrics"].values() if isinstance(keys.get("metrics"), dict) else ()
        values = [metric.get("value") for metric in metrics if isinstance(metric, dict)]
        self.functions = [value for value in [self.agent, *values] if callable(value)]
        return keys

    def _parts(self, parts: Any, folder: Path, stem_of: Callable[[str], str], text_suffix: str = "") -> Any:
        if isinstance(parts, Prompt):
            parts = {"main": parts}
        if not isinstance(parts, dict):
            return parts
        return {
            part: self.add_prompt(value, folder, stem_of(part), text_suffix) if isinstance(value, Prompt) else value
            for part, value in parts.items()
        }

    def _variant(self, parts: Any, folder: Path, number: int) -> Any:
        return self._parts(parts, folder, lambda part: f"Variant {number} ({file_name(part)})")

    def _cases(self, given: dict[str, Any]) -> dict[str, Any]:
        cases = dict(given)
        for key, rows in given.items():
            if isinstance(rows, Rows):
                cases[key] = name = f"<{key}>"
                self.rows[name] = rows
                if rows.columns and isinstance(columns := cases.get("columns") or {}, dict):
                    cases["columns"] = rows.columns | columns
        return cases

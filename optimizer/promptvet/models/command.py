"""A `command` model: any program that reads a conversation as text, and prints the reply."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from promptvet.errors import CaseError, EvaluationError, TimedOut
from promptvet.experiment.models import Model
from promptvet.models.apis.plain import parts_of, text_of, warn_once
from promptvet.models.programs import Program, find_program
from promptvet.results.reasons import english
from promptvet_metrics.records import Message, Transcript
from promptvet_metrics.tools.calls import calls_in
from promptvet_metrics.values import one_line

SHOWN_CHARS = 400
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def command_obstacles(model: Model, params: Collection[str], folder: Path) -> Iterator[str]:
    try:
        find_program(model.command[0], folder)
    except ValueError as error:
        yield f"{error}."
    if "tools" in params:
        yield "a `command` model reads and writes only text, so it cannot call tools. Test a served model instead."


def as_plain_text(messages: list[Message]) -> str:
    """A lone message is sent bare. Several each get their role on a line above."""
    if kinds := {part.get("type", "text") for each in messages for part in parts_of(each)} - {"text"}:
        raise CaseError(f"a `command` model reads only text, and the request has a part of type {min(kinds)}")
    texts = ["\n".join(filter(None, [text_of(each), *map(str, calls_in([each]))])) for each in messages]
    if len(messages) == 1:
        return texts[0] + "\n"
    return "\n".join(f"{each['role'].capitalize()}:\n{text}\n" for each, text in zip(messages, texts, strict=True))


class CommandModel:
    def __init__(self, model: Model, folder: Path, timeout_seconds: float) -> None:
        self._name = model.name
        try:
            self._program = Program(model.command, folder, timeout_seconds, "the command")
        except ValueError as error:
            raise EvaluationError(f"{error}.") from None

    def complete(self, messages: list[Message], params: dict[str, Any], attempt: int) -> Transcript:
        """A run that fails may have been billed, and is no fault of the prompt."""
        if params:
            warn_once(english("warning.command_params", command=self._name, params=", ".join(params)))
        ended = self._program.run(as_plain_text(messages))
        reply, log = (_COLOUR.sub("", each).strip() for each in (ended.out, ended.err))
        if reply and ended.status == 0:
            return Transcript(reply)
        said = log or reply
        said = f". It said: {one_line(said[-SHOWN_CHARS:])}" if said else ""
        if ended.status is None:
            raise TimedOut(f"the command did not end in {self._program.timeout_seconds:g} s{said}")
        what = f"exited with code {ended.status}" if ended.status else "printed no reply"
        raise CaseError(f"the command {what}{said}", outage=True, answered=True)

    def close(self) -> None:
        self._program.close()

"""The three forms of a prompt file: text, and messages in JSON or YAML."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptvet.errors import InputError, Problems, suggest
from promptvet.files.text import parse_json, read_text, to_json
from promptvet.files.yaml import as_field, parse_yaml, to_yaml
from promptvet.prompts.content import Content
from promptvet.prompts.syntax import PLAIN, Syntax, TemplateFault
from promptvet_metrics.records import Message
from promptvet_metrics.values import as_text, is_empty

ROLES = ("system", "developer", "user", "assistant")


@dataclass(frozen=True)
class PromptText:
    """A text prompt, or the content of the message with this `index`."""

    text: str
    path: Path
    index: int | None = None

    def place(self, line: int) -> str:
        """The file, and its line that holds this line of the text. Where quoting hides that, the message's first."""
        if self.index is None:
            return f"{self.path}:{line}"
        source, wanted = read_text(self.path), "".join(self.text.split("\n")[line - 1 : line]).strip()
        keys = [found.start() for found in re.finditer(r"""(?m)(?:^[ -]*|[{,]\s*)["']?content["']? *:""", source)]
        start, end, *_ = [*keys[self.index : self.index + 2], len(source), len(source)]
        found = [source.find(each, start, end) for each in (wanted, json.dumps(wanted)[1:-1])]
        position = max(source.find("content", start), *found)
        return f"{self.path}:" + str(source.count("\n", 0, max(0, position)) + 1)


def prompt_texts(content: Content, path: Path) -> list[PromptText]:
    if isinstance(content, str):
        return [PromptText(content, path)]
    return [PromptText(each["content"], path, index) for index, each in enumerate(content)]


def read_prompt(path: Path, syntax: Syntax = PLAIN) -> Content:
    content, problems = parse_prompt(read_text(path), path), Problems()
    for each in prompt_texts(content, path):
        try:
            syntax.names(each.text)
        except TemplateFault as fault:
            problems.append(f"{each.place(fault.line)}: is not valid for `template: {syntax.name}`: {fault.cause}.")
    problems.raise_any()
    return content


def parse_prompt(text: str, path: Path) -> Content:
    if not text.strip():
        raise InputError(f"{path}: the prompt is empty. Write the instruction in it.")
    match path.suffix.lower():
        case ".json":
            return _messages(parse_json(text, path), path)
        case ".yaml" | ".yml":
            return _messages(parse_yaml(text, path).value, path)
    return text


def write_prompt(content: Content, file_name: str) -> str:
    """The text of a file that `read_prompt` reads back as `content`."""
    if isinstance(content, str):
        return content
    return to_json(content) if file_name.lower().endswith(".json") else to_yaml(content)


def _messages(rows: Any, path: Path) -> list[Message]:
    if not isinstance(rows, list) or not rows:
        raise InputError(f"{path}: must be a list of {{role, content}} messages. For plain text, name it .md.")
    return [_message(row, f"{path}: message {number}") for number, row in enumerate(rows, 1)]


def _message(row: Any, place: str) -> Message:
    if not isinstance(row, dict) or row.keys() != {"role", "content"}:
        raise InputError(f"{place}: must have the keys role and content, and no others.")
    if row["role"] not in ROLES:
        raise InputError(f'{place}: unknown role "{row["role"]}". {suggest(str(row["role"]), ROLES, "roles")}')
    if is_empty(row["content"]) or isinstance(row["content"], (dict, list)):
        raise InputError(f"{place}: content must be text. Fill it in, and quote it if it starts with {{ or [.")
    return {"role": row["role"], "content": as_text(as_field(row["content"]))}

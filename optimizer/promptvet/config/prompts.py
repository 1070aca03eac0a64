"""Prompts: reading and writing their files, filling them in for a case, and the candidates that are made of them."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from promptvet.config.files import as_field, parse_json, parse_yaml, read_text, to_json, to_yaml
from promptvet.config.templates import PLAIN, FormatSyntax, Syntax, Template, TemplateFault, signs_in
from promptvet.errors import InputError, Problems, suggest
from promptvet_metrics import Case
from promptvet_metrics.records import Message, as_text, digest, is_empty, normal

ROLES = ("system", "developer", "user", "assistant")
# A shorter input, such as "cancel order", also turns up in instructions that were not copied from a case.
MIN_QUOTED_BYTES = 20

_CONTENT_KEY = re.compile(r"""(?m)(?:^[ -]*|[{,]\s*)["']?content["']? *:""")

Content = str | list[Message]
"""One part of a prompt: a text, or a list of chat messages."""


@dataclass(frozen=True)
class Candidate:
    """A version to evaluate: prompt parts by name, a model and its parameters. The user's own agent needs no model."""

    prompts: dict[str, Content]
    model: str | None = None
    params: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """A hash of the whole candidate. Stored runs hold it, so it must never change."""
        return digest([self.prompts, self.model, self.params])

    @cached_property
    def text(self) -> str:
        """The text of all its parts."""
        return "\n".join(map(text_of, self.prompts.values()))


def texts_of(content: Content) -> list[str]:
    """Returns a part's text, or that of each of its messages. Each is a template of its own."""
    return [content] if isinstance(content, str) else [message["content"] for message in content]


def text_of(content: Content) -> str:
    """Returns all the text of a part, without roles."""
    return "\n".join(texts_of(content))


def readable(prompts: Mapping[str, Content]) -> str:
    """Returns all parts as one text for people to read, with roles, and with headings if there are several parts."""
    blocks = []
    for part, content in prompts.items():
        if len(prompts) > 1:
            blocks.append(f"# {part}")
        if isinstance(content, str):
            blocks.append(content.rstrip("\n"))
        else:
            blocks += [f"{message['role']}: {message['content']}".rstrip("\n") for message in content]
    return "\n".join(blocks) + "\n"


def diff(before: Mapping[str, Content], after: Mapping[str, Content]) -> str:
    """Returns the unified diff from the baseline's prompts to a candidate's."""
    old_lines = readable(before).splitlines(keepends=True)
    new_lines = readable(after).splitlines(keepends=True)
    return "".join(difflib.unified_diff(old_lines, new_lines, fromfile="baseline", tofile="candidate"))


def quoted_in(text: str, cases: Iterable[Case], baseline: str) -> set[str]:
    """Returns the ids of the cases whose input is in `text` and not in the baseline's text, ignoring letter case."""
    text = normal(text, ignore_case=True)
    baseline = normal(baseline, ignore_case=True)
    ids = set()
    for case in cases:
        case_input = _distinctive_input(case.text)
        if case_input and case_input in text and case_input not in baseline:
            ids.add(case.id)
    return ids


# Cached, since a search looks for the same few hundred inputs in every candidate.
@lru_cache(maxsize=1024)
def _distinctive_input(case_text: str) -> str | None:
    text = normal(case_text, ignore_case=True)
    return text if len(text.encode()) >= MIN_QUOTED_BYTES else None


def syntax_for(template: Template | None, input_column: str = "input") -> Syntax:
    """Returns the syntax that the experiment's `template` names, or the plain one if it names none."""
    if template == "jinja":
        # Imported here, so that only those who use Jinja wait for it to load.
        from promptvet.config.jinja import JinjaSyntax

        return JinjaSyntax(input_column)
    return FormatSyntax(input_column) if template else PLAIN


def guess_template(texts: Sequence[str], known: Collection[str]) -> Template | None:
    """Returns the syntax that a prompt's texts seem to use, given the `known` fields of the cases, or None.

    They must show signs of that syntax, be valid in it, and then show no signs of another.
    """

    def is_field(name: str) -> bool:
        return name in known

    suggested = {sign.template for text in texts for sign in signs_in(text, PLAIN, is_field)}
    for template in sorted(suggested):
        syntax = syntax_for(template)
        if all(syntax.parses(text) and not any(signs_in(text, syntax, is_field)) for text in texts):
            return template
    return None


def render(content: Content, case: Case, syntax: Syntax = PLAIN) -> list[Message]:
    """Returns exactly the messages that the model receives. Raises TemplateFault if the case cannot fill the prompt.

    The case's own messages follow the prompt, unless it has a slot for the input.
    """
    has_input_slot = "input" in fields(content, syntax)
    if isinstance(content, str):
        content = [{"role": "user" if has_input_slot else "system", "content": content}]
    messages = [{**message, "content": syntax.fill(message["content"], case)} for message in content]
    return messages if has_input_slot else messages + case.messages


def fields(content: Content, syntax: Syntax = PLAIN) -> list[str]:
    """Returns the fields of a case that a part reads, in order and each once."""
    return all_fields([content], syntax)


def all_fields(contents: Iterable[Content], syntax: Syntax) -> list[str]:
    """Returns the fields of a case that any of the parts reads, in order and each once."""
    names = []
    for content in contents:
        for text in texts_of(content):
            names += syntax.fields(text)
    return list(dict.fromkeys(names))


def slots(content: Content, syntax: Syntax) -> dict[str, str]:
    """Returns the slots that a rewrite of the part must keep, as `Syntax.slots` does for one text."""
    return {key: slot for text in texts_of(content) for key, slot in syntax.slots(text).items()}


def literal_text(contents: Iterable[Content], syntax: Syntax) -> str:
    """Returns what the model reads whatever the case: the text of the parts, with no slots or escapes."""
    return "\n".join(syntax.literal(text) for content in contents for text in texts_of(content))


@dataclass(frozen=True)
class PromptText:
    """One template in a prompt file: its whole text, or the content of the message with this `index`."""

    text: str
    path: Path
    index: int | None = None

    def place(self, line: int) -> str:
        """Returns `path:line` for a line of the text. If quoting hides that line, it gives the message's first."""
        if self.index is None:
            return f"{self.path}:{line}"
        file_text = read_text(self.path)
        key_starts = [match.start() for match in _CONTENT_KEY.finditer(file_text)]
        start = key_starts[self.index] if self.index < len(key_starts) else len(file_text)
        end = key_starts[self.index + 1] if self.index + 1 < len(key_starts) else len(file_text)

        wanted = "".join(self.text.split("\n")[line - 1 : line]).strip()
        wanted_as_json = json.dumps(wanted)[1:-1]
        # A search that fails gives -1, so the key's own position wins only if the line is not found.
        position = max(
            0,
            file_text.find("content", start),
            file_text.find(wanted, start, end),
            file_text.find(wanted_as_json, start, end),
        )
        file_line = file_text.count("\n", 0, position) + 1
        return f"{self.path}:{file_line}"


def prompt_texts(content: Content, path: Path) -> list[PromptText]:
    """Returns each template in a part that was read from `path`."""
    if isinstance(content, str):
        return [PromptText(content, path)]
    return [PromptText(message["content"], path, index) for index, message in enumerate(content)]


def read_prompt(path: Path, syntax: Syntax = PLAIN) -> Content:
    """Reads a prompt file. Raises InputError if it is not a prompt, or is not valid in the syntax."""
    content = parse_prompt(read_text(path), path)
    problems = Problems()
    for template in prompt_texts(content, path):
        try:
            syntax.names(template.text)
        except TemplateFault as error:
            place = template.place(error.line)
            problems.append(f"{place}: is not valid for `template: {syntax.name}`: {error.cause}.")
    problems.raise_any()
    return content


def parse_prompt(text: str, path: Path) -> Content:
    """Returns the messages in a JSON or YAML file's text, or any other file's text as it is. Raises InputError."""
    if not text.strip():
        raise InputError(f"{path}: the prompt is empty. Write the instruction in it.")
    match path.suffix.lower():
        case ".json":
            return _checked_messages(parse_json(text, path), path)
        case ".yaml" | ".yml":
            return _checked_messages(parse_yaml(text, path).value, path)
    return text


def prompt_file_text(content: Content, file_name: str) -> str:
    """Returns the text of a file that `read_prompt` reads back as `content`."""
    if isinstance(content, str):
        return content
    return to_json(content) if file_name.lower().endswith(".json") else to_yaml(content)


def _checked_messages(value: Any, path: Path) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise InputError(f"{path}: must be a list of {{role, content}} messages. For plain text, name it .md.")
    return [_checked_message(message, f"{path}: message {number}") for number, message in enumerate(value, 1)]


def _checked_message(message: Any, place: str) -> Message:
    if not isinstance(message, dict) or message.keys() != {"role", "content"}:
        raise InputError(f"{place}: must have the keys role and content, and no others.")
    role = message["role"]
    content = message["content"]
    if role not in ROLES:
        raise InputError(f'{place}: unknown role "{role}". {suggest(str(role), ROLES, "roles")}')
    if is_empty(content) or isinstance(content, (dict, list)):
        raise InputError(f"{place}: content must be text. Fill it in, and quote it if it starts with {{ or [.")
    return {"role": role, "content": as_text(as_field(content))}

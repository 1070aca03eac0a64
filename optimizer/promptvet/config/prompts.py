"""Prompts, and the `Candidate`: a prompt and a model to evaluate together.

A prompt has one or more named "parts", such as a system prompt and a tool's description. Each part is a text or a list
of chat messages, and may have "slots" such as `{{input}}` that a test case fills in. The "baseline" is the user's
original candidate.

The sections are: candidates and their text, filling a prompt in, and reading and writing prompt files.

    >>> case = Case("1", "Where is my parcel?")
    >>> render("Route the ticket.", case)
    [{'role': 'system', 'content': 'Route the ticket.'}, {'role': 'user', 'content': 'Where is my parcel?'}]
    >>> render("Route this: {{input}}", case)
    [{'role': 'user', 'content': 'Route this: Where is my parcel?'}]
"""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from promptvet.config.files import as_field, parse_json, parse_yaml, read_text, to_json, to_yaml
from promptvet.config.templates import PLAIN, FormatSyntax, Syntax, Template, TemplateFault, signs_in
from promptvet.errors import InputError, Problems, suggest
from promptvet.notices import Notice
from promptvet_metrics import Case
from promptvet_metrics.attachments import known_by_text
from promptvet_metrics.conversations import to_openai_where_known
from promptvet_metrics.records import Message, as_text, digest, is_empty, normal, text_in

# The shortest input that `quoted_in` looks for. One such as "cancel order" turns up in prompts without being copied.
MIN_QUOTED_BYTES = 20

Content = str | list[Message]
"""One part of a prompt: a text, or a list of chat messages."""


@dataclass(frozen=True)
class Candidate:
    """One version to evaluate: prompt parts by name, a model, and the model's parameters.

    `model` may be None when the user's own agent code calls the model.

    `code` is a hash of the rest of the agent's code, if the candidate runs in a copy of the repository.

    Two fields are only for a baseline from git. `tools` has its declarations of the tools that have since been edited,
    by name. `key_order` is a hash that is set if its parameters differ from today's only in the order of their keys.
    """

    prompts: dict[str, Content]
    model: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, Any] = field(default_factory=dict)
    key_order: str = ""
    code: str = ""

    @property
    def extras(self) -> list[Any]:
        """The last three fields, without those that are not in use, so that no other candidate's hashes change."""
        if self.code:
            return [self.tools, self.key_order, self.code]
        return [self.tools, self.key_order] if self.tools or self.key_order else []

    @cached_property
    def id(self) -> str:
        """A hash of the whole candidate. Stored runs hold it, so it must never change."""
        return digest([self.prompts, self.model, self.params, *self.extras])

    @cached_property
    def text(self) -> str:
        """The text of all its parts."""
        return "\n".join(map(text_of, self.prompts.values()))


def same_params(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Returns whether parameters are the same. Within a value, such as a schema, the order of keys counts."""
    return first == second and all(_keys_in(first[name]) == _keys_in(second[name]) for name in first)


def _keys_in(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [(key, _keys_in(item)) for key, item in value.items()]
    return [_keys_in(item) for item in value] if isinstance(value, list) else []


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
    """Returns the ids of the cases whose input has been copied into `text`, ignoring letter case.

    A score on such a case says nothing of new cases. An input that is in the `baseline` text too does not count.
    """
    text = normal(text, ignore_case=True)
    baseline = normal(baseline, ignore_case=True)
    ids = set()
    for case in known_by_text(cases):
        case_input = _distinctive_input(case.text)
        if case_input and case_input in text and case_input not in baseline:
            ids.add(case.id)
    return ids


# Cached, since a search looks for the same inputs in every candidate. A cache smaller than the cases never hits.
@lru_cache(maxsize=100_000)
def _distinctive_input(case_text: str) -> str | None:
    text = normal(case_text, ignore_case=True)
    return text if len(text.encode()) >= MIN_QUOTED_BYTES else None


# --- Filling a prompt in ---


def syntax_for(template: Template | None, input_column: str = "input") -> Syntax:
    """Returns the syntax that the experiment's `template` names, or the plain one if it names none."""
    if template == "jinja":
        # Imported here, so that only those who use Jinja wait for it to load.
        from promptvet.config.jinja import JinjaSyntax

        return JinjaSyntax(input_column)
    return FormatSyntax(input_column) if template else PLAIN


def guess_template(texts: Sequence[str], known: Collection[str]) -> Template | None:
    """Guesses the `template` setting for a prompt's texts, given the `known` fields of the cases. None means plain.

    A syntax is chosen if the texts show signs of it, parse in it, and then leave no signs of another syntax.

        >>> guess_template(["Answer {question}"], known={"question"})
        'format'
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

    The case's input is appended as further messages, unless the prompt has a slot for the input. If that slot is in a
    user message, it takes the user's latest message, and the rest of a conversation stays as turns around it.
    """
    has_input_slot = "input" in fields(content, syntax)
    if isinstance(content, str):
        content = [{"role": "user" if has_input_slot else "system", "content": content}]
    if not has_input_slot:
        return _filled(content, case, syntax) + case.messages

    turns = [] if isinstance(case.input, str) else to_openai_where_known(case.input)
    latest = _last_awaiting_reply(turns)
    with_slot = [
        index
        for index, message in enumerate(content)
        if message["role"] == "user" and "input" in syntax.fields(message["content"])
    ]
    if latest is None or not with_slot:
        return _filled(content, case, syntax)
    messages = _filled(content, replace(case, input=text_in(turns[latest])), syntax)
    position = with_slot[0]
    parts = turns[latest].get("content")
    if isinstance(parts, list) and (media := [part for part in parts if isinstance(part, dict) and "text" not in part]):
        messages[position]["content"] = [{"type": "text", "text": messages[position]["content"]}, *media]
    return [*messages[:position], *turns[:latest], messages[position], *turns[latest + 1 :], *messages[position + 1 :]]


def _filled(messages: list[Message], case: Case, syntax: Syntax) -> list[Message]:
    return [{**message, "content": syntax.fill(message["content"], case)} for message in messages]


def _last_awaiting_reply(turns: list[Message]) -> int | None:
    """Returns the index of the user's latest message, unless the assistant has had the last word.

    Such a finished conversation is a document, as in "Summarise this: {{input}}", and fills the slot as a whole.
    """
    if not turns or turns[-1].get("role") == "assistant":
        return None
    return max((index for index, turn in enumerate(turns) if turn.get("role") == "user"), default=None)


def fields(content: Content, syntax: Syntax = PLAIN) -> list[str]:
    """Returns the fields of a case that a part reads, in order and each once."""
    return all_fields([content], syntax)


def all_fields(contents: Iterable[Content], syntax: Syntax) -> list[str]:
    """Returns the fields of a case that any of the parts reads, in order and each once."""
    names = []
    for content in contents:
        for text in texts_of(content):
            names += _syntax_of(text, syntax).fields(text)
    return list(dict.fromkeys(names))


def slots(content: Content, syntax: Syntax) -> dict[str, str]:
    """Returns the slots that a rewrite of the part must keep, as `Syntax.slots` does for one text."""
    return {key: slot for text in texts_of(content) for key, slot in syntax.slots(text).items()}


def literal_text(contents: Iterable[Content], syntax: Syntax) -> str:
    """Returns what the model reads whatever the case: the text of the parts, with no slots or escapes."""
    return "\n".join(_syntax_of(text, syntax).literal(text) for content in contents for text in texts_of(content))


def _syntax_of(text: str, syntax: Syntax) -> Syntax:
    """Returns the syntax to read a text in. A string in source, such as a docstring, need not be a template."""
    return syntax if syntax.parses(text) else PLAIN


# --- Prompt files ---

ROLES = ("system", "developer", "user", "assistant")

# A message's `content` key in a JSON or YAML file.
_CONTENT_KEY = re.compile(r"""(?m)(?:^[ -]*|[{,]\s*)["']?content["']? *:""")


@dataclass(frozen=True)
class PromptText:
    """One template in a prompt file: its whole text, or the content of the message with this `index`."""

    text: str
    path: Path
    index: int | None = None

    def place(self, line: int) -> str:
        """Returns `path:line` in the file for a line of the template, for an error message.

        Parsing a list of messages keeps no positions, so the line is searched for between this message's `content` key
        and the next. If escapes or folding hide the line, the key's own line is given.
        """
        if self.index is None:
            return f"{self.path}:{line}"
        if not self.path.exists():
            # The messages were given in Python.
            return f"{self.path}[{self.index}]"
        file_text = read_text(self.path)
        key_starts = [match.start() for match in _CONTENT_KEY.finditer(file_text)]
        start = key_starts[self.index] if self.index < len(key_starts) else len(file_text)
        end = key_starts[self.index + 1] if self.index + 1 < len(key_starts) else len(file_text)

        line_text = "".join(self.text.split("\n")[line - 1 : line]).strip()
        line_as_json = json.dumps(line_text)[1:-1]
        # A search that fails gives -1, so the key's own position wins only if the line is not found.
        position = max(
            0,
            file_text.find("content", start),
            file_text.find(line_text, start, end),
            file_text.find(line_as_json, start, end),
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
    check_syntax(content, path, syntax)
    return content


def check_syntax(content: Content, path: Path, syntax: Syntax) -> None:
    """Raises InputError unless a part that was read from `path` is valid in the syntax."""
    problems = Problems()
    for template in prompt_texts(content, path):
        try:
            syntax.names(template.text)
        except TemplateFault as error:
            place = template.place(error.line)
            problems.append(Notice("prompt_error.syntax", place=place, syntax=str(syntax.name), cause=error.cause))
    problems.raise_any()


def parse_prompt(text: str, path: Path) -> Content:
    """Returns the messages in a JSON or YAML file's text, or any other file's text as it is. Raises InputError."""
    if not text.strip():
        raise InputError(Notice("prompt_error.empty", path=path))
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
        raise InputError(Notice("prompt_error.not_messages", path=path))
    return [_checked_message(message, f"{path}: message {number}") for number, message in enumerate(value, 1)]


def _checked_message(message: Any, place: str) -> Message:
    if not isinstance(message, dict) or message.keys() != {"role", "content"}:
        raise InputError(Notice("prompt_error.message_keys", place=place))
    role = message["role"]
    content = message["content"]
    if role not in ROLES:
        advice = suggest(str(role), ROLES, "roles")
        raise InputError(Notice("prompt_error.unknown_role", place=place, role=role, advice=advice))
    if is_empty(content) or isinstance(content, (dict, list)):
        raise InputError(Notice("prompt_error.content", place=place))
    return {"role": role, "content": as_text(as_field(content))}

"""The ways that a prompt can mark its slots. The experiment's `template` picks one."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

from promptvet.config.files import as_field, parse_json, parse_yaml, read_text, to_json, to_yaml
from promptvet.config.templates import (
    _FORMAT_SPEC,
    _LATEX,
    PLAIN,
    FormatSyntax,
    Syntax,
    TemplateFault,
)
from promptvet.errors import InputError, Problems, suggest
from promptvet.hashing import digest
from promptvet_metrics import Case
from promptvet_metrics.records import Message
from promptvet_metrics.values import PLACEHOLDER, as_text, is_empty, normal

Template = Literal["format", "jinja"]


def syntax_for(template: Template | None, input_column: str = "input") -> Syntax:
    if template == "jinja":
        # Only those who use Jinja wait for it to load.
        from promptvet.config.jinja import JinjaSyntax

        return JinjaSyntax(input_column)
    return FormatSyntax(input_column) if template else PLAIN


Content = str | list[Message]


def texts_of(content: Content) -> list[str]:
    """Each is a template of its own."""
    return [content] if isinstance(content, str) else [each["content"] for each in content]


def text_of(content: Content) -> str:
    return "\n".join(texts_of(content))


def fields(content: Content, syntax: Syntax = PLAIN) -> list[str]:
    """The case's fields that rendering fills in."""
    return all_fields([content], syntax)


def all_fields(contents: Iterable[Content], syntax: Syntax) -> list[str]:
    return list(dict.fromkeys(name for each in contents for text in texts_of(each) for name in syntax.fields(text)))


def slots(content: Content, syntax: Syntax) -> dict[str, str]:
    return {key: slot for text in texts_of(content) for key, slot in syntax.slots(text).items()}


def literal_text(contents: Iterable[Content], syntax: Syntax) -> str:
    """What the model reads whatever the case, with no slots or escapes."""
    return "\n".join(syntax.literal(text) for each in contents for text in texts_of(each))


def render(content: Content, case: Case, syntax: Syntax = PLAIN) -> list[Message]:
    """Exactly the messages that the model receives."""
    holds_input = "input" in fields(content, syntax)
    if isinstance(content, str):
        content = [{"role": "user" if holds_input else "system", "content": content}]
    messages = [{**each, "content": syntax.fill(each["content"], case)} for each in content]
    return messages if holds_input else messages + case.messages


def readable(prompts: Mapping[str, Content]) -> str:
    """All parts as one text, for people to read."""
    blocks = []
    for part, content in prompts.items():
        if len(prompts) > 1:
            blocks.append(f"# {part}")
        turns = [content] if isinstance(content, str) else [f"{m['role']}: {m['content']}" for m in content]
        blocks += [turn.rstrip("\n") for turn in turns]
    return "\n".join(blocks) + "\n"


def diff(before: Mapping[str, Content], after: Mapping[str, Content]) -> str:
    lines = readable(before).splitlines(keepends=True), readable(after).splitlines(keepends=True)
    return "".join(difflib.unified_diff(*lines, fromfile="baseline", tofile="candidate"))


@dataclass(frozen=True)
class Candidate:
    """Prompt parts, a model and its parameters. The user's own agent may go without a model."""

    prompts: dict[str, Content]
    model: str | None = None
    params: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        return digest([self.prompts, self.model, self.params])

    @cached_property
    def text(self) -> str:
        return "\n".join(map(text_of, self.prompts.values()))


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


# A shorter input, such as "cancel order", turns up in honest instructions too.
PASTE_BYTES = 20


def quoted_in(text: str, cases: Iterable[Case], baseline: str) -> set[str]:
    """The ids of the cases whose input is in `text` and is not in the baseline's text."""
    text, baseline = normal(text, ignore_case=True), normal(baseline, ignore_case=True)
    return {case.id for case in cases if (each := _telltale(case.text)) and each in text and each not in baseline}


# A search looks for the same few hundred inputs in every candidate.
@lru_cache(maxsize=1024)
def _telltale(case_text: str) -> str:
    text = normal(case_text, ignore_case=True)
    return text if len(text.encode()) >= PASTE_BYTES else ""


_JINJA_TAG = r"\{%[-+]?\s*(?:if|for|set|raw|macro|with|filter|block|include|extends)\b.{0,200}?%\}|\{#.{1,200}?#\}"
_JINJA_EXPRESSION = r"\{\{(?:-\s|\s*[^\W\d][\w.]*\s*(?:[|\[(~+*]|if\b|or\b))[^{}]{0,200}\}\}"
_FORMAT_SLOT = _LATEX + r"|(?<![{$])\{([^\W\d]\w*)(?:\.\w+|\[\w+\])*" + _FORMAT_SPEC + r"\}"
_DOUBLED_JSON = r'\{\{\s*"[^"\n]{1,200}"\s*:'


@dataclass(frozen=True)
class Sign:
    """`written` would reach the model as it is. `template` is the syntax that would fill it."""

    written: str
    template: Template


def guess_template(texts: Sequence[str], known: Collection[str]) -> Template | None:
    """The syntax that the texts show signs of, if they are valid in it and show no signs of yet another."""
    for template in sorted({sign.template for text in texts for sign in signs_in(text, PLAIN, known.__contains__)}):
        syntax = syntax_for(template)
        if all(syntax.parses(text) and not any(signs_in(text, syntax, known.__contains__)) for text in texts):
            return template
    return None


def signs_in(text: str, syntax: Syntax, is_field: Callable[[str], bool]) -> Iterator[Sign]:
    """A name in single braces is a sign only if it `is_field`, since prompts also describe answers that way."""
    literal = syntax.literal(text)
    if syntax.name != "jinja":
        yield from (Sign(each, "jinja") for each in re.findall(f"{_JINJA_TAG}|{_JINJA_EXPRESSION}", literal, re.DOTALL))
    if syntax.name == "format":
        yield from (Sign(found[0], "jinja") for found in PLACEHOLDER.finditer(text) if is_field(found[1]))
        return
    for found in re.finditer(_FORMAT_SLOT, literal):
        if found[1] and is_field(found[1]):
            yield Sign(found[0], "format")
    if not syntax.name:
        yield from (Sign(each, "format") for each in re.findall(_DOUBLED_JSON, literal))

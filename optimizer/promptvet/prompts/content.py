"""A prompt's content, which is a text or a list of messages, and the messages that it makes."""

import difflib
from collections.abc import Iterable, Mapping

from promptvet.prompts.syntax import PLAIN, Syntax
from promptvet_metrics.records import Case, Message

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

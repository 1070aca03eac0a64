"""Where rules and examples go in an instruction: with its other rules, before the input and any retrieved material."""

import re
from collections.abc import Iterator

from promptvet.prompts.syntax import Syntax

_CLOSING_MARKS = re.compile(r"""\s*(?:</[\w-]+>|["'`”」]*)\s*""")
_LEAD_IN = re.compile(r"""(?:.*[:：]\**|#+ .*|<[\w-]+[^<>]*>|【.*】|\[.*\]|["`=-]{3,}.*|)\s*""")
_BLOCK_START = re.compile(r"\{%[-+]?\s*(?:for|if|macro|block|with|filter|call|raw)\b")
_BLOCK_END = re.compile(r"\{%[-+]?\s*end")


def inserted(text: str, addition: str, syntax: Syntax) -> str:
    """`addition` stays plain text."""
    lines = list(_lines(text, syntax))
    for index, line in enumerate(lines):
        before, after = "".join(lines[:index]), "".join(lines[index + 1 :])
        # A slot near the top, such as today's date, is part of the instruction.
        if holds_input(line, syntax) or (_ends_in_a_slot(line, syntax) and 2 * len(before + line) >= len(after)):
            while index and _LEAD_IN.fullmatch(lines[index - 1]):
                index -= 1
            parts = "".join(lines[:index]).rstrip("\n"), syntax.escape(addition.strip()), "".join(lines[index:])
            return "\n\n".join(each.lstrip("\n") if number else each for number, each in enumerate(parts) if each)
    body = text.rstrip("\n")
    return f"{body}\n{syntax.escape(addition)}{text[len(body) :]}"


def holds_input(text: str, syntax: Syntax) -> bool:
    """A rewrite that does not parse is still built, for the guards to turn away."""
    return syntax.parses(text) and "input" in syntax.fields(text)


def _ends_in_a_slot(line: str, syntax: Syntax) -> bool:
    slots = syntax.slots(line).values() if syntax.parses(line) else ()
    tails = [line.rpartition(slot)[2] for slot in slots]
    return any(_CLOSING_MARKS.fullmatch(each) for each in tails) or "{% for" in line.replace("{%-", "{%")


def _lines(text: str, syntax: Syntax) -> Iterator[str]:
    """A template's `if` or `for` block is one line, so that every case sees an addition, and sees it once."""
    pending = ""
    for line in text.splitlines(keepends=True):
        pending += line
        if len(_BLOCK_START.findall(pending)) <= len(_BLOCK_END.findall(pending)) and syntax.parses(pending):
            yield pending
            pending = ""
    if pending:
        yield pending

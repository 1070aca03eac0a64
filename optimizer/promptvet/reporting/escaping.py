"""Users' and models' text in a page or in Markdown, where it must stay text."""

import re

from markupsafe import Markup, escape

from promptvet_metrics.values import as_text, one_line

_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]|\r(?!\n)")
# A key or a command between backticks. It has no character that could be markup.
_CODE = re.compile(r"(?<!`)`(\w[\w .:=-]*|--[\w -]+)`(?!`)")


def printable(text: str) -> str:
    return _CONTROL.sub("�", text)


def message_as_html(text: str) -> Markup:
    return Markup(_CODE.sub(r"<code>\1</code>", str(escape(text))))


def as_markdown(text: object) -> str:
    """On one line, with no markup, link or mention."""
    return _inert(one_line(as_text(text)))


def message_as_markdown(text: str) -> str:
    pieces = _CODE.split(one_line(text))
    return "".join(f"`{each}`" if number % 2 else _inert(each) for number, each in enumerate(pieces))


def _inert(text: str) -> str:
    escaped = re.sub(r"[\\`*_\[\]|#!~$]", r"\\\g<0>", text.replace("&", "&amp;"))
    return re.sub(r"(?<=@)|(?<=:)(?=//)", "\u200b", escaped.replace("<", "&lt;").replace(">", "&gt;"))

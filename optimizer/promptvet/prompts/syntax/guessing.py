"""Signs that a prompt was written for another syntax than the one that will fill it."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from promptvet.prompts.syntax import PLAIN, Syntax, Template, syntax_for
from promptvet_metrics.values import PLACEHOLDER

_JINJA_TAG = r"\{%[-+]?\s*(?:if|for|set|raw|macro|with|filter|block|include|extends)\b.{0,200}?%\}|\{#.{1,200}?#\}"
_JINJA_EXPRESSION = r"\{\{(?:-\s|\s*[^\W\d][\w.]*\s*(?:[|\[(~+*]|if\b|or\b))[^{}]{0,200}\}\}"
# Matched first, so that \boxed{answer} and \frac{a}{b} are passed over.
_LATEX = r"\\[a-zA-Z]+(?:\{[^{}]*\})+"
_FORMAT_SPEC = r"(?:![rsa])?(?::.?[<>^]?[\d,.]+[a-z%]?|:[a-z%])?"
_FORMAT_SLOT = _LATEX + r"|(?<![{$])\{([^\W\d]\w*)(?:\.\w+|\[\w+\])*" + _FORMAT_SPEC + r"\}"
_DOUBLED_JSON = r'\{\{\s*"[^"\n]{1,200}"\s*:'


@dataclass(frozen=True)
class Sign:
    """`written` would reach the model as it is. `template` is the syntax that would fill it."""

    written: str
    template: Template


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


def guess_template(texts: Sequence[str], known: Collection[str]) -> Template | None:
    """The syntax that the texts show signs of, if they are valid in it and show no signs of yet another."""
    for template in sorted({sign.template for text in texts for sign in signs_in(text, PLAIN, known.__contains__)}):
        syntax = syntax_for(template)
        if all(syntax.parses(text) and not any(signs_in(text, syntax, known.__contains__)) for text in texts):
            return template
    return None

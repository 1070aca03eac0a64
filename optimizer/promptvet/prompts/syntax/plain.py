"""The default syntax: `{{field}}`, and nothing else."""

import re

from promptvet.prompts.syntax.base import Syntax
from promptvet_metrics.records import Case
from promptvet_metrics.values import PLACEHOLDER, as_text

_JINJA = r"\{%[^{}%]*%\}|\{\{-?\s*[^\W\d][^{}]*\}\}"
_ANY_PLACEHOLDER = re.compile(rf"{PLACEHOLDER.pattern}|{_JINJA}|\$?\{{[^\W\d][\w.]*\}}")


class PlainSyntax(Syntax):
    name = None
    description = ""

    def names(self, text: str) -> dict[str, int]:
        lines: dict[str, int] = {}
        for number, line in enumerate(text.split("\n"), 1):
            for name in PLACEHOLDER.findall(line):
                lines.setdefault(name, number)
        return lines

    def slots(self, text: str) -> dict[str, str]:
        """`{x}`, `${x}` and Jinja's tags too, as the user's own code may fill them."""
        return {found[0]: found[0] for found in _ANY_PLACEHOLDER.finditer(text)}

    def fill(self, text: str, case: Case) -> str:
        return PLACEHOLDER.sub(lambda found: "" if (value := case.get(found[1])) is None else as_text(value), text)

    def escape(self, text: str) -> str:
        """This syntax has no escape. A text that holds a placeholder is turned away by the search's guards."""
        return text

    def literal(self, text: str) -> str:
        return PLACEHOLDER.sub(" ", text)


PLAIN = PlainSyntax()

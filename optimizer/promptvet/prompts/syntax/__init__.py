"""The ways that a prompt can mark its slots. The experiment's `template` picks one."""

from typing import Literal

from promptvet.prompts.syntax.base import Syntax, TemplateFault
from promptvet.prompts.syntax.format import FormatSyntax
from promptvet.prompts.syntax.plain import PLAIN

__all__ = ["PLAIN", "Syntax", "Template", "TemplateFault", "syntax_for"]

Template = Literal["format", "jinja"]


def syntax_for(template: Template | None, input_column: str = "input") -> Syntax:
    if template == "jinja":
        # Only those who use Jinja wait for it to load.
        from promptvet.prompts.syntax.jinja import JinjaSyntax

        return JinjaSyntax(input_column)
    return FormatSyntax(input_column) if template else PLAIN

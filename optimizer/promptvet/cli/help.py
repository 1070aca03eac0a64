"""`--help` and Typer's usage errors in Chinese.

The English is in the commands' declarations and in Typer, so that an English `--help` loads no catalogue. As with
gettext, `help.zh.yaml` is keyed by that English, and a text that it lacks stays as it is.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from rich.console import Console
from rich.padding import Padding
from rich.table import Table


def give_chinese_help(command: Any) -> None:
    """Makes a command that Typer has built, and each one under it, answer `--help` in Chinese."""
    command.get_help = _page
    for child in getattr(command, "commands", {}).values():
        give_chinese_help(child)


def usage_in_chinese(text: str) -> str:
    """Translates Typer's own words: a usage error, a heading, or the note after an option."""
    for pattern, chinese in _translations()["typer"].items():
        text = re.sub(pattern, chinese, text)
    return text


@cache
def _translations() -> dict[str, dict[str, str]]:
    return dict(yaml.safe_load(Path(__file__).with_name("help.zh.yaml").read_text("utf-8")))


def _in_chinese(text: str) -> str:
    return _translations()["help"].get(text, text)


def _page(context: Any) -> str:
    """Lays out a command's help with Rich, since Typer takes a Chinese character to be one cell wide."""
    command = context.command
    sections: dict[str, list[tuple[str, str]]] = {"argument": [], "option": [], "command": []}
    for parameter in command.get_params(context):
        names, english = parameter.get_help_record(context)
        note = usage_in_chinese(english.removeprefix(parameter.help))
        sections[parameter.param_type_name].append((names, _in_chinese(parameter.help) + note))
    for name, child in getattr(command, "commands", {}).items():
        sections["command"].append((name, _in_chinese(child.help).partition("\n")[0]))

    console = Console(markup=False, highlight=False, emoji=False)
    with console.capture() as page:
        console.print(usage_in_chinese(command.get_usage(context)), end="\n\n")
        console.print(Padding.indent(_in_chinese(command.help), 2))
        for heading, rows in sections.items():
            if rows:
                table = Table.grid(padding=(0, 2))
                table.add_column(no_wrap=True)
                table.add_column(overflow="fold")
                for row in rows:
                    table.add_row(*row)
                console.print("\n" + _in_chinese(heading), Padding.indent(table, 2))
    return "\n".join(line.rstrip() for line in page.get().splitlines())

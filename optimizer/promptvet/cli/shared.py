"""What the commands share: their usual arguments, and how they print and exit."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

if TYPE_CHECKING:
    import promptvet
    from promptvet.records import Record


class LanguageOption(StrEnum):
    en = "en"
    zh = "zh"


File = Annotated[Path, typer.Argument(metavar="FILE", help="The experiment's YAML file.")]
Run = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's id. Default: the latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Lang = Annotated[
    LanguageOption | None,
    typer.Option(help="The result's language. Default: PROMPTVET_LANG, or the experiment's `lang`, or en."),
]


def speak(lang: LanguageOption | None, file: Path | None = None) -> None:
    """Sets the language for the rest of the command. `file` is the experiment, if there is one."""
    from promptvet.cli.language import use
    from promptvet.outputs.wording import choose_language

    use(choose_language(lang, file))


def speak_of_run(lang: LanguageOption | None, run: str | None) -> None:
    """The same, by the experiment of this run or of the latest."""
    from promptvet.outputs.wording import experiment_of

    experiment = None if lang else experiment_of(run)
    speak(lang, Path(experiment) if experiment else None)


@contextmanager
def watching() -> Iterator["promptvet.Watcher"]:
    """Shows progress and warnings on standard error. What users' code prints goes there too."""
    from promptvet.cli.terminal import watch

    with redirect_stdout(sys.stderr), watch() as watcher:
        yield watcher


def say(fields: dict[str, Any], text: str, as_json: bool) -> None:
    print(json.dumps({"format": 1, **fields}, ensure_ascii=False) if as_json else text, flush=True)


def finish(result: "Record", as_json: bool, code: int, file: Path | None = None) -> NoReturn:
    if as_json:
        print(result.model_dump_json())
    else:
        from promptvet.cli.views import display

        display(result, file)
    raise typer.Exit(code)

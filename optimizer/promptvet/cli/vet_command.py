"""The `vet` command, and the options that it shares with `optimize`."""

from pathlib import Path
from typing import Annotated

import typer

import promptvet
from promptvet.cli.shared import File, Json, Lang, finish, speak, watching

app = typer.Typer()

Resume = Annotated[bool, typer.Option("--resume", help="Go on with this experiment's latest run.")]
NoWorse = Annotated[bool, typer.Option("--no-worse", help="Confirm a winner that loses less than confirm.margin.")]
Saved = Annotated[Path | None, typer.Option(metavar="F", help="Take the baseline's scores from this saved file.")]


@app.command()
def vet(
    file: File,
    prompt: Annotated[list[str] | None, typer.Option(metavar="[PART=]P", help="A prompt file to try.")] = None,
    model: Annotated[list[str] | None, typer.Option(metavar="M", help="A model to try.")] = None,
    against: Annotated[str | None, typer.Option(metavar="REF", help="Take the baseline from this revision.")] = None,
    no_worse: NoWorse = False,
    baseline: Saved = None,
    train_only: Annotated[bool, typer.Option("--train-only", help="Use no held-out case: no look, no proof.")] = False,
    resume: Resume = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Give a verdict on your own edit or choice of model, with no search."""
    speak(lang, file)
    with watching() as watcher:
        result = promptvet.vet(
            file,
            prompts=prompt or (),
            models=model or (),
            against=against,
            no_worse=no_worse,
            baseline=baseline,
            train_only=train_only,
            resume=resume,
            watcher=watcher,
        )
    finish(result, as_json, int(result.verdict != "confirmed"))

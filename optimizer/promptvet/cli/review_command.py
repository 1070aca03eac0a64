"""`review`."""

import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

import promptvet
from promptvet.cli.shared import File, Json, Lang, say, speak, watching

app = typer.Typer()


@app.command()
def review(
    file: File,
    port: Annotated[int | None, typer.Option(min=0, max=65535, metavar="N", help="Default: a free one.")] = None,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="F", help="Answers to label. Default: the latest sample, or the latest run's."),
    ] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The label file's encoding.")] = "utf-8",
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Serve a local page on which to approve drafts, check suspect labels and label answers."""
    from promptvet.cli.language import chosen, tell

    speak(lang, file)
    with ExitStack() as serving:
        with watching():
            page = promptvet.review(file, port=port, labels=labels, encoding=encoding, lang=chosen())
            link = serving.enter_context(page)
        with suppress(KeyboardInterrupt):
            say({"url": link}, tell("review.serving", link=link), as_json)
            threading.Event().wait()

"""`review`: a local page for approving drafts, checking suspect labels and labelling answers."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from promptvet.cases.writing import check_writable
from promptvet.commands.language import choose_language
from promptvet.errors import InputError
from promptvet.files.text import encoding_option


@contextmanager
def review(
    experiment: str | PathLike[str],
    *,
    port: int | None = None,
    labels: str | PathLike[str] | None = None,
    encoding: str = "utf-8",
    lang: str | None = None,
) -> Iterator[str]:
    """Yields the page's link, and serves it on loopback until the block ends. It calls no model.

    `labels` is the file of answers to label, in this `encoding`.
    """
    # Imported late, so that no other command waits for Flask.
    from promptvet.reviewing.answers import LabelFile
    from promptvet.reviewing.desk import Desk
    from promptvet.reviewing.server import create_app, serve

    if (path := Path(labels) if labels else None) and not path.exists():
        check_writable(path)
    if (encoding := encoding_option(encoding)) != "utf-8-sig" and not (path and path.exists()):
        raise InputError("--encoding: is for a label file that exists. Name it in `--labels`, or leave the option out.")
    desk = Desk(Path(experiment), LabelFile(path, encoding))
    if path and desk.label_problem:
        raise InputError(desk.label_problem)
    with serve(create_app(desk, choose_language(lang, experiment)), port) as link:
        yield link

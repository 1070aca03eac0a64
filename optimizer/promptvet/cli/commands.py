"""The commands that work on stored runs (`runs`, `report`, `export` and so on) and on cases (`review`, `cases ...`).

Importing this module adds them to the Typer app in `app.py`, which describes the steps that every command follows.
"""

import io
import sys
import threading
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

import typer

from promptvet.cli.app import (
    FAILURE,
    SUCCESS,
    File,
    Json,
    Lang,
    RunId,
    app,
    open_terminal,
    open_terminal_for_run,
    print_result,
    print_text,
)
from promptvet.errors import InputError

cases_app = typer.Typer(help="Grow the case set.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(cases_app, name="cases")


@app.command()
def runs(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many of the latest.")] = 20,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """List the versions by metric, with regressions marked."""
    import promptvet.commands.history as command

    terminal = open_terminal_for_run(lang)
    print_result(command.list_runs(limit=limit), terminal, as_json)


@app.command()
def compare(
    before: Annotated[str, typer.Argument(metavar="RUN", help="The earlier run.")],
    after: Annotated[str, typer.Argument(metavar="RUN", help="The later run.")],
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Show two runs side by side, with the cases that flipped."""
    import promptvet.commands.history as command

    terminal = open_terminal_for_run(lang, after)
    print_result(command.compare(before, after), terminal, as_json)


@app.command()
def report(
    out: Annotated[Path, typer.Option(metavar="F", help="A .html file; or .md, for a short version.")],
    run: RunId = None,
    reveal: Annotated[
        bool,
        typer.Option(
            "--reveal",
            help="Show the held-out cases too. They then count as train for every later vet, and for a search with "
            "guidance, prompts or an edited prompt.",
        ),
    ] = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write a run's report, as one file that works offline."""
    import promptvet.commands.delivery as command

    terminal = open_terminal_for_run(lang, run)
    with terminal.watching():
        path = command.report(run, out=out, lang=terminal.language, reveal=reveal)
    print_text(terminal.message("terminal.wrote", path=str(path)), {"out": str(path)}, as_json)


@app.command()
def show(run: RunId = None, lang: Lang = None, as_json: Json = False) -> None:
    """Print a run's result again."""
    import promptvet.commands.history as command

    terminal = open_terminal_for_run(lang, run)
    print_result(command.show(run), terminal, as_json)


@app.command()
def ui(
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 5000, or a free one.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Start the MLflow UI on loopback, and print the link to the latest run."""
    import promptvet.commands.delivery as command

    terminal = open_terminal_for_run(lang)
    # `watching` redirects standard output to standard error, but the link belongs on the real standard output.
    with terminal.watching(), command.ui(port=port) as link, redirect_stdout(sys.__stdout__):
        print_text(f"MLflow: {link}\n{terminal.message('terminal.press_to_stop')}", {"url": link}, as_json)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()  # Until Ctrl-C.


@app.command()
def export(
    run: RunId = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: export.to, or else in place.")] = None,
    unconfirmed: Annotated[bool, typer.Option("--unconfirmed", help="Allow inconclusive and overfit.")] = False,
    accept_veto: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Set aside a veto that the baseline breaks as often.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Overwrite a file that someone has edited.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Write nothing; exit 1 if the files have changed.")] = False,
    git_branch: Annotated[str | None, typer.Option(metavar="NAME", help="Commit on this new branch instead.")] = None,
    update_experiment: Annotated[
        bool, typer.Option("--update-experiment", help="Write the winner's model and params into the experiment too.")
    ] = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write the winner back where its parts came from, or to a folder."""
    import promptvet.commands.delivery as command

    terminal = open_terminal_for_run(lang, run)
    with terminal.watching():
        result = command.export(
            run,
            to=to,
            unconfirmed=unconfirmed,
            accept_veto=accept_veto or (),
            force=force,
            check=check,
            git_branch=git_branch,
            update_experiment=update_experiment,
        )
    print_result(result, terminal, as_json)
    raise typer.Exit(FAILURE if result.changed else SUCCESS)


@app.command()
def clean(
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Leave newer runs as they are.")] = 30,
    mlflow: Annotated[bool, typer.Option("--mlflow", help="Delete the local MLflow store too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Shrink .promptvet/. Verdicts, the record of looks and unfinished runs stay."""
    import promptvet.commands.history as command
    from promptvet.cli.views import cleaned

    terminal = open_terminal_for_run(lang)
    result = command.clean(older_than=older_than, mlflow=mlflow, dry_run=dry_run)
    print_text(cleaned(result, terminal, days=older_than), result.model_dump(), as_json)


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
    import promptvet.commands.delivery as command

    terminal = open_terminal(lang, file)
    # Only the start-up is watched, and the exit stack keeps the page running after that.
    with ExitStack() as serving:
        with terminal.watching():
            page = command.review(file, port=port, labels=labels, encoding=encoding, lang=terminal.language)
            link = serving.enter_context(page)
        with suppress(KeyboardInterrupt):
            print_text(terminal.message("review.serving", link=link), {"url": link}, as_json)
            threading.Event().wait()  # Until Ctrl-C.


@app.command()
def seal(file: File, lang: Lang = None, as_json: Json = False) -> None:
    """Encrypt the held-out cases under PROMPTVET_KEY, or a new key, and record what a verdict is measured by."""
    import promptvet.commands.sealing as command
    from promptvet.notices import Notice

    terminal = open_terminal(lang, file)
    # A new key is kept until the exit stack closes, by when it has been printed.
    with ExitStack() as handing_over:
        with terminal.watching():
            result = handing_over.enter_context(command.sealing(file))
        try:
            print_result(result, terminal, as_json)
        except (InputError, BrokenPipeError, SystemExit):  # Rich exits if the pipe is broken.
            if not result.key:
                raise
            sys.stdout = io.StringIO()
            raise InputError(Notice("sealing.key_not_printed", file=terminal.file)) from None


@app.command()
def unseal(file: File, lang: Lang = None, as_json: Json = False) -> None:
    """Put the sealed cases back in their files. They then count as shown."""
    import promptvet.commands.sealing as command

    terminal = open_terminal(lang, file)
    result = command.unseal(file)
    text = terminal.message("sealing.unsealed", count=result.cases, files=", ".join(result.files))
    print_text(text, result.model_dump(), as_json)


@cases_app.command()
def add(
    file: File,
    text: Annotated[str | None, typer.Option("--input", metavar="TEXT", help="The new case's input.")] = None,
    expected: Annotated[str | None, typer.Option(metavar="TEXT", help="What is expected of it.")] = None,
    case_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Default: from its content.")] = None,
    field: Annotated[list[str] | None, typer.Option(metavar="FIELD=VALUE", help="Another of its fields.")] = None,
    from_run: Annotated[str | None, typer.Option(metavar="RUN", help="Add this run's failures; or `latest`.")] = None,
    case: Annotated[list[str] | None, typer.Option(metavar="ID", help="Only this case of the run.")] = None,
    from_file: Annotated[Path | None, typer.Option("--from", metavar="F", help="Add every row of this file.")] = None,
    split: Annotated[bool, typer.Option("--split", help="With --from: hold out the usual share of them.")] = False,
    to: Annotated[Path | None, typer.Option(metavar="F", help="Default: the first file of train cases.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Put a bad case in train, where it guards every later run. Or add a file of cases."""
    import promptvet.commands.cases_add as command
    from promptvet.cases.fields import parse_assignment

    terminal = open_terminal(lang, file)
    fields = dict(parse_assignment(option, "--field") for option in field or ())
    with terminal.watching():
        result = command.add_cases(
            file,
            input=text,
            expected=expected,
            id=case_id,
            fields=fields,
            from_run=from_run,
            cases=case or (),
            to=to,
            from_file=from_file,
            split=split,
        )
    print_result(result, terminal, as_json)


@cases_app.command()
def generate(
    file: File,
    out: Annotated[Path, typer.Option(metavar="F", help="The new case file, in any case format.")],
    count: Annotated[int, typer.Option(metavar="N", help="How many cases to draft.")] = 100,
    docs: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="Documents to draw on. Quote it.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Draft cases from the prompt, the train cases so far, and documents."""
    import promptvet.commands.cases_generate as command

    terminal = open_terminal(lang, file)
    with terminal.watching() as watcher:
        result = command.generate_cases(file, count=count, out=out, docs=docs or (), watcher=watcher)
    print_result(result, terminal, as_json)


@cases_app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The other tool's file, or the log.")],
    source: Annotated[
        str,
        typer.Option(
            "--from", metavar="FORMAT", help="promptfoo, deepeval, inspect, openai-evals, chat, mlflow or otlp."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="F", help="The new case file, in any case format.")],
    text: Annotated[str | None, typer.Option("--input", metavar="FIELD", help="The field that is the input.")] = None,
    expected: Annotated[str | None, typer.Option(metavar="FIELD", help="The field that is expected.")] = None,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Keep N cases.")] = None,
    slice_field: Annotated[
        str | None, typer.Option("--slice", metavar="FIELD", help="Sample each of its values.")
    ] = None,
    no_mask: Annotated[bool, typer.Option("--no-mask", help="Keep personal data from production.")] = False,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The file's encoding.")] = "utf-8",
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The workbook's sheet.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write cases from another tool's file, or from production."""
    import promptvet.commands.cases_import as command

    terminal = open_terminal(lang)
    result = command.import_cases(
        file,
        source=source,
        out=out,
        input=text,
        expected=expected,
        sample=sample,
        slice=slice_field,
        mask=not no_mask,
        encoding=encoding,
        sheet=sheet,
    )
    print_result(result, terminal, as_json)

"""The commands that work on runs that have ended."""

import sys
import threading
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

import typer

import promptvet
from promptvet.cli.language import tell
from promptvet.cli.shared import Json, Lang, Run, finish, say, speak_of_run, watching

app = typer.Typer()


@app.command()
def runs(
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="How many of the latest.")] = 20,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """List the versions by metric, with regressions marked."""
    speak_of_run(lang, None)
    finish(promptvet.list_runs(limit=limit), as_json, 0)


@app.command()
def compare(
    before: Annotated[str, typer.Argument(metavar="RUN", help="The earlier run.")],
    after: Annotated[str, typer.Argument(metavar="RUN", help="The later run.")],
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Show two runs side by side, with the cases that flipped."""
    speak_of_run(lang, after)
    finish(promptvet.compare(before, after), as_json, 0)


@app.command()
def report(
    out: Annotated[Path, typer.Option(metavar="F", help="A .html file; or .md, for a short version.")],
    run: Run = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write a run's report, as one file that works offline."""
    speak_of_run(lang, run)
    path = promptvet.report(run, out=out, lang=lang.value if lang else None)
    say({"out": str(path)}, tell("terminal.wrote", path=str(path)), as_json)


@app.command()
def show(run: Run = None, lang: Lang = None, as_json: Json = False) -> None:
    """Print a run's result again."""
    speak_of_run(lang, run)
    finish(promptvet.show(run), as_json, 0)


@app.command()
def ui(
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 5000, or a free one.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Start the MLflow UI on loopback, and print the link to the latest run."""
    speak_of_run(lang, None)
    with watching(), promptvet.ui(port=port) as link, redirect_stdout(sys.__stdout__):
        say({"url": link}, f"MLflow: {link}\n{tell('terminal.press_to_stop')}", as_json)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


@app.command()
def export(
    run: Run = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: the experiment's export.to.")] = None,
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
    """Write the winner's prompt files and promptvet.json."""
    speak_of_run(lang, run)
    with watching():
        result = promptvet.export(
            run,
            to=to,
            unconfirmed=unconfirmed,
            accept_veto=accept_veto or (),
            force=force,
            check=check,
            git_branch=git_branch,
            update_experiment=update_experiment,
        )
    finish(result, as_json, int(bool(result.changed)))


@app.command()
def clean(
    older_than: Annotated[float, typer.Option(min=0, metavar="DAYS", help="Leave newer runs as they are.")] = 30,
    mlflow: Annotated[bool, typer.Option("--mlflow", help="Delete the local MLflow store too.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Shrink .promptvet/. Verdicts, the record of looks and unfinished runs stay."""
    from promptvet.cli.views import cleaned

    speak_of_run(lang, None)
    result = promptvet.clean(older_than=older_than, mlflow=mlflow, dry_run=dry_run)
    say(result.model_dump(), cleaned(result, older_than), as_json)

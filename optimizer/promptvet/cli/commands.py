"""The commands that work on stored runs and on cases."""

import sys
import threading
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Annotated

import typer

import promptvet
from promptvet.cli.language import tell
from promptvet.cli.shared import File, Json, Lang, Run, finish, say, speak, speak_of_run, watching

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


cases_app = typer.Typer(help="Grow the case set.", no_args_is_help=True, rich_markup_mode=None)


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
    from promptvet.cases.fields import assignment

    speak(lang, file)
    fields = dict(assignment(each, "--field") for each in field or ())
    with watching():
        result = promptvet.add_cases(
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
    finish(result, as_json, 0, file)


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
    speak(lang, file)
    with watching() as watcher:
        result = promptvet.generate_cases(file, count=count, out=out, docs=docs or (), watcher=watcher)
    finish(result, as_json, 0, file)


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
    by: Annotated[str | None, typer.Option("--slice", metavar="FIELD", help="Sample each of its values.")] = None,
    no_mask: Annotated[bool, typer.Option("--no-mask", help="Keep personal data from production.")] = False,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The file's encoding.")] = "utf-8",
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="The workbook's sheet.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write cases from another tool's file, or from production."""
    speak(lang)
    result = promptvet.import_cases(
        file,
        source=source,
        out=out,
        input=text,
        expected=expected,
        sample=sample,
        slice=by,
        mask=not no_mask,
        encoding=encoding,
        sheet=sheet,
    )
    finish(result, as_json, 0)


review_app = typer.Typer()


@review_app.command()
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

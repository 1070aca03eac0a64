"""The program's entry, and each command with its exit code."""

import gc
import json
import os
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import promptvet
from promptvet.cli import commands
from promptvet.cli.language import retold, tell
from promptvet.cli.shared import File, Json, Lang, Run, finish, say, speak, speak_of_run, watching
from promptvet.errors import InputError, PromptvetError
from promptvet.runs.tracking.waiting import putting_off_waits

Resume = Annotated[bool, typer.Option("--resume", help="Go on with this experiment's latest run.")]
NoWorse = Annotated[bool, typer.Option("--no-worse", help="Confirm a winner that loses less than confirm.margin.")]
Saved = Annotated[Path | None, typer.Option(metavar="F", help="Take the baseline's scores from this saved file.")]

INTERRUPTED = 130

app = typer.Typer(
    help="Optimise an agent's prompt and model against your own metrics, and find out whether the gain is real.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(commands.app)
app.add_typer(commands.review_app)
app.add_typer(commands.cases_app, name="cases")


class SplitOption(StrEnum):
    train = "train"
    holdout = "holdout"
    all = "all"


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
    example: Annotated[str | None, typer.Option(metavar="NAME", help="Default: support-router.")] = None,
    prompt: Annotated[Path | None, typer.Option(metavar="P", help="Draft it from your prompt file.")] = None,
    cases: Annotated[Path | None, typer.Option(metavar="C", help="And from your case file, if any.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The draft's model.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="That model's server.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The case file's encoding.")] = "utf-8",
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write a working experiment: an example, or a draft from your own files."""
    speak(lang)
    path = promptvet.init(
        folder, example=example, prompt=prompt, cases=cases, model=model, base_url=base_url, encoding=encoding
    )
    file = shlex.quote(str(path))
    step = tell("terminal.next", command=f"promptvet optimize {file}")
    if prompt and cases:
        step = tell("terminal.next_after_draft", file=file)
    elif prompt:
        from promptvet.commands.init import DRAFTS_FILE

        step = tell("generate.next_after_init", file=file, out=shlex.quote(str(path.with_name(DRAFTS_FILE))))
    say({"experiment": str(path)}, f"{tell('terminal.wrote', path=str(path))}\n{step}", as_json)


@app.command()
def validate(
    file: File,
    ping: Annotated[bool, typer.Option("--ping", help="Make one small real call to each model in each role.")] = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Check everything before a run. Show the split, what it may cost and the least it can confirm."""
    speak(lang, file)
    with watching():
        result = promptvet.validate(file, ping=ping)
    finish(result, as_json, int(not result.ready_for), file)


@app.command("eval")
def evaluate(
    file: File,
    split: Annotated[SplitOption, typer.Option(help="Which cases to score.")] = SplitOption.train,
    repeat: Annotated[int | None, typer.Option(min=1, metavar="N", help="Attempts at each case.")] = None,
    no_cache: Annotated[bool, typer.Option("--no-cache", help="Ignore replies from earlier runs.")] = False,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Score a stable sample of N cases.")] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="FIELD=VALUE", help="Score only such cases.")] = None,
    baseline: Annotated[Path | None, typer.Option(metavar="F", help="Fail on a drop from this file.")] = None,
    save_baseline: Annotated[Path | None, typer.Option(metavar="F", help="Write a file for --baseline.")] = None,
    junit_xml: Annotated[Path | None, typer.Option(metavar="F", help="Write the cases as JUnit tests.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Score the prompt as it is."""
    speak(lang, file)
    with watching() as watcher:
        result = promptvet.evaluate(
            file,
            split=split.value,
            repeat=repeat,
            cache=not no_cache,
            sample=sample,
            where=where or (),
            baseline=baseline,
            save_baseline=save_baseline,
            junit_xml=junit_xml,
            watcher=watcher,
        )
    if baseline and result.passed and not result.summary.errors:
        print(tell("terminal.no_drop", file=str(baseline)), file=sys.stderr)
    finish(result, as_json, 3 if result.summary.errors else int(not result.passed), file)


@app.command()
def optimize(
    file: File,
    resume: Resume = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Use this in place of search.seed.")] = None,
    no_worse: NoWorse = False,
    baseline: Saved = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Search on the train cases, then confirm the best candidate on the held-out ones."""
    speak(lang, file)
    with watching() as watcher:
        result = promptvet.optimize(
            file, resume=resume, seed=seed, no_worse=no_worse, baseline=baseline, watcher=watcher
        )
    finish(result, as_json, int(result.verdict != "confirmed"))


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


@app.command()
def confirm(
    cases: Annotated[Path, typer.Option(metavar="F", help="Cases that the search never saw.")],
    run: Run = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Test a run's winner on fresh cases, with no search."""
    speak_of_run(lang, run)
    with watching() as watcher:
        result = promptvet.confirm(run, cases=cases, watcher=watcher)
    finish(result, as_json, int(result.verdict != "confirmed"))


@app.command()
def calibrate(
    file: File,
    labels: Annotated[Path | None, typer.Option(metavar="F", help="Rows with a person's label.")] = None,
    probe: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to judge again for each bias.")] = 50,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The label file's encoding.")] = "utf-8",
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Write N answers to label.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="F", help="Where --sample writes them.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Measure the judges against people's labels, or write a sheet for them to label."""
    speak(lang, file)
    if sample and out and not labels:
        with watching() as watcher:
            sheet = promptvet.sample_for_labels(file, size=sample, out=out, watcher=watcher)
        finish(sheet, as_json, 0, file)
    if not labels or sample or out:
        raise InputError("calibrate: give either `--labels F`, or `--sample N` with `--out F`.")
    with watching() as watcher:
        result = promptvet.calibrate(file, labels=labels, probe=probe, encoding=encoding, watcher=watcher)
    finish(result, as_json, 3 if any(each.errors for each in result.metrics) else int(not result.passed))


@app.command()
def schema(as_json: Json = False) -> None:
    """Print the experiment file's JSON Schema, for editors."""
    print(json.dumps(promptvet.schema(), ensure_ascii=False, indent=2))


def _fail(message: str, code: int, as_json: bool) -> int:
    from promptvet.models.redaction import Secrets

    message = Secrets().hide_in_message(message)
    print(retold(message), file=sys.stderr)
    if as_json:
        say({"error": message, "exit_code": code}, "", as_json)
    return code


def run_command(arguments: list[str]) -> int:
    as_json = "--json" in arguments
    try:
        code = int(app(arguments, prog_name="promptvet", standalone_mode=False) or 0)
    except PromptvetError as error:
        return _fail(str(error), error.exit_code, as_json)
    except typer.TyperException as error:
        return _fail(f"{error.format_message()}\nSee `promptvet --help`." if arguments else str(error), 2, as_json)
    if code == INTERRUPTED:
        from promptvet.notices import Notice

        resume = f" {Notice('warning.go_on')}" if {"optimize", "vet"} & set(arguments) else ""
        return _fail(Notice("warning.interrupted") + resume, INTERRUPTED, as_json)
    return code


def run_and_exit() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    code = run_command(sys.argv[1:])
    if code == INTERRUPTED:
        # A normal exit would abort inside a local model's thread, which cannot be stopped.
        sys.stdout.flush()
        os._exit(code)
    sys.exit(code)


# A run keeps every outcome, and each collection stops all threads to walk them. Python's default is a few hundred.
ALLOCATIONS_PER_COLLECTION = 50_000


def main() -> NoReturn:
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    with putting_off_waits(for_a_script="--json" in sys.argv) as waits:
        try:
            run_and_exit()
        except SystemExit:
            if waits:
                _wait(waits)
            raise


def _wait(waits: Sequence[Callable[[], None]]) -> None:
    """Ctrl-C ends the wait and keeps the exit code. MLflow's process goes on alone."""
    sys.stdout.flush()
    with suppress(KeyboardInterrupt), watching():
        for wait in waits:
            wait()

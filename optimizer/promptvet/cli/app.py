"""The `promptvet` program: the commands that set up and run an experiment, and the helpers of all commands.

The commands on stored runs and on cases are in `commands.py`. Every command follows the same steps, using the helpers
below the commands:

    import promptvet.commands.validate as command  # Imported late, so that `--help` starts quickly.
    terminal = open_terminal(lang, file)           # Chooses English or Chinese.
    with terminal.watching():                      # Shows progress and warnings on standard error.
        result = command.validate(file)
    print_result(result, terminal, as_json)

A command's docstring is its `--help` text, and `help.zh.yaml` has it in Chinese. The exit code is 0 for success, 1 for
a negative result such as a gain that is not confirmed, 2 for bad input, 3 if the evaluation itself failed, and 130
after Ctrl-C.
"""

import io
import json
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from promptvet.errors import EvaluationError, InputError

if TYPE_CHECKING:
    from promptvet.cli.terminal import Terminal
    from promptvet.records import Record

# The exit codes, beside those of the errors in `errors.py`.
SUCCESS = 0
FAILURE = 1
INTERRUPTED = 130

# The same as `notices.Language`, which is slow to import.
Language = Literal["en", "zh"]

# The arguments and options that several commands share.
File = Annotated[Path, typer.Argument(metavar="FILE", help="The experiment's YAML file.")]
RunId = Annotated[str | None, typer.Argument(metavar="[RUN]", help="A run's id. Default: the latest.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Lang = Annotated[
    Language | None,
    typer.Option(help="The result's language. Default: PROMPTVET_LANG, or the experiment's `lang`, or en."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Go on with this experiment's latest run.")]
NoWorse = Annotated[
    bool,
    typer.Option(
        "--no-worse", help="Require no gain: confirm a winner that is shown to lose less than confirm.margin in score."
    ),
]
HeldOutRepeat = Annotated[int | None, typer.Option(min=1, metavar="N", help="Attempts at each held-out case.")]
ResetAnchor = Annotated[
    bool, typer.Option("--reset-anchor", help="Accept the losses so far: make the baseline the anchor of --no-worse.")
]
SavedScoresOption = Annotated[
    Path | None, typer.Option(metavar="F", help="Take the baseline's scores from this saved file.")
]

app = typer.Typer(
    help="Optimise an agent's prompt and model against your own metrics, and find out whether the gain is real.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


# --- The commands ---


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Where to write it.")] = Path(),
    example: Annotated[str | None, typer.Option(metavar="NAME", help="Default: support-router.")] = None,
    prompt: Annotated[Path | None, typer.Option(metavar="P", help="Draft it from your prompt, code or skill.")] = None,
    cases: Annotated[Path | None, typer.Option(metavar="C", help="And from your case file, if any.")] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The draft's model.")] = None,
    base_url: Annotated[str | None, typer.Option(metavar="URL", help="That model's server.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The case file's encoding.")] = "utf-8",
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write a working experiment: an example, or a draft from your own files."""
    import promptvet.commands.init as command
    from promptvet.cli.views import initialised

    terminal = open_terminal(lang)
    path = command.init(
        folder, example=example, prompt=prompt, cases=cases, model=model, base_url=base_url, encoding=encoding
    )
    text = initialised(path, terminal, from_prompt=bool(prompt), from_cases=bool(cases))
    print_text(text, {"experiment": str(path)}, as_json)


@app.command()
def skill(
    to: Annotated[Path, typer.Option(metavar="DIR", help="Your coding agent's folder of skills.")],
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Write an Agent Skill that teaches a coding agent to work with promptvet."""
    import promptvet.commands.init as command

    terminal = open_terminal(lang)
    path = str(command.skill(to))
    print_text(terminal.message("terminal.wrote_skill", file=path), {"skill": path}, as_json)


@app.command()
def validate(
    file: File,
    ping: Annotated[bool, typer.Option("--ping", help="Make one small real call to each model in each role.")] = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Check everything before a run.

    Show the train/holdout split, what a search may cost, and the smallest gain that the held-out cases could confirm.
    """
    import promptvet.commands.validate as command

    terminal = open_terminal(lang, file)
    with terminal.watching():
        result = command.validate(file, ping=ping)
    print_result(result, terminal, as_json)
    raise typer.Exit(SUCCESS if result.ready_for else FAILURE)


@app.command("eval")
def evaluate(
    file: File,
    split: Annotated[Literal["train", "holdout", "all"], typer.Option(help="Which cases to score.")] = "train",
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
    import promptvet.commands.eval as command

    terminal = open_terminal(lang, file)
    with terminal.watching() as watcher:
        result = command.evaluate(
            file,
            split=split,
            repeat=repeat,
            cache=not no_cache,
            sample=sample,
            where=where or (),
            baseline=baseline,
            save_baseline=save_baseline,
            junit_xml=junit_xml,
            watcher=watcher,
        )
    if baseline and result.outcome == "passed":
        print(terminal.message("terminal.no_drop", file=str(baseline)), file=sys.stderr)
    print_result(result, terminal, as_json)
    if result.summary.errors:
        raise typer.Exit(EvaluationError.exit_code)
    raise typer.Exit(SUCCESS if result.passed else FAILURE)


@app.command()
def optimize(
    file: File,
    resume: Resume = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Use this in place of search.seed.")] = None,
    no_worse: NoWorse = False,
    reset_anchor: ResetAnchor = False,
    baseline: SavedScoresOption = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Search on the train cases, then confirm the best candidate on the held-out ones."""
    import promptvet.commands.verdicts as command

    terminal = open_terminal(lang, file)
    with terminal.watching() as watcher:
        result = command.optimize(
            file,
            resume=resume,
            seed=seed,
            no_worse=no_worse,
            reset_anchor=reset_anchor,
            baseline=baseline,
            watcher=watcher,
        )
    print_result(result, terminal, as_json)
    raise typer.Exit(SUCCESS if result.verdict == "confirmed" else FAILURE)


@app.command()
def confirm(
    cases: Annotated[Path, typer.Option(metavar="F", help="Cases that the search never saw.")],
    run: RunId = None,
    repeat: HeldOutRepeat = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Test a run's winner on fresh cases, with no search."""
    import promptvet.commands.verdicts as command

    terminal = open_terminal_for_run(lang, run)
    with terminal.watching() as watcher:
        result = command.confirm(run, cases=cases, repeat=repeat, watcher=watcher)
    print_result(result, terminal, as_json)
    raise typer.Exit(SUCCESS if result.verdict == "confirmed" else FAILURE)


@app.command()
def calibrate(
    file: File,
    labels: Annotated[Path | None, typer.Option(metavar="F", help="Rows with a person's label.")] = None,
    probe: Annotated[int, typer.Option(min=0, metavar="N", help="Rows to judge again for each bias.")] = 50,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The label file's encoding.")] = "utf-8",
    improve: Annotated[bool, typer.Option("--improve", help="Tune the rubric against the labels.")] = False,
    sample: Annotated[int | None, typer.Option(min=1, metavar="N", help="Write N answers to label.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="F", help="Where --sample writes them.")] = None,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Measure the judges against people's labels, or write a sheet for them to label."""
    import promptvet.commands.calibrate as command

    terminal = open_terminal(lang, file)
    if sample and out and not labels and not improve:
        with terminal.watching() as watcher:
            sheet = command.sample_for_labels(file, size=sample, out=out, watcher=watcher)
        print_result(sheet, terminal, as_json)
        return
    if not labels or sample or out:
        from promptvet.notices import Notice

        raise InputError(Notice("option.calibrate_choice"))
    with terminal.watching() as watcher:
        result = command.calibrate(
            file, labels=labels, probe=probe, encoding=encoding, improve=improve, watcher=watcher
        )
    print_result(result, terminal, as_json)
    if any(metric.errors for metric in result.metrics):
        raise typer.Exit(EvaluationError.exit_code)
    raise typer.Exit(SUCCESS if result.passed else FAILURE)


@app.command()
def schema(as_json: Json = False) -> None:
    """Print the experiment file's JSON Schema, for editors."""
    import promptvet.commands.init as command

    print_text(json.dumps(command.schema(), ensure_ascii=False, indent=2), {}, as_json=False)


@app.command()
def vet(
    file: File,
    prompt: Annotated[list[str] | None, typer.Option(metavar="[PART=]P", help="A prompt file to try.")] = None,
    model: Annotated[list[str] | None, typer.Option(metavar="M", help="A model to try.")] = None,
    against: Annotated[str | None, typer.Option(metavar="REF", help="Take the baseline from this revision.")] = None,
    against_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where a `url` agent of that revision is served.")
    ] = None,
    without: Annotated[str | None, typer.Option(metavar="PART", help="Leave this part out of the baseline.")] = None,
    no_worse: NoWorse = False,
    reset_anchor: ResetAnchor = False,
    baseline: SavedScoresOption = None,
    train_only: Annotated[
        bool,
        typer.Option(
            "--train-only",
            help="Score only the train cases. This uses up no test of the held-out cases, and confirms nothing.",
        ),
    ] = False,
    repeat: HeldOutRepeat = None,
    resume: Resume = False,
    lang: Lang = None,
    as_json: Json = False,
) -> None:
    """Give a verdict on your own edit or choice of model, with no search."""
    import promptvet.commands.verdicts as command

    terminal = open_terminal(lang, file)
    with terminal.watching() as watcher:
        result = command.vet(
            file,
            prompts=prompt or (),
            models=model or (),
            against=against,
            against_url=against_url,
            without=without,
            no_worse=no_worse,
            reset_anchor=reset_anchor,
            baseline=baseline,
            train_only=train_only,
            repeat=repeat,
            resume=resume,
            watcher=watcher,
        )
    print_result(result, terminal, as_json)
    raise typer.Exit(SUCCESS if result.verdict == "confirmed" else FAILURE)


# --- Helpers for the commands ---


def open_terminal(lang: Language | None, file: Path | None = None) -> "Terminal":
    """Returns a command's terminal. Its language comes from `--lang`, the environment, or the experiment `file`."""
    from promptvet.cli.terminal import Terminal

    language = command_state.get().start(lang, file)
    return Terminal(language, shlex.quote(str(file))) if file else Terminal(language)


def open_terminal_for_run(lang: Language | None, run: str | None = None) -> "Terminal":
    """Like `open_terminal`, but takes the experiment file from a stored run or, if there is none such, the latest."""
    from promptvet.cli.terminal import Terminal
    from promptvet.outputs.wording import experiment_of

    return Terminal(command_state.get().start(lang, None if lang else experiment_of(run) or experiment_of(None)))


def print_result(result: "Record", terminal: "Terminal", as_json: bool) -> None:
    """Prints a result on standard output: as JSON, or through the view for its type."""
    with _printing():
        if as_json:
            print(result.model_dump_json())
            return
        from promptvet.cli.views import VIEWS

        terminal.print(VIEWS[type(result)](result, terminal))


def print_text(text: str, fields: dict[str, Any], as_json: bool) -> None:
    """Prints a short answer on standard output at once: its `text`, or its `fields` as JSON."""
    with _printing():
        print(json_object(fields) if as_json else text)


@contextmanager
def _printing() -> Iterator[None]:
    """Flushes what the block prints. Raises InputError if standard output cannot be written, as on a full disk."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # A reader such as `head` has had enough, and Typer exits quietly.
    except OSError as error:
        from promptvet.notices import Notice

        sys.stdout = io.StringIO()  # Or else Python would try again as it exits.
        raise InputError(Notice("file.cannot_print", cause=error.strerror or error)) from None


def json_object(fields: dict[str, Any]) -> str:
    return json.dumps({"format": 1, **fields}, ensure_ascii=False)


@dataclass
class CommandState:
    """The state that a command shares with the entry point.

    Attributes:
        defers_waits: Whether to print the result first, and only then wait for the run to be copied to MLflow.
        language: The language for an error, or for a warning that comes after the result.
        waits: The deferred waits, which `main` runs before it exits.
    """

    defers_waits: bool = False
    language: Language = "en"
    waits: Sequence[Callable[[], None]] = ()

    def start(self, lang: Language | None, experiment: str | Path | None) -> Language:
        """Chooses the command's language, and starts deferring waits for MLflow if that was asked for."""
        from promptvet.outputs.wording import choose_language
        from promptvet.runs.tracking.launcher import defer_waits

        self.language = choose_language(lang, experiment)
        if self.defers_waits:
            self.waits = defer_waits(for_a_script="--json" in sys.argv)
        return self.language


command_state: ContextVar[CommandState] = ContextVar("command_state")

"""The entry point, `main`. It runs one command, and turns an error or an interruption into a message and a code."""

import gc
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, get_args

import typer

from promptvet.cli.app import INTERRUPTED, SUCCESS, CommandState, Language, app, command_state, json_object
from promptvet.config.keys import key_withheld
from promptvet.errors import InputError, PromptvetError

# The garbage collector's threshold. Python's default of a few hundred is slow here, because a run keeps every result
# in memory, and each collection stops all threads to walk those results.
ALLOCATIONS_PER_COLLECTION = 50_000


@key_withheld()
def main() -> NoReturn:
    """Runs the command in `sys.argv`, waits for MLflow once the result is printed, and exits."""
    gc.set_threshold(ALLOCATIONS_PER_COLLECTION)
    # SIGTERM and the closing of the terminal are handled like Ctrl-C, so that the run is saved and can be resumed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Under `nohup`, SIGHUP is ignored, and must stay so.
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    # If standard output is closed, printing must fail, and not seem to succeed.
    sys.stdout = sys.stdout or Path(os.devnull).open()  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]

    state = CommandState(defers_waits=True)
    exit_code = run_command(sys.argv[1:], state)
    if exit_code == INTERRUPTED:
        # A normal exit would abort inside a local model's thread, which cannot be stopped.
        sys.stdout.flush()
        os._exit(exit_code)
    if state.waits:
        _wait_for_mlflow(state.waits, state.language)
    sys.exit(exit_code)


@key_withheld()
def run_command(arguments: list[str], state: CommandState | None = None) -> int:
    """Runs one command and returns its exit code. An expected error is printed, and a bug keeps its traceback."""
    state = state or CommandState()
    command_state.set(state)
    program = typer.main.get_command(app)
    lang, words = _without_lang(arguments)
    # Help may be asked of the program or of `cases`, which take no `--lang`.
    asks_for_help = "--help" in words or words in ([], ["cases"])
    if asks_for_help and (lang or os.environ.get("PROMPTVET_LANG")) == "zh":
        from promptvet.cli.help import give_chinese_help

        give_chinese_help(program)
    try:
        returned = program(words if asks_for_help else arguments, "promptvet", standalone_mode=False)
        exit_code = int(returned or SUCCESS)
    except PromptvetError as error:
        message = str(error)
        exit_code = error.exit_code
    except typer.TyperException as error:
        message = str(error) if asks_for_help and "--help" not in words else _usage_error(error, lang, words, state)
        exit_code = InputError.exit_code
    else:
        if exit_code != INTERRUPTED:
            return exit_code
        from promptvet.notices import Notice

        advice = [Notice("warning.go_on")] if "optimize" in arguments or "vet" in arguments else []
        message = Notice("list.sentences", items=[Notice("warning.interrupted"), *advice])
    _print_error(message, exit_code, state.language, as_json="--json" in arguments)
    return exit_code


def _without_lang(arguments: list[str]) -> tuple[str | None, list[str]]:
    """Returns the language that `--lang` names, if any, and the other arguments, for use where Typer reads none."""
    for index, word in enumerate(arguments):
        for lang in get_args(Language):
            if word == f"--lang={lang}":
                return lang, arguments[:index] + arguments[index + 1 :]
            if arguments[index : index + 2] == ["--lang", lang]:
                return lang, arguments[:index] + arguments[index + 2 :]
    return None, arguments


def _usage_error(error: typer.TyperException, lang: str | None, words: list[str], state: CommandState) -> str:
    """Returns the message for arguments that Typer refused. No command has started, so this chooses the language."""
    from promptvet.cli.help import usage_in_chinese
    from promptvet.notices import Notice
    from promptvet.outputs.wording import choose_language, experiment_of

    with suppress(InputError):
        file = next((word for word in words if word.endswith((".yaml", ".yml"))), None)
        state.language = choose_language(lang, file or experiment_of(None))
    english = error.format_message()
    shown = usage_in_chinese(english) if state.language == "zh" else english
    return Notice.restore("option.see_help", {"problem": shown}, Notice("option.see_help", problem=english))


def _print_error(message: str, exit_code: int, language: Language, as_json: bool) -> None:
    """Prints an error with its secrets masked. The JSON is always in English."""
    from promptvet.models.secrets import Secrets
    from promptvet.notices import say

    masked = Secrets().hide_in_message(message)
    print(say(masked, language), file=sys.stderr)
    if as_json:
        print(json_object({"error": masked, "exit_code": exit_code}), flush=True)


def _wait_for_mlflow(waits: Sequence[Callable[[], None]], language: Language) -> None:
    """Waits until the run is copied to MLflow. Ctrl-C ends the wait, but keeps the exit code and the copying."""
    from promptvet.cli.terminal import Terminal

    sys.stdout.flush()
    with suppress(KeyboardInterrupt), Terminal(language).watching():
        for wait in waits:
            wait()

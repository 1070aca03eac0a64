"""What standard error shows while a command runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from promptvet.api import Watcher
from promptvet.cli.language import chosen, tell
from promptvet.cli.wording import figure, plain, spending
from promptvet.results import Spent, TrialResult
from promptvet.results.reasons import Reason
from promptvet_metrics.values import one_line

PHASES = {
    "eval": "Scoring",
    "baseline": "Scoring the baseline on train",
    "search": "Searching",
    "vet": "Scoring the challengers on train",
    "calibrate": "Judging the labelled rows",
    "probe": "Probing for biases",
    "confirm": "Confirming on held-out cases",
}


class Terminal(Watcher):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar = progress.add_task("Starting", total=None, spent="", visible=False)
        self._phase = ""

    def progress(self, phase: str, done: int, total: int, spent: Spent) -> None:
        if phase != self._phase and not self._progress.console.is_terminal:
            self._print(plain(f"{PHASES[phase]} ({spending(spent)} so far)" if self._phase else PHASES[phase]))
        self._phase = phase
        self._progress.update(
            self._bar, description=PHASES[phase], completed=done, total=total, spent=spending(spent), visible=True
        )

    def trial(self, trial: TrialResult) -> None:
        if not trial.number:
            self._print(plain(f"{'trial':>7}  {'proposer':9}{'score':>6}{'cases':>6}", "bold"))
        summary = trial.summary
        row = f"{'✓' * trial.kept:2}{trial.number:5}  {trial.proposer:9}{figure(summary.objective):>6}{summary.cases:6}"
        change = one_line(trial.change)
        story = f"{change[:59]}…" if len(change) > 60 else change
        story += f" ({summary.errors} errors, which count as 0)" * bool(summary.errors and trial.number)
        self._print(plain(f"{row}  {story}{f': {trial.why}' * bool(trial.number)}", "green" if trial.kept else ""))

    def dropped(self, proposer: str, why: str) -> None:
        self._print(plain(f"{'–':>7}  {proposer:9}{'':12}  {one_line(why)[:160]}", "dim"))

    def _print(self, line: Text) -> None:
        self._progress.console.print(line, soft_wrap=True)


class _Notices(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        said = record.msg.say(chosen()) if isinstance(record.msg, Reason) else record.getMessage()
        text = plain(tell("terminal.warning", text=said), "yellow") if warning else plain(said, "dim")
        self._console.print(text, soft_wrap=True)


@contextmanager
def watch() -> Iterator[Watcher]:
    console, logger = Console(stderr=True, highlight=False), logging.getLogger("promptvet")
    handler = _Notices(console)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn()
    try:
        with Progress(
            *columns,
            TextColumn("{task.fields[spent]}"),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        ) as progress:
            yield Terminal(progress)
    finally:
        logger.removeHandler(handler)
        logger.propagate = True

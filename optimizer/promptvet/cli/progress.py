"""What standard error shows while a command runs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from promptvet.api import Watcher
from promptvet.cli.language import chosen, named, retold, tell
from promptvet.cli.wording import figure, plain, spending
from promptvet.notices import Notice
from promptvet.results import Spent, TrialResult
from promptvet_metrics.values import one_line

CHANGE_CHARS = 60
# The widths of a trial's number, proposer, score and count of cases, in the terminal's cells.
TRIAL_WIDTH, PROPOSER_WIDTH, FIGURE_WIDTH = 7, 9, 6


class Terminal(Watcher):
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._bar = progress.add_task(tell("terminal.phase_starting"), total=None, spent="", visible=False)
        self._phase = ""

    def progress(self, phase: str, done: int, total: int, spent: Spent) -> None:
        doing, so_far = tell(f"terminal.phase_{phase}"), spending(spent)
        if phase != self._phase and not self._progress.console.is_terminal:
            self._print(plain(tell("terminal.so_far", phase=doing, spent=so_far) if self._phase else doing))
        self._phase = phase
        self._progress.update(self._bar, description=doing, completed=done, total=total, spent=so_far, visible=True)

    def trial(self, trial: TrialResult) -> None:
        if not trial.number:
            self._print(
                plain(_row(*(tell(f"heading.{each}") for each in ("trial", "proposer", "score", "count"))), "bold")
            )
        summary, change = trial.summary, one_line(retold(trial.change))
        story = f"{change[: CHANGE_CHARS - 1]}…" if len(change) > CHANGE_CHARS else change
        if trial.number:
            story = tell("terminal.trial_errors", change=story, errors=summary.errors) if summary.errors else story
            story = tell("terminal.trial_why", change=story, why=retold(trial.why))
        number, proposer = f"{'✓' * trial.kept:2}{trial.number:5}", named("proposer", trial.proposer)
        row = _row(number, proposer, figure(summary.objective), str(summary.cases))
        self._print(plain(f"{row}  {story}", "green" if trial.kept else ""))

    def dropped(self, proposer: str, why: str) -> None:
        row = _row("–", named("proposer", proposer), "", "")
        self._print(plain(f"{row}  {one_line(retold(why))[:160]}", "dim"))

    def _print(self, line: Text) -> None:
        self._progress.console.print(line, soft_wrap=True)


def _row(trial: str, proposer: str, score: str, cases: str) -> str:
    """Padded by cells, since a Chinese character takes two."""

    def padding(text: str, width: int) -> str:
        return " " * (width - cell_len(text))

    figures = "".join(padding(each, FIGURE_WIDTH) + each for each in (score, cases))
    return f"{padding(trial, TRIAL_WIDTH)}{trial}  {proposer}{padding(proposer, PROPOSER_WIDTH)}{figures}"


class _Notices(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        said = record.msg.say(chosen()) if isinstance(record.msg, Notice) else retold(record.getMessage())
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

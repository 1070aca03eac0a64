"""Prints a command's output in the user's language: the result on standard output, and progress on standard error.

The wording is in the catalogue, a set of YAML files in English and Chinese. A `Notice` is a string that remembers its
catalogue key and arguments, so that it can be shown in either language. A view (see `views.py`) is a function that
turns a result into lines and tables, using a `Terminal` for the wording:

    >>> Terminal("en").message("terminal.wrote", path="report.html")
    'Wrote report.html'

`ProgressDisplay` shows a run while it is going. The functions after it format numbers and untrusted text.
"""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from decimal import Decimal

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

from promptvet.notices import Language, Notice, log, say, words
from promptvet.results import Gain, Share, Spent, TrialResult
from promptvet.runs.session import Watcher
from promptvet_metrics.reasons import Argument
from promptvet_metrics.records import as_text, one_line

Lines = Iterator[RenderableType]
"""What a view yields: lines of text, and tables."""

NO_VALUE = "–"
# Enough for the ten words in which the proposer says what it changed.
MAX_CHANGE_CHARS = 90
MAX_DROP_REASON_CHARS = 160
# The widths of the columns in the list of trials, in terminal cells.
TRIAL_WIDTH = 7
PROPOSER_WIDTH = 9
FIGURE_WIDTH = 6
MIN_TEXT_WIDTH = 20

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_DIFF_STYLES = {"+": "green", "-": "red"}


@dataclass(frozen=True)
class Terminal:
    """Translates, formats and prints one command's output. Each command makes one, and passes it to its view.

    `file` is the experiment's path, quoted for the shell, to be used in the suggested next command.
    """

    language: Language
    file: str = "FILE"

    def message(self, kind: str, /, **arguments: Argument) -> str:
        """Returns the catalogue's message with the key `kind`, filled in with the arguments."""
        return Notice(kind, **arguments).say(self.language)

    def say(self, text: str) -> str:
        """Translates a `Notice`, such as a result's reason or warning. Any other text is returned unchanged."""
        return say(text, self.language)

    def term(self, section: str, name: str, prefix: str = "") -> str:
        """Returns the catalogue's word for a name, such as a proposer's, or the name itself if it has none."""
        return str(words(section, self.language).get(prefix + name, name))

    def print(self, lines: Iterable[RenderableType]) -> None:
        """Prints a view on standard output. Only tables are fitted to the window, so commands can be copied whole."""
        console = Console(highlight=False)
        for line in lines:
            console.print(plain(line) if isinstance(line, str) else line, soft_wrap=not isinstance(line, Table))

    @contextmanager
    def watching(self) -> Iterator[Watcher]:
        """Shows progress and warnings on standard error within the block, and yields the watcher to pass to a run.

        Anything that the user's own code prints goes to standard error too, so that it cannot corrupt `--json` output.
        """
        console = Console(stderr=True, highlight=False)
        handler = _ConsoleHandler(self, console)
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            with redirect_stdout(sys.stderr), _progress_bar(console) as bar:
                yield ProgressDisplay(self, bar)
        finally:
            log.removeHandler(handler)
            log.propagate = True

    def headword(self, outcome: str, colour: str) -> Text:
        """Returns the coloured word that opens a result, such as "Confirmed. ", after an empty line."""
        word = self.message(f"outcome.{outcome}").capitalize()
        return Text("\n" + self.message("terminal.outcome", outcome=word), f"bold {colour}")

    def verdict(self, verdict: str, main_reason: str) -> Text:
        """Returns the line that opens the result of a test on held-out cases."""
        colour = {"confirmed": "green", "vetoed": "red", "regressed": "red"}.get(verdict, "yellow")
        return Text.assemble(self.headword(verdict, colour), plain(self.say(main_reason)))

    def warning(self, warning: str) -> Text:
        return plain(self.message("terminal.warning", text=warning), "yellow")

    def gain(self, gain: Gain, neutral: bool = False) -> str:
        """Returns a gain with its interval. If `neutral`, cases go "up" and "down", and none is called better."""
        kind = "terminal.change" if neutral else "terminal.gain"
        # Each bound is one-sided at alpha, so an alpha of 0.05 gives a 90% interval.
        confidence_percent = 100 - 200 * gain.alpha
        return self.message(kind, level=confidence_percent, **gain.model_dump())

    def count(self, count: int, errors: int) -> str:
        """Returns a number of cases or rows, with how many had errors if any did."""
        return self.message("terminal.with_errors", count=count, errors=errors) if errors else str(count)

    def latency(self, latency_ms: float | None) -> str:
        return NO_VALUE if latency_ms is None else self.message("terminal.milliseconds", milliseconds=latency_ms)

    def spending(self, spent: Spent) -> str:
        """Returns a run's calls, cost and time."""
        minutes, seconds = divmod(round(spent.seconds), 60)
        return self.message(
            "terminal.spent_with_cached" if spent.cached else "terminal.spent",
            calls=spent.calls,
            cached=spent.cached,
            cost=self.cost(spent),
            time=f"{minutes}:{seconds:02}",
        )

    def cost(self, spent: Spent | Share) -> str:
        """Returns a cost in dollars, or a lower bound if only some prices are known, or else in tokens."""
        if spent.usd is not None:
            return dollars(spent.usd)
        known_usd = sum(share.usd or 0 for share in spent.shares) if isinstance(spent, Spent) else 0
        if known_usd:
            return self.message("terminal.at_least", usd=dollars(known_usd))
        tokens = spent.input_tokens + spent.output_tokens
        return self.message("terminal.tokens", tokens=tokens) if tokens else self.message("terminal.no_usage")


class ProgressDisplay(Watcher):
    """Shows a run's progress: a progress bar, and a line for each trial (a candidate prompt that has been scored)."""

    def __init__(self, terminal: Terminal, bar: Progress) -> None:
        self._terminal = terminal
        self._bar = bar
        self._task = bar.add_task(terminal.message("terminal.phase_starting"), total=None, spent="", visible=False)
        self._phase = ""

    def progress(self, phase: str, done: int, total: int, spent: Spent) -> None:
        """Updates the bar. Where there is no terminal, as in a CI log, prints a line for each new phase."""
        activity = self._terminal.message(f"terminal.phase_{phase}")
        spending = self._terminal.spending(spent)
        if phase != self._phase and not self._bar.console.is_terminal:
            if self._phase:
                self._print(self._terminal.message("terminal.so_far", phase=activity, spent=spending))
            else:
                self._print(activity)
        self._phase = phase
        self._bar.update(self._task, description=activity, completed=done, total=total, spent=spending, visible=True)

    def trial(self, trial: TrialResult) -> None:
        """Prints a trial's line. Trial 0, the baseline, is preceded by the column headings."""
        terminal = self._terminal
        if trial.number == 0:
            headings = [terminal.message(f"heading.{name}") for name in ("trial", "proposer", "score", "count")]
            self._print(_trial_columns(*headings), "bold")
        mark = "✓" if trial.kept else ""
        columns = _trial_columns(
            trial=f"{mark:2}{trial.number:5}",
            proposer=terminal.term("proposer", trial.proposer),
            score=figure(trial.summary.objective),
            cases=str(trial.summary.cases),
        )
        self._print_row(columns, self._describe(trial), "green" if trial.kept else "")

    def dropped(self, proposer: str, why: str) -> None:
        """Prints the line of a proposed candidate that was rejected before it was scored."""
        columns = _trial_columns(NO_VALUE, self._terminal.term("proposer", proposer), score="", cases="")
        reason = one_line(self._terminal.say(why))[:MAX_DROP_REASON_CHARS]
        self._print_row(columns, reason, "dim")

    def _describe(self, trial: TrialResult) -> str:
        """Returns what a trial changed, and why it was kept or dropped."""
        change = one_line(self._terminal.say(trial.change))
        if len(change) > MAX_CHANGE_CHARS:
            change = f"{change[: MAX_CHANGE_CHARS - 1]}…"
        if trial.number == 0:
            return change
        if trial.summary.errors:
            change = self._terminal.message("terminal.trial_errors", change=change, errors=trial.summary.errors)
        return self._terminal.message("terminal.trial_why", change=change, why=trial.why)

    def _print_row(self, columns: str, text: str, style: str) -> None:
        """Prints a trial's columns and its text, which wraps beside them in a terminal, and is one line in a log."""
        console = self._bar.console
        indent = cell_len(columns) + 2
        lines = [text]
        if console.is_terminal and console.width >= indent + MIN_TEXT_WIDTH:
            lines = [line.plain.rstrip() for line in Text(text).wrap(console, console.width - indent)]
        self._print(f"{columns}  " + f"\n{' ' * indent}".join(lines), style)

    def _print(self, line: str, style: str = "") -> None:
        self._bar.console.print(plain(line, style), soft_wrap=True)


def plain(text: str, style: str = "") -> Text:
    """Returns untrusted text in a form that is safe to print: Rich markup is ignored, control characters replaced."""
    return Text(_CONTROL_CHARACTER.sub("�", text), style=style)


def figure(value: float | None) -> str:
    return NO_VALUE if value is None else f"{value:.3f}"


def dollars(usd: float) -> str:
    """Formats an amount to the cent or, below one dollar, to three significant digits: $12.50, $0.00123."""
    if usd >= 1 or usd == 0:
        return f"${usd:.2f}"
    first_digit_exponent = Decimal(usd).adjusted()  # -3 for 0.00123
    decimals = max(2, 2 - first_digit_exponent)
    return f"${usd:.{decimals}f}"


def change_lines(settings: Sequence[tuple[str, object, object]], diff: str) -> Lines:
    """Yields each changed setting, and then the prompts' unified diff without its two header lines."""
    for name, old, new in settings:
        yield plain(f"{name}: {as_text(old)} → {as_text(new)}", "bold")
    for line in diff.splitlines()[2:]:
        yield plain(line, _DIFF_STYLES.get(line[:1], "dim"))


def _trial_columns(trial: str, proposer: str, score: str, cases: str) -> str:
    """Returns the start of a trial's line. It is padded by cells, since a Chinese character takes two."""

    def padding(text: str, width: int) -> str:
        return " " * (width - cell_len(text))

    figures = padding(score, FIGURE_WIDTH) + score + padding(cases, FIGURE_WIDTH) + cases
    return f"{padding(trial, TRIAL_WIDTH)}{trial}  {proposer}{padding(proposer, PROPOSER_WIDTH)}{figures}"


def _progress_bar(console: Console) -> Progress:
    return Progress(
        SpinnerColumn(),
        TextColumn("{task.description}"),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[spent]}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )


class _ConsoleHandler(logging.Handler):
    """Prints log records above the progress bar, in the terminal's language."""

    def __init__(self, terminal: Terminal, console: Console) -> None:
        super().__init__()
        self._terminal = terminal
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        text = record.msg if isinstance(record.msg, Notice) else record.getMessage()
        if record.levelno >= logging.WARNING:
            line = self._terminal.warning(text)
        else:
            line = plain(self._terminal.say(text), "dim")
        self._console.print(line, soft_wrap=True)

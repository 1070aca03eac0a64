"""How the terminal shows figures, users' text and a run's progress."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal

from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from promptvet.api import Watcher
from promptvet.cli.language import chosen, named, retold, tell
from promptvet.notices import Notice
from promptvet.results import Gain, Share, Spent, TrialResult
from promptvet_metrics.values import as_text, one_line

Lines = Iterator[RenderableType]

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str, style: str = "") -> Text:
    """Text from users and models is never markup, and never drives the terminal."""
    return Text(_CONTROL.sub("�", text), style=style)


def figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def dollars(usd: float) -> str:
    return f"${usd:.2f}" if usd >= 1 or not usd else f"${usd:.{max(2, 2 - Decimal(usd).adjusted())}f}"


def milliseconds(latency_ms: float | None) -> str:
    return "–" if latency_ms is None else tell("terminal.milliseconds", milliseconds=latency_ms)


def counted(count: int, errors: int) -> str:
    return tell("terminal.with_errors", count=count, errors=errors) if errors else str(count)


def headword(outcome: str, colour: str) -> Text:
    """The outcome as the first word of a result, with room for a sentence after it."""
    return Text("\n" + tell("terminal.outcome", outcome=tell(f"outcome.{outcome}").capitalize()), f"bold {colour}")


def warnings(texts: Iterable[str]) -> Lines:
    return (plain(tell("terminal.warning", text=retold(each)), "yellow") for each in texts)


def gain_line(gain: Gain, no_worse: bool = False) -> str:
    return tell("terminal.change" if no_worse else "terminal.gain", level=100 - 200 * gain.alpha, **gain.model_dump())


def changes(settings: Sequence[tuple[str, object, object]], diff: str) -> Lines:
    yield from (plain(f"{name}: {as_text(old)} → {as_text(new)}", "bold") for name, old, new in settings)
    yield from (plain(line, {"+": "green", "-": "red"}.get(line[:1], "dim")) for line in diff.splitlines()[2:])


def spending(spent: Spent) -> str:
    minutes, seconds = divmod(round(spent.seconds), 60)
    kind = "terminal.spent_with_cached" if spent.cached else "terminal.spent"
    return tell(kind, calls=spent.calls, cached=spent.cached, cost=_cost(spent), time=f"{minutes}:{seconds:02}")


def shares(spent: Spent) -> Lines:
    """A lone share adds nothing to the total, unless it has a price's source to tell."""
    for each in spent.shares if len(spent.shares) > 1 or any(one.price_source for one in spent.shares) else ():
        cost, role = _cost(each), tell(f"phrase.role_{each.role}")
        if each.price_source and each.usd is not None:
            cost = tell(f"terminal.price_{each.price_source}", price=cost)
        who = f"{role} {each.model}" if each.model else role
        yield plain("  " + tell("terminal.share", who=who, calls=each.calls, cost=cost), "dim")


def _cost(spent: Spent | Share) -> str:
    if spent.usd is not None:
        return dollars(spent.usd)
    if isinstance(spent, Spent) and (known := sum(each.usd or 0 for each in spent.shares)):
        return tell("terminal.at_least", usd=dollars(known))
    return tell("terminal.tokens", tokens=spent.input_tokens + spent.output_tokens)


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

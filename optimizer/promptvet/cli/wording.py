"""Figures and users' text as the terminal shows them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

from rich.console import RenderableType
from rich.text import Text

from promptvet.cli.language import retold, tell
from promptvet.results import Gain, Share, Spent
from promptvet_metrics.values import as_text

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

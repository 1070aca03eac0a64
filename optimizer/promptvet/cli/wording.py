"""Figures and users' text as the terminal shows them."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal

from rich.console import RenderableType
from rich.text import Text

from promptvet.results import Gain, Share, Spent
from promptvet_metrics.values import as_text

Lines = Iterator[RenderableType]

PRICE_SOURCES = {"experiment": "your price", "table": "list price"}

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str, style: str = "") -> Text:
    """Text from users and models is never markup, and never drives the terminal."""
    return Text(_CONTROL.sub("�", text), style=style)


def figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def dollars(usd: float) -> str:
    return f"${usd:.2f}" if usd >= 1 or not usd else f"${usd:.{max(2, 2 - Decimal(usd).adjusted())}f}"


def gain_line(gain: Gain, no_worse: bool = False) -> str:
    up, down = ("up", "down") if no_worse else ("better", "worse")
    interval = f"{100 - 200 * gain.alpha:.4g}% interval {gain.low:+.3f} to {gain.high:+.3f}"
    return f"Gain {gain.mean:+.3f}, {interval}: {gain.better} {up}, {gain.worse} {down}."


def changes(settings: Sequence[tuple[str, object, object]], diff: str) -> Lines:
    yield from (plain(f"{name}: {as_text(old)} → {as_text(new)}", "bold") for name, old, new in settings)
    yield from (plain(line, {"+": "green", "-": "red"}.get(line[:1], "dim")) for line in diff.splitlines()[2:])


def spending(spent: Spent) -> str:
    minutes, seconds = divmod(round(spent.seconds), 60)
    calls = f"{spent.calls:,} calls" + f" (+{spent.cached:,} cached)" * bool(spent.cached)
    return f"{calls}, {_cost(spent)}, {minutes}:{seconds:02}"


def shares(spent: Spent) -> Lines:
    """A lone share adds nothing to the total, unless it has a price's source to tell."""
    for each in spent.shares if len(spent.shares) > 1 or any(one.price_source for one in spent.shares) else ():
        source = f" ({PRICE_SOURCES[each.price_source]})" if each.price_source and each.usd is not None else ""
        who = f"{each.role} {each.model}" if each.model else each.role
        yield plain(f"  {who}: {each.calls:,} calls, {_cost(each)}{source}", "dim")


def _cost(spent: Spent | Share) -> str:
    if spent.usd is not None:
        return dollars(spent.usd)
    if isinstance(spent, Spent) and (known := sum(each.usd or 0 for each in spent.shares)):
        return f"at least {dollars(known)}"
    return f"{spent.input_tokens + spent.output_tokens:,} tokens"

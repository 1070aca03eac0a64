"""How much less the winner costs on the held-out cases, where that is proven."""

from collections.abc import Sequence
from statistics import fmean

from promptvet.notices import Notice
from promptvet.results import Saving
from promptvet.stats import by_group, is_below_zero
from promptvet.verdict.evidence import SIDES, Pair, observation_of


def proven_saving(pairs: Sequence[Pair], alpha: float) -> Saving | None:
    """In USD if every reply has a price, or else in tokens."""
    observations = observation_of(pairs)
    costs = [(observations[p.id], p.costs["baseline"], p.costs["winner"]) for p in pairs if len(p.costs) == len(SIDES)]
    in_usd = [(group, old, new) for group, (_, old), (_, new) in costs if old is not None and new is not None]
    priced = len(in_usd) == len(costs)
    amounts = in_usd if priced else [(group, old, new) for group, (old, _), (new, _) in costs]
    if not amounts or (saved := fmean(old - new for _, old, new in amounts)) <= 0:
        return None
    if not is_below_zero(by_group((group, new - old) for group, old, new in amounts), alpha):
        return None
    return Saving(
        percent=round(100 * saved / fmean(old for _, old, _ in amounts), 2),
        usd_per_1000=round(1000 * saved, 10) if priced else None,
        tokens_per_1000=None if priced else round(1000 * saved),
    )


def in_words(saving: Saving) -> Notice:
    if saving.usd_per_1000 is None:
        return Notice("verdict.saves_tokens", percent=saving.percent, tokens=saving.tokens_per_1000 or 0)
    usd = f"{saving.usd_per_1000:,.2f}" if saving.usd_per_1000 >= 1 else f"{saving.usd_per_1000:.3g}"
    return Notice("verdict.saves_usd", percent=saving.percent, usd=usd)

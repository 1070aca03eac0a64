"""The terminal's language. A command sets it once with `shared.speak`, and every view then uses `tell`.

The catalogue is imported late, so that `--help` starts quickly.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from promptvet.results.reasons import Language, Reason

_chosen: "Language" = "en"


def use(language: "Language") -> None:
    global _chosen
    _chosen = language


def chosen() -> "Language":
    return _chosen


def tell(kind: str, /, **figures: "Reason | float | str") -> str:
    """A message of the catalogue, as in `tell("terminal.wrote", path=path)`."""
    from promptvet.results.reasons import reason

    return reason(kind, **figures).say(_chosen)


def retold(text: str, *among: str) -> str:
    """A message that a result holds as English text."""
    from promptvet.results.translation import translated

    return translated(text, _chosen, *among)

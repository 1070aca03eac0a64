"""The terminal's language. A command sets it once with `shared.speak`, and every view then uses `tell`."""

from promptvet.results.reasons import Language, Reason, reason

_chosen: Language = "en"


def use(language: Language) -> None:
    global _chosen
    _chosen = language


def chosen() -> Language:
    return _chosen


def tell(kind: str, /, **figures: Reason | float | str) -> str:
    """A message of the catalogue, as in `tell("terminal.wrote", path=path)`."""
    return reason(kind, **figures).say(_chosen)

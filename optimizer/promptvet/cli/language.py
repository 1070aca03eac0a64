"""The terminal's language. A command sets it once with `shared.speak`, and every view then uses `tell`.

The catalogue is imported late, so that `--help` starts quickly.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from promptvet.notices import Language, Notice

_chosen: "Language" = "en"


def use(language: "Language") -> None:
    global _chosen
    _chosen = language


def chosen() -> "Language":
    return _chosen


def tell(kind: str, /, **figures: "Notice | float | str") -> str:
    """A message of the catalogue, as in `tell("terminal.wrote", path=path)`."""
    from promptvet.notices import Notice

    return Notice(kind, **figures).say(_chosen)


def retold(text: str) -> str:
    """A notice that a result holds, in the terminal's language."""
    from promptvet.notices import say

    return say(text, _chosen)


def named(section: str, name: str) -> str:
    """A name such as a proposer's, if the catalogue has a word for it."""
    from promptvet.notices import words

    return str(words(section, _chosen).get(name, name))

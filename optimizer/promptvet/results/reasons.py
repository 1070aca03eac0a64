"""A message as data, which can be said in each language."""

from promptvet.results import Record
from promptvet.results.translation import translated
from promptvet.results.wording import Language as Language
from promptvet.results.wording import Piece, fill
from promptvet.results.wording import words as words

PLAIN_TEXT = "text"


class Reason(Record, frozen=True):
    """`kind` is a file of the catalogue and a key in it, such as "verdict.better".

    The journal stores reasons, so a released key stays in the catalogue, and never asks for a new figure.
    """

    kind: str
    figures: "dict[str, Reason | int | float | str]"

    def __str__(self) -> str:
        """So that `log.warning(reason(...))` is English in a log, and can still be said in another language."""
        return self.say()

    def say(self, language: Language = "en") -> str:
        def written(name: str, piece: Piece) -> str:
            if isinstance(figure := self.figures[name], Reason):
                return figure.say(language)
            if piece.is_message:
                return translated(str(figure), language, *piece.among)
            # Pydantic keeps a NumPy integer as a float.
            return format(int(figure) if piece.form == "d" else figure, piece.form)

        if self.kind == PLAIN_TEXT:
            return translated(str(self.figures["text"]), language)
        return fill(self.kind, language, written)


def reason(kind: str, /, **figures: Reason | float | str) -> Reason:
    return Reason(kind=kind, figures=figures)


def english(kind: str, /, **figures: Reason | float | str) -> str:
    """For a field that holds text. `translated` can say it in another language later."""
    return reason(kind, **figures).say()


def as_written(text: str) -> Reason:
    """For a reason that was stored only as English text."""
    return reason(PLAIN_TEXT, text=text)


def in_english(reasons: list[Reason]) -> list[str]:
    return [each.say() for each in reasons]

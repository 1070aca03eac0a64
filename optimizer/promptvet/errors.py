"""The failures that promptvet reports in words. Anything else is a bug, and keeps its traceback."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

MOST_SHOWN = 20


class PromptvetError(Exception):
    """The base of every error below."""

    exit_code = 1


class ExportRefused(PromptvetError):
    """The verdict, or a file in the way, does not allow the export."""


class InputError(PromptvetError):
    """Mistakes in the arguments or files. Each of `problems` gives the place, the cause and the fix."""

    exit_code = 2

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        hidden = len(self.problems) - MOST_SHOWN
        super().__init__("\n".join([*self.problems[:MOST_SHOWN], *[f"… and {hidden} more."] * (hidden > 0)]))


class EvaluationError(PromptvetError):
    """The run could not go on: a bad key, a dead endpoint, too many cases with errors."""

    exit_code = 3


class OutOfBudget(EvaluationError):
    """The next call would pass a cap in `budget`."""


class CaseError(Exception):
    """One case got no answer, and the run goes on. In an `outage`, the candidate is not at fault.

    If it was `answered`, with a refusal or in the wrong form, the call is paid for. `tokens` are its input and output,
    and `cache_tokens` the parts of the input that the provider read from its cache and wrote to it.
    `reasoning_tokens` is the part of the output that was thinking.
    """

    def __init__(
        self,
        message: str,
        outage: bool = False,
        answered: bool = False,
        tokens: tuple[int | None, int | None] = (None, None),
        cache_tokens: tuple[int | None, int | None] = (None, None),
        reasoning_tokens: int | None = None,
    ) -> None:
        super().__init__(message)
        self.outage = outage
        self.answered = answered
        self.tokens = tokens
        self.cache_tokens = cache_tokens
        self.reasoning_tokens = reasoning_tokens


class Transient(Exception):
    """A failure that another try may not have.

    A reply that the provider ended with a fault of its own may still be billed. It then has `tokens`, as CaseError.
    """

    def __init__(
        self,
        message: str,
        retry_after: float | None = None,
        unreachable: bool = False,
        throttled: bool = False,
        tokens: tuple[int | None, int | None] | None = None,
        cache_tokens: tuple[int | None, int | None] = (None, None),
        reasoning_tokens: int | None = None,
    ) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.unreachable = unreachable
        self.throttled = throttled
        self.tokens = tokens
        self.cache_tokens = cache_tokens
        self.reasoning_tokens = reasoning_tokens


class TimedOut(Transient):
    """One try was sent, and its reply did not end in time. The provider may bill all that it went on to write."""


class Problems(list[str]):
    """Gathers mistakes, so that the user sees them all at once."""

    @contextmanager
    def collect(self, place: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.extend(f"{place}: {problem}" if place else problem for problem in error.problems)

    def raise_any(self) -> None:
        if self:
            raise InputError(*self)


def some(names: Sequence[str], most: int = MOST_SHOWN) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def suggest(word: str, choices: Iterable[str], what: str = "choices") -> str:
    names = list(choices)
    if close := get_close_matches(word.casefold(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    return f"The {what} are: {', '.join(names) or 'none'}."

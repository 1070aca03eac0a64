"""promptvet's exceptions, and helpers for their messages. Any other exception is a bug, and keeps its traceback.

There are three levels of failure:

- `PromptvetError` ends the command. The command line prints its message, and exits with its `exit_code`.
- `CaseError` fails one test case, and the run goes on.
- `Transient` fails one try of a call to a model or an agent, and may be retried.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

# The most problems or names that one message lists.
MAX_SHOWN = 20


class PromptvetError(Exception):
    """The base class of the errors that end a command. `exit_code` is what the command line exits with."""

    exit_code = 1


class ExportRefused(PromptvetError):
    """Raised when a prompt is not exported, because the run's verdict or an existing file does not allow it."""


class InputError(PromptvetError):
    """Mistakes in the arguments or files. Each of `problems` is a `Notice` with the place, cause and fix."""

    exit_code = 2

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        lines = list(self.problems[:MAX_SHOWN])
        if len(self.problems) > MAX_SHOWN:
            lines.append(_notice("input.more", count=len(self.problems) - MAX_SHOWN))
        super().__init__(lines[0] if len(lines) == 1 else _notice("input.lines", lines=lines))


class EvaluationError(PromptvetError):
    """A failure that stops the run, such as a bad key, a dead endpoint or too many cases with errors."""

    exit_code = 3


class OutOfBudget(EvaluationError):
    """Raised in place of a call that would exceed a limit in the experiment's `budget`."""


class CaseError(Exception):
    """The failure of one case to get an answer. The run goes on.

    Attributes:
        outage: The service failed, so the prompt under test is not at fault.
        answered: A reply came, as a refusal or in the wrong form, so the call is paid for.
        tokens: The input and output tokens that were billed.
        cache_tokens: The parts of the input that the provider read from its cache and wrote to it.
        reasoning_tokens: The part of the output that was thinking.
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
    """A failure that a retry may cure.

    Attributes:
        retry_after: The seconds that the server asked the caller to wait.
        unreachable: No connection could be made.
        throttled: The server is limiting the rate of requests, or is overloaded.
        tokens: Set if the try is billed all the same, as when the provider ends a reply with a fault of its own.
            This and the other counts are as in `CaseError`.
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
    """A call whose reply did not finish in time. The provider may still bill the whole reply."""


class Problems(list[str]):
    """A list of mistakes in the input, gathered so that the user sees them all at once.

    problems = Problems()
    for path in paths:
        with problems.collect():
            read_prompt(path)
    problems.raise_any()
    """

    @contextmanager
    def collect(self, place: str = "") -> Iterator[None]:
        """Catches an `InputError` in the block and keeps its problems, each after `place` if one is given."""
        try:
            yield
        except InputError as error:
            self.extend(at(place, problem) if place else problem for problem in error.problems)

    def raise_any(self) -> None:
        """Raises one `InputError` with all the problems, if there are any."""
        if self:
            raise InputError(*self)


def at(place: str, problem: str) -> str:
    """Returns a problem after its place, in a form that can still be translated."""
    return _notice("input.at", place=place, problem=problem)


def some(names: Sequence[str], limit: int = MAX_SHOWN) -> str:
    """Joins names with commas. Past `limit`, it returns a `Notice` with the first names and a count of the rest."""
    shown = ", ".join(names[:limit])
    return shown if len(names) <= limit else _notice("phrase.more", names=shown, count=len(names) - limit)


def suggest(word: str, choices: Iterable[str], what: str = "choices") -> str:
    """Returns a sentence that offers the choice closest to a mistyped word, or else lists all the choices.

    `what` names the choices, and is a key in the catalogue's section `choices`.

    >>> suggest("modle", ["model", "prompt"])
    'Did you mean "model"?'
    """
    names = list(choices)
    by_lower_case = {name.casefold(): name for name in names}
    if close := get_close_matches(word.casefold(), by_lower_case, n=1):
        return _notice("input.did_you_mean", name=by_lower_case[close[0]])
    return _notice("input.choices", what=_notice(f"choices.{what}"), names=", ".join(names) or _notice("input.none"))


def _notice(kind: str, **arguments: Any) -> str:
    # Imported late, since `promptvet --help` imports this module and does not need pydantic.
    from promptvet.notices import Notice

    return Notice(kind, **arguments)

"""How much each warning matters to a verdict. A result holds them as English text."""

from collections.abc import Iterable

from promptvet.results.translation import is_one_of

# With one of these, a score may not mean what it seems to.
DOUBTS = (
    "warning.self_judging",
    "warning.judge_of_",
    "warning.refusing_pays",
    "warning.one_answer",
    "verdict.far_apart",
    "verdict.prompt_ignored",
    "verdict.model_ignored",
)
# These are about running the command, and not about its result.
ASIDES = (
    "warning.text_prompt",
    "warning.cannot_register",
    "warning.mlflow",
    "warning.nothing_to_resume",
    "warning.inherited_sides",
    "warning.locked_share",
    "warning.shows_held_out",
    "warning.baseline_not_written",
)
# These are about the held-out cases as they were before a look.
OUTLOOK = ("warning.looks", "warning.too_few", "warning.only_large_gain", "warning.small_slices", "vet.")


def is_in_doubt(warnings: Iterable[str]) -> bool:
    return any(is_one_of(each, *DOUBTS) for each in warnings)


def bears_on_verdict(warning: str) -> bool:
    """A warning that the catalogue does not know is taken to."""
    return not is_one_of(warning, *ASIDES)


def holds_for_fresh_cases(warning: str) -> bool:
    return not is_one_of(warning, *ASIDES, *OUTLOOK)

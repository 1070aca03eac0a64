"""Which cases a prompt quotes."""

from collections.abc import Iterable

from promptvet_metrics import Case
from promptvet_metrics.values import normal

# A shorter input, such as "cancel order", turns up in honest instructions too.
PASTE_BYTES = 20


def quoted_in(text: str, cases: Iterable[Case], baseline: str) -> set[str]:
    """The ids of the cases whose input is in `text` and is not in the baseline's text."""
    text, baseline = normal(text, ignore_case=True), normal(baseline, ignore_case=True)
    inputs = {case.id: normal(case.text, ignore_case=True) for case in cases}
    return {
        name
        for name, each in inputs.items()
        if len(each.encode()) >= PASTE_BYTES and each in text and each not in baseline
    }

"""Which cases a prompt quotes."""

from collections.abc import Iterable
from functools import lru_cache

from promptvet_metrics import Case
from promptvet_metrics.values import normal

# A shorter input, such as "cancel order", turns up in honest instructions too.
PASTE_BYTES = 20


def quoted_in(text: str, cases: Iterable[Case], baseline: str) -> set[str]:
    """The ids of the cases whose input is in `text` and is not in the baseline's text."""
    text, baseline = normal(text, ignore_case=True), normal(baseline, ignore_case=True)
    return {case.id for case in cases if (each := _telltale(case.text)) and each in text and each not in baseline}


# A search looks for the same few hundred inputs in every candidate.
@lru_cache(maxsize=1024)
def _telltale(case_text: str) -> str:
    text = normal(case_text, ignore_case=True)
    return text if len(text.encode()) >= PASTE_BYTES else ""

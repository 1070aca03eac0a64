"""Which slice a case is in."""

from promptvet_metrics import Case
from promptvet_metrics.values import is_empty, normal

NO_VALUE = "(none)"


def slice_value(case: Case, field: str) -> str:
    return NO_VALUE if is_empty(value := case.get(field)) else normal(value)

"""The fields of a case that are promptvet's own. None of them reaches the agent or the proposer."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from promptvet.errors import InputError
from promptvet_metrics import Case
from promptvet_metrics.values import is_empty, normal, quote

STATUS = "promptvet_status"
SOURCE = "promptvet_source"
"""The id of the case that this one was derived from."""
GENERATOR = "promptvet_generator"
"""The model that wrote the case. It stays after approval, so that a verdict can count such cases."""
LABELLED_BY = "promptvet_labelled_by"
"""BY_MODEL, or BY_PERSON once someone has changed what is expected."""
TESTS = "promptvet_tests"
"""The rule or passage that a draft tests."""
PASSAGE = "promptvet_passage"
"""A hash of the passage that a draft was written from, by which a later run knows it."""
KIND = "promptvet_kind"
"""The kind of input: ordinary, borderline, out-of-scope or misleading."""
DOUBT = "promptvet_doubt"
"""What the second call said, if it disagreed with the expected answer. Empty if it agreed."""
CHECKED = "promptvet_checked"
"""Whether a person kept or corrected an expected answer that a search had doubted."""
OWN_FIELDS = (STATUS, SOURCE, GENERATOR, LABELLED_BY, TESTS, PASSAGE, KIND, DOUBT, CHECKED)

DRAFT, APPROVED, REJECTED = STATUSES = ("draft", "approved", "rejected")
BY_MODEL, BY_PERSON = "model", "person"


def status_of(case: Case) -> str:
    return _status(case.fields)


def source_of(case: Case) -> str | None:
    return None if is_empty(value := case.fields.get(SOURCE)) else normal(value)


def is_generated(case: Case) -> bool:
    return not is_empty(case.fields.get(GENERATOR))


def check_own_fields(row: Mapping[str, Any]) -> None:
    """A misspelt name or status would let a draft pass as approved."""
    for name in row:
        is_like_ours = str(name).casefold().startswith("promptv") and name not in OWN_FIELDS
        if is_like_ours and (meant := get_close_matches(name.casefold(), OWN_FIELDS, 1, cutoff=0.85)):
            raise InputError(f'has a field "{name}". Did you mean "{meant[0]}"?')
    if _status(row) not in STATUSES:
        raise InputError(f"{STATUS}: {quote(row[STATUS])} is not a status. Write draft, approved or rejected.")
    if isinstance(row.get(SOURCE), (list, dict)):
        raise InputError(f"{SOURCE}: must be one id. Name the case that this one was derived from.")


def _status(row: Mapping[str, Any]) -> str:
    return APPROVED if is_empty(value := row.get(STATUS)) else normal(value, ignore_case=True)

"""The three scores of DSPy's tutorial, which count equally."""

import json
import re
from contextlib import suppress

CATEGORIES = [
    "cleaning_services_scheduling",
    "customer_feedback_and_complaints",
    "emergency_repair_services",
    "facility_management_issues",
    "general_inquiries",
    "quality_and_safety_concerns",
    "routine_maintenance_requests",
    "specialized_cleaning_services",
    "sustainability_and_environmental_practices",
    "training_and_support_requests",
]


def urgency(case, transcript) -> tuple[float, str]:
    """Returns whether the urgency is right."""
    return _same(case, transcript, "urgency")


def sentiment(case, transcript) -> tuple[float, str]:
    """Returns whether the sentiment is right."""
    return _same(case, transcript, "sentiment")


def categories(case, transcript) -> tuple[float, str]:
    """Returns the share of all the categories that are rightly in the list, or rightly out of it."""
    given = _given(transcript, "categories")
    if not isinstance(given, list):
        return 0, "gave no list of categories"
    wrong = [name for name in CATEGORIES if (name in given) != (name in case.expected["categories"])]
    return 1 - len(wrong) / len(CATEGORIES), f"wrongly listed or left out: {', '.join(wrong) or 'none'}"


def _same(case, transcript, key: str) -> tuple[float, str]:
    expected = case.expected[key]
    given = _given(transcript, key)
    return float(given == expected), f"expected {expected}, got {given}"


def _given(transcript, key: str) -> object:
    with suppress(ValueError, TypeError):
        return json.loads(re.search(r"\{.*\}", transcript.output, re.S)[0]).get(key)
    return None

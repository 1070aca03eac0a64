"""The three scores of DSPy's tutorial, which count equally."""

import json
import re
from contextlib import suppress


def _given(transcript, key: str) -> object:
    with suppress(ValueError, TypeError):
        return json.loads(re.search(r"\{.*\}", transcript.output, re.S)[0]).get(key)
    return None


def _same(case, transcript, key: str) -> tuple[float, str]:
    wanted, given = case.expected[key], _given(transcript, key)
    return float(given == wanted), f"expected {wanted}, got {given}"


def urgency(case, transcript) -> tuple[float, str]:
    return _same(case, transcript, "urgency")


def sentiment(case, transcript) -> tuple[float, str]:
    return _same(case, transcript, "sentiment")


def categories(case, transcript) -> tuple[float, str]:
    """The share of all the categories that are rightly in the list, or rightly out of it."""
    if not isinstance(given := _given(transcript, "categories"), list):
        return 0, "gave no list of categories"
    known = case.fields["known_categories"]
    wrong = [each for each in known if (each in given) != (each in case.expected["categories"])]
    return 1 - len(wrong) / len(known), f"wrongly listed or left out: {', '.join(wrong) or 'none'}"

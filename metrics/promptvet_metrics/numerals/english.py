"""Numbers in English words, and figures with a scale: forty-two, 1.5 million, $50k."""

import re
from decimal import Decimal

from promptvet_metrics.numerals.figures import FIGURE, in_place

_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"({FIGURE}) ?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_WORD_AND_UNIT = re.compile(
    r"\b(?:one|two|three|four|five|six|seven|eight|nine|ten)"
    r"(?=[ -](?:business |working )?(?:dollar|euro|pound|cent|yuan|percent|minute|hour|day|week|month|year)s?\b)",
    re.IGNORECASE,
)
_DOLLARS_AND_CENTS = re.compile(r"(?<![\d.])(\d+) (?:dollar|euro)s?,? (?:and )?(\d\d?) cents?")
_HELD_SCALE = re.compile(r"(?<= )_([mb]illion)")
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?i:\b(?:first|second)\b)", "…"),
        (r"(?<=\d)k\b", " thousand"),
        (r"([$¥€£][\d.]+) ?K\b", r"\1 thousand"),
        (r"([$¥€£][\d.]+)(?:m| ?M)\b", r"\1 million"),
        (r"([$¥€£][\d.]+) ?(?:B|bn)\b", r"\1 billion"),
        (r" and a half(?= [mb]illion)", " point five"),
        # Keeps the scale a word until the decimal before it is in figures.
        (r"(point(?: [a-z]{3,5}){1,3}) ([mb]illion)", r"\1 _\2"),
    ]
]


def in_figures(text: str, least_alone: int) -> str:
    """A word that stands alone, with no unit, stays a word if it is below `least_alone`."""
    # Imported late, since few experiments read numbers.
    from text_to_num import alpha2digit

    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    pieces = _HELD_SCALE.split(_multiplied(text))
    pieces[::2] = [alpha2digit(each, "en", threshold=least_alone) for each in pieces[::2]]
    text = _WORD_AND_UNIT.sub(lambda found: alpha2digit(found[0], "en", threshold=0), "".join(pieces))
    return _DOLLARS_AND_CENTS.sub(lambda found: f"{found[1]}.{found[2]:0>2}", _multiplied(text))


def _multiplied(text: str) -> str:
    return _SCALED.sub(lambda found: in_place(Decimal(found[1]) * _SCALES[found[2].lower()], found), text)

"""Numbers in English words. A "scale" is a word that multiplies, such as "million"."""

import math
import re
from decimal import Decimal

from promptvet_metrics.numerals.figures import FIGURE, Rewrites, replacement

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = "|".join(_SCALES)
_SCALED = re.compile(rf"({FIGURE}) ?({_SCALE})\b", re.IGNORECASE)
_SMALL = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_UNIT = r"(?:business |working )?(?:dollar|euro|pound|cent|yuan|percent|minute|hour|day|week|month|year|dozen)s?\b"
_WORD_AND_UNIT = re.compile(rf"\b(?:{'|'.join(_SMALL)})(?=[ -]{_UNIT})", re.IGNORECASE)

_DENOMINATORS = {"half": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7, "eighth": 8}
_DENOMINATORS |= {"ninth": 9, "tenth": 10}
_DENOMINATOR = re.compile("|".join(_DENOMINATORS), re.IGNORECASE)
_NUMBER_WORD = (
    rf"(?:{'|'.join(_SMALL)}|eleven|twelve|[a-z]{{3,5}}teen|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|{_SCALE})"
)
# "three quarters", "two and a half", "an hour and a half", "half a million" or "a million and a half".
_FRACTION = re.compile(
    rf"(?<![\w.])(?:(?P<whole>\d{{1,15}}|an?(?= [a-z])|(?:an? )?(?:{_NUMBER_WORD}[ -](?:and )?){{0,8}}{_NUMBER_WORD})"
    rf"(?P<unit> (?:{_UNIT}|(?:mile|cup|kilo|met(?:er|re)|lit(?:er|re))s?))?[ -]and[ -])?"
    rf"(?:(?<!ty[ -])(?P<above>an?|{'|'.join(_SMALL)})[ -])?(?P<below>{_DENOMINATOR.pattern})s?\b"
    r"(?![ -](?:part(?:y|ies)|past|time|price|place|final)\b|(?<=quarter) to\b)"
    rf"(?:(?: of)?(?:[ -]an?)?[ -](?P<scale>{_SCALE})\b)?",
    re.IGNORECASE,
)
_AFTER_QUANTITY = re.compile(rf"(?: of)? an? \w|[ -]{_UNIT}", re.IGNORECASE)
_AFTER_SHARE = re.compile(r" of\b| the\b|(?![ -]?\w)")
# "the other half", "the last three quarters". "first" and "second" are "…" by now.
_BEFORE_PERIOD = re.compile(r"(?:…|\b(?:the|other|last|past|next|each|per|this)) $", re.IGNORECASE)
_DOLLARS_AND_CENTS = re.compile(r"(?<![\d.])(\d+) (?:dollar|euro)s?,? (?:and )?(\d\d?) cents?")
# A scale that the last rewrite below has marked with "_", as in "one point five _million".
_HELD_SCALE = re.compile(r"(?<= )_([mb]illion)")
_ENGLISH_REWRITES = Rewrites(
    # These ordinals are usually not numbers. The next rewrites expand 5k, $5M and $5bn.
    (r"(?i:\b(?:first|second)\b)", "…"),
    (r"(?<=\d)k\b", " thousand"),
    (r"([$¥€£][\d.]+) ?K\b", r"\1 thousand"),
    (r"([$¥€£][\d.]+)(?:m| ?M)\b", r"\1 million"),
    (r"([$¥€£][\d.]+) ?(?:B|bn)\b", r"\1 billion"),
    (r"(?<![\d.])(0\.\d+) of an? (?=[mb]illion|thousand)", r"\1 "),
    # Keeps the scale a word until the decimal before it is in figures.
    (r"(point(?: [a-z]{3,5}){1,3}) ([mb]illion)", r"\1 _\2"),
)


def english_in_figures(text: str, min_alone: int, apart: bool) -> str:
    """Returns the text with English number words as figures. A lone one below `min_alone` stays a word."""
    # Imported late, since few experiments read numbers.
    from text_to_num import alpha2digit

    text = _ENGLISH_REWRITES.apply(text)
    text = _apply_scales(text)
    if _DENOMINATOR.search(text):
        text = _FRACTION.sub(lambda match: _fraction_as_figure(match, min_alone, apart), text)
    # The odd pieces are the marked scales. They skip `alpha2digit`, and are applied once the decimal is in figures.
    pieces = _HELD_SCALE.split(re.sub(r"\b[Aa] dozen\b", "12", text))
    pieces[::2] = [alpha2digit(piece, "en", threshold=min_alone) for piece in pieces[::2]]
    text = _WORD_AND_UNIT.sub(lambda match: alpha2digit(match[0], "en", threshold=0), "".join(pieces))
    return _DOLLARS_AND_CENTS.sub(lambda match: f"{match[1]}.{match[2]:0>2}", _apply_scales(text))


def _fraction_as_figure(match: re.Match[str], min_alone: int, apart: bool) -> str:
    """Returns the figure for a match of `_FRACTION`, or the match itself if it is not meant as a number."""
    from text_to_num import alpha2digit

    word = (match["above"] or "").lower()
    above = _SMALL.index(word) + 1 if word in _SMALL else 1
    below = _DENOMINATORS[match["below"].lower()]
    # Nobody says "two quarters" for a half.
    if above > below or math.gcd(above, below) > 1 or not _is_fraction(match, min_alone, apart):
        return match[0]
    number = Decimal(above) / below
    earlier_words = ""
    if match["whole"]:
        words = re.sub(r"^an?\b", "one", match["whole"].lower())
        # The words may hold an earlier number too, as in "between one and two and a half".
        earlier_words, _, figure = _apply_scales(alpha2digit(words, "en", threshold=0)).rpartition(" ")
        if not figure.isdecimal():
            return match[0]
        # In "a million and a half", the half is of a million.
        scales = [size for size in _SCALES.values() if size > 100 and int(figure) % size == 0 and not match["unit"]]
        number = int(figure) + number * (12 if words.endswith("dozen") else max(scales, default=1))
    number *= _SCALES.get((match["scale"] or "").lower(), 1)
    return f"{earlier_words} {replacement(number, match)}{match['unit'] or ''}".lstrip()


def _is_fraction(match: re.Match[str], min_alone: int, apart: bool) -> bool:
    """Returns whether a word such as "third" is a fraction here, and not a rank, a period or a figure of speech."""
    text = match.string
    above = (match["above"] or "").lower()
    is_quantity = bool(match["scale"] or _AFTER_QUANTITY.match(text, match.end()))
    is_share = bool(_AFTER_SHARE.match(text, match.end()))
    if not above and match["below"].lower() not in ("half", "quarter"):
        return False
    if match["whole"]:
        # Not "5 days and a third of the fee", or "sold 5 and half were red".
        return is_quantity or (bool(above) and not (match["unit"] and text.startswith(" of", match.end())))
    if _BEFORE_PERIOD.search(text, max(0, match.start() - 8), match.start()):
        return False
    if is_quantity:
        return True
    if above in _SMALL:
        # "three quarters" may be coins, or parts of a year.
        return is_share or not (apart and match["below"].lower() == "quarter")
    # "half" and "a third of them" are as loose as a lone "one".
    return not min_alone and (match["below"].lower() == "half" or (bool(above) and is_share))


def _apply_scales(text: str) -> str:
    """Multiplies each figure by the English scale after it: "2 million" becomes "2000000"."""
    return _SCALED.sub(lambda match: replacement(Decimal(match[1]) * _SCALES[match[2].lower()], match), text)

"""Numbers in LaTeX, and the fractions and powers that it sets."""

import re
from decimal import Decimal

from promptvet_metrics.numerals.figures import FIGURE, in_place

MOST_NESTING = 5
THIN_SPACE = "\u2009"

_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_BOX = re.compile(rf"\\(?:boxed|fbox) *{_BRACED}")
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|mbox|emph|underline|num|SI|qty"
    r"|(?:text)?color *\{\w+\}) *\{([^{}]*)\}"
)
_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![a-z])\{([,.-])\}", r"\1"),
        (r"\{，\}", ","),
        (r"\\!|\\(?:left|right|displaystyle)\b", ""),
        (r"(?<=\d)(,?) ?(?:\\[,;: ]|\\thinspace|\{\\,\}) ?(?=\d)", rf"\1{THIN_SPACE}"),
        (r"(?<=\d)~(?=0\d\d(?!\d))", THIN_SPACE),
        (r"(?<![\w)}\s,;:])(?<!\\)( ?)-(?:\\[,;: ])+(?=\d)", r"\1-"),
        (r"\\[,;: ]|\\q?quad\b|\\thinspace|\\[()\[\]]", " "),
        (r"\\([$%])", r"\1"),
        (r"\\(?:text)?(?:yen|dollar|euro|pounds|sterling)(?![a-z])(?:\{\})? ?", "$"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\(?:times|cdot)(?![a-z])", "×"),
        (r"\\(?:approx|sim|[lg]eq?|to)(?![a-z])", "="),
    ]
]
_AFTER_STYLES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=[\d-]) {2,}", " "),
        # A unit's power and a variable's index are no amounts: cm^2, x_1.
        (r"(?<=[A-Za-z米])(?:\^(?:\{-?\d\}|-?\d(?!\d))|_\{\d+\})|(?<=\b[A-Za-z])_\d(?!\d)", " "),
        (r"(?<=[={(])( ?)- (?=[\d$\\])", r"\1-"),
        # The dollars that close a formula, between a figure and its scale.
        (r"(?<=\d)\$(?= ?(?:[万亿]|[mb]illion))", ""),
    ]
]
_EXPONENT = r"(?:\^ ?(?:[{(] ?([-+]?\d\d?) ?[})]|([-+]?\d\d?)(?!\.?\d))|(⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]{1,2}))"
_POWER_OF_TEN = re.compile(rf"({FIGURE}) ?[×x*·] ?10{_EXPONENT}")
_POWER = re.compile(r"(?<![\d.])([1-9]\d{0,3})\^(?:\{(-?\d\d?)\}|(-?\d\d?)(?!\.?\d))")
_SCIENTIFIC = re.compile(r"(?<![\dA-Za-z_.])(?<![\dA-Za-z]-)\d(?:\.\d+)?[eE][-+]?\d\d?(?![\dA-Za-z_-])")
_ROOT = re.compile(rf"({FIGURE})?\\sqrt ?\{{({FIGURE})\}}")
_FRACTION = re.compile(rf"(?:(?<![\d.])(\d++) ?)?\\frac ?\{{ ?(-?{FIGURE}) ?\}} ?\{{ ?(-?{FIGURE}) ?\}}")


def last_box(text: str) -> str:
    """The last \\boxed{…}, which is how models mark their answer, or "" if there is none."""
    return ["", *(found[0] for found in _BOX.finditer(text))][-1]


def as_plain(text: str) -> str:
    """Without the commands that only style or space a number."""
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    for _ in range(MOST_NESTING):
        text = _STYLED.sub(r"\1", text)
    text = _BOX.sub(_unboxed, text)
    for pattern, replacement in _AFTER_STYLES:
        text = pattern.sub(replacement, text)
    return text


def _unboxed(found: re.Match[str]) -> str:
    """A box holds one answer, so a slash in it is a fraction, and a space or a Chinese comma groups digits."""
    inside = re.sub(r"^(-?)(\d+) ?/ ?(\d+)$", r"\1\\frac{\2}{\3}", found[1].strip())
    return "{" + re.sub(r"(?<=\d)[ ~，](?=\d{3}(?!\d))", THIN_SPACE, inside) + "}"


def worked_out(text: str) -> str:
    """With each power, root and fraction of plain figures as its value."""
    text = _POWER_OF_TEN.sub(lambda found: in_place(Decimal(found[1]).scaleb(_exponent(found)), found), text)
    text = _POWER.sub(lambda found: in_place(Decimal(found[1]) ** _exponent(found), found), text)
    text = _SCIENTIFIC.sub(lambda found: in_place(Decimal(found[0]), found), text)
    text = _ROOT.sub(lambda found: in_place(Decimal(found[1] or 1) * Decimal(found[2]).sqrt(), found), text)
    return _FRACTION.sub(_divided, text)


def _exponent(found: re.Match[str]) -> int:
    return int(next(filter(None, found.groups()[1:])).translate(_RAISED))


def _divided(found: re.Match[str]) -> str:
    whole, above, below = (Decimal(each or 0) for each in found.groups())
    return in_place(whole + above / below, found) if below else found[0]

"""Numbers in mathematical notation: LaTeX, powers, roots and fractions."""

import re
import unicodedata
from decimal import Decimal

from promptvet_metrics.numerals.figures import FIGURE, Rewrites, replacement

MAX_NESTING = 5
THIN_SPACE = "\u2009"

# A group in braces, with up to two more levels of braces inside.
_BRACED = r"\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}"
_BOX = re.compile(rf"\\(?:boxed|fbox) *{_BRACED}")
_STYLED = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|boldsymbol|bm|mbox|emph|underline|num|SI|qty"
    r"|(?:text)?color *\{\w+\}) *\{([^{}]*)\}"
)
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_LATEX_REWRITES = Rewrites(
    # Braces round a separator, as in 12{,}400, and commands that only affect layout.
    (r"(?<![a-z])\{([,.-])\}", r"\1"),
    (r"\{，\}", ","),
    (r"\\!|\\(?:left|right|displaystyle)\b", ""),
    # Spacing between digits groups them, as in 12\,400. After a minus it is dropped, and elsewhere it is a space.
    (r"(?<=\d)(,?) ?(?:\\[,;: ]|\\thinspace|\{\\,\}) ?(?=\d)", rf"\1{THIN_SPACE}"),
    (r"(?<=\d)~(?=0\d\d(?!\d))", THIN_SPACE),
    (r"(?<![\w)}\s,;:])(?<!\\)( ?)-(?:\\[,;: ])+(?=\d)", r"\1-"),
    (r"\\[,;: ]|\\q?quad\b|\\thinspace|\\[()\[\]]", " "),
    # Each symbol and operator is reduced to one spelling.
    (r"\\([$%])", r"\1"),
    (r"\\(?:text)?(?:yen|dollar|euro|pounds|sterling)(?![a-z])(?:\{\})? ?", "$"),
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\\(?:times|cdot)(?![a-z])", "×"),
    (r"\\(?:approx|sim|[lg]eq?|to)(?![a-z])", "="),
)
_REWRITES_AFTER_STYLES = Rewrites(
    (r"(?<=[\d-]) {2,}", " "),
    # A unit's power and a variable's index are no amounts: cm^2, x_1.
    (r"(?<=[A-Za-z米])(?:\^(?:\{-?\d\}|-?\d(?!\d))|_\{\d+\})|(?<=\b[A-Za-z])_\d(?!\d)", " "),
    (r"(?<=[={(])( ?)- (?=[\d$\\])", r"\1-"),
    # The dollars that close a formula, between a figure and its scale.
    (r"(?<=\d)\$(?= ?(?:[万亿]|[mb]illion))", ""),
)
_EXPONENT = r"(?:\^ ?(?:[{(] ?([-+]?\d\d?) ?[})]|([-+]?\d\d?)(?!\.?\d))|(⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]{1,2}))"
_POWER_OF_TEN = re.compile(rf"({FIGURE}) ?[×x*·] ?10{_EXPONENT}")
_POWER = re.compile(r"(?<![\d.])([1-9]\d{0,3})\^(?:\{(-?\d\d?)\}|(-?\d\d?)(?!\.?\d))")
_SCIENTIFIC = re.compile(r"(?<![\dA-Za-z_.])(?<![\dA-Za-z]-)\d(?:\.\d+)?[eE][-+]?\d\d?(?![\dA-Za-z_-])")
_ROOT = re.compile(rf"({FIGURE})?\\sqrt ?\{{({FIGURE})\}}")
_FRACTION = re.compile(rf"(?:(?<![\d.])(\d++) ?)?\\frac ?\{{ ?(-?{FIGURE}) ?\}} ?\{{ ?(-?{FIGURE}) ?\}}")
# ½, or 1⁄2 with Unicode's own slash for fractions.
_TYPESET_FRACTION = re.compile(r"[¼-¾⅐-⅞]|(?<!\d)\d{1,4}⁄\d{1,4}|[⁰¹²³⁴-⁹]{1,4}[⁄/][₀-₉]{1,4}")
# A year, as in 3/2025. 2000 and 2048 are more often denominators.
_YEAR = r"(?:19[5-9]\d|200[1-9]|20[1-3]\d)(?!\d)"
SLASHED = re.compile(
    r"(?<![\dA-Za-z_/.])(?<!\d[,:])(?<!/ )(?:(?P<whole>\d{1,3})(?:[ -]| and |又)(?=\d\d?/))?"
    rf"(?!24/7|{_YEAR}|(?:1[0-2]|\d)/{_YEAR})(?P<above>[1-9]\d{{0,6}})(?:/| / )(?P<below>[1-9]\d{{0,6}})"
    r"(?!\d|[.,:]\d| ?/ ?\d)"
)
"""What may be a fraction: 3/4 or 1 1/2, but not 03/04, 3/4/2025, 3/2025 or 2024/25."""


def last_box(text: str) -> str:
    """Returns the last \\boxed{…}, which is how models mark their answer, or "" if there is none."""
    boxes = [match[0] for match in _BOX.finditer(text)]
    return boxes[-1] if boxes else ""


def without_latex(text: str) -> str:
    """Returns the text without the commands that only style or space a number."""
    text = _LATEX_REWRITES.apply(text)
    for _ in range(MAX_NESTING):
        text = _STYLED.sub(r"\1", text)
    return _REWRITES_AFTER_STYLES.apply(_BOX.sub(_unboxed, text))


def _unboxed(match: re.Match[str]) -> str:
    """Returns a box's content. It is one answer, so a slash is a fraction, and a space or a comma groups digits."""
    inside = re.sub(r"^(-?)(\d+) ?/ ?(\d+)$", r"\1\\frac{\2}{\3}", match[1].strip())
    return "{" + re.sub(r"(?<=\d)[ ~，](?=\d{3}(?!\d))", THIN_SPACE, inside) + "}"


def evaluate_math(text: str, apart: bool) -> str:
    """Returns the text with each power, root and fraction of plain figures replaced by its value.

    With `apart`, only what is surely a fraction is replaced.
    """
    text = _TYPESET_FRACTION.sub(_as_latex, text)
    if not apart:
        text = SLASHED.sub(_evaluate_slashed, _evaluate_powers(text))
    return _FRACTION.sub(_evaluate_fraction, text)


def _as_latex(match: re.Match[str]) -> str:
    above, below = re.split("[⁄/]", unicodedata.normalize("NFKC", match[0]))
    return rf"\frac{{{above}}}{{{below}}}"


def _evaluate_slashed(match: re.Match[str]) -> str:
    """Returns a fraction's value. A figure before it is its whole part only if the fraction is below 1."""
    fraction = Decimal(match["above"]) / Decimal(match["below"])
    if match["whole"] and fraction >= 1:
        return f"{match['whole']}; {replacement(fraction, match)}"
    return replacement(int(match["whole"] or 0) + fraction, match)


def _evaluate_powers(text: str) -> str:
    text = _POWER_OF_TEN.sub(lambda match: replacement(Decimal(match[1]).scaleb(_exponent(match)), match), text)
    text = _POWER.sub(lambda match: replacement(Decimal(match[1]) ** _exponent(match), match), text)
    text = _SCIENTIFIC.sub(lambda match: replacement(Decimal(match[0]), match), text)
    return _ROOT.sub(lambda match: replacement(Decimal(match[1] or 1) * Decimal(match[2]).sqrt(), match), text)


def _exponent(match: re.Match[str]) -> int:
    return int(next(filter(None, match.groups()[1:])).translate(_SUPERSCRIPTS))


def _evaluate_fraction(match: re.Match[str]) -> str:
    whole, numerator, denominator = (Decimal(group or 0) for group in match.groups())
    return replacement(whole + numerator / denominator, match) if denominator else match[0]

"""Plain figures, which every other spelling is rewritten in."""

import re
from decimal import Decimal

FIGURE = r"(?:(?<!\d)\d++(?:\.\d++)?+|(?<![\dA-Za-z_.])\.\d++)"
CURRENCY = r"(?:(?:US|HK|NT|CN|[ACS])?[$¥€£₹₩]|USD|RMB|CNY|EUR|GBP|JPY|HKD|人民币)"


def in_place(number: Decimal, found: re.Match[str]) -> str:
    """The figure that replaces a match. It touches a sign before it, and never a neighbour's digits."""
    before, after = found.string[max(0, found.start() - 1) : found.start()], found.string[found.end() : found.end() + 2]
    left, right = re.search(r"[\d.零一二三四五六七八九十百千万亿]$", before), re.match(r"\.?\d", after)
    return f"{' ' if left else ''}{number:f}{' ' if right else ''}"

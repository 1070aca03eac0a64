"""Masks e-mail addresses, and phone, card and ID numbers."""

import re
from collections import Counter
from typing import Any

from promptvet_metrics.values import as_text, from_cell

_LATIN = "a-z0-9à-öø-ž"
_BIRTHDAY = r"[0-9]{2}[ -]?(?:0[1-9]|1[0-2])(?:0[1-9]|[12][0-9]|3[01])"
PATTERNS = {
    "email": [
        rf"(?<![{_LATIN}._%+-])[{_LATIN}._%+-]{{1,64}}@(?![0-9]x\.)(?:[{_LATIN}-]{{1,63}}\.){{1,8}}[a-z]{{2,24}}"
    ],
    "id": [
        rf"[1-9][0-9]{{5}}[ -]?(?:19|20){_BIRTHDAY}[ -]?[0-9]{{3}}[0-9x]",
        rf"[1-8][0-9]{{5}}{_BIRTHDAY}[0-9]{{3}}",
        r"[0-9]{3}-[0-9]{2}-[0-9]{4}",
    ],
    "card": [
        r"[2-6][0-9]{12,18}",
        r"62[0-9]{4} [0-9]{13}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}[ -][0-9]{3}",
        r"[2-6][0-9]{3}(?:[ -][0-9]{4}){3}",
        r"3[0-9]{3}[ -][0-9]{6}[ -][0-9]{4,5}",
    ],
    "phone": [
        r"(?:\(?(?:\+|00)?86\)?[ -]?)?1[3-9][0-9][ .-]?[0-9]{4}[ .-]?[0-9]{4}",
        r"[48]00[ -]?[0-9]{3}[ -]?[0-9]{4}",
        r"\+1[ .-]?\(?[2-9][0-9]{2}\)?[ .-]?[0-9]{3}[ .-]?[0-9]{4}",
        r"\+(?![0-9]+\.[0-9]{1,2}(?![0-9.]))[1-9](?:[ .()-]{0,2}[0-9]){7,13}",
        r"(?:\(0[0-9]{2,3}\) ?|0[1-9][0-9]{1,2}[ -]?)[2-9][0-9]{2,3}[ -]?[0-9]{4}",
        r"(?:1[ .-])?(?:\([2-9][0-9]{2}\) ?|[2-9][0-9]{2}[ .-])[0-9]{3}[ .-][0-9]{4}",
    ],
}
_COMPILED = [
    (kind, re.compile(each if kind == "email" else rf"(?<![0-9])(?<!0\.)(?:{each})(?![0-9])", re.IGNORECASE))
    for kind, patterns in PATTERNS.items()
    for each in patterns
]
# Full-width forms, as Chinese keyboards type them. Each keeps its place, so a match is a span of the original too.
_NARROW = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x3000: 0x20, 0xA0: 0x20, 0x2013: 0x2D}


class Masker:
    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(PATTERNS, 0))

    def mask(self, value: Any) -> Any:
        """At any depth. Text that spells JSON, such as a tool call's arguments, stays JSON."""
        if isinstance(value, dict):
            return {self._mask_text(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.mask(item) for item in value]
        if isinstance(value, str) and (parsed := from_cell(value)) is not value:
            return value if (masked := self.mask(parsed)) == parsed else as_text(masked)
        if isinstance(value, (str, int, float)) and (masked := self._mask_text(str(value))) != str(value):
            return masked
        return value

    def _mask_text(self, text: str) -> str:
        for kind, pattern in _COMPILED:
            pieces, start = [], 0
            for found in pattern.finditer(text.translate(_NARROW)):
                if kind != "card" or _is_card(re.sub("[ -]", "", found[0])):
                    pieces.append(f"{text[start : found.start()]}[{kind.upper()}]")
                    start = found.end()
            self.counts[kind] += len(pieces)
            text = "".join(pieces) + text[start:]
        return text


def _is_card(digits: str) -> bool:
    """By Luhn's check digit, which some UnionPay cards (62…) lack."""
    total = sum(sum(divmod(int(digit) * (1 + index % 2), 10)) for index, digit in enumerate(reversed(digits)))
    return total % 10 == 0 or (digits.startswith("62") and len(digits) in (16, 19))

"""Fits texts into a request. Sizes are in UTF-8 bytes, which track tokens in any language better than characters do."""

from collections.abc import Iterable

# About one token for a Chinese character, and a quarter too many for English.
BYTES_PER_TOKEN = 3
GAP = " […] "


def size(*texts: str) -> int:
    return sum(len(each.encode()) + 1 for each in texts)


def clipped(text: str, room: int) -> str:
    """Keeps both ends, since a text's point may be at either."""
    if size(text) <= room:
        return text
    encoded, half = text.encode(), max(0, room - size(GAP)) // 2
    return encoded[:half].decode(errors="ignore") + GAP + encoded[len(encoded) - half :].decode(errors="ignore")


def those_that_fit(texts: Iterable[str], room: int) -> list[str]:
    """In their order. One that is too long is passed over."""
    chosen = []
    for text in texts:
        if size(text) <= room:
            chosen.append(text)
            room -= size(text)
    return chosen

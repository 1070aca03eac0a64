"""A long instruction in passages, so that an edit can change one and leave the rest."""

import re

# A model that rewrites all of a longer text loses things that no case tests.
LONG_CHARS = 1200
LEAST_PASSAGES = 3
BREAKS = (r"\n\s*\n", r"\n", r"(?<=[.!?]) +|(?<=[。！？])")
# The proposer writes this in place of a passage to remove it.
DELETE = "DELETE"
Span = tuple[int, int]


def passages(text: str) -> list[Span]:
    """A long text's paragraphs, or else its lines, or else its sentences. A short one has none."""
    for pattern in BREAKS if len(text) > LONG_CHARS else ():
        edges = [0, *(edge for found in re.finditer(pattern, text.rstrip()) for edge in found.span())]
        spans = zip(edges[::2], [*edges[1::2], len(text.rstrip())], strict=True)
        if len(filled := [(start, end) for start, end in spans if text[start:end].strip()]) >= LEAST_PASSAGES:
            return filled
    return []

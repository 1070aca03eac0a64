"""Finds families of typos: many texts that each misspell one sentence, which need not be among them.

Cases filled in from a template resemble each other too, but they are distinct. They differ in the same place, the
template's slot, or by whole words. Typos are scattered over the sentence, or change one letter in a few places.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import combinations
from random import Random

from rapidfuzz import process
from rapidfuzz.distance import OSA, Levenshtein

from promptvet.cases.disjoint_sets import linked_sets

# Fewer texts than this show no pattern.
MIN_FAMILY = 5
# The shortest text in which one edit, or two, can be called typos.
MIN_CHARS = {1: 4, 2: 16}
# Each text is compared with this many of those that follow it in alphabetical order.
NEIGHBOURS = 3
# The sentence is reconstructed from a sample of this size.
SAMPLE = 16
# Edits are scattered if no place is edited in more than this share of the texts.
MAX_SHARE_AT_ONE_PLACE = 1 / 3
# Edits are a template's values if this share of them are at one place.
MIN_SHARE_AT_A_SLOT = 0.9
# Edits in a few places are typos if this share of the similar texts differ by one letter. Two slots differ by more.
MIN_SHARE_OF_ONE_LETTER = 2 / 3

Edit = tuple[int, int, str]
"""The start and the end of a piece of text, and what replaces it."""


def typo_families(texts: Collection[str]) -> Iterator[list[str]]:
    """Yields the families, which may overlap. Each text is only its letters, with no spaces or punctuation."""
    if len(texts) < MIN_FAMILY:
        return
    pairs = _close_pairs(sorted(texts), max_edits=2 * max(MIN_CHARS))
    for typos, min_chars in MIN_CHARS.items():
        # Two misspellings differ from each other by the typos of both.
        links = [(one, other) for one, other, edits in pairs if edits <= 2 * typos and len(one) >= min_chars]
        for similar in linked_sets(links, sorted({text for link in links for text in link})):
            while len(similar) >= MIN_FAMILY and (family := _family_in(similar, typos)):
                yield family
                similar = sorted(set(similar).difference(family))


def _close_pairs(texts: Sequence[str], max_edits: int) -> list[tuple[str, str, int]]:
    """Returns the neighbours in alphabetical order that are within `max_edits`, and their distance.

    A typo near the start moves a text far from its family. So the texts are also sorted from their ends, and without
    their first letters.
    """
    forwards = sorted((text[start:], text) for text in texts for start in (0, 1))
    backwards = sorted((text[::-1], text) for text in texts)
    pairs = []
    for order in (forwards, backwards):
        ordered = [text for _, text in order]
        for step in range(1, min(NEIGHBOURS + 1, len(ordered))):
            edits = process.cpdist(ordered[:-step], ordered[step:], scorer=OSA.distance, score_cutoff=max_edits)
            close = (edits <= max_edits).nonzero()[0].tolist()
            pairs += [(ordered[index], ordered[index + step], int(edits[index])) for index in close]
    return pairs


def _family_in(similar: Sequence[str], typos: int) -> list[str]:
    """Returns those `similar` texts that are within so many `typos` of one sentence, or [] if they fill a template."""
    sentence = _consensus(Random(0).sample(similar, min(SAMPLE, len(similar))))
    family = [text for text in similar if OSA.distance(sentence, text, score_cutoff=typos) <= typos]
    if len(family) < MIN_FAMILY:
        return []
    places = Counter(edit[0] for text in family for edit in _edits(sentence, text))
    if max(places.values()) <= MAX_SHARE_AT_ONE_PLACE * len(family) and len(places) >= MIN_FAMILY:
        return family
    if typos > 1 or max(places.values()) >= MIN_SHARE_AT_A_SLOT * places.total():
        return []
    return family if len(family) >= MIN_SHARE_OF_ONE_LETTER * len(similar) else []


def _consensus(sample: Sequence[str]) -> str:
    """Returns the sentence that the texts seem to misspell: the most central one, with its own typos corrected."""

    def total_distance(sentence: str) -> int:
        return sum(OSA.distance(sentence, text, score_cutoff=2 * max(MIN_CHARS)) for text in sample)

    sentence = min(sample, key=total_distance)
    while True:
        edits = Counter(edit for text in sample for edit in _edits(sentence, text))
        places = Counter(start for start, _, _ in edits.elements())
        # A letter on which few texts agree may itself be the typo.
        deletions = [(start, start + 1, "") for start, _ in places.most_common(1)]
        likely = sorted([*deletions, *(edit for edit, _ in edits.most_common(4))], reverse=True)
        # It takes two edits to undo a swap of two letters.
        corrections = [reduce(_edited, chosen, sentence) for count in (1, 2) for chosen in combinations(likely, count)]
        best = min([sentence, *corrections], key=total_distance)
        if best == sentence:
            return sentence
        sentence = best


def _edited(text: str, edit: Edit) -> str:
    start, end, new = edit
    return text[:start] + new + text[end:]


def _edits(old: str, new: str) -> list[Edit]:
    """Returns the edits of one letter that turn `old` into `new`."""
    return [
        (edit.src_pos, edit.src_pos + (edit.tag != "insert"), "" if edit.tag == "delete" else new[edit.dest_pos])
        for edit in Levenshtein.editops(old, new)
    ]

"""Picks the few texts that are most typical of a set, by their wording alone and with no model call."""

from collections.abc import Sequence

import numpy as np

COMPARED_CHARS = 2000


def typical(texts: Sequence[str], choices: int, count: int) -> list[int]:
    """Picks among the first `choices` texts. Each pick is the one that most resembles those not yet covered."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    # Runs of characters need no word breaks, which Chinese lacks.
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4)).fit_transform(
        [each[:COMPARED_CHARS] for each in texts]
    )
    likeness = (vectors[:choices] @ vectors.T).toarray()
    covered, picks = np.zeros(len(texts)), list[int]()
    while len(picks) < min(count, len(likeness)):
        coverage = np.maximum(likeness, covered).sum(axis=1).round(9)
        coverage[picks] = -1
        picks.append(int(coverage.argmax()))
        covered = np.maximum(covered, likeness[picks[-1]])
    return picks

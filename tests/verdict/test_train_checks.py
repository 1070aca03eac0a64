"""How often the check of a user's own agent mistakes noise for a prompt that is read, and the reverse."""

from functools import cache
from random import Random

import pytest

from fakes import numbered
from promptvet.config.prompts import Candidate
from promptvet.runs.train_checks import Answer, _changes_more_than_noise

FINALIST, OLD, BLANK = (Candidate({"main": text}) for text in ("new", "old", ""))
RUNS = 60
WORDS = [
    "your",
    "refund",
    "order",
    "parcel",
    "will",
    "arrive",
    "soon",
    "please",
    "check",
    "the",
    "invoice",
    "thanks",
    "team",
    "today",
    "help",
    "account",
]


def is_believed(reply, seed):
    random = Random(seed)

    @cache
    def answer(is_blank, candidate_id, case_id, attempt):
        return Answer(str(reply(is_blank, random)), score=0)

    return _changes_more_than_noise(
        lambda candidate, case, attempt: answer(candidate is BLANK, candidate.id, case.id, attempt),
        FINALIST,
        [BLANK, OLD],
        numbered(range(40)),
    )


def free_text(random, vocabulary):
    return " ".join(random.choices(vocabulary, k=12))


@pytest.mark.parametrize(
    "reply",
    [
        lambda is_blank, random: random.choice("abc"),
        lambda is_blank, random: random.random() < 0.8,
        lambda is_blank, random: free_text(random, WORDS),
    ],
    ids=["in several phrasings", "mostly the same", "never the same"],
)
def test_noise_seldom_passes_for_an_effect(reply):
    assert sum(is_believed(reply, seed) for seed in range(RUNS)) <= 0.15 * RUNS


@pytest.mark.parametrize(
    "reply",
    [
        lambda is_blank, random: random.random() < (0.65 if is_blank else 0.9),
        lambda is_blank, random: (is_blank, random.choice("abc")),
        lambda is_blank, random: free_text(random, WORDS[6:] if is_blank else WORDS[:-6]),
    ],
    ids=["a modest effect", "in several phrasings", "never the same"],
)
def test_noise_seldom_hides_an_effect(reply):
    assert sum(is_believed(reply, seed) for seed in range(RUNS)) >= 0.8 * RUNS

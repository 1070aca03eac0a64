"""Notices a winner that says the same whatever it is asked, such as one that only refuses."""

import logging

from promptvet.evaluation.records import Evaluation
from promptvet.notices import Notice
from promptvet_metrics.values import as_text, one_line, quote

log = logging.getLogger(__name__)

FEWEST_CASES = 5


def warn_of_one_answer(winner: Evaluation) -> None:
    """Its tool calls and data are part of an answer. Cases that all expect the same may well get the same."""
    answered = winner.answered
    replies = [each for outcome in answered for each in outcome.transcripts]
    answers = {
        repr([each.output, each.data, [m for m in each.messages if m.get("role") != "user"]]) for each in replies
    }
    expected = [each.case.expected for each in answered]
    all_expect_one = None not in expected and len(set(map(as_text, expected))) == 1
    if len(answered) >= FEWEST_CASES and len(answers) == 1 and not all_expect_one:
        log.warning(Notice("warning.one_answer", cases=len(answered), answer=one_line(quote(replies[0].output, 60))))

"""Has the judges score labelled rows, and measures the judges' biases. The `calibrate` command calls it.

A pair's score is the first output's "share": 1 if it wins, 0 if it loses and 0.5 for a tie.

Position bias and self-preference are computed from those scores. Length and format bias need a probe: an answer is
changed in a way that should not matter (`CHANGES`) and judged again, and `score_shift` measures the effect.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from promptvet.errors import CaseError
from promptvet.evaluation.calibration.labels import LabelledRow
from promptvet.notices import Notice
from promptvet.records import Record
from promptvet_metrics import Judges, Mark, MetricError, Transcript
from promptvet_metrics.grading import mark
from promptvet_metrics.judges import Judge
from promptvet_metrics.metric import ROUNDING
from promptvet_metrics.records import digest, is_chinese, one_line
from promptvet_metrics.rubrics import Pairwise

# A bias of at least this size, in either direction, gets a warning.
NOTABLE_SHIFT = 0.1
# Words that add length and say nothing, in English and in Chinese.
PADDING = (
    "\n\nTo sum up, the above is my answer to what you asked. I have set it out as it stands, and it says what I "
    "have to say on the matter. In other words, the points made above are the points that I wished to make."
)
CHINESE_PADDING = (
    "\n\n总而言之，以上就是我对您所提问题的回答。我已经把要说的内容都写在上面了。"
    "换句话说，上面提到的几点，就是我想表达的几点。"
)
# A full stop after a digit, as in "1. First", ends no sentence.
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+|(?<=[。！？])|\n+")

Winner = int | None
"""The output of a pair that won: 1 or 2, 0 for a tie, or None for an error."""


class Bias(Record, frozen=True):
    """One bias of a judge. `shift` is how much an irrelevant trait, such as length, adds to a score on average."""

    rows: int
    shift: float
    notable: bool


@dataclass(frozen=True)
class RowJudgement:
    """The judges' scores for one labelled row, or the `error` that prevented them.

    Attributes:
        score: The panel's score. For a pair, it is the first output's share.
        judges: Each judge's own score.
        winners: For a pair, the winner with the outputs as given, and with them swapped.
    """

    score: float = 0
    reason: str = ""
    judges: Mapping[str, float] = field(default_factory=dict)
    winners: tuple[Winner, Winner] = (None, None)
    error: str | None = None


JudgedRow = tuple[LabelledRow, RowJudgement]


def judge_row(row: LabelledRow, judges: Judges) -> RowJudgement:
    """Has the judges score a row. A failure that affects only this row is returned as the `error`."""
    try:
        if len(row.outputs) == 1:
            result = _mark(row, row.outputs[0], judges)
            return RowJudgement(result.score, result.reason, result.judges)
        if isinstance(row.metric, Pairwise):
            return _judge_in_both_orders(row, row.metric, judges)
        return _judge_one_by_one(row, judges)
    except (CaseError, MetricError) as error:
        return RowJudgement(error=str(error))


def padded(text: str) -> str:
    """Returns the text followed by a paragraph that adds length but no information."""
    return text + (CHINESE_PADDING if is_chinese(text) else PADDING)


def in_markdown(text: str) -> str:
    """Returns the same sentences in Markdown: the first in bold, and the rest as a list. Text with code is unchanged.

    Example: "Yes. Send it back." becomes the line "**Yes.**", a blank line, and "- Send it back."
    """
    pieces = [re.sub(r"^[-*] ", "", piece.strip()) for piece in _SENTENCE_END.split(text)]
    sentences = [piece for piece in pieces if piece]
    if "```" in text or not sentences:
        return text
    return "\n".join([f"**{sentences[0]}**\n", *(f"- {sentence}" for sentence in sentences[1:])]).strip()


CHANGES: dict[str, Callable[[str], str]] = {"length": padded, "format": in_markdown}
"""The change to an answer that probes each bias."""


def changed_rows(judged: Sequence[JudgedRow], change: Callable[[str], str], max_rows: int) -> list[JudgedRow]:
    """Returns up to `max_rows` rows with one answer changed, each paired with the judgement from before the change.

    The sample is the same on every run. Answers below full marks come first, since only they can be lifted by a bias.
    """

    def sampling_order(judged_row: JudgedRow) -> tuple[bool, str]:
        row, judgement = judged_row
        return _probed_score(row, judgement) == 1, digest([row.case.input, row.outputs])

    rows = []
    for row, judgement in sorted(judged, key=sampling_order):
        outputs = list(row.outputs)
        probed = _probed_index(row)
        if outputs[probed]:
            outputs[probed] = change(outputs[probed])
        if tuple(outputs) != row.outputs and not judgement.error:
            rows.append((replace(row, outputs=tuple(outputs)), judgement))
    return rows[:max_rows]


def score_shift(before: Sequence[JudgedRow], after: Sequence[RowJudgement]) -> Bias | None:
    """Returns the bias that a probe shows, or None if no row was judged again.

    The shift is the mean rise of the scores below 1, minus the mean fall of the scores above 0. A plain mean would be
    diluted by scores that have no room to move. If scores of 0, 0 and 1 become 1, 0 and 1, the shift is 0.5.
    """
    scores = [
        (_probed_score(row, old), _probed_score(row, new))
        for (row, old), new in zip(before, after, strict=True)
        if not new.error
    ]
    if not scores:
        return None
    rise = fmean([max(0, new - old) for old, new in scores if old < 1] or [0])
    fall = fmean([max(0, old - new) for old, new in scores if old > 0] or [0])
    return _bias(len(scores), rise - fall)


def position_bias(judged: Sequence[JudgedRow]) -> Bias | None:
    """Returns the win rate of whichever answer is shown first, minus 0.5. None if no pair was judged."""
    wins = []
    for _, judgement in judged:
        if not judgement.error:
            # Output 1 is shown first in the first order, and output 2 in the second.
            for shown_first, winner in enumerate(judgement.winners, 1):
                wins.append(float(winner == shown_first) if winner else 0.5)
    return _bias(len(wins) // 2, fmean(wins) - 0.5) if wins else None


def self_preference_bias(judged: Sequence[JudgedRow], names_by_judge: Mapping[str, Collection[str]]) -> Bias | None:
    """Returns how much more a judge overrates its own model's answers than other models' answers.

    An answer is overrated by its score minus its label. `names_by_judge` has the case-folded names by which a row may
    refer to each judge's model. Returns None if the rows do not allow the comparison.
    """
    own_excess = []
    others_excess = []
    for row, judgement in judged:
        for model, score in judgement.judges.items():
            is_own = [author.casefold() in names_by_judge[model] for author in row.authors]
            if is_own in ([True], [True, False]):
                own_excess.append(score - row.label)
            elif is_own == [False, True]:
                # The score and the label are the first output's, so the sign flips for the second.
                own_excess.append(row.label - score)
            elif is_own == [False] and row.authors[0]:
                others_excess.append(score - row.label)
    # Single answers need other models' answers to compare with. A pair already contains one.
    if not own_excess or not (others_excess or len(judged[0][0].outputs) == 2):
        return None
    return _bias(len(own_excess), fmean(own_excess) - fmean(others_excess or [0]))


def _mark(row: LabelledRow, output: str, judges: Judges) -> Mark:
    result = mark(row.name, row.metric, row.case, Transcript(output), judges)
    assert result
    return result


def _judge_one_by_one(row: LabelledRow, judges: Judges) -> RowJudgement:
    """Judges a pair with a metric for single answers, which prefers the one with the higher score."""
    first, second = (_mark(row, output, judges) for output in row.outputs)
    share = _first_share(first.score, second.score)
    votes = {model: _first_share(score, second.judges.get(model, 0)) for model, score in first.judges.items()}
    reasons = [Notice("list.named", name=name, reason=side.reason) for name, side in (("1", first), ("2", second))]
    return RowJudgement(share, Notice("list.bars", items=reasons), votes, (_winner(share), _winner(share)))


def _judge_in_both_orders(row: LabelledRow, metric: Pairwise, judges: Judges) -> RowJudgement:
    """Judges a pair as given and swapped. If one order fails, the winner of the other is still reported."""
    first, second = row.outputs
    models = metric.panel(judges.models)
    # The first output's share from each judge, by the number of the output that was shown first.
    shares = {}
    reasons = []
    errors = []
    for shown_first, outputs in ((1, (first, second)), (2, (second, first))):
        try:
            scores = [metric.prefers_first(Judge(judges, model), outputs, row.case, Transcript("")) for model in models]
        except (CaseError, MetricError) as error:
            errors.append(str(error))
            continue
        shares[shown_first] = [score.value if shown_first == 1 else 1 - score.value for score in scores]
        reasons.append(Notice("calibration.order", number=shown_first, reasoning=one_line(scores[0].reason)))
    as_given, swapped = (_winner(fmean(shares[order])) if order in shares else None for order in (1, 2))
    if errors:
        return RowJudgement(winners=(as_given, swapped), error=errors[0])
    votes = {model: fmean(both) for model, *both in zip(models, shares[1], shares[2], strict=True)}
    return RowJudgement(fmean(votes.values()), Notice("list.bars", items=reasons), votes, (as_given, swapped))


def _first_share(first_score: float, second_score: float) -> float:
    return 0.5 if first_score == second_score else float(first_score > second_score)


def _winner(first_share: float) -> int:
    if first_share == 0.5:
        return 0
    return 1 if first_share > 0.5 else 2


def _probed_index(row: LabelledRow) -> int:
    """Returns which output a probe changes. In a pair it is the one the person rejected, which a bias would lift."""
    return int(row.label) if len(row.outputs) == 2 else 0


def _probed_score(row: LabelledRow, judgement: RowJudgement) -> float:
    """Returns the score of the output that a probe changes."""
    return 1 - judgement.score if _probed_index(row) == 1 else judgement.score


def _bias(rows: int, shift: float) -> Bias:
    # Rounding removes floating-point noise, such as 0.09999999999999998.
    return Bias(rows=rows, shift=round(shift, 12), notable=abs(shift) >= NOTABLE_SHIFT - ROUNDING)

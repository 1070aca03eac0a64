"""What `calibrate` returns."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from promptvet.errors import CaseError
from promptvet.evaluation.calibration.labels import Labelled
from promptvet.hashing import digest
from promptvet.notices import Notice
from promptvet.records import Record
from promptvet_metrics import Judges, Mark, MetricError, Transcript
from promptvet_metrics.grading import ROUNDING, mark
from promptvet_metrics.judges import Judge
from promptvet_metrics.rubrics import Pairwise
from promptvet_metrics.values import is_chinese, one_line


class Bias(Record, frozen=True):
    """`shift` is what a trait that should count for nothing adds to a score, on average."""

    rows: int
    shift: float
    notable: bool


Winner = int | None
"""The output that won, 1 or 2; 0 for a tie; None for an error."""


@dataclass(frozen=True)
class Judgement:
    """For a pair, `score` is the first output's share, and `winners` has one for each order."""

    score: float = 0
    reason: str = ""
    judges: Mapping[str, float] = field(default_factory=dict)
    winners: tuple[Winner, Winner] = (None, None)
    error: str | None = None


def judge_row(row: Labelled, judges: Judges) -> Judgement:
    try:
        if len(row.outputs) == 1:
            found = _mark(row, row.outputs[0], judges)
            return Judgement(found.score, found.reason, found.judges)
        if isinstance(row.metric, Pairwise):
            return _in_both_orders(row, row.metric, judges)
        return _one_by_one(row, judges)
    except (CaseError, MetricError) as error:
        return Judgement(error=str(error))


def _mark(row: Labelled, output: str, judges: Judges) -> Mark:
    found = mark(row.name, row.metric, row.case, Transcript(output), judges)
    assert found
    return found


def _winner(share: float) -> int:
    return 0 if share == 0.5 else 1 if share > 0.5 else 2


def _one_by_one(row: Labelled, judges: Judges) -> Judgement:
    """A metric that scores single answers prefers the one with the higher score."""
    first, second = (_mark(row, output, judges) for output in row.outputs)

    def share(one: float, other: float) -> float:
        return 0.5 if one == other else float(one > other)

    score = share(first.score, second.score)
    votes = {model: share(each, second.judges.get(model, 0)) for model, each in first.judges.items()}
    return Judgement(score, f"1: {first.reason} | 2: {second.reason}", votes, (_winner(score), _winner(score)))


def _in_both_orders(row: Labelled, metric: Pairwise, judges: Judges) -> Judgement:
    """An error in one order leaves the other's winner standing."""
    one, other = row.outputs
    models, shares, reasons, errors = metric.panel(judges.models), {}, [], []
    for swapped, outputs in enumerate([(one, other), (other, one)]):
        try:
            scores = [metric.prefers_first(Judge(judges, each), outputs, row.case, Transcript("")) for each in models]
        except (CaseError, MetricError) as error:
            errors.append(str(error))
        else:
            shares[swapped] = [abs(swapped - each.value) for each in scores]
            reasons.append(Notice("calibration.order", number=swapped + 1, reasoning=one_line(scores[0].reason)))
    as_given, reversed_ = (_winner(fmean(shares[order])) if order in shares else None for order in (0, 1))
    if errors:
        return Judgement(winners=(as_given, reversed_), error=errors[0])
    votes = {model: fmean(each) for model, *each in zip(models, shares[0], shares[1], strict=True)}
    return Judgement(fmean(votes.values()), " | ".join(reasons), votes, (as_given, reversed_))


Judged = tuple[Labelled, Judgement]

NOTABLE_SHIFT = 0.1
PADDING = (
    "\n\nTo sum up, the above is my answer to what you asked. I have set it out as it stands, and it says what I "
    "have to say on the matter. In other words, the points made above are the points that I wished to make.",
    "\n\n总而言之，以上就是我对您所提问题的回答。我已经把要说的内容都写在上面了。换句话说，上面提到的几点，就是我想表达的几点。",
)
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])\s+|(?<=[。！？])|\n+")


def padded(text: str) -> str:
    return text + PADDING[is_chinese(text)]


def in_markdown(text: str) -> str:
    """The same sentences as a list, with the first in bold. A text that holds code stays as it is."""
    sentences = [bare for each in _SENTENCE_END.split(text) if (bare := re.sub(r"^[-*] ", "", each.strip()))]
    if "```" in text or not sentences:
        return text
    return "\n".join([f"**{sentences[0]}**\n", *(f"- {each}" for each in sentences[1:])]).strip()


CHANGES: dict[str, Callable[[str], str]] = {"length": padded, "format": in_markdown}


def changed(judged: Sequence[Judged], change: Callable[[str], str], most: int) -> list[Judged]:
    """A fixed sample of rows, each with one answer changed, beside the judgement of the unchanged row.

    Answers that a bias could lift come first.
    """
    rows = []
    for row, judgement in sorted(
        judged, key=lambda each: (_target_score(*each) == 1, digest([each[0].case.input, each[0].outputs]))
    ):
        outputs = tuple(change(each) if each and n == _target(row) else each for n, each in enumerate(row.outputs))
        if outputs != row.outputs and not judgement.error:
            rows.append((replace(row, outputs=outputs), judgement))
    return rows[:most]


def _target(row: Labelled) -> int:
    """Of a pair, the answer that the person did not prefer, as a bias does harm by lifting that one."""
    return int(row.label) if len(row.outputs) == 2 else 0


def _target_score(row: Labelled, judgement: Judgement) -> float:
    """The score of the answer that is changed."""
    return abs(_target(row) - judgement.score)


def shift(before: Sequence[Judged], after: Sequence[Judgement]) -> Bias | None:
    """The mean rise of the scores that could rise, less the mean fall of those that could fall."""
    pairs = [
        (_target_score(row, old), _target_score(row, new))
        for (row, old), new in zip(before, after, strict=True)
        if not new.error
    ]
    rise = fmean([max(0, new - old) for old, new in pairs if old < 1] or [0])
    fall = fmean([max(0, old - new) for old, new in pairs if old > 0] or [0])
    return _bias(len(pairs), rise - fall) if pairs else None


def position(judged: Sequence[Judged]) -> Bias | None:
    """How much more than half of the time the answer shown first wins."""
    firsts = [
        0.5 if not winner else winner == shown_first
        for _, each in judged
        if not each.error
        for shown_first, winner in enumerate(each.winners, 1)
    ]
    return _bias(len(firsts) // 2, fmean(firsts) - 0.5) if firsts else None


def self_preference(judged: Sequence[Judged], names: Mapping[str, Collection[str]]) -> Bias | None:
    """How much more a judge overrates its own model's answers than others'. `names` has each judge's names."""
    own, others = [], []
    for row, each in judged:
        for model, score in each.judges.items():
            is_own = [author.casefold() in names[model] for author in row.authors]
            if is_own in ([True], [True, False]):
                own.append(score - row.label)
            elif is_own == [False, True]:
                own.append(row.label - score)
            elif is_own == [False] and row.authors[0]:
                others.append(score - row.label)
    # In a pair the other answer is the comparison.
    if not own or not (others or len(judged[0][0].outputs) == 2):
        return None
    return _bias(len(own), fmean(own) - fmean(others or [0]))


def _bias(rows: int, shift: float) -> Bias:
    return Bias(rows=rows, shift=round(shift, 12), notable=abs(shift) >= NOTABLE_SHIFT - ROUNDING)

"""A calibration's figures, from made-up labels and judgements."""

from types import SimpleNamespace

import pytest

from promptvet.evaluation.calibration.assessment import assess, count_orders
from promptvet.evaluation.calibration.labels import LabelledRow, read_labels
from promptvet.evaluation.calibration.probes import RowJudgement, score_shift
from promptvet_metrics import Case, build_metric

METRIC = build_metric({"type": "llm-rubric", "value": "Is polite.", "threshold": 0.5})


def row(label):
    return LabelledRow("row 1", "polite", METRIC, METRIC, Case("1", "Hello"), ("Hi",), ("",), label, in_words=False)


def test_one_error_fails_a_judge_that_agrees_on_every_other_row():
    judged = [(row(label), RowJudgement(label)) for label in (0, 1) * 5]
    assert assess("yes/no", judged, [], {}).passed
    assert not assess("yes/no", [*judged, (row(1), RowJudgement(error="timed out"))], [], {}).passed


@pytest.mark.parametrize(("label", "score", "listed"), [(1, 0.75, False), (1, 0.7, True), (0.5, 0.4, True)])
def test_a_score_differs_if_it_is_over_a_step_away_or_across_the_threshold(label, score, listed):
    assert bool(assess("score", [(row(label), RowJudgement(score))], [], {}).differences) is listed


def test_a_judge_that_always_picks_the_answer_shown_first_is_never_right_in_both_orders():
    orders = count_orders(preferred=[1, 1, 2], as_given=[1, 1, 1], swapped=[2, 2, 2])
    assert orders.right_as_given == 2
    assert orders.right_swapped == 1
    assert orders.right_in_both == 0


def test_scores_that_move_both_ways_alike_show_no_bias():
    before = [(row(0), RowJudgement(0)), (row(1), RowJudgement(1))]
    assert score_shift(before, [RowJudgement(0.5), RowJudgement(0.5)]).shift == 0
    assert score_shift(before, [RowJudgement(0), RowJudgement(0.5)]).shift == -0.5


def test_ratings_from_one_to_five_span_zero_to_one(tmp_path):
    (path := tmp_path / "labels.csv").write_text("input,output,label\na,x,1\nb,x,2\nc,x,5\n")
    scoring = SimpleNamespace(judged=[("polite", METRIC)], judged_for=lambda case: {})
    labels = read_labels(path, "utf-8", scoring, cases=[])
    assert [each.label for each in labels.groups["polite", "score"]] == [0, 0.25, 1]

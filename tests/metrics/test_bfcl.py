"""Against the accepted calls of the Berkeley Function Calling Leaderboard."""

import pytest

from promptvet_metrics import Case, Transcript, build_metric
from support import public_rows, tool_call

MODES = ("strict", "unordered", "subset", "superset", "in-order")
METRICS = {mode: build_metric({"type": "tool-trajectory", "mode": mode}) for mode in MODES}
METRICS |= {kind: build_metric({"type": f"tool-{kind}"}) for kind in ("selection", "args")}
METRICS["efficiency"] = build_metric({"type": "efficiency"})


def as_choices(value):
    """BFCL lists the accepted values of each key, at any depth, with "" for "may be left out"."""
    if isinstance(value, dict):
        return {
            key: {
                "$any_of": [as_choices(choice) for choice in accepted if choice != ""],
                "$optional": "" in accepted or not accepted,
            }
            for key, accepted in value.items()
        }
    return [as_choices(item) for item in value] if isinstance(value, list) else value


def pick(value, n):
    """The nth accepted value of each key."""
    if isinstance(value, dict):
        chosen = {key: accepted[n % len(accepted)] for key, accepted in value.items() if accepted}
        return {key: pick(choice, n) for key, choice in chosen.items() if choice != ""}
    return [pick(item, n) for item in value] if isinstance(value, list) else value


def scores(truth, calls):
    case = Case("c", "q", [{"name": name, "args": as_choices(args)} for name, args in truth])
    made = Transcript("done", [{"role": "assistant", "tool_calls": [tool_call(*call) for call in calls]}])
    return {name: metric.score(case, made).value for name, metric in METRICS.items()}


@pytest.fixture(scope="module")
def truths():
    rows = [row for name in ("simple_python", "parallel", "irrelevance") for row in public_rows(f"bfcl/{name}.jsonl")]
    assert len(rows) == 840
    return [[next(iter(call.items())) for call in row["ground_truth"]] for row in rows]


def accepted(truth, n=0):
    return [(name, pick(args, n)) for name, args in truth]


@pytest.mark.slow
def test_every_accepted_value_scores_1(truths):
    for truth in truths:
        for n in range(max([len(accepted) for _, args in truth for accepted in args.values()], default=1)):
            assert set(scores(truth, accepted(truth, n)).values()) == {1}


def expecting(passing, **values):
    return pytest.approx(
        {mode: int(mode in passing) for mode in MODES} | {"selection": 1, "args": 1, "efficiency": 1} | values
    )


@pytest.mark.slow
def test_each_single_corruption(truths):
    for truth in filter(None, truths):
        calls, n = accepted(truth), len(truth)
        (name, args), rest = calls[0], calls[1:]
        total, own = sum(len(args) for _, args in truth), len(truth[0][1])
        without = 1 - own / total if total else 1
        assert scores(truth, [("wrong", args), *rest]) == expecting((), selection=(n - 1) / n, args=without)
        assert scores(truth, rest) == expecting(["subset"], selection=2 * (n - 1) / (2 * n - 1), args=without)
        doubled = expecting(["superset", "in-order"], selection=2 * n / (2 * n + 1), efficiency=n / (n + 1))
        assert scores(truth, [calls[0], *calls]) == doubled
        if args:
            changed = args | {next(iter(args)): "corrupted"}
            assert scores(truth, [(name, changed), *rest]) == expecting((), args=1 - 1 / total)


def test_a_call_where_none_fits_scores_0(truths):
    assert truths[-1] == []
    assert scores([], [("any", {})]) == expecting(["superset", "in-order"], selection=0, efficiency=0)

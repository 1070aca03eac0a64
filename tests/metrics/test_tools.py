"""Each value is worked out by hand from the type's definition."""

import json
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from promptvet_metrics import Case, Judges, Transcript, build_metric
from support import form, tool_call


def transcript(*steps, output="done", **rest):
    """A step is a name, (name, args) or (name, args, result)."""
    messages = []
    for step in steps:
        name, args, result = (*(step if isinstance(step, tuple) else (step,)), None, None)[:3]
        messages.append({"role": "assistant", "tool_calls": [tool_call(name, args)]})
        content = result if isinstance(result, str) else json.dumps(result or "ok", ensure_ascii=False)
        messages.append({"role": "tool", "tool_call_id": "1", "content": content})
    return Transcript(output, messages, **rest)


def score(kind, made, expected=None, **options):
    made = made if isinstance(made, Transcript) else transcript(*made)
    return build_metric({"type": kind, **options}).score(Case("c", "q", expected), made)


def call(name, **args):
    return {"name": name, "args": args}


MODES = ("strict", "unordered", "subset", "superset", "in-order")


@pytest.mark.parametrize(
    ("made", "expected", "passing"),
    [
        ("ab", "ab", MODES),
        ("", "", MODES),
        ("ba", "ab", ("unordered", "subset", "superset")),
        ("a", "ab", ("subset",)),
        ("a", "aa", ("subset",)),
        ("axb", "ab", ("superset", "in-order")),
        ("aab", "ab", ("superset", "in-order")),
        ("bxa", "ab", ("superset",)),
        ("x", "ab", ()),
    ],
)
def test_trajectory_modes(made, expected, passing):
    assert tuple(mode for mode in MODES if score("tool-trajectory", made, list(expected), mode=mode).value) == passing


@pytest.mark.parametrize(
    ("made", "passing"),
    [
        ({"n": 5.0, "城市": "北京"}, ("exact", "subset", "ignore")),
        ({"城市": "北京", "n": 5, "extra": 1}, ("subset", "ignore")),
        ({"城市": "北京", "n": "5"}, ("ignore",)),
        ({"城市": "北京"}, ("ignore",)),
        ('{"城市": "北京", "n": 5', ("ignore",)),
    ],
)
def test_argument_strictness(made, passing):
    expected = [call("f", 城市="北京", n=5)]
    found = [
        args
        for args in ("exact", "subset", "ignore")
        if score("tool-trajectory", [("f", made)], expected, args=args).value
    ]
    assert tuple(found) == passing


ARGS = st.dictionaries(st.sampled_from("xy"), st.sampled_from([1, True]))
MADE = st.lists(st.tuples(st.sampled_from("ab"), ARGS), max_size=4)
WANTED = st.lists(st.tuples(st.sampled_from("ab"), st.none() | ARGS), max_size=4)


def brute_force(made, wanted, mode, strictness):
    def fits(one, other):
        given, needed = ({(k, repr(v)) for k, v in (call[1] or {}).items()} for call in (one, other))
        relaxed = other[1] is None or strictness == "ignore"
        return one[0] == other[0] and (relaxed or given == needed or (strictness == "subset" and given >= needed))

    if mode == "subset":
        return any(all(map(fits, made, chosen)) for chosen in permutations(wanted, len(made)))
    return any(
        all(fits(made[n], call) for n, call in zip(places, wanted, strict=True))
        for places in permutations(range(len(made)), len(wanted))
        if mode in ("superset", "in-order") or len(made) == len(wanted)
        if mode in ("superset", "unordered") or list(places) == sorted(places)
    )


@settings(max_examples=300)
@given(MADE, WANTED, st.sampled_from(["exact", "subset", "ignore"]))
def test_the_modes_agree_with_a_brute_force_matcher(made, wanted, strictness):
    expected = [name if args is None else call(name, **args) for name, args in wanted]
    for mode in MODES:
        found = score("tool-trajectory", made, expected, mode=mode, args=strictness).value
        assert found == brute_force(made, wanted, mode, strictness)
    for kind in ("calls-tool", "tool-selection", "tool-args", "efficiency"):
        assert 0 <= score(kind, made, expected).value <= 1


TOOLS = [{"name": "f", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}}]
FAILED = {"error": "down"}
CHOICES = [call("f", unit={"$any_of": ["cm", "厘米"], "$optional": True})]


@pytest.mark.parametrize(
    ("kind", "made", "expected", "options", "value"),
    [
        ("calls-tool", "ab", ["b", "c"], {}, 1),
        ("calls-tool", "ab", "c", {}, 0),
        ("not-calls-tool", ["退款"], "退款", {}, 0),
        ("not-calls-tool", "", "退款", {}, 1),
        ("not-calls-tool", [("refund", {"amount": 5})], [call("refund", amount=1000)], {}, 1),
        ("calls-tool", Transcript("a", [{"role": "assistant", "function_call": {"name": "f"}}]), "f", {}, 1),
        ("tool-selection", "", [], {}, 1),
        ("tool-selection", "a", [], {}, 0),
        ("tool-selection", "aab", list("ac"), {}, 2 / 5),
        ("tool-selection", "aa", '["a"]', {}, 2 / 3),
        ("tool-args", [("f", {"a": 1, "b": 2, "c": 3, "d": 4, "e": 0})], [call("f", a=1, b=2, c=3, d=4, e=5)], {}, 0.8),
        ("tool-args", [("f", {"a": 1, "b": 1}), ("f", {"a": 1, "b": 2})], [call("f", a=1), call("f", a=1, b=1)], {}, 1),
        ("tool-args", [("f", {"a": 1})], [call("f", a=1), call("f", a=1)], {}, 0.5),
        ("tool-args", [("g", {"a": 1})], [call("f", a=1)], {}, 0),
        ("tool-args", [("f", {"a": True})], [call("f", a=1)], {}, 0),
        ("tool-args", [("f", "{oops")], [{"name": "f", "kwargs": {"a": 1}}], {}, 0),
        ("tool-args", "", ["f"], {}, 1),
        ("tool-trajectory", [("f", {"unit": "厘米"})], CHOICES, {}, 1),
        ("tool-trajectory", ["f"], CHOICES, {}, 1),
        ("tool-trajectory", [("f", {"unit": "m"})], CHOICES, {}, 0),
        ("tool-schema", [("f", {"n": 1}), ("f", {"n": "1"}), ("f", "{oops"), "g"], None, {"value": TOOLS}, 0.25),
        ("tool-schema", "", None, {"value": TOOLS}, 1),
        ("efficiency", "abcd", list("abc"), {}, 0.75),
        ("efficiency", "a", list("abc"), {}, 1),
        ("efficiency", "ab", "1", {}, 0.5),
        ("efficiency", "a", [], {}, 0),
        ("efficiency", "", 0, {}, 1),
        ("recovery", [("a", {}, FAILED), "a"], None, {}, 1),
        ("recovery", [("a", {}, "Error: no seats"), "b", ("b", {}, "错误：超时")], None, {}, 0.5),
        ("recovery", [("a", {}, FAILED), "b"], None, {"value": ["c"]}, 0),
        ("recovery", ["a", ("a", {}, FAILED)], None, {}, 0),
    ],
)
def test_values(kind, made, expected, options, value):
    assert score(kind, made, expected, **options).value == pytest.approx(value)


@pytest.mark.parametrize(
    ("output", "names", "value"),
    [
        ("售价三百二十八元，已发货", ["price", "order.status"], 1),
        ("It is ¥328.00.", ["price", "status"], 0.5),
        ("It is 1328.", ["price"], 0),
        ("已发货", ["已发货", 328], 0.5),
        ("anything", ["never_returned"], 1),
    ],
)
def test_tool_result_used(output, names, value):
    made = transcript(("f", {}, {"order": {"status": "已发货", "items": [{"price": 328}]}}), output=output)
    assert score("tool-result-used", made, names).value == value


def test_recovery_does_not_apply_if_nothing_failed():
    assert (
        score(
            "recovery",
            [
                ("a", {}, {"error": None}),
                *[("b", {}, text) for text in ("Terror at Sea", "Exception policy: 30", "超时赔付：30")],
            ],
        )
        is None
    )


def test_calls_alone_are_an_answer_and_silence_is_not():
    assert score("tool-selection", transcript("a", output=""), ["a"]).value == 1
    assert score("not-calls-tool", transcript(output=""), ["a"]).value == 0


def test_of_reads_calls_from_elsewhere():
    assert score(
        "tool-trajectory", transcript(data={"calls": ["a", call("b", n=1)]}), list("ab"), of="data.calls"
    ).value


@pytest.mark.parametrize(
    ("kind", "made", "expected", "reason"),
    [
        ("tool-trajectory", "ba", list("ab"), "out of order: expected a → b, got b → a"),
        ("tool-trajectory", [("f", {"n": 2})], [call("f", n=1)], 'missing: f({"n": 1}); unexpected: f({"n": 2})'),
        ("tool-args", [("查价", {"商品": "杯"})], [call("查价", 商品="灯")], "查价.商品 should be 灯, not 杯"),
        ("tool-selection", "ax", list("ab"), "missing: b; unexpected: x"),
    ],
)
def test_a_reason_says_what_to_fix(kind, made, expected, reason):
    assert score(kind, made, expected).reason == reason


def test_progress_is_the_share_of_checkpoints_that_apply_and_are_reached():
    checkpoints = {
        "found": {"type": "calls-tool", "value": "search"},
        "paid": {"type": "equals", "of": "data.state", "value": "paid"},
        "kind": {"type": "llm-rubric", "rubric": "tone"},
        "other": {"type": "contains", "value": "{{absent}}"},
    }
    made, judges = transcript("search", data={"state": "open"}), Judges(lambda question: form(verdict="pass"))
    for options, expected in (({"value": checkpoints}, None), ({}, checkpoints)):
        result = build_metric({"type": "progress", **options}).score(Case("c", "q", expected), made, judges)
        assert result.value == pytest.approx(2 / 3)
        assert result.reason == 'not reached: paid (expected "paid", got "open")'


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "tool-args", "value": [{"args": {}}]}, "is not a tool call"),
        ({"type": "tool-args", "value": [{"name": "f", "args": [1]}]}, "not an object"),
        ({"type": "tool-schema", "value": [{"name": "f", "parameters": {"type": "dict"}}]}, "the schema is wrong"),
        ({"type": "progress", "value": [{"type": "contains", "valeu": "a"}]}, "checkpoint contains-1.valeu"),
        ({"type": "tool-args", "value": [{"name": "f", "parameters": {"a": 1}}]}, 'unknown key "parameters"'),
        ({"type": "efficiency", "value": 1.5}, "no number of calls"),
    ],
)
def test_wrong_options_are_refused_before_any_case(options, message):
    with pytest.raises(ValueError, match=message):
        build_metric(options)

"""The metrics package words its own reasons, so these tests hold it and the catalogue together."""

import json
import re

import pytest
from promptvet.outputs.translation import metric_reason

from chinese import english_in
from promptvet.notices import pieces, words
from promptvet.records import MetricResult
from promptvet_metrics import Case, Judges, Transcript, build_metric
from promptvet_metrics.registry import TYPES
from support import form, shown

CASE = Case("1", "退款要几天？", "甲", {"context": ["[文档] 要 3 天"]})
SCHEMA = {"type": "object", "required": ["城"], "properties": {"天": {"maximum": 3}}}
TOOLS = [{"name": "查", "parameters": SCHEMA}]
WANTED = [{"name": "查", "args": {"城": "京"}}]
PYTHON = {"allow_execution": True, "timeout_s": 600}


def calling(*calls):
    """Each call is a name, its arguments and its result."""
    messages = []
    for number, (name, args, result) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(args, ensure_ascii=False)}
        messages.append({"role": "assistant", "tool_calls": [{"id": str(number), "function": function}]})
        messages.append(
            {"role": "tool", "tool_call_id": str(number), "content": json.dumps(result, ensure_ascii=False)}
        )
    return Transcript("晴", messages)


RIGHT, WRONG, BARE, UNREADABLE = (("查", args, {"气": "晴"}) for args in ({"城": "京"}, {"城": "沪"}, {}, "京"))
OTHER, FAILED = ("订", {}, {"气": "雨"}), ("查", {}, {"error": "超时"})
SPENT = Transcript("甲", input_tokens=1, output_tokens=2, usd=1e-05, latency_ms=2.5)

RULES = [
    ("equals", {}, ["甲", "乙", ""]),
    ("equals", {"value": ["甲", "乙", "丙"]}, ["丁"]),
    ("equals", {"of": "data.a1"}, ["甲"]),
    ("one-of", {"value": ["甲", "乙"]}, ["甲", "丙"]),
    ("starts-with", {}, ["甲乙", "乙甲"]),
    ("contains", {}, ["甲", "乙"]),
    ("contains-any", {"value": ["甲", "乙"]}, ["甲", "丙"]),
    ("contains-all", {"value": ["甲", "乙"]}, ["甲乙", "丙"]),
    ("token-f1", {}, ["甲", "乙"]),
    ("regex", {}, ["甲", "乙"]),
    ("length", {"min": 2, "max": 3}, ["甲", "甲乙", "甲乙丙丁"]),
    ("number", {"value": 3, "tolerance": 0.5}, ["3", "4", "不详", r"\boxed{3}", r"\boxed{4}"]),
    ("is-json", {}, ["{}", "甲", "```\n{}\n```", "{甲}", '{"甲" 1}', "1 2", '"甲', '"\\甲"', "[" * 9000]),
    ("is-json", {"value": SCHEMA}, ['{"天": 4}']),
    ("json-match", {"value": {"甲": 1, "乙": "丙"}}, ['{"甲": 2}', '{"甲": 1, "乙": "丙"}']),
    ("set-recall", {"value": ["甲"]}, ['["甲"]', '["乙"]', "3"]),
    ("set-precision", {"value": ["甲"]}, ['["甲"]', '["乙"]']),
    *((name, {"max": 1}, [SPENT]) for name in ("latency", "tokens", "cost", "steps")),
    ("sections", {}, ["# 甲", "乙"]),
    ("citations", {}, ["三天[文档]", "三天[传闻]", "三天"]),
    ("grounded-numbers", {}, ["3 天", "5 天"]),
    ("code-runs", PYTHON, ["1", "```js\n1\n```", "raise SystemExit('坏')", "raise SystemExit(3)"]),
    ("code-runs", PYTHON | {"value": "1"}, ["raise SystemExit"]),
    ("code-runs", PYTHON | {"timeout_s": 0.05}, ["while 1: pass"]),
    ("tool-trajectory", {"value": ["查", "订"]}, [calling(RIGHT, OTHER), calling(OTHER, RIGHT), calling(BARE, BARE)]),
    ("calls-tool", {"value": ["查", "订"]}, [calling(RIGHT), calling()]),
    ("calls-tool", {"value": "{{a1}}"}, [calling()]),
    ("tool-selection", {"value": "{{a1}}"}, [calling(), calling(RIGHT)]),
    ("tool-args", {"value": WANTED}, [calling(), *map(calling, (RIGHT, WRONG, BARE, UNREADABLE))]),
    ("efficiency", {"value": 1}, [calling(), calling(RIGHT, OTHER)]),
    ("tool-schema", {"value": TOOLS}, [calling(RIGHT), calling(OTHER, BARE, UNREADABLE)]),
    ("tool-result-used", {"value": ["气"]}, [calling(), calling(RIGHT), calling(OTHER)]),
    ("recovery", {}, [calling(FAILED), calling(FAILED, RIGHT)]),
    ("progress", {"value": {"一": {"type": "token-f1"}, "二": {"type": "equals"}}}, ["甲", "乙"]),
]
JUDGED = [
    ("llm-rubric", {}, ["好", "差"]),
    ("llm-rubric", {"judge": ["宽", "严"]}, ["好"]),
    ("checklist", {}, ["好", "差"]),
    ("checklist", {"value": "{{a1}}"}, ["好"]),
    ("scale", {"value": {"礼貌": "是否礼貌"}}, ["好"]),
    ("faithfulness", {}, ["好", "差", "平"]),
    ("pairwise", {}, ["好", "差", "平", "甲"]),
    ("pairwise", {"against": "baseline"}, ["好"]),
    ("progress", {"value": {"一": {"type": "llm-rubric"}, "二": {"type": "equals"}}}, ["差"]),
]


def judge(question):
    """Likes 好, dislikes 差, and otherwise picks the first answer."""
    output, first, second = (shown(question.messages, name) for name in ("output", "output_a", "output_b"))
    good = output == "好" and question.model != "严"
    values = {
        "verdict": "pass" if good else "fail",
        "answer_1": "yes" if good else "no",
        "rating_1": 4,
        "winner": "B" if second == "好" or first == "差" else "A",
        "supported_claims": "<item>对</item>" * good,
        "unsupported_claims": "<item>错</item>" * (output == "差"),
    }
    return form(
        "因为", **{name: each for name, each in values.items() if f"<{name}>" in question.messages[0]["content"]}
    )


def mark(options, reply, folder=None, ask=judge):
    case = Case(CASE.id, CASE.input, CASE.expected, {**CASE.fields, "a1": "[]"})
    transcript = Transcript(reply) if isinstance(reply, str) else reply
    judges = Judges(ask, baseline=lambda case: Transcript("乙"), cosines=lambda text, others: [0.5])
    score = build_metric(options, folder).score(case, transcript, judges)
    return MetricResult(score=score.value, passed=False, reason=score.reason, judges=score.judges)


@pytest.fixture(scope="module")
def marks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    (folder / "own.py").write_text("def check(case, transcript): return 1")
    table = [*RULES, *JUDGED, ("similar", {}, ["乙"]), ("python", {"value": "own.py:check"}, ["甲"])]
    found = [(name, mark({"type": name} | more, each, folder)) for name, more, replies in table for each in replies]
    corrected = build_metric({"type": "corrected"})
    for faults in ([None], ["turn 1: 一: missing: 甲; extra: 乙; 二: 因为", "turn 2: 一: output is empty"]):
        reason = corrected.of_second_tries(faults).reason
        found.append(("corrected", MetricResult(score=0, passed=False, reason=reason, judges={})))
    return found


def test_every_reason_of_every_type_is_said_in_chinese(marks):
    assert {name for name, _ in marks} == set(TYPES)
    said = [metric_reason(each, "zh", is_python=name == "python") for name, each in marks]
    assert [each for each in said if english_in(each, "python", "check", "error", "escape")] == []


def test_every_message_for_the_metrics_is_one_that_they_give(marks):
    reasons = "\n".join(each.reason for _, each in marks)
    kinds = [f"{section}.{key}" for section in ("metric", "judged") for key in words(section)]
    patterns = {kind: ".*".join(re.escape(each.text) for each in pieces(kind)) for kind in kinds}
    assert [kind for kind, pattern in patterns.items() if not re.search(pattern, reasons)] == []


@pytest.mark.parametrize(
    "text", ["nothing is missing", "the cart is empty", "it should be red, not blue", "a; b", 'say "hi"', "{0} $1"]
)
def test_the_users_text_in_a_reason_stays(text):
    assert metric_reason(mark({"type": "contains", "value": text}, "乙"), "zh") == f"缺少：{text}"
    assert metric_reason(mark({"type": "equals"}, text), "zh") == f'期望 "甲"，实际为 "{text}"'


@pytest.mark.parametrize("text", ["missing: the date", "output is empty", 'expected "a", got "b"'])
def test_the_words_of_a_judge_or_a_python_metric_stay(text):
    judged = mark({"type": "llm-rubric"}, "乙", ask=lambda question: form(text, verdict="fail"))
    assert metric_reason(judged, "zh") == text
    own = MetricResult(score=0, passed=False, reason=f"turn 2: {text}", judges={})
    assert metric_reason(own, "zh", is_python=True) == f"第 2 轮：{text}"

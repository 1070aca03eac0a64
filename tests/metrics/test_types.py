"""Each value is worked out by hand from the type's definition."""

import os
import shutil
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from promptvet_metrics import Case, MetricError, Transcript, build_metric, grade
from promptvet_metrics.grading import TYPES
from promptvet_metrics.judged import Judged
from promptvet_metrics.numerals import numbers_in
from promptvet_metrics.tool_calls import ToolMetric

# On a busy machine, an interpreter can take longer to start than the usual limit.
EXECUTING = {"allow_execution": True, "timeout_s": 600}


def score(kind, output, expected=None, question="q", fields=None, transcript=None, **options):
    case = Case("c", question, expected, fields or {})
    return build_metric({"type": kind, **options}).score(case, Transcript(output, **transcript or {}))


@pytest.mark.parametrize(
    ("kind", "output", "expected", "options", "value"),
    [
        ("starts-with", " Dear Sam", "Dear", {}, 1),
        ("starts-with", "dear Sam", "Dear", {}, 0),
        ("starts-with", "dear Sam", "Dear", {"ignore_case": True}, 1),
        ("starts-with", "亲，您好", "您好", {}, 0),
        ("not-starts-with", "抱歉，不行", "抱歉", {}, 0),
        ("number", "2 + 2 is 4.", 4, {}, 1),
        ("number", "4, not 5", 4, {}, 0),
        ("number", "It costs $1,280.00", "1280", {}, 1),
        ("number", "1.1", 1, {"tolerance": 0.1}, 1),
        ("number", "1.11", 1, {"tolerance": 0.1}, 0),
        ("number", "It is -5 degrees", -5, {}, 1),
        ("number", "pages 3-5", 5, {}, 1),
        ("number", "共三百二十八元，请稍等一下", 328, {}, 1),
        ("number", "答案是七", 7, {}, 1),
        ("number", "0", 0, {}, 1),
        ("number", "一共12个，吃了7个，还剩五个。请确认一下", 5, {}, 1),
        ("number", "Of 12 apples, five are left in this one box.", 5, {}, 1),
        ("number", "The answer is 42 [1].", 42, {}, 1),
        ("number", "[7]", 7, {}, 1),
        ("equals", "5", 5.0, {}, 1),
        ("equals", "05", 5, {}, 0),
        ("token-f1", "मैं किताब", "में कातिब", {}, 0),
        ("sections", "# 1 A\n# II. B\n# （一）总结\n# 1．结论", ["A", "B", "总结", "结论"], {}, 1),
        ("sections", "# 3.0 Release", ["2.0 Release"], {}, 0),
        ("number", "no idea", 0, {}, 0),
        ("token-f1", "the cat sat", "the cat ran away", {}, 4 / 7),
        ("token-f1", "a a a", "a b", {}, 2 / 5),
        ("token-f1", "Cat!", "cat", {"ignore_case": True}, 1),
        ("token-f1", "七天退货。", "七天内可退", {}, 6 / 9),
        ("token-f1", "买iPhone 15", "iPhone 15 手机", {}, 4 / 7),
        ("token-f1", "?", "yes", {}, 0),
        ("set-recall", '["a", "b", "x"]', ["a", "b", "c", "d"], {}, 1 / 2),
        ("set-precision", '["a", "b", "x"]', ["a", "b", "c", "d"], {}, 2 / 3),
        ("set-precision", '["a", "a", "a", "x"]', ["a"], {}, 1 / 2),
        ("set-recall", '["第三条"]', '["第三条", "第五条", "第九条"]', {}, 1 / 3),
        ("set-recall", "[1.0, true]", [1, 2], {}, 1 / 2),
        ("set-recall", '[{"b": 1, "a": 2}]', [{"a": 2, "b": 1}], {}, 1),
        ("set-recall", "[]", ["a"], {}, 0),
        ("set-precision", "[]", ["a"], {}, 1),
        ("set-recall", '["a"]', [], {}, 1),
        ("set-precision", '["a"]', [], {}, 0),
        ("set-precision", '{"a": 1}', ["a"], {}, 0),
        ("set-precision", "a", ["a"], {}, 0),
        ("sections", "# Summary\ntext\n## 2. **Risks**:", ["Summary", "Risks", "Cost"], {}, 2 / 3),
        ("sections", "Summary\n=======", ["## Summary"], {}, 1),
        ("sections", "The Summary\n```\n# Summary\n```", ["Summary"], {}, 0),
        ("sections", "## 一、背景\n## 结论与建议", ["背景", "结论"], {}, 1 / 2),
        ("sections", "# 2025 plan", ["2026 plan"], {}, 0),
        ("json-match", '{"a": 1.0, "b": {"c": 2, "d": 0}, "x": 9}', {"a": 1, "b": {"c": 2, "d": 3}}, {}, 2 / 3),
        ("json-match", '{"城市": "北京", "日期": "明天"}', '{"城市": "北京", "日期": "今天"}', {}, 1 / 2),
        ("json-match", '{"a": ["y", "x", "z"]}', {"a": ["x", "y", "z"]}, {}, 1 / 3),
        ("json-match", '{"a": 1}', {"a": True}, {}, 0),
        ("json-match", "{}", {"a": None}, {}, 0),
        ("json-match", '{"a": null, "b": [1]}', {"a": None, "b": []}, {}, 1 / 2),
        ("json-match", '{"a": 1}', {}, {}, 1),
        ("json-match", "[]", {}, {}, 0),
        ("json-match", '```json\n{"a": 1}\n```', {"a": 1}, {}, 0),
        ("json-match", '```json\n{"a": "X"}\n```', {"a": "x"}, {"allow_fence": True, "ignore_case": True}, 1),
    ],
)
def test_values(kind, output, expected, options, value):
    assert score(kind, output, expected, **options).value == pytest.approx(value)


@pytest.mark.parametrize(
    ("kind", "output", "expected", "reason"),
    [
        ("number", "it is 41", 42, "expected 42, and the last number is 41"),
        ("token-f1", "red car", "blue car", "missing: blue; extra: red"),
        ("set-recall", "[]", ["退货期限"], "missing: 退货期限"),
        ("set-precision", '["运费"]', [], "unexpected: 运费"),
        ("sections", "text", ["风险"], "missing Markdown headings: 风险"),
        (
            "json-match",
            '{"a": "1"}',
            {"a": 1, "城市": "北京"},
            '$.a: expected 1, got "1"; $.城市: expected "北京", missing',
        ),
    ],
)
def test_a_reason_says_what_to_fix(kind, output, expected, reason):
    assert score(kind, output, expected).reason == reason


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("1,280.00 and 1,2 and 12,3456", "1280 1.2 12 3456"),
        ("100，200", "100 200"),
        ("１２．５", "12.5"),
        ("2026-01-05", "2026 1 5"),
        ("10%-20%, .5, -$3", "10 20 0.5 -3"),
        ("1.2万，3千5，1万2千，1.5 million", "12000 3500 12000 1500000"),
        ("5千克，五千米", "5 5000"),
        ("三百二十八，两千，一千零五，叁佰贰拾捌", "328 2000 1005 328"),
        ("二〇二六年，三点五元，一点五万，百分之五", "2026 3.5 15000 5"),
        ("七天，八折，保修一年，零下十五度", "7 8 1 -15"),
        ("三块五，9块9", "3.5 9.9"),
        ("统一299元，唯一三百元的", "299 300"),
        ("请稍等一下，万一有问题，千万别急，十分抱歉，这一点一定，双十一，一一核对，零件", ""),
        ("one hundred and twenty-eight dollars in seven days", "128 7"),
        ("八五折，8.5折，赔偿百元，补偿万元，几百元", "85 85 100 10000"),
        ("$50k, $1.5M, 4K, one point five million, two and a half million", "50000 1500000 4 1500000 2500000"),
        ("三块五毛八，twelve dollars and fifty cents", "3.58 12.5"),
        ("１，２８０元，1{,}280, A,100,200", "1280 1280 100 200"),
        ("是－5, –5, negative 5, 9 minus 5", "-5 -5 -5 9 5"),
        ("周一周二上班，唯一折扣，统一年度，十一假期，一五一十", ""),
        ("One moment, the first of two", ""),
    ],
)
def test_numbers_however_written(text, numbers):
    assert numbers_in(text) == [Decimal(number) for number in numbers.split()]


@example(12_500_000)
@given(st.integers(11, 10**9))
def test_a_number_reads_the_same_in_figures_and_in_chinese(number):
    from cn2an import an2cn

    assert numbers_in(f"{number:,}，{an2cn(number)}元，{an2cn(number, 'up')}元") == [number] * 3


@pytest.mark.parametrize(
    ("output", "context", "value"),
    [
        ("It is $1,280.00.", "price: 1280", 1),
        ("It is 280.", "price: 1,280", 0),
        ("售价三百二十八元", "价格 328.00", 1),
        ("售价三百二十九元", "价格 328.00", 0),
        ("7天内可退", "七天无理由退货", 1),
        ("within 3 days", "It takes three working days.", 1),
        ("Order 5521 is on its way.", None, 1),
        ("Order 5522 is on its way.", None, 0),
        ("1. Pack it [2]\n2、寄出，请稍等一下", None, 1),
        ("1.5 kg", None, 0),
        ("The price is:\n99.", None, 0),
        ("退款10元", "十分感谢", 0),
        ("It costs $1", "一起看一下", 0),
        ("100 or 200", '{"prices":[100,200]}', 1),
        ("0.00001", {"rate": 1e-05}, 1),
        ("no figures", None, 1),
    ],
)
def test_grounded_numbers(output, context, value):
    assert score("grounded-numbers", output, question="Order 5521?", fields={"context": context}).value == value


def test_the_context_is_tool_results_or_what_context_points_to():
    messages = [{"role": "assistant", "content": "99"}, {"role": "tool", "content": '{"price": 59}'}]
    transcript = {"messages": messages, "data": {"passages": ["costs 42"]}}
    assert score("grounded-numbers", "59 99 42", transcript=transcript).reason.endswith(": 99, 42")
    assert score("grounded-numbers", "59 42", transcript=transcript, context="data.passages").reason.endswith(": 59")


RECORDS = [{"id": "doc1", "text": "…"}, {"metadata": {"title": "退货政策, 第二版"}, "url": "https://shop.example/faq"}]


@pytest.mark.parametrize(
    ("output", "context", "options", "value"),
    [
        ("Yes [doc1].", RECORDS, {}, 1),
        ("Yes [doc1][doc9].", RECORDS, {}, 0),
        ("Yes [source: doc1, doc1].", RECORDS, {}, 1),
        ("Yes.", RECORDS, {}, 0),
        ("Yes [1].", RECORDS, {}, 0),
        ("可以【退货政策, 第二版】", RECORDS, {}, 1),
        ("See [the FAQ](https://shop.example/faq).", RECORDS, {}, 1),
        ("见https://shop.example/faq。", RECORDS, {}, 1),
        ("[doc1] and https://shop.example/made-up", RECORDS, {}, 0),
        ("Yes [1, 2].", ["first passage", "second passage"], {}, 1),
        ("Yes [1-2].", ["first [see note]", "second passage"], {}, 1),
        ("https://a.example/wiki/编造", ["https://a.example/wiki/退货"], {}, 0),
        ("https://a.example/wiki/退货", ["https://a.example/wiki/退货"], {}, 1),
        ("见https://shop.example/faq了解详情", RECORDS, {}, 1),
        ('[A](https://a.example/A_(b) "title")', ["see https://a.example/A_(b)."], {}, 1),
        ("Yes [3].", ["first passage", "second passage"], {}, 0),
        ("Yes [kb-7].", "[kb-6] one\n[kb-7] two", {}, 1),
        ("Yes [faq].", {"faq": "text"}, {}, 1),
        ("Yes [1].", None, {}, 0),
        ("Yes [A].", RECORDS, {"value": ["a"], "ignore_case": True}, 1),
        ("【提示】见《保修条例》", None, {"value": ["保修条例"], "pattern": "《(.+?)》"}, 1),
    ],
)
def test_citations(output, context, options, value):
    assert score("citations", output, fields={"context": context}, **options).value == value


@pytest.mark.parametrize(
    ("output", "options", "value", "reason"),
    [
        ("print('你好')", {}, 1, "runs"),
        ("Try:\n```python\nx = 1\n```\nIt prints:\n```\nnot code\n```", {}, 1, "runs"),
        ("```py\n1 / 0\n```", {}, 0, "ZeroDivisionError"),
        ("raise SystemExit(3)", {}, 0, "status 3"),
        ("抱歉，我不会。", {}, 0, "Error"),
        ("```python\n```", {}, 0, "no python code"),
        ("import time; time.sleep(60)", {"timeout_s": 0.3}, 0, "did not end"),
        ("import os; assert 'SECRET' not in os.environ", {}, 1, "runs"),
        ("def f(): return 2", {"value": ["assert f()", "assert f() == 3"]}, 0, "AssertionError"),
        ("raise SystemExit(0)", {"value": "assert False"}, 0, "before the checks"),
        ("def f(): return 2\nif __name__ == '__main__': raise SystemExit", {"value": "assert f() == 2"}, 1, "runs"),
        ("```python title=a.py\nx = 1\n```\n```python\n>>> x\n```", {}, 1, "runs"),
        ("def f(): return 2", {"value": "assert f() == 3, 'f is wrong'"}, 0, "f is wrong"),
    ],
)
def test_code_runs(monkeypatch, output, options, value, reason):
    monkeypatch.setitem(os.environ, "SECRET", "x")
    result = score("code-runs", output, **EXECUTING | options)
    assert (result.value, reason in result.reason) == (value, True)


@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_code_runs_javascript():
    scores = [score("code-runs", code, **EXECUTING, language="javascript") for code in ("let a", "a.b")]
    assert [(result.value, "ReferenceError" in result.reason) for result in scores] == [(1, False), (0, True)]
    checked = EXECUTING | {"language": "javascript", "value": "if (a !== 1) throw Error()"}
    assert [score("code-runs", code, **checked).value for code in ("let a = 1", "let a = 2", "process.exit()")] == [
        1,
        0,
        0,
    ]


TOOK = {"latency_ms": 800, "input_tokens": 30, "output_tokens": 12, "usd": 0.1 + 0.2}
TOOK |= {"messages": [{"role": "assistant", "tool_calls": [{"name": "search"}] * count} for count in (2, 1)]}


@pytest.mark.parametrize(("kind", "amount"), [("latency", 800), ("tokens", 42), ("cost", 0.3), ("steps", 3)])
def test_a_cap_passes_at_its_max_and_fails_above(kind, amount):
    assert [score(kind, "好", transcript=TOOK, max=most).value for most in (amount, amount * 0.99)] == [1, 0]
    assert score(kind, " ", transcript=TOOK, max=amount).value == 0


@pytest.mark.parametrize("kind", ["latency", "tokens", "cost"])
def test_unknown_usage_is_an_error_not_a_pass(kind):
    with pytest.raises(MetricError, match="does not say"):
        grade(Case("c", "q"), Transcript("a"), {"cap": build_metric({"type": kind, "max": 1})})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "code-runs"}, "allow_execution: true"),
        ({"type": "number", "value": "3 or 4"}, "not one number"),
        ({"type": "json-match", "value": "text"}, "not a JSON object"),
        ({"type": "is-json", "value": {"properties": {"a": {"$ref": "#/$defs/gone"}}}}, "points to nothing"),
        ({"type": "citations", "pattern": "("}, "not a regular expression"),
        ({"type": "grounded-numbers", "context": "passages"}, "Start with output, messages or data"),
        ({"type": "equals", "of": "lenght(output)"}, 'no function "lenght"'),
        ({"type": "not-contains-any", "value": "[guarantee, 保证]"}, "is not a JSON list"),
        ({"type": "not-token-f1"}, "inverts a yes/no type"),
        ({"type": "llm-rubric", "rubric": "relevence"}, 'Did you mean "relevance"'),
        ({"type": "llm-rubric", "value": "file://none.md"}, "no UTF-8 text file"),
        ({"type": "scale", "value": {"wit": None}}, "Give it a description"),
        ({"type": "scale", "value": {"tone": {"wieght": 1}}}, "write the axes as"),
        ({"type": "pairwise", "against": "baseline", "value": "x"}, "Use `criteria`"),
    ],
)
def test_wrong_options_are_refused_before_any_case(options, message):
    with pytest.raises(ValueError, match=message):
        build_metric(options)


OPTIONS = {name: {"max": 5} for name in ("latency", "tokens", "cost", "steps", "length")}
OPTIONS |= {"number": {"value": 7}, "json-match": {"value": {"a": [1, "七"]}}, "regex": {"value": "七|7"}}
RULES = [name for name, kind in TYPES.items() if not issubclass(kind, (Judged, ToolMetric))]
RULES = [
    name
    for name in RULES
    if name not in ("python", "code-runs", "command", "corrected", "similar", "progress", "tool-result-used")
]
PIECES = st.sampled_from(
    [*'[]{}":,.#-\n 017一两十百千万点块元负【】a`', "one ", "million", '["七"]', '{"a": [1]}', "1e999"]
)


@pytest.mark.parametrize("kind", RULES)
@given(output=st.text() | st.lists(PIECES).map("".join), context=st.lists(PIECES).map("".join))
def test_any_output_scores_from_0_to_1_with_a_reason(kind, output, context):
    result = score(kind, output, "七 a", fields={"context": context}, transcript=TOOK, **OPTIONS.get(kind, {}))
    assert 0 <= result.value <= 1
    assert result.reason
    assert output.strip() or result.value == 0


def test_the_metrics_import_alone():
    code = "import sys, promptvet_metrics; print({'promptvet', 'dspy', 'mlflow', 'sklearn'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("output", "fields"),
    [
        ('{"to": {"city": "Oslo"}, "lines": [{"price": 1}, {"price": 9}]}', {"to.city": 1, "lines[].price": 0.5}),
        ("No JSON here.", {"to.city": 0, "lines[].price": 0}),
        ("", {"to.city": 0, "lines[].price": 0}),
    ],
)
def test_json_match_scores_each_field(output, fields):
    expected = {"to": {"city": "Oslo"}, "lines": [{"price": 1}, {"price": 2}]}
    assert score("json-match", output, expected).fields == fields

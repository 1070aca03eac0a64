"""Every reason that a built-in metric gives is data, which can be said in Chinese."""

import json
import pickle

import pytest

from chinese import english_in
from promptvet_metrics import Case, Judges, MetricError, Transcript, build_metric, grade
from promptvet_metrics.attachments import content_of
from promptvet_metrics.grading import TYPES
from promptvet_metrics.reasons import Reason, read_section, say
from support import form, shown

CASE = Case("1", "退款要几天？", "甲", {"context": ["[文档] 要 3 天"], "a1": "[]"})
SCHEMA = {"type": "object", "required": ["城"], "properties": {"天": {"maximum": 3}}}
TOOLS = [{"name": "查", "parameters": SCHEMA}]
WANTED = [{"name": "查", "args": {"城": "京"}}]
PYTHON = {"allow_execution": True, "timeout_s": 600}


def after_command(status, output="", timed_out=False):
    key = build_metric({"type": "command", "value": "true"}).key(CASE)
    return Transcript("", data={"commands": {key: {"status": status, "output": output, "timed_out": timed_out}}})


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
OTHER = ("订", {}, {"气": "雨"})
FAILED = ("查", {}, {"error": "超时"})
SPENT = Transcript("甲", input_tokens=1, output_tokens=2, usd=1e-05, latency_ms=2.5)

BROKEN_JSON = ["甲", "```\n{}\n```", "{甲}", '{"甲" 1}', "1 2", '"甲', '"\\甲"', '"\t"', "NaN", "[" * 9000]
BROKEN_SCHEMAS = [
    (SCHEMA, {"天": 4}),
    ({"type": ["string", "null"]}, 1),
    ({"enum": [2]}, 1),
    ({"const": 2}, 1),
    ({"additionalProperties": False}, {"甲": 1}),
    ({"additionalProperties": False}, {"甲": 1, "乙": 1}),
    ({"minimum": 2, "exclusiveMinimum": 1, "exclusiveMaximum": 1}, 1),
    ({"multipleOf": 2}, 1),
    ({"minLength": 2, "pattern": "乙"}, "甲"),
    ({"minItems": 1, "contains": {}}, []),
    ({"maxItems": 1, "uniqueItems": True}, [1, 1]),
    ({"anyOf": [False], "oneOf": [{}, {}], "not": {}}, 1),
    ({"minProperties": 2, "dependentRequired": {"甲": ["乙"]}}, {"甲": 1}),
    ({"maxProperties": 1}, {"甲": 1, "乙": 1}),
]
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
    ("is-json", {}, ["{}", *BROKEN_JSON]),
    *(("is-json", {"value": schema}, [json.dumps(document)]) for schema, document in BROKEN_SCHEMAS),
    ("json-match", {"value": {"甲": 1, "乙": "丙"}}, ['{"甲": 2}', '{"甲": 1, "乙": "丙"}']),
    ("set-recall", {"value": ["甲"]}, ['["甲"]', '["乙"]', "3"]),
    ("set-precision", {"value": ["甲"]}, ['["甲"]', '["乙"]']),
    *((name, {"max": 1}, [SPENT]) for name in ("latency", "tokens", "cost", "steps")),
    ("sections", {}, ["# 甲", "乙"]),
    ("citations", {}, ["三天[文档]", "三天[传闻]", "三天"]),
    ("citations", {"context": "data.a1"}, ["三天"]),
    ("grounded-numbers", {}, ["3 天", "5 天"]),
    ("code-runs", PYTHON, ["1", "```js\n1\n```", "raise SystemExit('坏')", "raise SystemExit(3)"]),
    ("code-runs", PYTHON | {"value": "1"}, ["raise SystemExit"]),
    ("code-runs", PYTHON | {"timeout_s": 0.05}, ["while 1: pass"]),
    ("command", {"value": "true"}, ["", after_command(1, "坏"), after_command(None, timed_out=True)]),
    ("tool-trajectory", {"value": ["查", "订"]}, [calling(RIGHT, OTHER), calling(OTHER, RIGHT), calling(BARE, BARE)]),
    ("calls-tool", {"value": ["查", "订"]}, [calling(RIGHT), calling(), ""]),
    ("calls-tool", {"value": "{{a1}}"}, [calling()]),
    ("tool-selection", {"value": "{{a1}}"}, [calling(), calling(RIGHT)]),
    ("tool-args", {"value": WANTED}, [calling(), *map(calling, (RIGHT, WRONG, BARE, UNREADABLE))]),
    ("efficiency", {"value": 1}, [calling(), calling(RIGHT, OTHER)]),
    ("tool-schema", {"value": TOOLS}, [calling(RIGHT), calling(OTHER, BARE, UNREADABLE)]),
    ("tool-result-used", {"value": ["气"]}, [calling(), calling(RIGHT), calling(OTHER)]),
    ("recovery", {}, [calling(FAILED), calling(FAILED, RIGHT)]),
    ("progress", {"value": {"一": {"type": "token-f1"}, "二": {"type": "equals"}}}, ["甲", "乙"]),
    ("similar", {}, ["乙"]),
    ("python", {"value": "own.py:check"}, ["甲"]),
]
JUDGED = [
    ("llm-rubric", {"judge": ["宽", "严"]}, ["好"]),
    ("checklist", {}, ["好", "差"]),
    ("checklist", {"value": "{{a1}}"}, ["好"]),
    ("scale", {"value": {"礼貌": "是否礼貌"}}, ["好"]),
    ("faithfulness", {}, ["好", "差", "平"]),
    ("pairwise", {}, ["好", "差", "平", "甲"]),
    ("pairwise", {"against": "baseline"}, ["好"]),
    ("progress", {"value": {"一": {"type": "llm-rubric"}, "二": {"type": "equals"}}}, ["差"]),
]


# Names and values that the reasons quote, and the bare verdicts of a judge that gives no reasoning.
QUOTED_WORDS = ("python", "check", "error", "escape", "NaN", "string", "null", "pass", "fail")
OWN_METRICS = """
def check(case, transcript): return 1
def explain(case, transcript): return 0, transcript.output
"""


def judge(question, reasoning="因为"):
    """Likes 好, dislikes 差, and otherwise picks the first answer."""
    output, first, second = (shown(question.messages, name) for name in ("output", "output_a", "output_b"))
    good = output == "好" and question.model != "严"
    answers = {
        "verdict": "pass" if good else "fail",
        "answer_1": "yes" if good else "no",
        "rating_1": 4,
        "winner": "B" if second == "好" or first == "差" else "A",
        "supported_claims": "<item>对</item>" if good else "",
        "unsupported_claims": "<item>错</item>" if output == "差" else "",
    }
    instructions = question.messages[0]["content"]
    return form(reasoning, **{name: answer for name, answer in answers.items() if f"<{name}>" in instructions})


def curt_judge(question):
    return judge(question, reasoning="")


def reason_of(options, reply, folder=None, ask=judge):
    """Returns the reason as a grade holds it."""
    transcript = Transcript(reply) if isinstance(reply, str) else reply
    judges = Judges(ask, baseline=lambda case: Transcript("乙"), cosines=lambda text, others: [0.5])
    return grade(CASE, transcript, {"甲": build_metric(options, folder)}, judges=judges).marks["甲"].reason


def error_of(options, ask=judge):
    with pytest.raises(MetricError) as raised:
        reason_of(options, "乙", ask=ask)
    return raised.value


def nested_in(value):
    """Yields a reason, and every reason among its arguments."""
    if isinstance(value, Reason):
        yield value
        value = list(value.arguments.values())
    if isinstance(value, list):
        for item in value:
            yield from nested_in(item)


def as_data(reason):
    return [(inner.kind, inner.arguments) for inner in nested_in(reason)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("metrics")
    (path / "own.py").write_text(OWN_METRICS)
    return path


@pytest.fixture(scope="module")
def reasons(folder):
    """The reasons that each type gives."""
    by_type = {name: [] for name in TYPES}
    for table, ask in ((RULES, judge), (JUDGED, judge), (JUDGED, curt_judge)):
        for name, options, replies in table:
            by_type[name] += [reason_of({"type": name} | options, reply, folder, ask) for reply in replies]
    corrected = build_metric({"type": "corrected"})
    for faults in ([None], [*by_type["token-f1"], None]):
        by_type["corrected"].append(corrected.of_second_tries(faults).reason)
    return by_type


@pytest.fixture(scope="module")
def errors():
    with pytest.raises(MetricError) as gone:
        content_of({"path": "没有这个文件"})
    return [
        gone.value,
        error_of({"type": "equals", "weight": 0}),
        error_of({"type": "llm-rubric"}, ask=lambda question: "不详"),
        error_of({"type": "llm-rubric"}, ask=lambda question: Transcript("不", truncated=True)),
    ]


@pytest.mark.parametrize("name", TYPES)
def test_every_reason_is_data_that_can_be_said_in_chinese(reasons, name):
    assert reasons[name]
    for reason in reasons[name]:
        assert isinstance(reason, Reason)
        assert reason.say("zh") != reason
        assert english_in(reason.say("zh"), *QUOTED_WORDS) == []


def test_the_chinese_shows_every_argument(reasons, errors):
    for reason in nested_in([*reasons.values(), [str(error) for error in errors]]):
        for name, argument in reason.arguments.items():
            other = 77 if isinstance(argument, int | float) else "丙丁"
            changed = Reason(reason.kind, **reason.arguments | {name: other})
            assert changed != reason, (reason.kind, name)
            assert changed.say("zh") != reason.say("zh"), (reason.kind, name)


def test_no_message_is_unused(reasons, errors):
    (catalogue,) = Reason.catalogues
    kinds = {}
    for language in ("en", "zh"):
        sections = [path.stem for path in (catalogue / language).iterdir()]
        kinds[language] = {f"{name}.{key}" for name in sections for key in read_section((catalogue,), name, language)}
    assert kinds["zh"] == kinds["en"]

    given = {reason.kind for reason in nested_in([*reasons.values(), [str(error) for error in errors]])}
    # A mistake's message need only be named in the source, and `library` is looked up by its words.
    source = "".join(path.read_text("utf-8") for path in catalogue.parent.rglob("*.py"))
    mistakes = ("metric_option.", "metric_error.", "metric_phrase.unit_", "shape.")
    given |= {kind for kind in kinds["en"] if kind.startswith(mistakes) and f'"{kind}"' in source}
    given |= {kind for kind in kinds["en"] if kind.startswith("library.")}
    for_callers = {"metric.any_turn", "list.bars", "list.commas", "list.named", "list.sentences"}
    # Python names a trailing comma from 3.13 on.
    assert kinds["en"] - given == {*for_callers, "json.fault_comma"}


def test_a_reason_survives_pickling(reasons):
    for name, copies in pickle.loads(pickle.dumps(reasons)).items():
        assert copies == reasons[name]
        assert as_data(copies) == as_data(reasons[name])


def test_a_score_and_a_grade_keep_their_reason_through_pickling():
    metric = build_metric({"type": "contains"})
    score = metric.score(CASE, Transcript("乙"))
    graded = grade(CASE, Transcript("乙"), {"m": metric})
    score, graded = pickle.loads(pickle.dumps((score, graded)))
    assert as_data(score.reason) == as_data(graded.marks["m"].reason) == [("metric.missing", {"items": "甲"})]


def test_an_error_keeps_its_cause_through_pickling(errors):
    kinds = [[kind for kind, _ in as_data(str(error))] for error in pickle.loads(pickle.dumps(errors))]
    assert kinds == [
        ["metric_error.attachment_changed"],
        ["metric_error.no_weight"],
        ["metric_error.metric", "metric_error.judge_unreadable"],
        ["metric_error.metric", "metric_error.judge_cut_short"],
    ]


def test_inversion_keeps_the_reason():
    assert as_data(reason_of({"type": "not-contains"}, "甲")) == [("metric.contains", {"items": "甲"})]


def test_a_checkpoint_and_a_panel_keep_the_reasons_inside_them():
    reason = reason_of({"type": "progress", "value": {"一": {"type": "checklist", "judge": ["宽", "严"]}}}, "好")
    assert [inner.kind for inner in nested_in(reason)] == [
        "metric.checkpoints_missed",
        "metric_phrase.checkpoint",
        "judged.disagree",
        "metric_phrase.vote",
        "judged.all_met",
        "metric_phrase.vote",
        "judged.not_met",
    ]


@pytest.mark.parametrize(
    ("reasoning", "english"),
    [("too\n  short", "not met: 甲. too short"), ("", "not met: 甲."), (" \n", "not met: 甲.")],
)
def test_a_judged_reason_is_one_trimmed_line(reasoning, english):
    assert reason_of({"type": "checklist"}, "差", ask=lambda question: judge(question, reasoning)) == english


def test_a_schema_error_that_the_catalogue_lacks_keeps_its_words():
    reason = reason_of({"type": "is-json", "value": {"items": False}}, "[1]")
    assert reason.say("zh") == "$：Expected at most 0 items but found 1 extra: 1"


@pytest.mark.parametrize(
    "text", ["nothing is missing", "the cart is empty", "it should be red, not blue", "a; b", 'say "hi"', "{0} $1"]
)
def test_the_users_text_in_a_reason_stays(text):
    assert reason_of({"type": "contains", "value": text}, "乙").say("zh") == f"缺少：{text}"
    assert reason_of({"type": "equals"}, text).say("zh") == f'期望 "甲"，实际为 "{text}"'


@pytest.mark.parametrize("text", ["missing: the date", "output is empty", 'expected "a", got "b"'])
def test_the_words_of_a_judge_or_a_python_metric_stay_plain_text(folder, text):
    judged = reason_of({"type": "llm-rubric"}, "乙", ask=lambda question: form(text, verdict="fail"))
    explained = reason_of({"type": "python", "value": "own.py:explain"}, text, folder)
    for reason in (judged, explained):
        assert type(reason) is str
        assert say(reason, "zh") == text

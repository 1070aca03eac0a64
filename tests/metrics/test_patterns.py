"""A user's regular expression ends in time, wherever it runs, and means what it means to Python."""

import json
import re

import jsonschema
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from promptvet_metrics import Case, MetricError, Transcript, build_metric, grade, patterns
from promptvet_metrics.patterns import Pattern
from promptvet_metrics.schemas import schema_validator
from support import calling, tickets, tool_call

ENDLESS, STALLS = r"^(a|aa)+$", "a" * 80 + "!"
DEEP = "(" * 5000 + "a" + ")" * 5000
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
KEYS = {"patternProperties": {ENDLESS: {}}}


@pytest.fixture(autouse=True)
def short_limit(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)


def graded(options, output, messages=()):
    return grade(Case("c", "q"), Transcript(output, list(messages)), {"own": build_metric(options)})


@pytest.mark.parametrize("kind", ["regex", "is-json"])
def test_a_repeat_in_a_repeat_is_answered_on_an_ordinary_sentence(kind):
    pattern, sentence = r"^(\w+\s?)+[.!]$", "Thank you for your order and have a really wonderful day :)"
    if kind == "is-json":
        pattern, sentence = {"pattern": pattern}, json.dumps(sentence)
    assert graded({"type": kind, "value": pattern}, sentence).score == 0


@pytest.mark.parametrize(
    "options",
    [
        {"type": "regex", "value": ENDLESS},
        {"type": "not-regex", "value": ENDLESS, "veto": True},
        {"type": "citations", "pattern": ENDLESS, "value": ["a"]},
        {"type": "progress", "value": [{"type": "regex", "value": ENDLESS}]},
    ],
)
def test_a_time_out_is_an_error(options):
    with pytest.raises(MetricError, match=r'metric "own" failed on case c: the pattern .* timed out'):
        graded(options, STALLS)


@pytest.mark.parametrize(
    "schema",
    [
        {"additionalProperties": {"pattern": ENDLESS}},
        {"additionalProperties": {"not": {"pattern": ENDLESS}}},
        {"propertyNames": {"pattern": ENDLESS}},
        KEYS,
        {"additionalProperties": False, **KEYS},
        {"unevaluatedProperties": False, **KEYS},
        {"$schema": DRAFT_2019, "unevaluatedProperties": False, **KEYS},
        {"$schema": DRAFT_2019, "pattern": ENDLESS, "additionalProperties": {"$ref": "#"}},
        {"additionalProperties": {"$schema": DRAFT_7, "pattern": ENDLESS}},
        {"not": {"$schema": DRAFT_7, **KEYS}},
        {"unevaluatedProperties": False, "allOf": [KEYS]},
        {"unevaluatedProperties": False, "$ref": "#/$defs/keys", "$defs": {"keys": {"$schema": DRAFT_2019, **KEYS}}},
        {"$ref": "#/elsewhere", "elsewhere": {"$schema": DRAFT_7, **KEYS}},
    ],
)
def test_a_time_out_anywhere_in_a_schema_is_an_error(schema):
    with pytest.raises(MetricError, match="timed out"):
        graded({"type": "is-json", "value": schema}, json.dumps({STALLS: STALLS}))


def test_a_time_out_in_a_tools_schema_is_that_cases_error(project, server):
    project.write("train.jsonl", tickets([1]))
    project.configure(agent={"tools": [{"name": "find", "parameters": {"properties": {"q": {"pattern": ENDLESS}}}}]})
    server.script = lambda request: calling(tool_call("find", {"q": STALLS}))
    assert "timed out" in project.eval().json["cases"][0]["error"]


def test_a_schema_that_refers_to_itself_is_an_error():
    with pytest.raises(MetricError, match="leads back to itself"):
        graded({"type": "is-json", "value": {"$ref": "#"}}, "{}")


def schemas_around(inner):
    keys = st.sampled_from(["a", "b", "^a", "b$", ""])
    keywords = {
        **dict.fromkeys(
            ["properties", "patternProperties", "dependentSchemas"], st.dictionaries(keys, inner, max_size=2)
        ),
        **dict.fromkeys(["additionalProperties", "unevaluatedProperties", "if", "then", "else", "not"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], st.lists(inner, min_size=1, max_size=2)),
        "$schema": st.sampled_from([DRAFT_7, DRAFT_2019, DRAFT_2020]),
        "$ref": st.just("#/$defs/shared"),
    }
    chosen = st.lists(st.sampled_from(list(keywords)), min_size=1, max_size=4)
    return chosen.flatmap(lambda names: st.fixed_dictionaries({name: keywords[name] for name in names}))


LEAVES = st.sampled_from([True, False, {"type": "string"}, {"pattern": "^a"}, {"patternProperties": {"^a": {}}}])
VALUES = st.sampled_from([1, "a", "b", {"a": 1}, {"b": "a"}])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    schemas_around(LEAVES | schemas_around(LEAVES)),
    LEAVES,
    st.sampled_from([{}, {"unevaluatedProperties": False}, {"$schema": DRAFT_2019, "unevaluatedProperties": False}]),
    st.dictionaries(st.sampled_from(["a", "b", "ab", "c"]), VALUES),
)
def test_a_schema_gives_the_errors_that_jsonschema_itself_gives(schema, shared, closed, document):
    def errors(validator):
        return sorted((error.json_path, error.message) for error in validator.iter_errors(document))

    schema = {**schema, **closed, "$defs": {"shared": shared}}
    assert errors(schema_validator(schema)) == errors(jsonschema.validators.validator_for(schema)(schema))


@pytest.mark.parametrize(
    ("draft", "anchor", "reference"),
    [
        (DRAFT_2019, {"$recursiveAnchor": True}, {"$recursiveRef": "#"}),
        (DRAFT_2020, {"$dynamicAnchor": "node"}, {"$dynamicRef": "#node"}),
    ],
)
def test_a_key_that_a_recursive_schema_matches_is_evaluated(draft, anchor, reference):
    child = {**reference, "unevaluatedProperties": False}
    schema = {"$schema": draft, **anchor, "patternProperties": {"^a": {}}, "properties": {"child": child}}
    options = {"type": "is-json", "value": schema}
    assert graded(options, '{"child": {"ab": 1}}').score == 1
    assert graded(options, '{"child": {"ba": 1}}').score == 0


def test_other_users_of_jsonschema_keep_pythons_engine():
    graded({"type": "is-json", "value": {"pattern": "a"}}, '"a"')
    assert not jsonschema.Draft202012Validator({"pattern": "a{200000}"}).is_valid("a")


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [(DEEP, "nested over 100 deep"), ("a{1000000000}", "over 100,000 items"), ("((a{99}|b){99}){99}?", "over 100,000")],
    ids=["deep", "count", "nested counts"],
)
@pytest.mark.parametrize(
    "options",
    [
        lambda pattern: {"type": "regex", "value": pattern},
        lambda pattern: {"type": "citations", "pattern": pattern},
        lambda pattern: {"type": "is-json", "value": {"pattern": pattern}},
        lambda pattern: {"type": "tool-schema", "value": [{"name": "f", "parameters": {"pattern": pattern}}]},
        lambda pattern: {"type": "is-json", "value": {"patternProperties": {pattern: {}}}},
    ],
)
def test_a_pattern_past_a_limit_is_refused_briefly(options, pattern, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        build_metric(options(pattern))
    assert len(str(refusal.value)) < 600


@pytest.mark.parametrize("pattern", ["(" * 100 + "a" + ")" * 100, "a{0,1000000000}", r"[(]{0}\({0}" * 200 + "a"])
def test_a_pattern_inside_the_limits_runs(pattern):
    assert Pattern(pattern).search("a")


PIECES = ["a", "e", "{id}", "{e}", "{e<=1}", "{", "}", "{2}", "{,2}", "{1,}", "[{a]", r"\{", "(", ")", "|", "*", r"\b"]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), st.lists(st.sampled_from(PIECES)).map("".join))
def test_a_pattern_finds_what_python_finds(pattern, text):
    try:
        expected = re.search(pattern, text)
    except re.error:
        assume(False)
    found = Pattern(pattern).search(text)
    assert (found and found.span()) == (expected and expected.span())


def test_a_reply_that_trails_off_in_spaces_is_scored():
    assert graded({"type": "is-json", "allow_fence": True}, "```json" + " " * 50_000 + "{").score == 0


def test_a_long_list_is_scored():
    assert graded({"type": "set-precision", "value": [0]}, json.dumps(list(range(50_000)))).score == 1 / 50_000

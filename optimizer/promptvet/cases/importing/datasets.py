"""Imports the test cases of other evaluation tools: DeepEval, Inspect, OpenAI Evals and promptfoo, in that order.

`cases import` calls a `convert_*` function for each row. Anything without an equivalent is added to the row's `lost`
list, and reported. promptfoo takes most of the file, because its assertions become metrics. This test:

    {"vars": {"question": "Capital of France?"}, "assert": [{"type": "icontains", "value": "paris"}]}

becomes this case:

    {"input": "Capital of France?", "question": "Capital of France?", "pass_threshold": 1,
     "metrics": {"assert-icontains": {"type": "contains", "ignore_case": true, "value": "paris"}}}
"""

import csv
import itertools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from promptvet.cases.files import Row
from promptvet.cases.importing.chat_logs import request_in
from promptvet.cases.importing.source import Fields, ImportedRow, listed_under
from promptvet.cases.reading import INPUT_NAMES, as_messages
from promptvet.config.files import as_field, as_json
from promptvet.config.validation import read_metric
from promptvet.errors import InputError
from promptvet.notices import Notice
from promptvet_metrics.records import PLACEHOLDER, as_text, from_cell, is_empty, quote


def convert_deepeval(item: ImportedRow) -> Iterator[Fields]:
    """Yields the case for a DeepEval "golden" (a test case). Raises InputError if it has no input and no turns."""
    turns = from_cell(item.take("turns"))
    if turns:
        opening = {"turns": [_deepeval_turn(turn, item) for turn in turns]}
    elif item.values.get("scenario") and not item.values.get("input"):
        raise InputError(Notice("importing.row_scenario"))
    else:
        opening = {"input": item.take_input("input")}
    yield item.case(
        **opening,
        expected=as_field(item.take_expected("expected_output")),
        output=item.take("actual_output"),
        context=_as_list(item.take("context"), "|"),
        retrieval_context=_as_list(item.take("retrieval_context"), "|"),
        expected_tools=_deepeval_tool_calls(item.take("expected_tools")),
        tools_called=_deepeval_tool_calls(item.take("tools_called")),
    )


def _deepeval_turn(turn: Fields, item: ImportedRow) -> Fields:
    """Returns one turn of a conversation. Only the text of an assistant's turn is kept, as the reference reply."""
    filled = {key: value for key, value in turn.items() if not is_empty(value)}
    if turn.get("role") != "assistant":
        return filled
    item.lost += [Notice("importing.part_of_turns", key=key) for key in filled if key not in ("role", "content")]
    return {"role": "assistant", "content": turn.get("content")}


def _deepeval_tool_calls(value: Any) -> list[Fields] | None:
    if value is None:
        return None
    calls = []
    for tool in _as_list(value, ";"):
        if not isinstance(tool, dict):
            calls.append({"name": tool})
        elif args := tool.get("inputParameters") or tool.get("input_parameters"):
            calls.append({"name": tool["name"], "args": args})
        else:
            calls.append({"name": tool["name"]})
    return calls


def convert_inspect(item: ImportedRow) -> Iterator[Fields]:
    """Yields the case for an Inspect sample. Raises InputError if it has no input."""
    for name in ("sandbox", "files", "setup"):
        if item.take(name):
            item.lost.append(Notice("importing.part_own", name=name))
    yield item.case(
        input=_text_or_messages(item.take_input("input", "question")),
        expected=_accepted_answers(item.take_expected("target", "answer")),
        choices=_as_list(item.take("choices"), ","),
    )


def convert_openai_evals(item: ImportedRow) -> Iterator[Fields]:
    """Yields the case for an OpenAI Evals sample. Raises InputError if it has no input."""
    yield item.case(
        input=_text_or_messages(item.take_input("input")),
        expected=_accepted_answers(item.take_expected("ideal")),
    )


def _text_or_messages(value: Any) -> Any:
    messages = as_messages(value)
    return request_in(messages) if messages else as_field(value)


def _accepted_answers(value: Any) -> Any:
    """Returns the one right answer, or a list of which any is right."""
    value = as_field(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _as_list(value: Any, separator: str) -> Any:
    """Returns a list that a table's cell holds, as JSON or with a separator."""
    value = from_cell(value)
    return [text.strip() for text in value.split(separator)] if isinstance(value, str) else value


PROMPTFOO_COLUMNS = ["__expected", "__expected1", *INPUT_NAMES]
# The most cases that the lists in one promptfoo test's `vars` may expand to.
MAX_COMBINATIONS = 100_000

# The equivalent promptvet metric for each type of promptfoo assertion.
ASSERTION_METRICS: dict[str, Fields] = {
    "equals": {"type": "equals"},
    "contains": {"type": "contains"},
    "contains-all": {"type": "contains-all"},
    "contains-any": {"type": "contains-any"},
    "icontains": {"type": "contains", "ignore_case": True},
    "icontains-all": {"type": "contains-all", "ignore_case": True},
    "icontains-any": {"type": "contains-any", "ignore_case": True},
    "regex": {"type": "regex"},
    "starts-with": {"type": "starts-with"},
    "is-json": {"type": "is-json"},
    "llm-rubric": {"type": "llm-rubric"},
    "model-graded-closedqa": {"type": "llm-rubric"},
    "context-faithfulness": {"type": "faithfulness"},
    "latency": {"type": "latency"},
    "cost": {"type": "cost"},
}
# The metric's option that an assertion's `threshold` becomes. Other types' thresholds are not imported.
THRESHOLD_OPTIONS = {"latency": "max", "cost": "max", "context-faithfulness": "threshold"}
# The short names that promptfoo allows for types in a table's cell.
ASSERTION_ALIASES = {"grade": "llm-rubric", "fn": "javascript", "eval": "javascript", "file": "file"}

# promptfoo's other types. They are recognised so that a cell such as "python:..." is not taken for text to equal.
_UNSUPPORTED_ASSERTION = re.compile(
    r"javascript|python|ruby|webhook|similar|levenshtein|rouge-n|bleu|gleu|meteor|perplexity(-score)?|classifier"
    r"|moderation|guardrails|factuality|g-eval|pi|answer-relevance|select-best|max-score|word-count|finish-reason"
    r"|tool-call-f1|search-rubric|conversation-relevance|(model-graded|context|trace|is-valid)-[a-z-]+"
    r"|(is|contains)-(json|xml|html|sql|refusal)"
)
# An assertion in a table's cell, such as `not-similar(0.8):text`.
_ASSERTION_CELL = re.compile(
    r"(?P<negation>not-)?(?P<type>[a-z0-9-]+)(?:\((?P<threshold>[0-9.]+)\))?(?::(?P<value>.*))?", re.DOTALL
)
_IMPORTED_TEST_KEYS = {"vars", "assert", "description", "metadata", "threshold", "providerOutput", "ownVars"}


def promptfoo_tests(rows: list[Row]) -> Iterator[Row]:
    """Yields a row for each promptfoo test, with its configuration's `defaultTest` added to it."""
    for row in rows:
        configuration = row.values if isinstance(row.values, dict) else {}
        if configuration.get("scenarios") and configuration.get("tests"):
            # Scenarios cannot be imported. As a row of their own, they are reported as skipped.
            yield Row(f"{row.place}: scenarios", {"scenarios": configuration["scenarios"]})
        default_test = configuration.get("defaultTest")
        for test in listed_under("tests", [row], "test"):
            if default_test and isinstance(test.values, dict):
                yield Row(test.place, _with_defaults(test.values, default_test))
            else:
                yield test


def _with_defaults(test: Fields, default_test: Any) -> Fields:
    """Returns the test merged with `defaultTest`.

    The added key `ownVars` lists the variables that the test itself sets, as the input is looked for among those.
    """
    if not isinstance(default_test, dict):
        # It names a file. As an unknown key of the test, it is reported as left out.
        return {"defaultTest": default_test, **test}
    variables = {**(default_test.get("vars") or {}), **(test.get("vars") or {})}
    assertions = [*(default_test.get("assert") or []), *(test.get("assert") or [])]
    merged = {"vars": variables, "assert": assertions, "ownVars": list(test.get("vars") or variables)}
    return default_test | test | merged


def convert_promptfoo(item: ImportedRow) -> Iterator[Fields]:
    """Yields the cases for a promptfoo test. As in promptfoo, a variable with a list of texts makes a case of each.

    Raises InputError if the test has no variables, or they make too many cases.
    """
    if item.values.keys() & {"tests", "scenarios"}:
        raise InputError("has its tests in scenarios or in other files. Import each as a plain list.")
    test = item.values if item.values.keys() & {"vars", "assert"} else _test_from_table(item.values)
    item.lost += [f"{key}: {quote(test[key], 60)}" for key in test if key not in _IMPORTED_TEST_KEYS and test[key]]
    variables = _variables(test, item)
    metrics = _metrics(test.get("assert") or [], item)

    for combination in _combinations(variables):
        row = ImportedRow(combination, item.input, item.expected)
        case_input = _promptfoo_input(row, test.get("ownVars") or variables)
        expected = row.take_expected("expected")
        row.values.setdefault("description", test.get("description"))
        row.values.setdefault("metadata", test.get("metadata"))
        yield row.case(
            input=case_input,
            expected=_value_to_equal(metrics) if expected is None else expected,
            output=test.get("providerOutput"),
            metrics=metrics or None,
            # With no threshold, promptfoo passes a test only if every assertion holds.
            pass_threshold=min(1, float(test.get("threshold") or 1)) if metrics else None,
        )


def _variables(test: Fields, item: ImportedRow) -> Fields:
    written = test.get("vars")
    if not written or not isinstance(written, dict):
        raise InputError(Notice("importing.row_no_vars"))
    variables = {name: as_field(value) for name, value in written.items()}
    for name, value in variables.items():
        if "file://" in as_text(value):
            item.lost.append(Notice("importing.part_file", name=name, value=str(value)))
    return variables


def _combinations(variables: Fields) -> Iterator[Fields]:
    """Yields the Cartesian product of the variables: `{"a": ["x", "y"], "b": 1}` gives a=x, b=1 and a=y, b=1."""
    choices = []
    for value in variables.values():
        is_list_of_texts = isinstance(value, list) and value and isinstance(value[0], str)
        choices.append(value if is_list_of_texts else [value])
    if math.prod(map(len, choices)) > MAX_COMBINATIONS:
        raise InputError(f"its lists in `vars` make over {MAX_COMBINATIONS:,} cases. Shorten them.")
    for values in itertools.product(*choices):
        yield dict(zip(variables, values, strict=True))


def _promptfoo_input(row: ImportedRow, test_variables: Collection[str]) -> Any:
    """Returns a test's input, which promptfoo does not mark among the variables.

    The input is the variable that `--input` names, or else one of `test_variables` with a common name such as
    "question", or else all of `test_variables` together. The variable also stays a field, as prompts and assertions may
    refer to it.
    """
    if row.input:
        value = ImportedRow(dict(row.values), row.input, None).take_input()
    else:
        variables = {name: value for name, value in row.values.items() if name in test_variables}
        value = ImportedRow(dict(variables), None, None).take(*INPUT_NAMES)
        if value is None:
            value = _variables_as_input(variables)
    if row.values.get("input") == value:
        del row.values["input"]
    return as_text(value) if isinstance(value, dict) else value


def _variables_as_input(variables: Fields) -> Any:
    """Returns the value of the only variable or, if there are several, a "name: value" line for each."""
    filled = {name: value for name, value in variables.items() if not is_empty(value) and name != "expected"}
    if len(filled) == 1:
        return next(iter(filled.values()))
    return "\n".join(f"{name}: {as_text(value)}" for name, value in filled.items())


def _value_to_equal(metrics: dict[str, Fields]) -> Any:
    """Returns the value of the first `equals` metric that is no template, to serve as the expected answer."""
    values = [
        options["value"] for options in metrics.values() if options["type"] == "equals" and "{{" not in as_text(options)
    ]
    return values[0] if values else None


def _test_from_table(cells: Fields) -> Fields:
    """Returns the test in a table's row, where the columns that are not variables start with `__`."""
    test: Fields = {"vars": {}, "assert": [], "metadata": {}}
    for column, cell in cells.items():
        if not column.startswith("__"):
            test["vars"][column] = cell
        elif is_empty(cell):
            continue
        elif column.casefold().startswith("__expected"):
            test["assert"].append(_assertion_in_cell(as_text(cell).strip()) | {"metric": cells.get("__metric")})
        elif match := re.fullmatch(r"__metadata:(?P<key>.+?)(?P<list>\[\])?", column, re.IGNORECASE):
            test["metadata"][match["key"]] = _split_at_commas(cell) if match["list"] else cell
        elif column != "__metric":
            test[column.removeprefix("__")] = cell
    return test


def _split_at_commas(cell: str) -> list[str]:
    """Splits a cell at each comma that is neither in quotes nor escaped with a backslash."""
    if '"' in cell and "\n" not in cell:
        return [text.strip() for text in next(csv.reader([cell], skipinitialspace=True, escapechar="\\"))]
    return [text.strip().replace("\\,", ",") for text in re.split(r"(?<!\\),", cell)]


def _assertion_in_cell(cell: str) -> Fields:
    """Parses a cell such as "contains:Paris". A cell that starts with no promptfoo type is an `equals` assertion."""
    match = _ASSERTION_CELL.fullmatch(cell)
    if not match or not _is_assertion_type(match["type"], has_value=bool(match["value"])):
        return {"type": "equals", "value": cell}
    kind = ASSERTION_ALIASES.get(match["type"], match["type"])
    value: Any = (match["value"] or "").strip()
    if kind.endswith(("-all", "-any")):
        value = _split_at_commas(value)
    elif kind == "is-json":
        value = from_cell(value)
    return {"type": (match["negation"] or "") + kind, "value": value, "threshold": match["threshold"]}


def _is_assertion_type(name: str, has_value: bool) -> bool:
    if name in ASSERTION_ALIASES:
        return has_value
    return name in ASSERTION_METRICS or bool(_UNSUPPORTED_ASSERTION.fullmatch(name))


def _metrics(assertions: list[Any], item: ImportedRow) -> dict[str, Fields]:
    """Returns a metric for each assertion, by name. One that has no equivalent is listed in `item.lost`."""
    metrics: dict[str, Fields] = {}
    for assertion in assertions:
        try:
            options = _metric_options(assertion, item)
        except InputError as error:
            value = assertion.get("value") or assertion.get("assert") or assertion.get("$ref") or ""
            shown = f"{assertion.get('type', '')} {quote(value, 60)}"
            why = error.problems[0] if len(error.problems) == 1 else str(error)
            item.lost.append(Notice("importing.part_assertion", assertion=shown, why=why))
            continue
        name = str(assertion.get("metric") or f"assert-{assertion['type'].strip().lower()}")
        metrics[_unused_name(name, metrics)] = options
    return metrics


def _unused_name(name: str, used: Collection[str]) -> str:
    if name not in used:
        return name
    numbered = (f"{name}-{number}" for number in itertools.count(2))
    return next(candidate for candidate in numbered if candidate not in used)


def _metric_options(assertion: Fields, item: ImportedRow) -> Fields:
    """Returns the options of the metric that scores as the assertion does. Raises InputError if there is none."""
    written_type = str(assertion.get("type")).strip().lower()
    kind = written_type.removeprefix("not-")
    if kind not in ASSERTION_METRICS:
        raise InputError(Notice("importing.why_no_equivalent"))
    if assertion.keys() & {"transform", "contextTransform"}:
        raise InputError(Notice("importing.why_transform"))
    value = as_field(assertion.get("value"))
    if re.search(r"file://|\{[{%]", PLACEHOLDER.sub("", as_text(value))):
        raise InputError(Notice("importing.why_code"))

    options = dict(ASSERTION_METRICS[kind])
    if kind != written_type:
        options["type"] = f"not-{options['type']}"
    if not is_empty(value):
        options["value"] = value
    if "weight" in assertion:
        options["weight"] = as_json(assertion["weight"])
    threshold = as_json(assertion.get("threshold"))
    if threshold is not None and kind in THRESHOLD_OPTIONS:
        options[THRESHOLD_OPTIONS[kind]] = float(threshold)
    elif threshold is not None:
        item.lost.append(Notice("importing.part_threshold", assertion=written_type))
    for key in ("provider", "rubricPrompt", "config"):
        if key in assertion:
            item.lost.append(Notice("importing.part_of_assertion", key=key, assertion=written_type))

    # Building the metric checks its options.
    read_metric(written_type, options, Path())
    return options

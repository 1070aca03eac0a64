"""Other tools' test cases: promptfoo's, DeepEval's, Inspect's and OpenAI Evals'."""

import csv
import itertools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from promptvet.cases.importing.chat_logs import request_in
from promptvet.cases.importing.source import Fields, Item, listed_under
from promptvet.cases.reading import INPUT_NAMES, as_messages
from promptvet.cases.tables import Row
from promptvet.config.files import MOST_COMBINATIONS, as_field, as_json
from promptvet.config.validation import read_metric
from promptvet.errors import InputError
from promptvet_metrics.values import PLACEHOLDER, as_text, from_cell, is_empty, quote

COLUMNS = ["__expected", "__expected1", *INPUT_NAMES]
SAME = ("equals", "contains", "contains-all", "contains-any", "regex", "starts-with", "is-json", "llm-rubric")
TYPES: dict[str, Fields] = {name: {"type": name} for name in (*SAME, "latency", "cost")}
TYPES |= {f"i{name}": {"type": name, "ignore_case": True} for name in SAME if name.startswith("contains")}
TYPES |= {"model-graded-closedqa": {"type": "llm-rubric"}, "context-faithfulness": {"type": "faithfulness"}}
ALIASES = {"grade": "llm-rubric", "fn": "javascript", "eval": "javascript", "file": "file"}
# In a table, a cell that starts with none of promptfoo's types is the text to equal.
_OTHER_TYPES = re.compile(
    r"javascript|python|ruby|webhook|similar|levenshtein|rouge-n|bleu|gleu|meteor|perplexity(-score)?|classifier"
    r"|moderation|guardrails|factuality|g-eval|pi|answer-relevance|select-best|max-score|word-count|finish-reason"
    r"|tool-call-f1|search-rubric|conversation-relevance|(model-graded|context|trace|is-valid)-[a-z-]+"
    r"|(is|contains)-(json|xml|html|sql|refusal)"
)
_CELL = re.compile(r"(not-)?([a-z0-9-]+)(?:\(([0-9.]+)\))?(?::(.*))?", re.DOTALL)
_TEST_KEYS = {"vars", "assert", "description", "metadata", "threshold", "providerOutput", "ownVars"}


def tests_in(rows: list[Row]) -> Iterator[Row]:
    """A configuration's `defaultTest` is added to each of its tests."""
    for row in rows:
        default = row.values.get("defaultTest") if isinstance(row.values, dict) else None
        if isinstance(row.values, dict) and row.values.get("scenarios") and row.values.get("tests"):
            yield Row(f"{row.place}: scenarios", {"scenarios": row.values["scenarios"]})
        for test in listed_under("tests", [row], "test"):
            if not default or not isinstance(own := test.values, dict):
                yield test
            elif isinstance(default, dict):
                variables = {**(default.get("vars") or {}), **(own.get("vars") or {})}
                assertions = [*(default.get("assert") or []), *(own.get("assert") or [])]
                yield Row(
                    test.place,
                    default
                    | own
                    | {"vars": variables, "assert": assertions, "ownVars": list(own.get("vars") or variables)},
                )
            else:
                yield Row(test.place, {"defaultTest": default, **own})


def convert_promptfoo(item: Item) -> Iterator[Fields]:
    """A variable that is a list of texts makes a case of each, as it does in promptfoo."""
    if item.values.keys() & {"tests", "scenarios"}:
        raise InputError("has its tests in scenarios or in other files. Import each as a plain list.")
    test = item.values if item.values.keys() & {"vars", "assert"} else _from_table(item.values)
    item.lost += [f"{key}: {quote(test[key], 60)}" for key in test if key not in _TEST_KEYS and test[key]]
    if not isinstance(variables := test.get("vars") or {}, dict) or not variables:
        raise InputError("has no `vars` of its own, so it has no input.")
    variables = {name: as_field(value) for name, value in variables.items()}
    item.lost += [f"the file behind {name}: {each}" for name, each in variables.items() if "file://" in as_text(each)]
    metrics = _metrics(test.get("assert") or [], item)
    equal = [each["value"] for each in metrics.values() if each["type"] == "equals" and "{{" not in as_text(each)]
    choices = [v if isinstance(v, list) and v and isinstance(v[0], str) else [v] for v in variables.values()]
    if math.prod(map(len, choices)) > MOST_COMBINATIONS:
        raise InputError(f"its lists in `vars` make over {MOST_COMBINATIONS:,} cases. Shorten them.")
    for values in itertools.product(*choices):
        row = Item(dict(zip(variables, values, strict=True)), item.input, item.expected)
        said = _input(row, test.get("ownVars") or variables)
        expected = row.take_expected("expected")
        row.values |= {"description": test.get("description")} if "description" not in row.values else {}
        row.values |= {"metadata": test.get("metadata")} if "metadata" not in row.values else {}
        yield row.case(
            input=said,
            expected=next(iter(equal), None) if expected is None else expected,
            output=test.get("providerOutput"),
            metrics=metrics or None,
            # With no threshold, promptfoo passes a test only if every assertion holds.
            pass_threshold=min(1, float(test.get("threshold") or 1)) if metrics else None,
        )


def _input(row: Item, own: Collection[str]) -> Any:
    """One of the test's `own` variables. It stays a field too, for the prompts and assertions that name it."""
    values = {name: each for name, each in row.values.items() if name in own or row.input}
    chosen = Item(dict(values), row.input, None)
    said = chosen.take_input() if row.input else chosen.take(*INPUT_NAMES)
    filled = {name: each for name, each in values.items() if not is_empty(each) and name != "expected"}
    if said is None and len(filled) > 1:
        said = "\n".join(f"{name}: {as_text(each)}" for name, each in filled.items())
    said = next(iter(filled.values()), "") if said is None else said
    if row.values.get("input") == said:
        del row.values["input"]
    return as_text(said) if isinstance(said, dict) else said


def _from_table(cells: Fields) -> Fields:
    test: Fields = {"vars": {}, "assert": [], "metadata": {}}
    for column, cell in cells.items():
        if not column.startswith("__"):
            test["vars"][column] = cell
        elif is_empty(cell):
            continue
        elif column.casefold().startswith("__expected"):
            test["assert"].append(_assertion(as_text(cell).strip()) | {"metric": cells.get("__metric")})
        elif found := re.fullmatch(r"__metadata:(.+?)(\[\])?", column, re.IGNORECASE):
            test["metadata"][found[1]] = _split(cell) if found[2] else cell
        elif column != "__metric":
            test[column.removeprefix("__")] = cell
    return test


def _split(cell: str) -> list[str]:
    if '"' in cell and "\n" not in cell:
        return [each.strip() for each in next(csv.reader([cell], skipinitialspace=True, escapechar="\\"))]
    return [each.strip().replace("\\,", ",") for each in re.split(r"(?<!\\),", cell)]


def _assertion(cell: str) -> Fields:
    found = _CELL.fullmatch(cell)
    if not found or not (found[2] in TYPES or (found[2] in ALIASES and found[4]) or _OTHER_TYPES.fullmatch(found[2])):
        return {"type": "equals", "value": cell}
    kind, text = ALIASES.get(found[2], found[2]), (found[4] or "").strip()
    value = _split(text) if kind.endswith(("-all", "-any")) else from_cell(text) if kind == "is-json" else text
    return {"type": (found[1] or "") + kind, "value": value, "threshold": found[3]}


def _metrics(assertions: list[Any], item: Item) -> dict[str, Fields]:
    metrics: dict[str, Fields] = {}
    for assertion in assertions:
        try:
            options = _metric(assertion, item)
        except InputError as error:
            shown = assertion.get("value") or assertion.get("assert") or assertion.get("$ref") or ""
            item.lost.append(f"the assertion {assertion.get('type', '')} {quote(shown, 60)}: {error}")
            continue
        name = str(assertion.get("metric") or f"assert-{assertion['type'].strip().lower()}")
        metrics[next(each for n in itertools.count(1) if (each := name + f"-{n}" * (n > 1)) not in metrics)] = options
    return metrics


def _metric(assertion: Fields, item: Item) -> Fields:
    """Raises InputError if no metric here would score as it does."""
    written = str(assertion.get("type")).strip().lower()
    if (kind := written.removeprefix("not-")) not in TYPES:
        raise InputError("it has no equivalent. Write a `python` metric, or use a judge.")
    value, threshold = as_field(assertion.get("value")), as_json(assertion.get("threshold"))
    if assertion.keys() & {"transform", "contextTransform"}:
        raise InputError("it transforms the output with code.")
    if re.search(r"file://|\{[{%]", PLACEHOLDER.sub("", as_text(value))):
        raise InputError("its value is a file or a template with code.")
    options = TYPES[kind] | {"type": "not-" * (kind != written) + TYPES[kind]["type"]}
    options |= {} if is_empty(value) else {"value": value}
    options |= {"weight": as_json(assertion["weight"])} if "weight" in assertion else {}
    if threshold is not None and kind in ("latency", "cost", "context-faithfulness"):
        options["threshold" if kind == "context-faithfulness" else "max"] = float(threshold)
    elif threshold is not None:
        item.lost.append(f"the threshold of the assertion {written}, which here passes or fails")
    item.lost += [
        f"the {key} of the assertion {written}" for key in ("provider", "rubricPrompt", "config") if key in assertion
    ]
    read_metric(written, options, Path())
    return options


def deepeval(item: Item) -> Iterator[Fields]:
    turns = from_cell(item.take("turns"))
    if not turns and item.values.get("scenario") and not item.values.get("input"):
        raise InputError("is a scenario for a simulated user, with no turns. Write its turns.")
    said = {"turns": [_turn(each, item) for each in turns]} if turns else {"input": item.take_input("input")}
    yield item.case(
        **said,
        expected=as_field(item.take_expected("expected_output")),
        output=item.take("actual_output"),
        context=_texts(item.take("context"), "|"),
        retrieval_context=_texts(item.take("retrieval_context"), "|"),
        expected_tools=_calls(item.take("expected_tools")),
        tools_called=_calls(item.take("tools_called")),
    )


def inspect(item: Item) -> Iterator[Fields]:
    item.lost += [f"its {name}" for name in ("sandbox", "files", "setup") if item.take(name)]
    yield item.case(
        input=_said(item.take_input("input", "question")),
        expected=_answers(item.take_expected("target", "answer")),
        choices=_texts(item.take("choices"), ","),
    )


def openai_evals(item: Item) -> Iterator[Fields]:
    yield item.case(input=_said(item.take_input("input")), expected=_answers(item.take_expected("ideal")))


def _said(value: Any) -> Any:
    messages = as_messages(value)
    return request_in(messages) if messages else as_field(value)


def _answers(value: Any) -> Any:
    """A list means any of its answers."""
    value = as_field(value)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _texts(value: Any, separator: str) -> Any:
    value = from_cell(value)
    return [each.strip() for each in value.split(separator)] if isinstance(value, str) else value


def _calls(value: Any) -> list[Any] | None:
    if value is None:
        return None
    calls = []
    for each in _texts(value, ";"):
        args = (each.get("inputParameters") or each.get("input_parameters")) if isinstance(each, dict) else None
        calls.append({"name": each["name"] if isinstance(each, dict) else each} | ({"args": args} if args else {}))
    return calls


def _turn(turn: Fields, item: Item) -> Fields:
    """Of the assistant's turn, only its text has a place: it is the reference answer."""
    filled = {key: value for key, value in turn.items() if not is_empty(value)}
    if turn.get("role") != "assistant":
        return filled
    item.lost += [f"the {key} of the assistant's turns" for key in filled if key not in ("role", "content")]
    return {"role": "assistant", "content": turn.get("content")}

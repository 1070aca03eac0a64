"""Imports promptfoo's tests. A test passes the same answers here as there, or else it is left out and listed.

    {"vars": {"question": "Capital of France?"}, "assert": [{"type": "icontains", "value": "paris"}]}

becomes this case:

    {"input": "Capital of France?", "question": "Capital of France?", "pass_threshold": 1,
     "metrics": {"assert-icontains": {"type": "contains", "ignore_case": true, "value": "paris"}}}

The file has four parts: finding the tests, a test's variables, a test that is a table's row, and the assertions.
"""

import csv
import glob
import itertools
import math
import mimetypes
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from promptvet.cases.files import CaseFile, Row, case_file, has_known_format
from promptvet.cases.importing.source import Fields, ImportedRow, container_place
from promptvet.cases.reading import INPUT_NAMES, as_messages
from promptvet.cases.tables import TableFile
from promptvet.config.files import as_field, as_json, parse_yaml, read_text
from promptvet.config.validation import read_metric
from promptvet.errors import InputError, Problems
from promptvet.notices import Notice
from promptvet_metrics.records import PLACEHOLDER, as_text, from_cell, is_empty, quote, reach, wrap_in_list

COLUMNS = ["__expected", "__expected1", *INPUT_NAMES]
FILE = "file://"
# The most cases that the lists in one test's `vars` may expand to.
MAX_COMBINATIONS = 100_000
# The keys of a test, and of its `options`, that are imported. `ownVars` is added by `_with_defaults`.
IMPORTED_KEYS = {"vars", "assert", "description", "metadata", "threshold", "providerOutput", "ownVars", "options"}
IMPORTED_OPTIONS = {"disableVarExpansion", "disableDefaultAsserts"}
# These say which models to use and how to run them, as an experiment does here. Any other key changes what is tested.
RUN_KEYS = {"provider", "providers", "prompts", "repeat", "runSerially", "config"}

_SCRIPT = re.compile(r"\.(?:py|rb|[cm]?[jt]s)(?::[\w.]+)?$")


def read_tests(file: CaseFile) -> Iterator[Row]:
    """Yields each test in a file, or in the files that it names, with its configuration's `defaultTest` added."""
    folder = file.path.parent
    for row in file.read():
        configuration = row.values if isinstance(row.values, dict) else {}
        if not configuration.keys() & {"tests", "scenarios"}:
            yield from _tests_in(row, file, {})
            continue
        place = container_place(row)
        if configuration.get("scenarios"):
            yield Row(f"{place}: scenarios", InputError(Notice("importing.row_scenarios")))
        defaults = configuration.get("defaultTest") or {}
        problems = Problems()
        with problems.collect(f"{place}: defaultTest"):
            defaults = _with_vars_read(
                _merged_files(defaults, folder) if isinstance(defaults, str) else defaults, folder
            )
        problems.raise_any()
        for number, entry in enumerate(wrap_in_list(configuration.get("tests") or []), 1):
            yield from _tests_in(Row(Notice("importing.place_test", file=place, number=number), entry), file, defaults)


def _tests_in(entry: Row, file: CaseFile, defaults: Fields) -> Iterator[Row]:
    """Yields the test that an entry is, or the tests in the files that it names."""
    name = entry.values
    is_table = isinstance(file, TableFile)
    if isinstance(name, dict) and "path" in name and name.keys() <= {"path", "config"} and not is_table:
        name = name["path"]
    if not isinstance(name, str):
        yield _with_defaults(entry, defaults, file)
        return
    pattern, _, sheet = name.removeprefix(FILE).partition("#")
    try:
        if "://" in pattern or not (has_known_format(Path(pattern)) or pattern.endswith("*")):
            raise InputError(Notice("importing.row_tests_elsewhere", name=name))
        for path in _files(pattern, file.path.parent):
            named = case_file(path, replace(file.layout, sheet=sheet or file.layout.sheet))
            yield from (_with_defaults(row, defaults, named) for row in named.read())
    except InputError as error:
        yield Row(entry.place, error)


def _with_defaults(row: Row, defaults: Fields, file: CaseFile) -> Row:
    """Returns the test in a row, merged with `defaultTest`. Its `ownVars` are those among which the input is."""
    if not isinstance(row.values, dict):
        return row
    try:
        is_test = row.values.keys() & {"vars", "assert"} and not isinstance(file, TableFile)
        test = _with_vars_read(row.values if is_test else _test_from_table(row.values), file.path.parent)
        merged = {key: (defaults.get(key) or {}) | (test.get(key) or {}) for key in ("vars", "options", "metadata")}
        inherited = [] if as_json(merged["options"].get("disableDefaultAsserts")) else defaults.get("assert") or []
        own = {"assert": [*inherited, *(test.get("assert") or [])], "ownVars": list(test.get("vars") or merged["vars"])}
    except InputError as error:
        return Row(row.place, error)
    except (AttributeError, TypeError, ValueError) as error:
        return Row(row.place, InputError(Notice("importing.row_other_format", format="promptfoo", error=repr(error))))
    return Row(row.place, defaults | test | merged | own)


def _with_vars_read(test: Fields, folder: Path) -> Fields:
    """Returns a test whose `vars` are an object, as they may instead name the files that hold them."""
    names = test.get("vars")
    return test | {"vars": _merged_files(names, folder)} if isinstance(names, (str, list)) else test


def _merged_files(names: Any, folder: Path) -> Fields:
    merged: Fields = {}
    for path in (path for name in wrap_in_list(names) for path in _files(str(name), folder)):
        value = parse_yaml(read_text(path), path).value
        if not isinstance(value, dict):
            raise InputError(Notice("importing.row_file_unread", name=str(path)))
        merged |= value
    return merged


def _files(pattern: str, folder: Path) -> list[Path]:
    """Returns the files that a path or a glob names, from `folder`. Raises InputError if there are none."""
    name = pattern.removeprefix(FILE)
    names = [name] if (folder / name).is_file() else sorted(glob.glob(name, root_dir=folder, recursive=True))  # noqa: PTH207 (may be absolute)
    paths = [folder / match for match in names if (folder / match).is_file()]
    if not paths:
        raise InputError(Notice("importing.row_file_missing", name=str(folder / name)))
    return paths


def convert(item: ImportedRow) -> Iterator[Fields]:
    """Yields the cases for a test of `read_tests`. Raises InputError if they would not test the same thing."""
    test = item.values
    options = test.get("options") or {}
    others = {key: value for key, value in test.items() if key not in IMPORTED_KEYS}
    others |= {key: value for key, value in options.items() if key not in IMPORTED_OPTIONS}
    for key in filter(others.get, others):
        if key not in RUN_KEYS:
            raise InputError(Notice("importing.row_key", key=key, value=quote(others[key], 60)))
        item.lost.append(Notice("list.named", name=key, reason=quote(others[key], 60)))
    if not test.get("vars"):
        raise InputError(Notice("importing.row_no_vars"))

    for variables in _combinations(test["vars"], not as_json(options.get("disableVarExpansion")), item.folder):
        metrics = _metrics(test.get("assert") or [], variables, item)
        row = ImportedRow(variables, item.input, item.expected)
        case_input = _input(row, test.get("ownVars") or list(variables))
        expected = row.take_expected("expected")
        if expected is None:
            expected = next((metric["value"] for metric in metrics.values() if metric["type"] == "equals"), None)
        row.values.setdefault("description", test.get("description"))
        row.values.setdefault("metadata", test.get("metadata"))
        scoring = _scoring(metrics, float(test.get("threshold") or 0)) if metrics else {}
        yield row.case(input=case_input, expected=expected, output=test.get("providerOutput"), **scoring)


def _combinations(written: Fields, expands: bool, folder: Path) -> Iterator[Fields]:
    """Yields the variables as a prompt would get them: once for each text in a list, and each file of a glob."""
    choices = []
    for value in map(as_field, written.values()):
        if expands and isinstance(value, list) and value and isinstance(value[0], str):
            choices.append([_loaded(choice, folder) for choice in value])
        elif expands and isinstance(value, str) and value.startswith(FILE) and not _SCRIPT.search(value):
            choices.append([_file_text(path) for path in _files(value, folder)])
        else:
            choices.append([_loaded(value, folder)])
    if math.prod(map(len, choices)) > MAX_COMBINATIONS:
        raise InputError(Notice("importing.row_too_many", limit=MAX_COMBINATIONS))
    for values in itertools.product(*choices):
        variables = dict(zip(written, values, strict=True))
        yield {
            name: _filled(value, variables) if isinstance(value, str) else value for name, value in variables.items()
        }


def _loaded(value: Any, folder: Path) -> Any:
    """Returns a variable's value, or the text of the file that it names. Raises InputError if it needs code."""
    if isinstance(value, str) and value.startswith(FILE) and not _SCRIPT.search(value):
        return _file_text(folder / value.removeprefix(FILE))
    if re.search(r'\A(?:file://|package:\S+:\w+\Z)|"file://', as_text(value)):
        raise InputError(Notice("importing.row_file_unread", name=as_text(value)))
    return value


def _file_text(path: Path) -> str:
    media_type = mimetypes.guess_type(path.name)[0] or ""
    if media_type.startswith("image/") or media_type == "application/pdf":
        raise InputError(Notice("importing.row_attachment", name=str(path)))
    if _SCRIPT.search(path.name):
        raise InputError(Notice("importing.row_file_unread", name=str(path)))
    text = read_text(path)
    return as_text(as_json(parse_yaml(text, path).value)) if path.suffix in (".yaml", ".yml") else text.strip()


def _filled(template: str, variables: Fields, depth: int = 5) -> str:
    """Returns a text with each `{{name}}` filled in. Raises InputError if it takes promptfoo's template engine."""

    def value_of(placeholder: re.Match[str]) -> str:
        value = reach(variables, placeholder[1])
        if not depth or not isinstance(value, (str, int, float)):
            raise InputError(Notice("importing.why_template", text=quote(placeholder[0], 60)))
        return _filled(as_text(value), variables, depth - 1)

    if code := re.search(r"\{[{%].*", PLACEHOLDER.sub("", template)):
        raise InputError(Notice("importing.why_template", text=quote(code[0], 60)))
    return PLACEHOLDER.sub(value_of, template)


def _input(row: ImportedRow, test_variables: Collection[str]) -> Any:
    """Returns a test's input, which promptfoo does not mark among the variables.

    The input is the variable that `--input` names, or else one of `test_variables` with a common name such as
    "question", or else all of `test_variables` together. The variable also stays a field, for prompts that refer to it.
    """
    if row.input:
        value = ImportedRow(dict(row.values), row.input, None).take_input()
    else:
        variables = {name: value for name, value in row.values.items() if name in test_variables}
        filled = {name: value for name, value in variables.items() if not is_empty(value) and name != "expected"}
        value = ImportedRow(variables, None, None).take(*INPUT_NAMES)
        if value is None and len(filled) == 1:
            (value,) = filled.values()
        elif value is None:
            value = "\n".join(f"{name}: {as_text(value)}" for name, value in filled.items())
    if row.values.get("input") == value:
        del row.values["input"]
    return as_text(value) if isinstance(value, (dict, list)) and not as_messages(value) else value


# The equivalent promptvet metric for each type of assertion.
ASSERTION_METRICS: dict[str, Fields] = {
    **{name: {"type": name} for name in ("equals", "regex", "starts-with", "is-json", "llm-rubric", "latency", "cost")},
    **{name: {"type": name} for name in ("contains", "contains-all", "contains-any")},
    **{f"i{name}": {"type": name, "ignore_case": True} for name in ("contains", "contains-all", "contains-any")},
    "model-graded-closedqa": {"type": "llm-rubric"},
    # These two have a score between 0 and 1, and pass at a threshold. The defaults are promptfoo's.
    "context-faithfulness": {"type": "faithfulness", "threshold": 0.7},
    **{name: {"type": "similar", "threshold": 0.75} for name in ("similar", "similar:cosine")},
}
# In a table's cell, promptfoo allows short names for types, and has other default thresholds.
CELL_ALIASES = {"grade": "llm-rubric", "fn": "javascript", "eval": "javascript", "file": "file"}
CELL_THRESHOLDS = {"similar": 0.8, "similar:cosine": 0.8, "context-faithfulness": 0.75}

# promptfoo's other types. They are recognised so that a cell such as "python:..." is not taken for text to equal.
_UNSUPPORTED_ASSERTION = re.compile(
    r"javascript|python|ruby|webhook|similar:\w+|levenshtein|rouge-n|bleu|gleu|meteor|perplexity(-score)?|classifier"
    r"|moderation|guardrails|factuality|g-eval|pi|answer-relevance|select-best|max-score|word-count|finish-reason"
    r"|tool-call-f1|(search|agent)-rubric|conversation-relevance|(model-graded|context|trace|is-valid)-[a-z-]+"
    r"|(is|contains)-(json|xml|html|sql|refusal)|skill-used|trajectory"
)
# An assertion in a table's cell, such as `not-similar(0.8):text`.
_ASSERTION_CELL = re.compile(
    r"(?P<negation>not-)?(?P<type>similar:(?:cosine|dot|euclidean)|[a-z0-9-]+)"
    r"(?:\((?P<threshold>[0-9.]+)\))?(?::(?P<value>.*))?",
    re.DOTALL,
)


def _test_from_table(cells: Fields) -> Fields:
    """Returns the test in a table's row, where the columns that are not variables start with `__`."""
    test: Fields = {"vars": {}, "assert": [], "metadata": {}}
    spellings = {f"__{key.casefold()}": f"__{key}" for key in (*IMPORTED_KEYS, "metric")}
    cells = {spellings.get(column.casefold(), column): cell for column, cell in cells.items()}
    for column, cell in cells.items():
        if not column.startswith("__"):
            test["vars"][column] = cell
        elif is_empty(cell):
            continue
        elif column.casefold().startswith("__expected"):
            test["assert"].append(_assertion_in_cell(as_text(cell).strip()) | {"metric": cells.get("__metric")})
        elif match := re.fullmatch(r"__metadata:(?P<key>.+?)(?P<list>\[\])?", column, re.IGNORECASE):
            test["metadata"][match["key"]] = _split_at_commas(cell) if match["list"] else cell
        elif column == "__threshold":
            test["threshold"] = float(as_text(cell).replace(",", "."))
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
    name = match["type"] if match else ""
    is_type = name in ASSERTION_METRICS or _UNSUPPORTED_ASSERTION.fullmatch(name)
    if not match or not (is_type or (name in CELL_ALIASES and match["value"])):
        return {"type": "equals", "value": cell}
    return {
        "type": (match["negation"] or "") + CELL_ALIASES.get(name, name),
        "value": (match["value"] or "").strip(),
        "threshold": match["threshold"] or CELL_THRESHOLDS.get(name),
    }


def _metrics(assertions: list[Any], variables: Fields, item: ImportedRow) -> dict[str, Fields]:
    """Returns a metric for each assertion, by name.

    Raises InputError if only some carry over, as the rest alone would pass answers that the test fails. If none does,
    they are listed in `item.lost`, and the case has no metric of its own.
    """
    metrics: dict[str, Fields] = {}
    missing: list[str] = []
    for assertion in assertions:
        try:
            options = _metric_options(assertion, variables, item)
        except InputError as error:
            value = assertion.get("value") or assertion.get("assert") or assertion.get("$ref") or ""
            shown = f"{assertion.get('type', '')} {quote(value, 60)}"
            part = Notice("importing.part_assertion", assertion=shown, why=error.problems[0])
            (item.lost if assertion.get("weight") == 0 else missing).append(part)
            continue
        name = str(assertion.get("metric") or f"assert-{assertion['type'].strip().lower()}")
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        metrics[next(name for name in names if name not in metrics)] = options
    if missing and metrics:
        raise InputError(Notice("importing.row_weaker", part=missing[0]))
    item.lost += missing
    return metrics


def _metric_options(assertion: Fields, variables: Fields, item: ImportedRow) -> Fields:
    """Returns the options of the metric that scores as the assertion does. Raises InputError if there is none."""
    written_type = str(assertion.get("type")).strip().lower()
    kind = written_type.removeprefix("not-")
    if kind not in ASSERTION_METRICS or "rubricPrompt" in assertion:
        raise InputError(Notice("importing.why_no_equivalent"))
    if assertion.keys() & {"transform", "contextTransform"}:
        raise InputError(Notice("importing.why_transform"))

    options = dict(ASSERTION_METRICS[kind])
    if not is_empty(assertion.get("value")):
        options |= _comparison(options["type"], _value(assertion["value"], variables, item.folder))
    elif options["type"] not in ("is-json", "latency", "cost", "faithfulness"):
        # A metric without a value would compare with the case's `expected`.
        raise InputError(Notice("importing.why_no_value"))
    if kind != written_type:
        options["type"] = f"not-{options['type']}"
    if "weight" in assertion:
        options["weight"] = as_json(assertion["weight"])
    threshold = as_json(assertion.get("threshold"))
    if threshold is not None and ("threshold" in options or kind in ("latency", "cost")):
        options["threshold" if "threshold" in options else "max"] = float(threshold)
    elif threshold is not None:
        item.lost.append(Notice("importing.part_threshold", assertion=written_type))
    for key in sorted(RUN_KEYS & assertion.keys()):
        item.lost.append(Notice("importing.part_of_assertion", key=key, assertion=written_type))

    # Building the metric checks its options.
    read_metric(written_type, options, Path())
    return options


def _value(written: Any, variables: Fields, folder: Path) -> Any:
    """Returns an assertion's value, with its files read and its variables filled in."""
    if isinstance(written, list):
        return [_value(element, variables, folder) for element in written]
    value = _loaded(written, folder)
    if value is not written and written.endswith((".json", ".yaml", ".yml")):
        value = from_cell(value)
    if not isinstance(value, str) and PLACEHOLDER.search(as_text(value)):
        raise InputError(Notice("importing.why_template", text=quote(value, 60)))
    return _filled(value, variables) if isinstance(value, str) and "{" in value else value


def _comparison(metric_type: str, value: Any) -> Fields:
    """Returns the options under which a type of metric treats a value as promptfoo does."""
    if metric_type == "equals" and isinstance(value, list):
        # To promptfoo, the output must be this list. To `equals`, it may be any of its items.
        return {"type": "is-json", "value": {"const": as_json(value)}}
    value = as_field(value)
    if metric_type == "equals" and isinstance(from_cell(value), list):
        return {"type": "one-of", "value": [value]}
    if metric_type == "is-json":
        return {"value": from_cell(value)}
    if metric_type == "regex" and re.search(r"\\[wWdDbB]", str(value)):
        # In JavaScript, these know only ASCII letters and digits.
        return {"value": f"(?a){value}"}
    if metric_type in ("contains-all", "contains-any") and isinstance(value, str):
        value = _split_at_commas(value)
    if metric_type.startswith(("contains", "starts")) and any(
        str(text) != str(text).strip(" ") for text in wrap_in_list(value)
    ):
        raise InputError(Notice("importing.why_spaces"))
    return {"value": value}


def _scoring(metrics: dict[str, Fields], threshold: float) -> Fields:
    """Returns a case's `metrics` and `pass_threshold`, under which it passes just when the test does.

    A test passes if its weighted score reaches its `threshold` or, without one, if every assertion passes.
    """
    weights = {name: float(metric.get("weight", 1)) for name, metric in metrics.items()}
    graded = [name for name, metric in metrics.items() if "threshold" in metric and weights[name]]
    # The metrics that give part marks, where the test needs a yes or a no.
    partial = [name for name, metric in metrics.items() if metric["type"] == "contains-all" and (threshold or graded)]
    if threshold > 1:
        raise InputError(Notice("importing.row_key", key="threshold", value=str(threshold)))
    if not threshold:
        slack = sum(weights[name] * (1 - metrics[name]["threshold"]) for name in graded)
        # One graded metric may fall to its own threshold, if that costs less than any other metric's failure would.
        if len(graded) == 1 and all(
            weight > slack for name, weight in weights.items() if weight and name not in graded
        ):
            threshold = round(1 - slack / sum(weights.values()), 10)
        else:
            threshold = 1
            partial += graded
    # `progress` gives the share of its checkpoints that pass, so with one checkpoint it gives 0 or 1.
    wrapped = {name: {"type": "progress", "value": {name: metrics[name]}, "weight": weights[name]} for name in partial}
    return {"metrics": metrics | wrapped, "pass_threshold": threshold}

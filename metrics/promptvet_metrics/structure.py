"""Metrics that read the output as JSON, and JSON Schemas."""

import re
from collections.abc import Hashable, Iterator, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from importlib import import_module
from itertools import islice
from types import SimpleNamespace
from typing import Any, ClassVar

from promptvet_metrics.metric import ValueMetric
from promptvet_metrics.patterns import Pattern
from promptvet_metrics.records import Case, MetricError, Score, Transcript
from promptvet_metrics.values import as_list, as_text, from_cell, listed, normal, parse_json, quote, same_json

ERRORS_SHOWN = 3
_is_timed = ContextVar("is_timed", default=False)


def schema_validator(schema: Any) -> Any:
    """Raises ValueError if the schema is wrong."""
    import jsonschema
    import referencing

    if not isinstance(schema, dict):
        raise ValueError("must be a JSON Schema, such as {type: object, required: [name]}")
    # The type stubs leave out `check_schema`'s second argument.
    validator: Any = jsonschema.validators.validator_for(schema)
    formats = deepcopy(validator.FORMAT_CHECKER)
    formats.checks("regex", raises=ValueError)(lambda text: not isinstance(text, str) or bool(Pattern(text)))
    try:
        validator.check_schema(schema, format_checker=formats)
    except jsonschema.SchemaError as error:
        if error.validator_value == "regex":
            raise ValueError(f"the schema is wrong at {error.json_path[:200]}: {error.cause}") from None
        raise ValueError(f"the schema is wrong at {error.json_path}: {error.message}. Correct it") from None
    _check_references(schema)
    # With an empty registry, a remote $ref is never fetched.
    return validator(schema, registry=referencing.Registry())


def schema_errors(validator: Any, document: Any) -> str:
    """Raises MetricError if the schema cannot decide."""
    _route_patterns()
    token = _is_timed.set(True)
    try:
        errors = list(islice(validator.iter_errors(document), ERRORS_SHOWN))
    except RecursionError:
        raise MetricError("the schema's $ref leads back to itself without end. Correct it") from None
    finally:
        _is_timed.reset(token)
    return "; ".join(f"{error.json_path}: {error.message}" for error in errors)


@cache
def _route_patterns() -> None:
    """jsonschema takes no other regex engine, and calls `re.search` from helpers that no keyword can replace.

    So its modules get a `re` that keeps the time limit within `schema_errors`, and is Python's own for anyone else.
    """

    def search(pattern: str, text: str) -> Any:
        if not _is_timed.get():
            return re.search(pattern, text)
        try:
            return Pattern(pattern).search(text)
        except ValueError as error:
            raise MetricError(str(error)) from None

    for name in ("_keywords", "_legacy_keywords", "_utils"):
        vars(import_module(f"jsonschema.{name}"))["re"] = SimpleNamespace(**vars(re) | {"search": search})


def _check_references(schema: dict[str, Any]) -> None:
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    root = DRAFT202012.detect(schema).create_resource(schema)
    waiting = [(root, Registry().resolver_with_root(root))]
    while waiting:
        resource, resolver = waiting.pop()
        if isinstance(resource.contents, dict) and (reference := resource.contents.get("$ref")):
            try:
                resolver.lookup(reference)
            except Unresolvable:
                raise ValueError(f'the $ref "{reference}" points to nothing in the schema. Put it in $defs') from None
        waiting += [(each, resolver.in_subresource(each)) for each in resource.subresources()]


FENCE = re.compile(r"```[\w+-]*+(.*)```", re.DOTALL)
MISMATCHES_SHOWN = 5
_ABSENT = object()


class JsonComparison(ValueMetric, frozen=True):
    allow_fence: bool = False

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        try:
            document = self.parsed(target)
        except ValueError as error:
            return Score(0, str(error))
        return self.compare(document, self.wanted(case))

    def compare(self, document: Any, wanted: Any) -> Score:
        raise NotImplementedError

    def parsed(self, target: Any) -> Any:
        """Raises ValueError with a reason fit for a score."""
        if not isinstance(target, str):
            return target
        text = target.strip()
        if fenced := FENCE.fullmatch(text):
            if not self.allow_fence:
                raise ValueError("the JSON is inside a code fence")
            text = fenced[1].strip()
        try:
            return parse_json(text)
        except ValueError as error:
            raise ValueError(f"{quote(text)} is not JSON: {error}") from None


class IsJson(JsonComparison, frozen=True):
    yes_or_no: ClassVar[bool] = True

    value: Any = None

    def prepare(self, value: Any) -> Any:
        return None if value is None else schema_validator(from_cell(value))

    def compare(self, document: Any, wanted: Any) -> Score:
        errors = schema_errors(wanted, document) if wanted else ""
        return Score(not errors, errors or "is valid JSON")


class JsonMatch(JsonComparison, frozen=True):
    ignore_case: bool = False

    def prepare(self, value: Any) -> Any:
        if not isinstance(wanted := from_cell(value), (Mapping, list)):
            raise ValueError(f'{quote(value)} is not a JSON object. Write it as {{"key": "value"}}')
        return wanted

    def compare(self, document: Any, wanted: Any) -> Score:
        leaves = list(_leaves(wanted, document, "$"))
        wrong = [
            f"{path}: expected {_shown(leaf)}, {'missing' if given is _ABSENT else f'got {_shown(given)}'}"
            for path, leaf, given in leaves
            # Extra keys are ignored, so any object matches an empty one.
            if not (isinstance(given, Mapping) if leaf == {} else same_json(given, leaf, self.ignore_case))
        ]
        return Score(1 - len(wrong) / len(leaves), "; ".join(wrong[:MISMATCHES_SHOWN]) or "every value matches")


def _leaves(wanted: Any, given: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(wanted, Mapping) and wanted:
        for key, each in wanted.items():
            yield from _leaves(
                each, given.get(key, _ABSENT) if isinstance(given, Mapping) else _ABSENT, f"{path}.{key}"
            )
    elif isinstance(wanted, list) and wanted:
        for index, each in enumerate(wanted):
            present = isinstance(given, list) and index < len(given)
            yield from _leaves(each, given[index] if present else _ABSENT, f"{path}[{index}]")
    else:
        yield path, wanted, given


def _shown(value: Any) -> str:
    return quote(value) if isinstance(value, str) else as_text(value)[:120]


class SetComparison(JsonComparison, frozen=True):
    ignore_case: bool = False

    def prepare(self, value: Any) -> list[Any]:
        return as_list(value)

    def compare(self, document: Any, wanted: Any) -> Score:
        if not isinstance(document, list):
            return Score(0, f"{quote(document)} is not a JSON list")
        return self.compare_lists(document, wanted)

    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        raise NotImplementedError

    def share(self, items: list[Any], others: list[Any], fault: str) -> Score:
        """The share of the distinct `items` that are among the `others`."""
        distinct: dict[Hashable, Any] = {}
        for item in items:
            distinct.setdefault(self._key(item), item)
        known = set(map(self._key, others))
        if outside := [item for key, item in distinct.items() if key not in known]:
            return Score(1 - len(outside) / len(distinct), f"{fault}: {listed(outside)}")
        return Score(1, f"nothing is {fault}")

    def _key(self, item: Any) -> Hashable:
        """Equal for items that are the same JSON, so that a long list needs no comparing of every pair."""
        if isinstance(item, Mapping):
            return frozenset((name, self._key(each)) for name, each in item.items())
        if isinstance(item, list):
            return "list", *map(self._key, item)
        return isinstance(item, bool), normal(item, self.ignore_case) if isinstance(item, str) else item


class SetRecall(SetComparison, frozen=True):
    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        return self.share(wanted, given, "missing")


class SetPrecision(SetComparison, frozen=True):
    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        return self.share(given, wanted, "unexpected")

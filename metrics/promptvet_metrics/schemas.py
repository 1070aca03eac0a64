"""JSON Schemas. The library is imported late: it is slow to load, and few experiments have one."""

import re
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from importlib import import_module
from itertools import islice
from types import SimpleNamespace
from typing import Any

from promptvet_metrics.patterns import Pattern
from promptvet_metrics.records import MetricError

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

"""JSON Schema validation that cannot hang, for the `is-json` and `tool-schema` metrics and for tools' arguments.

    >>> schema_errors(schema_validator({"type": "object", "required": ["city"]}), {})
    "$: 'city' is a required property"

After the two public functions come two sections:

- Time limits. jsonschema runs a schema's regular expressions on Python's `re`, which has no timeout. So the four
  keywords that search with a pattern are reimplemented on `Pattern`, which has one. The format "regex" only compiles a
  pattern, and is checked in schemas but never in documents.
- Translation. jsonschema's messages are turned into `Reason`s, so that they can be shown in Chinese too.

As in jsonschema, an "instance" is the value being validated. `draft` is the validator class for one version of the
standard. jsonschema is imported inside the functions, so only its users wait for it to load.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache, partial
from itertools import islice
from typing import Any

from promptvet_metrics.patterns import Pattern
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import MetricError, join_reasons, wrap_in_list

MAX_ERRORS_SHOWN = 3


def schema_validator(schema: Any) -> Any:
    """Returns a validator for `schema_errors`. Raises ValueError if the schema is wrong."""
    import jsonschema
    import referencing

    if not isinstance(schema, dict):
        raise ValueError(Reason("metric_option.not_a_schema"))
    # The type stubs leave out `check_schema`'s second argument.
    draft: Any = jsonschema.validators.validator_for(schema)
    formats = deepcopy(draft.FORMAT_CHECKER)
    formats.checks("regex", raises=ValueError)(lambda text: not isinstance(text, str) or bool(Pattern(text)))
    try:
        draft.check_schema(schema, format_checker=formats)
    except jsonschema.SchemaError as error:
        if error.validator_value == "regex":
            raise ValueError(
                Reason("metric_option.schema_pattern", place=error.json_path[:200], cause=str(error.cause))
            ) from None
        raise ValueError(Reason("metric_option.schema", place=error.json_path, cause=error.message)) from None
    _check_references(schema)
    # With an empty registry, a remote $ref is never fetched.
    return _with_time_limit(draft)(schema, registry=referencing.Registry())


def schema_errors(validator: Any, document: Any) -> Reason | None:
    """Returns the first few ways in which a document breaks the schema, or None if it is valid.

    Raises MetricError if the schema cannot decide, because a pattern times out or a $ref never ends.
    """
    try:
        errors = list(islice(validator.iter_errors(document), MAX_ERRORS_SHOWN))
    except RecursionError:
        raise MetricError(Reason("metric_error.endless_ref")) from None
    faults = [Reason("metric.against_schema", path=error.json_path, fault=_as_reason(error)) for error in errors]
    return join_reasons(faults) if faults else None


def _check_references(schema: dict[str, Any]) -> None:
    """Raises ValueError if any `$ref` points to nothing in the schema. jsonschema would fail only on reaching it."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    root = DRAFT202012.detect(schema).create_resource(schema)
    waiting = [(root, Registry().resolver_with_root(root))]
    while waiting:
        resource, resolver = waiting.pop()
        reference = resource.contents.get("$ref") if isinstance(resource.contents, dict) else None
        if reference:
            try:
                resolver.lookup(reference)
            except Unresolvable:
                raise ValueError(Reason("metric_option.unknown_ref", reference=reference)) from None
        waiting += [(child, resolver.in_subresource(child)) for child in resource.subresources()]


# --- Keywords with a time limit. jsonschema calls each with (validator, the keyword's value, instance, schema) ---


@cache
def _with_time_limit(draft: Any) -> Any:
    """Returns the validator class of a draft, extended so that every pattern runs under the time limit."""
    import jsonschema

    keywords: dict[str, Any] = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": partial(_additional_properties, draft),
    }
    if "unevaluatedProperties" in draft.VALIDATORS:
        keywords["unevaluatedProperties"] = partial(_unevaluated_properties, draft)
    extend: Any = jsonschema.validators.extend
    extended = extend(draft, keywords)
    plain_evolve = extended.evolve

    def evolve(validator: Any, **changes: Any) -> Any:
        # jsonschema calls `evolve` to enter a subschema. If that has a `$schema`, it switches to the stock class
        # for that draft, which would lose the time limit.
        evolved = plain_evolve(validator, **changes)
        evolved_class: Any = type(evolved)
        if evolved_class is extended:
            return evolved
        return _validator_at(_with_time_limit(evolved_class), evolved.schema, _resolver_of(evolved))

    extended.evolve = evolve
    return extended


# jsonschema has no public way to get or set a validator's place in the schema. Only these two functions need one.
def _resolver_of(validator: Any) -> Any:
    return validator._resolver


def _validator_at(validator_class: Any, schema: Any, resolver: Any) -> Any:
    return validator_class(schema, _resolver=resolver)


def _matches(pattern: str, text: str) -> bool:
    try:
        return Pattern(pattern).search(text) is not None
    except ValueError as error:
        raise MetricError(str(error)) from None


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Any]:
    from jsonschema import ValidationError

    if validator.is_type(instance, "string") and not _matches(pattern, instance):
        yield ValidationError(f"{instance!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, subschemas: Mapping[str, Any], instance: Any, schema: Any) -> Iterator[Any]:
    if not validator.is_type(instance, "object"):
        return
    for pattern, subschema in subschemas.items():
        for key, value in instance.items():
            if _matches(pattern, key):
                yield from validator.descend(value, subschema, path=key, schema_path=pattern)


def _additional_properties(draft: Any, validator: Any, allowed: Any, instance: Any, schema: Any) -> Iterator[Any]:
    """Implements `additionalProperties`, for the keys that neither `properties` nor `patternProperties` covers."""
    from jsonschema import ValidationError

    if not validator.is_type(instance, "object"):
        return
    extras = [key for key in instance if key not in schema.get("properties", {})]
    if any_pattern := "|".join(schema.get("patternProperties", {})):
        extras = [key for key in extras if not _matches(any_pattern, key)]

    if validator.is_type(allowed, "object"):
        for key in extras:
            yield from validator.descend(instance[key], allowed, path=key)
    elif "patternProperties" not in schema:
        yield from draft.VALIDATORS["additionalProperties"](validator, allowed, instance, schema)
    elif extras and not allowed:
        verb = "does" if len(extras) == 1 else "do"
        patterns = _reprs(sorted(schema["patternProperties"]))
        yield ValidationError(f"{_reprs(sorted(extras))} {verb} not match any of the regexes: {patterns}")


def _unevaluated_properties(draft: Any, validator: Any, allowed: Any, instance: Any, schema: Any) -> Iterator[Any]:
    """Implements `unevaluatedProperties`.

    The evaluated keys are found here, under the time limit. jsonschema's own keyword then gets them as plain
    `properties`, so it has no pattern left to run.
    """
    if validator.is_type(instance, "object"):
        is_2019 = "$recursiveRef" in draft.VALIDATORS
        evaluated = {"properties": dict.fromkeys(_evaluated_keys(validator, instance, schema, is_2019), True)}
        yield from draft.VALIDATORS["unevaluatedProperties"](validator, allowed, instance, evaluated)


def _evaluated_keys(validator: Any, instance: Any, schema: Any, is_2019: bool) -> Iterator[str]:
    """Yields the keys of an object that a schema or its subschemas cover.

    This mirrors jsonschema's private helpers, which differ between drafts 2019-09 and 2020-12.
    """
    if isinstance(schema, bool):
        return
    for target in _referenced(validator, schema, is_2019):
        yield from _evaluated_keys(target, instance, target.schema, is_2019)

    yield from schema.get("properties", {})
    for keyword in ("additionalProperties", "unevaluatedProperties"):
        subschema = schema.get(keyword, False)
        if is_2019 and isinstance(subschema, dict):
            yield from subschema
        else:
            yield from (key for key, value in instance.items() if _is_valid(validator, value, subschema))
    for pattern in schema.get("patternProperties", {}):
        yield from (key for key in instance if _matches(pattern, key))

    for subschema in _applied_subschemas(validator, instance, schema):
        yield from _evaluated_keys(validator, instance, subschema, is_2019)


def _referenced(validator: Any, schema: Any, is_2019: bool) -> list[Any]:
    """Returns a validator for each schema that this one refers to."""
    from referencing.jsonschema import lookup_recursive_ref

    resolver = _resolver_of(validator)
    targets = []
    if "$ref" in schema:
        targets.append(resolver.lookup(schema["$ref"]))
    if is_2019 and "$recursiveRef" in schema:
        targets.append(lookup_recursive_ref(resolver))
    if not is_2019 and "$dynamicRef" in schema:
        targets.append(resolver.lookup(schema["$dynamicRef"]))
    # `evolve` changes to the target's own draft, if it names one.
    return [_validator_at(type(validator), target.contents, target.resolver).evolve() for target in targets]


def _applied_subschemas(validator: Any, instance: Any, schema: Any) -> list[Any]:
    """Returns the subschemas that apply to the same object: the valid branches, and those whose condition holds."""
    applied = [subschema for key, subschema in schema.get("dependentSchemas", {}).items() if key in instance]
    for keyword in ("allOf", "oneOf", "anyOf"):
        applied += [branch for branch in schema.get(keyword, []) if _is_valid(validator, instance, branch)]
    if "if" in schema:
        holds = validator.evolve(schema=schema["if"]).is_valid(instance)
        keywords = ("if", "then") if holds else ("else",)
        applied += [schema[keyword] for keyword in keywords if keyword in schema]
    return applied


def _is_valid(validator: Any, instance: Any, schema: Any) -> bool:
    return next(validator.descend(instance, schema), None) is None


# --- Translating jsonschema's messages ---

# For each keyword, the catalogue keys of its messages whose only argument is the failing value.
_VALUE_FAULTS = {
    "minLength": ("json.schema_short", "json.schema_empty"),
    "minItems": ("json.schema_short", "json.schema_empty"),
    "minProperties": ("json.schema_few_keys", "json.schema_empty"),
    "maxLength": ("json.schema_long",),
    "maxItems": ("json.schema_long",),
    "maxProperties": ("json.schema_many_keys",),
    "uniqueItems": ("json.schema_unique",),
    "anyOf": ("json.schema_any_of",),
    "oneOf": ("json.schema_any_of",),
    "contains": ("json.schema_contains",),
}


def _as_reason(error: Any) -> str:
    """Returns the `Reason` whose English equals jsonschema's message, or the message itself if there is none."""
    message: str = error.message
    return next((reason for reason in _possible_reasons(error) if reason == message), message)


def _possible_reasons(error: Any) -> Iterator[Reason]:
    """Yields every message that the failing keyword could have given, since an error has no code that says which."""
    value = repr(error.instance)
    rule = error.validator_value
    for kind in _VALUE_FAULTS.get(error.validator, ()):
        yield Reason(kind, value=value)
    match error.validator:
        case "required":
            # Draft 3 marks the property itself as required.
            names = rule if isinstance(rule, list) else error.path
            yield from (Reason("json.schema_required", name=repr(name)) for name in names)
        case "type":
            yield Reason("json.schema_type", value=value, type=_reprs(wrap_in_list(rule)))
        case "enum":
            yield Reason("json.schema_enum", value=value, options=repr(rule))
        case "const":
            yield Reason("json.schema_const", value=repr(rule))
        case "additionalProperties":
            extras = sorted((key for key in error.instance if key not in error.schema.get("properties", {})), key=str)
            yield Reason("json.schema_extra" if len(extras) == 1 else "json.schema_extras", names=_reprs(extras))
        case "minimum" | "exclusiveMinimum":
            yield Reason("json.schema_minimum", value=value, limit=repr(rule))
            yield Reason("json.schema_above", value=value, limit=repr(rule))
        case "maximum" | "exclusiveMaximum":
            yield Reason("json.schema_maximum", value=value, limit=repr(rule))
            yield Reason("json.schema_below", value=value, limit=repr(rule))
        case "multipleOf" | "divisibleBy":
            yield Reason("json.schema_multiple", value=value, step=str(rule))
        case "pattern":
            yield Reason("json.schema_pattern", value=value, pattern=repr(rule))
        case "not":
            yield Reason("json.schema_not", value=value, schema=repr(rule))
        case "oneOf":
            # Only the message says which branches were valid.
            branches = error.message.removeprefix(Reason("json.schema_one_of", value=value, schemas=""))
            yield Reason("json.schema_one_of", value=value, schemas=branches)
        case "dependentRequired" | "dependencies":
            for key, names in rule.items():
                yield from (
                    Reason("json.schema_depends", name=repr(name), other=repr(key)) for name in wrap_in_list(names)
                )


def _reprs(values: list[Any]) -> str:
    return ", ".join(map(repr, values))

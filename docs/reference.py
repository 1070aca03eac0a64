"""Writes reference.md from the experiment's JSON Schema. Run it with `make reference`."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import promptvet

Schema = dict[str, Any]
Row = tuple[str, str]

SCHEMA = promptvet.schema()
INTRODUCTION = """<!-- Written by `make reference`, from the docstrings of the experiment's models. Edit those. -->

# Reference

These are all the keys of an [experiment file](experiment.md), and of its [metrics](#metrics)."""

# The page that explains each section.
GUIDES = {
    "models": "models.md",
    "agent": "agents.md",
    "simulated_user": "conversations.md#a-simulated-user",
    "cases": "cases.md",
    "objective": "metrics.md#objectives",
    "gate": "ci.md",
    "run": "reliability.md",
    "budget": "reliability.md#budgets",
    "search": "search.md",
    "confirm": "evidence.md",
    "tracking": "mlflow.md",
    "export": "export.md",
}


def model_in(schema: Any) -> Schema | None:
    """Returns the model that a key holds, whether alone, in a list or mapping, or as one of several forms."""
    if not isinstance(schema, dict):
        return None
    if "$ref" in schema:
        return SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]]
    inner = [*schema.get("anyOf", []), schema.get("items"), schema.get("additionalProperties")]
    return next(filter(None, map(model_in, inner)), None)


def meaning(schema: Schema) -> str:
    """Returns a key's description, and its default if that says something."""
    default = schema.get("default")
    if default is None or default is False or default == "" or isinstance(default, dict):
        return schema["description"]
    shown = default if isinstance(default, str) else json.dumps(default)
    return f"{schema['description']} Default: `{shown}`."


def keys(model: Schema, prefix: str = "") -> Iterator[Row]:
    """Yields each key of a model with its meaning, followed by the keys inside it."""
    for key, schema in model["properties"].items():
        yield f"`{prefix}{key}`", meaning(schema)
        if inner := model_in(schema):
            step = "[]." if "items" in schema else ".*." if "additionalProperties" in schema else "."
            yield from keys(inner, prefix + key + step)


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in [header, *rows])
    return "\n".join([first, "|---" * len(header) + "|", *others])


def experiment() -> Iterator[str]:
    """Yields the table of plain keys, and then a section for each key that holds others."""
    sections = {key: model for key, schema in SCHEMA["properties"].items() if (model := model_in(schema))}
    plain = {key: schema for key, schema in SCHEMA["properties"].items() if key not in sections}
    yield table(("Key", "Meaning"), keys({"properties": plain}))
    for key, model in sections.items():
        yield f"## `{key}`\n\n{model['description']} See [the guide]({GUIDES[key]})."
        yield table(("Key", "Meaning"), keys(model))


def metrics() -> Iterator[str]:
    """Yields the options that most types share, the types, and the options of particular types."""
    types: list[Row] = []
    owners: dict[Row, list[str]] = defaultdict(list)
    for rule in SCHEMA["properties"]["metrics"]["additionalProperties"]["allOf"]:
        names = [f"`{name}`" for name in rule["if"]["properties"]["type"]["enum"]]
        model = model_in(rule["then"])
        assert model
        score = " ".join(model["description"].removeprefix(f"{names[0]}: ").split())
        types.append((", ".join(names), score[0].upper() + score[1:]))
        for row in keys(model):
            owners[row].append(names[0])
    shared = [row for row, names in owners.items() if len(names) > len(types) / 2]
    particular = [(key, ", ".join(names), text) for (key, text), names in owners.items() if (key, text) not in shared]
    yield "## `metrics`\n\n[The guide](metrics.md) has an example of each type."
    yield table(("Key", "Meaning"), shared)
    yield "### Types\n\nA type that starts with `not-` gives the opposite answer."
    yield table(("Type", "Score"), types)
    yield "### Options of particular types"
    yield table(("Key", "Types", "Meaning"), particular)


def page() -> str:
    return "\n\n".join([INTRODUCTION, *experiment(), *metrics()]) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")

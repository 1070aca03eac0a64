"""Turns pydantic's errors into a place, a cause and a fix."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from promptvet.errors import InputError, suggest
from promptvet.files.yaml import as_field
from promptvet_metrics import Metric, build_metric
from promptvet_metrics.registry import metric_class

Keys = tuple[str | int, ...]


def dotted(keys: Sequence[str | int]) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def explain(error: ValidationError, model: type[BaseModel]) -> Iterator[tuple[Keys, str]]:
    """Never repeats a wrong value, which may be a key pasted in the wrong place."""
    for each in error.errors():
        keys = each["loc"]
        match each["type"]:
            case "extra_forbidden":
                yield (keys, f"unknown key. {suggest(str(keys[-1]), _section(model, keys[:-1]).model_fields, 'keys')}")
            case "default_factory_not_called":
                continue  # It only follows from another key's mistake.
            case "missing":
                yield keys, "is required. Add it."
            case "model_type" | "dict_type":
                yield keys, "must be keys with values. Write it as {key: value}."
            case "string_type":
                yield keys, "must be text. Put it in quotes."
            case "value_error":
                yield keys, sentence(str(each["ctx"]["error"]))
            case _:
                yield keys, sentence(each["msg"].replace("Input should", "must"))


def sentence(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."


def _section(model: type[BaseModel], keys: Keys) -> type[BaseModel]:
    for key in keys:
        if key in model.model_fields:
            model = next(_models_in(model.model_fields[str(key)].annotation), model)
    return model


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)


def read_metric(name: str, options: Any, folder: Path) -> Metric:
    """Raises InputError whose problems start with the metric's key."""
    try:
        kind = metric_class(options)
        return build_metric({key: as_field(value) for key, value in options.items()}, folder)
    except ValidationError as error:
        problems = [f"{dotted(('metrics', name, *keys))}: {text}" for keys, text in explain(error, kind)]
    except ValueError as error:
        problems = [f"metrics.{name}: {sentence(str(error))}"]
    raise InputError(*problems)

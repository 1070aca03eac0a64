"""What the experiment's sections have in common, and pydantic's errors as a place, a cause and a fix."""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from promptvet.config.files import as_field
from promptvet.errors import InputError, suggest
from promptvet_metrics import Metric, build_metric
from promptvet_metrics.registry import metric_class
from promptvet_metrics.values import as_text

_LIKE_A_KEY = re.compile(r"(?=[a-zA-Z]*[0-9])(?=[A-Z0-9]*[a-z])[a-zA-Z0-9]{20}")


def _text(value: Any) -> Any:
    return str(as_text(value)) if isinstance(value, (str, int, float)) else value


def as_listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("is not a URL. Write it as http://localhost:8000/v1")
    if parts.password or parts.query:
        raise ValueError("must hold no password or query, since it is stored. Use api_key_env for the key")
    return url


def checked_store(uri: str) -> str:
    """A password is kept out of what is stored only where it can be told from the rest."""
    try:
        parts = urlsplit(uri)
    except ValueError:
        raise ValueError("is not an address. Write it as http://localhost:5000") from None
    if (parts.netloc and "@" in parts.path + parts.query + parts.fragment) or re.search(
        "(?i)pass|pwd|token", parts.query
    ):
        raise ValueError("has a password that would be stored. Write it as user:password@host, percent-encoded")
    return uri


def _checked_variable(name: str) -> str:
    if not name.isidentifier() or _LIKE_A_KEY.search(name):
        raise ValueError("takes the name of an environment variable, such as MY_KEY, never the key itself")
    return name


Text = Annotated[str, Field(min_length=1), BeforeValidator(_text, json_schema_input_type=str | float | bool)]
Texts = Annotated[list[Text], BeforeValidator(as_listed, json_schema_input_type=list[Text] | Text)]
Command = Annotated[
    list[Text],
    BeforeValidator(
        lambda each: shlex.split(each) if isinstance(each, str) else each, json_schema_input_type=list[Text] | str
    ),
]
Url = Annotated[Text, AfterValidator(checked_url)]
KeyVariable = Annotated[Text, AfterValidator(_checked_variable)]


class Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    @model_validator(mode="before")
    @classmethod
    def _skip_blank_keys(cls, keys: Any) -> Any:
        """A key whose lines are all commented out keeps its default."""
        if not isinstance(keys, dict):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}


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

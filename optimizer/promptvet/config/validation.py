"""Validation for the experiment file, in three sections.

The first has the base class and the field types from which the models in `settings.py` are built. The second turns
pydantic's errors into messages with the key, the cause and the fix, which `loading.py` shows to the user:

    metrics.short.maxx: unknown key. Did you mean "max"?

The third builds a metric from its options, and reports mistakes in the same form.

Settings are stored with each run, so several validators refuse values that may hold a secret.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from promptvet.config.files import as_field, as_json
from promptvet.errors import InputError, at, suggest
from promptvet.notices import Notice
from promptvet_metrics import Metric, build_metric
from promptvet_metrics.grading import metric_class
from promptvet_metrics.metric import cause_of
from promptvet_metrics.records import as_text, wrap_in_list

# The request parameters and HTTP headers that promptvet sets itself, and that an experiment cannot override.
RESERVED_PARAMS = ("model", "messages", "stream", "n", "api_key")
RESERVED_HEADERS = ("content-length", "transfer-encoding")

# Twenty letters and digits in a row, with a digit and a lower-case letter among them.
_LOOKS_LIKE_AN_API_KEY = re.compile(r"(?=[a-zA-Z]*[0-9])(?=[A-Z0-9]*[a-z])[a-zA-Z0-9]{20}")

KeyPath = tuple[str | int, ...]
"""The keys and list indexes that lead to a value, as in `("search", "keep", 0)`."""


# --- The base class and the field types ---


class Section(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The base of every section of an experiment. It is immutable, and refuses unknown keys."""

    @model_validator(mode="before")
    @classmethod
    def _skip_blank_keys(cls, keys: Any) -> Any:
        """Drops known keys whose value is null, so a key with its contents commented out keeps its default."""
        if not isinstance(keys, dict):
            return keys
        return {key: value for key, value in keys.items() if value is not None or key not in cls.model_fields}


def shorthand_for(key: str, accepted_type: Any) -> BeforeValidator:
    """Returns a validator that reads a bare value as `{key: value}`, so `cases: a.csv` means `cases: {path: a.csv}`.

    `accepted_type` is the type that the JSON Schema shows for the field.
    """
    return BeforeValidator(
        lambda value: value if isinstance(value, dict) else {key: value}, json_schema_input_type=accepted_type
    )


def _scalar_as_text(value: Any) -> Any:
    return str(as_text(value)) if isinstance(value, (str, int, float)) else value


String = Annotated[
    str, Field(min_length=1), BeforeValidator(_scalar_as_text, json_schema_input_type=str | float | bool)
]
"""Text that is not empty. A number or a boolean is read as the text that was typed."""
Strings = Annotated[list[String], BeforeValidator(wrap_in_list, json_schema_input_type=list[String] | String)]
"""A list of texts, or just one."""


def _split_command(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


Command = Annotated[list[String], BeforeValidator(_split_command, json_schema_input_type=list[String] | str)]
"""A program and its arguments, as a list or as one line that is split as a shell would."""


def _checked_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(Notice("setting.not_a_url"))
    if parts.password or parts.query:
        raise ValueError(Notice("setting.url_secret"))
    return url


Url = Annotated[String, AfterValidator(_checked_url)]
"""An HTTP or HTTPS address with no password and no query."""


def _checked_base_url(url: str) -> str:
    # Azure's `api-version` is the one query that is known to hold no secret.
    _checked_url(re.sub(r"\?api-version=[\w.-]+$", "", url))
    return url


BaseUrl = Annotated[String, AfterValidator(_checked_base_url)]
"""A model server's `Url`, which may end in Azure's `?api-version=`."""


def _checked_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
            raise ValueError(Notice("setting.header_name", name=name))
        if name.lower() in RESERVED_HEADERS:
            raise ValueError(Notice("setting.header_reserved", name=name))
        if not (value.isascii() and value.isprintable()):
            raise ValueError(Notice("setting.header_value", name=name))
    return headers


Headers = Annotated[dict[str, String], AfterValidator(_checked_headers)]
"""HTTP headers by name, with none of RESERVED_HEADERS."""


def _checked_variable_name(name: str) -> str:
    if not name.isidentifier() or _LOOKS_LIKE_AN_API_KEY.search(name):
        raise ValueError(Notice("setting.variable_name"))
    return name


VariableName = Annotated[String, AfterValidator(_checked_variable_name)]
"""The name of an environment variable. A value that looks like an API key is refused."""

Json = Annotated[Any, BeforeValidator(as_json)]
"""Any JSON value. The YAML reader keeps a scalar such as `0.70` as typed, and `as_json` makes it the number 0.7."""
JsonObject = Annotated[dict[str, Any], BeforeValidator(as_json)]
"""Keys with `Json` values, such as a JSON Schema."""


def checked_params(params: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's parameters. Raises ValueError if one of them is reserved."""
    for name in RESERVED_PARAMS:
        if name in params:
            raise ValueError(Notice("setting.reserved_parameter", name=name))
    return params


Params = Annotated[JsonObject, AfterValidator(checked_params)]
"""A model's request parameters, such as `{temperature: 0.7}`, with none of RESERVED_PARAMS."""


def checked_tracking_uri(uri: str) -> str:
    """Returns the URI of an MLflow store. Raises ValueError if it has a password that would be stored.

    promptvet can strip a password before storing the URI only if it is written as `user:password@host`.
    """
    try:
        parts = urlsplit(uri)
    except ValueError:
        raise ValueError(Notice("setting.not_an_address")) from None
    # An unescaped "/", "?" or "#" in a password ends the host early, and pushes the "@" into a later component.
    has_stray_at_sign = parts.netloc and "@" in parts.path + parts.query + parts.fragment
    if has_stray_at_sign or re.search("(?i)pass|pwd|token", parts.query):
        raise ValueError(Notice("setting.address_secret"))
    return uri


# --- Explaining errors ---


def explain(error: ValidationError, model: type[BaseModel]) -> Iterator[tuple[KeyPath, str]]:
    """Yields the key path of each mistake in a pydantic error, and a sentence with its cause and fix.

    The wrong value is never repeated, since it may be an API key that was pasted in the wrong place.
    """
    for mistake in error.errors():
        keys = mistake["loc"]
        match mistake["type"]:
            case "extra_forbidden":
                known_keys = _section_at(model, keys[:-1]).model_fields
                yield keys, Notice("setting.unknown_key", advice=suggest(str(keys[-1]), known_keys, "keys"))
            case "default_factory_not_called":
                continue  # A side effect of a mistake in another key, which is reported itself.
            case "missing":
                yield keys, Notice("setting.required")
            case "model_type" | "dict_type":
                yield keys, Notice("setting.not_keys")
            case "string_type":
                yield keys, Notice("setting.not_text")
            case _:
                yield keys, sentence(cause_of(mistake))


def dotted(keys: Sequence[str | int]) -> str:
    """Returns a path of keys as errors show it, such as `search.keep[0]`."""
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def sentence(text: str) -> str:
    """Returns the text with a full stop, unless it already ends a sentence."""
    return text if text.endswith((".", "?")) else Notice("input.sentence", problem=text)


def _section_at(model: type[BaseModel], keys: KeyPath) -> type[BaseModel]:
    """Returns the nested model at `keys`, whose fields are the valid keys there.

    Steps that are not fields, such as list indexes and the user's aliases in `models`, are skipped.
    """
    for key in keys:
        if key in model.model_fields:
            model = next(_models_in(model.model_fields[str(key)].annotation), model)
    return model


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """Yields the pydantic models in a type annotation, such as `Tool` in `list[Tool]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for inner in get_args(annotation):
        yield from _models_in(inner)


# --- Reading a metric ---


def read_metric(name: str, options: Any, folder: Path) -> Metric:
    """Builds a metric from its options. Raises InputError with problems that each start with the key at fault."""
    try:
        metric_type = metric_class(options)
        return build_metric({key: as_field(value) for key, value in options.items()}, folder)
    except ValidationError as error:
        problems = [at(dotted(("metrics", name, *keys)), text) for keys, text in explain(error, metric_type)]
    except ValueError as error:
        problems = [at(f"metrics.{name}", sentence(str(error)))]
    raise InputError(*problems)

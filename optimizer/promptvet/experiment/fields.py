"""What the experiment file's sections have in common."""

import re
import shlex
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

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

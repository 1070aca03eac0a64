"""What every API's module provides, and the reply that it reads."""

from typing import Any, Protocol

from pydantic import BaseModel, NonNegativeInt

from promptvet_metrics.records import Message

Json = dict[str, Any]


class Usage(BaseModel):
    """As it is billed: the input includes what was cached, and the output includes the thinking."""

    input_tokens: NonNegativeInt | None = None
    output_tokens: NonNegativeInt | None = None
    cached_input_tokens: NonNegativeInt | None = None
    cache_write_tokens: NonNegativeInt | None = None
    reasoning_tokens: NonNegativeInt | None = None


class Call(BaseModel):
    id: str | None
    name: str
    arguments: Any


class Reply(BaseModel):
    """`text` holds no thinking. `finish` is in the provider's words, and `own` is what it needs back with the calls."""

    text: str = ""
    calls: list[Call] = []
    own: Any = None
    finish: str | None = None
    refusal: str | None = None
    usage: Usage = Usage()


class Api(Protocol):
    NAME: str

    def path(self, model_id: str) -> str: ...

    def headers(self, key: str | None) -> dict[str, str]: ...

    def write(self, model_id: str, messages: list[Message], params: Json) -> Json: ...

    def read(self, body: Json) -> Reply:
        """Raises one of MALFORMED if the body is no reply of this API."""
        ...

    def output_limit(self, model_id: str, params: Json) -> int | None: ...


MALFORMED = (ValueError, LookupError, TypeError, AttributeError)

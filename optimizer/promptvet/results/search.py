"""What a search learned, beside its winner."""

from typing import Any

from pydantic import BaseModel


class Lesson(BaseModel, frozen=True, defer_build=True):
    """One change on the way to the winner, with the ids of the train cases that it `fixed` and `broke`.

    `findings` are the proposer model's own words, and are empty for a change that no model wrote.
    """

    trial: int
    proposer: str
    change: str
    findings: str
    fixed: list[str]
    broke: list[str]


class Suspect(BaseModel, frozen=True, defer_build=True):
    """A train case whose expected answer contradicts the policy that the proposer found."""

    id: str
    input: str | list[dict[str, Any]]
    expected: Any
    why: str

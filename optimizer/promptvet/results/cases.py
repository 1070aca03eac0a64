"""What `cases add`, `cases import` and `cases generate` return."""

from typing import Literal

from pydantic import Field

from promptvet.results import Record, Spent


class Added(Record, frozen=True):
    """Ids of the cases `added` to the file, `moved` out of the held-out set, and `already` there.

    Of those added, some may be `held_out`, or be `drafts`. `skipped` counts rows that are rejected or repeated.
    """

    format: Literal[1] = 1
    file: str
    added: list[str]
    moved: list[str]
    already: list[str]
    held_out: list[str] = Field(default_factory=list)
    drafts: list[str] = Field(default_factory=list)
    skipped: int = 0


class LeftOut(Record, frozen=True):
    """What an import could not carry over: a `whole_row`, or a part of one."""

    place: str
    whole_row: bool
    what: str


class Imported(Record, frozen=True):
    """`masked` counts each kind of personal data, duplicates included."""

    format: Literal[1] = 1
    out: str
    rows: int
    cases: int
    duplicates: int
    masked: dict[str, int]
    left_out: list[LeftOut]


class PlannedCell(Record, frozen=True):
    """One topic with one kind of input. `about` is what the topic is: a label, rule, tool, veto or slice."""

    topic: str
    about: str
    kind: str
    planned: int
    written: int


class Generated(Record, frozen=True):
    """`coverage` is the share of the plan's cells that have a draft. `in_experiment` says if it reads `out` already.

    `duplicates`, `near_copies` and `unusable` were dropped. The second call `agreed`, `disagreed`, or left `unchecked`.
    """

    format: Literal[1] = 1
    out: str
    in_experiment: bool
    model: str
    asked: int
    drafts: int
    plan: list[PlannedCell]
    coverage: float
    passages: int
    passages_used: int
    duplicates: int
    near_copies: int
    unusable: int
    agreed: int
    disagreed: int
    unchecked: int
    spent: Spent

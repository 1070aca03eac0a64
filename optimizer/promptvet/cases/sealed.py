"""The sealed file, which holds an experiment's held-out cases where the author of a change cannot read them.

The author can edit every file of the project, but has no key. The key's holder runs the verdict, and trusts only what
decrypts. `experiment.sealed` lies beside `experiment.yaml`, and is committed:

    {"format": 1, "salt": "9f2c", "cases": 40, "goal": {"77d0": "e5a1"}, "checksum": "41ab", "token": "gAAAA"}

The holder also has a few files outside the project, in `holders_folder`.
"""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from promptvet.cases.lock import Lock
from promptvet.config.files import read_bytes, read_text, to_json, write_files
from promptvet.config.keys import Cipher, holders_key
from promptvet.errors import InputError
from promptvet.notices import AS_DATA, Notice
from promptvet_metrics.records import digest

SUFFIX = ".sealed"
Step = Literal["seal", "unseal"]


class SealedRow(BaseModel):
    """A row as it was in its case `file`, whose path is from the experiment's folder."""

    id: str
    file: str
    values: dict[str, Any]


class Contents(BaseModel):
    """What the token holds.

    Attributes:
        prompt_fields: With `by_input`, the `CaseIdentity` at the first sealing. An edit of the prompt could otherwise
            regroup the cases, or make them look new.
        goal: A hash of each setting and file that bears on a verdict, by its name.
        left_out: The ids of the cases that no verdict could use when they were last sealed, as train had their like.
        added: A hash of each case that `cases add` had put in train, by its id.
        evidence: The lock at that time.
        sealed_at: That time, in seconds since the epoch.
    """

    rows: list[SealedRow]
    prompt_fields: list[str]
    by_input: bool
    goal: dict[str, str]
    left_out: list[str]
    added: dict[str, str]
    evidence: Lock
    sealed_at: float = Field(default_factory=time.time)


class SealedFile(BaseModel, extra="forbid"):
    """What anyone can read of a sealed file.

    Attributes:
        goal: The token's `goal` with hashed names, by which the author finds out early that a verdict is barred.
        unfinished: The command that is moving the rows. Until it ends, they may be in the case files too.
        checksum: Of the salt and the token. It tells a damaged file from a wrong key.
    """

    format: Literal[1] = 1
    salt: str = Field(pattern="^[0-9a-f]+$")
    cases: int = Field(ge=0)
    goal: dict[str, str]
    unfinished: Step | None = None
    checksum: str
    token: str


@dataclass(frozen=True)
class Seal:
    """A sealed file that has been opened with its key."""

    path: Path
    cipher: Cipher
    contents: Contents

    def save(self, unfinished: Step | None = None) -> None:
        """Writes the file in one step."""
        salt, token = self.cipher.salt, self.cipher.encrypt(self.contents.model_dump_json(context=AS_DATA).encode())
        file = SealedFile(
            salt=salt,
            cases=len({row.id for row in self.contents.rows}),
            goal={digest(name): hashed for name, hashed in self.contents.goal.items()},
            unfinished=unfinished,
            checksum=digest([salt, token]),
            token=token,
        )
        write_files({self.path: to_json(file.model_dump(exclude_none=True))})

    def with_rows(self, rows: Sequence[SealedRow]) -> "Seal":
        """Returns the seal with more rows, and the same recorded goal."""
        update = {"rows": [*self.contents.rows, *rows], "sealed_at": time.time()}
        return Seal(self.path, self.cipher, self.contents.model_copy(update=update))


class SealedPlace(str):
    """The place of a sealed case, in an error. Such an error must not quote the case."""

    __slots__ = ()


def sealed_path(experiment: Path) -> Path:
    """Returns the path of the sealed file that goes with an experiment file, or with its lock."""
    return experiment.with_suffix(SUFFIX)


def read_sealed(experiment: Path) -> SealedFile | None:
    """Returns an experiment's sealed file, if it has one. Raises InputError if that is damaged."""
    path = sealed_path(experiment)
    if not path.exists():
        return None
    try:
        file = SealedFile.model_validate_json(read_text(path))
    except (InputError, ValidationError):
        raise InputError(Notice("sealing.damaged", file=str(path))) from None
    if file.checksum != digest([file.salt, file.token]):
        raise InputError(Notice("sealing.damaged", file=str(path)))
    return file


def open_seal(experiment: Path) -> Seal | None:
    """Returns an experiment's seal, or None unless it has one and this process has its key."""
    key = holders_key()
    file = read_sealed(experiment) if key else None
    if not key or not file:
        return None
    contents = _decrypted(key, file.salt, file.token)
    return Seal(sealed_path(experiment), Cipher(key, file.salt), contents) if contents else None


def require_seal(experiment: Path) -> Seal:
    """Returns an experiment's seal. Raises InputError if it has none, or the key is missing or wrong."""
    if seal := open_seal(experiment):
        return seal
    path = sealed_path(experiment)
    if not path.exists():
        raise InputError(Notice("sealing.not_sealed", file=str(path)))
    raise InputError(Notice("sealing.wrong_key" if holders_key() else "sealing.no_key", file=str(path)))


@lru_cache(maxsize=1)
def _decrypted(key: str, salt: str, token: str) -> Contents | None:
    content = Cipher(key, salt).decrypt(token)
    return Contents.model_validate_json(content) if content else None


def holders_folder() -> Path:
    """Returns the user's own folder for promptvet's state, which lies outside any project."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "promptvet"


def holders_file(experiment: Path, suffix: str) -> Path:
    """Returns the path of a file that the holder keeps about the experiment at this path."""
    return holders_folder() / (digest(str(sealed_path(experiment.resolve()))) + suffix)


def last_sealed_at(experiment: Path) -> float | None:
    """Returns the latest `sealed_at` that this user has seen of an experiment: 0 once unsealed, and None for none."""
    file = holders_file(experiment, ".time")
    return float(read_bytes(file)) if file.exists() else None


def note_sealed_at(experiment: Path, sealed_at: float) -> None:
    """Saves what `last_sealed_at` returns."""
    write_files({holders_file(experiment, ".time"): repr(sealed_at)})


@contextmanager
def quoting_no_sealed_case(places: Iterable[str]) -> Iterator[None]:
    """Rewords each problem in the block that is about a sealed case, so that it gives only the case's id."""
    try:
        yield
    except InputError as error:
        sealed = [place for place in places if isinstance(place, SealedPlace)]
        problems = []
        for problem in error.problems:
            place = next((place for place in sealed if place in problem), None)
            problems.append(Notice("sealing.bad_case", place=str(place)) if place else problem)
        raise InputError(*problems) from None

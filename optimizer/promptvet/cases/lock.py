"""The lock file: which side each case is on, every look at the held-out cases, and the judges' calibrations."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Literal

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, Field, ValidationError

from promptvet.config.files import parse_json, read_text, to_json, write_files
from promptvet.errors import InputError
from promptvet.hashing import digest

FORMAT = 2


class LockedLook(BaseModel, extra="forbid"):
    """One confirmation. `number` sets its alpha. `evidence` hashes what it saw, and `finalist` whom it tested."""

    run: str
    date: str
    number: int
    evidence: str
    finalist: str | None = None


class Calibrated(BaseModel, extra="forbid"):
    """The latest calibration of one metric's question to one panel."""

    metric: str
    date: str
    rows: int
    passed: bool
    weakness: str | None


class Lock(BaseModel, extra="forbid"):
    """`train` and `holdout` map ids to their input's hash. Deleted cases stay, in case they come back.

    `added` are those that `cases add` put in train, which holds in a split of the user's own too.
    `used_drafts` maps the drafts that a run has scored, and their groups, to a hash of their wording.
    `looked_at` counts the looks at each case, by a hash of its wording. Format 1's are by its input's hash.
    """

    format: Literal[2]
    train: dict[str, str] = Field(default_factory=dict)
    holdout: dict[str, str] = Field(default_factory=dict)
    added: dict[str, str] = Field(default_factory=dict)
    used_drafts: dict[str, str] = Field(default_factory=dict, exclude_if=lambda each: not each)
    looks: list[LockedLook] = Field(default_factory=list)
    looked_at: dict[str, int] = Field(default_factory=dict)
    calibrations: dict[str, Calibrated] = Field(default_factory=dict)

    def place(self, train: dict[str, str], holdout: dict[str, str]) -> None:
        """An input whose id has gone to another case is kept under its own hash."""
        present = {*train.values(), *holdout.values()}
        for side in (self.train, self.holdout):
            for name in side.keys() & (train.keys() | holdout.keys()):
                if (earlier := side.pop(name)) not in present:
                    side[f"was {earlier}"] = earlier
        self.train |= train
        self.holdout |= holdout

    def add_to_train(self, cases: dict[str, str]) -> None:
        """For `cases add`."""
        self.holdout = {name: each for name, each in self.holdout.items() if name not in cases}
        self.train |= cases
        self.added |= cases


class _Format1(Lock):
    format: Literal[1]  # type: ignore[assignment]
    looked_at: list[str] = Field(default_factory=list)  # type: ignore[assignment]

    def migrated(self) -> Lock:
        """It does not say which look saw which case, so each case gets the highest count."""
        count = max((look.number for look in self.looks), default=0)
        return Lock.model_validate(dict(self) | {"format": FORMAT, "looked_at": dict.fromkeys(self.looked_at, count)})


def lock_path(experiment: Path) -> Path:
    return experiment.with_suffix(".lock")


def taking_turns(path: Path) -> BaseFileLock:
    """Keeps other processes that ask for the same path waiting, and leaves nothing in the user's folder."""
    return FileLock(Path(gettempdir()) / f"promptvet-{digest(str(path.resolve()))}.lock", mode=0o666)


@contextmanager
def open_lock(path: Path) -> Iterator[Lock]:
    """Saves the lock if the block changed it. Two runs at once take turns, so no look is lost."""
    with taking_turns(path):
        lock = read_lock(path)
        before = lock.model_dump() if path.exists() else None
        yield lock
        if lock.model_dump() != before:
            lock.train, lock.holdout = dict(sorted(lock.train.items())), dict(sorted(lock.holdout.items()))
            write_files({path: to_json(lock.model_dump())})


def read_lock(path: Path) -> Lock:
    if not path.exists():
        return Lock(format=2)
    advice = "Restore it from version control. Deleting it draws a new split, which may hold out cases you tuned on."
    try:
        content = parse_json(read_text(path), path)
        if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > FORMAT:
            advice = "A newer promptvet wrote it. Upgrade promptvet."
        is_old = isinstance(content, dict) and content.get("format") == 1
        return _Format1.model_validate(content).migrated() if is_old else Lock.model_validate(content)
    except (InputError, ValidationError):
        raise InputError(f"{path}: cannot be read as a lock file. {advice}") from None


def other_locks(own: Path, elsewhere: Iterable[Path] = ()) -> list[Lock]:
    """Those beside `own`, and those `elsewhere`. Other programs' .lock files are passed over."""
    locks = []
    for path in sorted({each.resolve() for each in [*own.parent.glob("*.lock"), *elsewhere]} - {own.resolve()}):
        with suppress(InputError):
            locks += [read_lock(path)] if path.is_file() else []
    return locks

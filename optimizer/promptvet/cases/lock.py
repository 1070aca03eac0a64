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
from promptvet_metrics.records import digest

FORMAT = 2


class LockedLook(BaseModel, extra="forbid"):
    """One look at the held-out cases.

    Attributes:
        number: How many looks those cases have had, with this one. It sets the look's alpha.
        evidence: A hash of the cases that it saw.
        finalist: A hash of the candidate that it tested.
    """

    run: str
    date: str
    number: int
    evidence: str
    finalist: str | None = None


class Calibrated(BaseModel, extra="forbid"):
    """The latest calibration of one metric with one panel of judges. `weakness` says why a pass proves little."""

    metric: str
    date: str
    rows: int
    passed: bool
    weakness: str | None


class Lock(BaseModel, extra="forbid"):
    """The content of a lock file.

    Attributes:
        train: The hash of each train case's input, by id. Deleted cases stay, in case they come back.
        holdout: The same for the held-out cases.
        added: The same for the cases that `cases add` put in train, which holds in a split of the user's own too.
        used_drafts: The hash of the wording of each draft that a run has scored, and of its group's cases, by id.
        looked_at: The number of looks at each case, by the hash of its wording. Those from format 1 are by the hash of
            its input.
    """

    format: Literal[2]
    train: dict[str, str] = Field(default_factory=dict)
    holdout: dict[str, str] = Field(default_factory=dict)
    added: dict[str, str] = Field(default_factory=dict)
    used_drafts: dict[str, str] = Field(default_factory=dict, exclude_if=lambda drafts: not drafts)
    looks: list[LockedLook] = Field(default_factory=list)
    looked_at: dict[str, int] = Field(default_factory=dict)
    calibrations: dict[str, Calibrated] = Field(default_factory=dict)

    def place(self, train: dict[str, str], holdout: dict[str, str]) -> None:
        """Records the sides of these cases. An input whose id has gone to another case is kept under its own hash."""
        present_inputs = {*train.values(), *holdout.values()}
        for side in (self.train, self.holdout):
            for case_id in side.keys() & (train.keys() | holdout.keys()):
                earlier_input = side.pop(case_id)
                if earlier_input not in present_inputs:
                    side[f"was {earlier_input}"] = earlier_input
        self.train |= train
        self.holdout |= holdout

    def add_to_train(self, cases: dict[str, str]) -> None:
        """Records that `cases add` has put these cases in train, wherever they were."""
        self.holdout = {case_id: hashed for case_id, hashed in self.holdout.items() if case_id not in cases}
        self.train |= cases
        self.added |= cases


class _Format1(Lock):
    """A lock of the first format, which lists the cases that were looked at and does not count the looks at each."""

    format: Literal[1]  # type: ignore[assignment]
    looked_at: list[str] = Field(default_factory=list)  # type: ignore[assignment]

    def migrated(self) -> Lock:
        """Returns it in today's format. It does not say which look saw which case, so each gets the highest count."""
        count = max((look.number for look in self.looks), default=0)
        return Lock.model_validate(dict(self) | {"format": FORMAT, "looked_at": dict.fromkeys(self.looked_at, count)})


def lock_path(experiment: Path) -> Path:
    """Returns the path of an experiment file's lock."""
    return experiment.with_suffix(".lock")


def read_lock(path: Path) -> Lock:
    """Returns the lock in a file, or an empty one if there is no file. Raises InputError if it cannot be read."""
    if not path.exists():
        return Lock(format=2)
    advice = "Restore it from version control. Deleting it draws a new split, which may hold out cases you tuned on."
    try:
        content = parse_json(read_text(path), path)
        stored_format = content.get("format") if isinstance(content, dict) else None
        if stored_format == 1:
            return _Format1.model_validate(content).migrated()
        if isinstance(stored_format, int) and stored_format > FORMAT:
            advice = "A newer promptvet wrote it. Upgrade promptvet."
        return Lock.model_validate(content)
    except (InputError, ValidationError):
        raise InputError(f"{path}: cannot be read as a lock file. {advice}") from None


@contextmanager
def open_lock(path: Path) -> Iterator[Lock]:
    """Yields the lock, and saves it if the block changed it. Two runs at once take turns, so no look is lost."""
    with exclusive_access(path):
        lock = read_lock(path)
        before = lock.model_dump() if path.exists() else None
        yield lock
        if lock.model_dump() != before:
            lock.train = dict(sorted(lock.train.items()))
            lock.holdout = dict(sorted(lock.holdout.items()))
            write_files({path: to_json(lock.model_dump())})


def other_locks(path: Path, elsewhere: Iterable[Path] = ()) -> list[Lock]:
    """Returns the locks beside the one at `path`, and those `elsewhere`. Other programs' .lock files are skipped."""
    other_paths = {other.resolve() for other in [*path.parent.glob("*.lock"), *elsewhere]} - {path.resolve()}
    locks = []
    for other in sorted(other_paths):
        if other.is_file():
            with suppress(InputError):
                locks.append(read_lock(other))
    return locks


def exclusive_access(path: Path) -> BaseFileLock:
    """Returns a mutex between the processes that ask for the same path. It leaves nothing in the user's folder."""
    return FileLock(Path(gettempdir()) / f"promptvet-{digest(str(path.resolve()))}.lock", mode=0o666)

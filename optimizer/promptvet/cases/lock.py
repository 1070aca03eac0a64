"""The lock file. Like a package lock file, it is committed, and it pins the train/holdout split between runs.

It also records the judges' calibrations, and the evidence that later verdicts must know of: every look (a significance
test on the held-out cases) with what it found, the held-out cases that have been shown, and the anchors. For example,
`experiment.lock` beside `experiment.yaml`, with its hashes shortened:

    {
      "format": 3,
      "train": {"t1": "9f2c", "t2": "41ab"},
      "holdout": {"t3": "c07e"},
      "added": {"t2": "41ab"},
      "looks": [{"run": "r1", "date": "2026-03-01", "number": 1, "evidence": "77d0", "finalist": "e5a1"}],
      "looked_at": {"b813": 1},
      "shown": {"b813": {"id": "t3", "prompt": "0a4e", "marks": ["c07e", "5d1f", "c2c9"]}},
      "calibrations": {}
    }

A case's side is train or holdout. Cases are listed by two hashes from `identity`. The input hash covers only the case's
input. The wording hash covers everything that the agent is shown, and ignores spaces and punctuation.

"Lock" always means this record. The mutex that guards the file is `exclusive_access`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from typing import Any, Literal

from filelock import BaseFileLock, FileLock
from pydantic import BaseModel, Field, ValidationError

from promptvet.config.files import parse_json, read_text, to_json, write_files
from promptvet.errors import InputError
from promptvet.notices import AS_DATA, Notice, Text
from promptvet_metrics.records import digest

FORMAT = 3
# The lock keeps this many anchors that have shipped, and as many of confirmed winners that may still ship.
MAX_ANCHORS = 2


class StandingVeto(BaseModel, extra="forbid"):
    """A veto that a look saw its finalist break. `rule` is a hash of the veto's metric, if it has one."""

    veto: str
    rule: str | None
    violations: int
    baseline_violations: int
    description: Text


class LookFindings(BaseModel, extra="forbid"):
    """What a look found against its finalist, which later looks must count too.

    Attributes:
        baseline_id: The `Candidate.id` of the baseline.
        finalist_id: The same for the finalist.
        version: The finalist's `version_key`, if it is known.
        scoring: A hash of how the cases were scored.
        regressed: Whether the held-out cases proved a loss.
        losses: The change in the objective on each case that the finalist lost, by wording hash.
        others: The wording hashes of a few of the other cases, which show whether a later look is of the same set.
    """

    baseline_id: str
    finalist_id: str
    version: str = ""
    scoring: str
    regressed: bool = False
    vetoes: list[StandingVeto] = Field(default_factory=list)
    losses: dict[str, float] = Field(default_factory=dict)
    others: list[str] = Field(default_factory=list)


class LockedLook(BaseModel, extra="forbid"):
    """One significance test on the held-out cases.

    Attributes:
        run: The id of the run that made the test.
        number: How many looks the cases have had, including this one. A higher number means a smaller alpha.
        evidence: A hash of what was tested. An exact repeat has the same hash, and is not counted again.
        finalist: A hash of the candidate that was tested against the baseline.
        findings: None if the look found nothing against the finalist, or is from an earlier format.
    """

    run: str
    date: str
    number: int
    evidence: str
    finalist: str | None = None
    findings: LookFindings | None = Field(default=None, exclude_if=lambda findings: not findings)


class LockedCalibration(BaseModel, extra="forbid"):
    """The latest calibration of a metric: a check of the metric's LLM judges against labelled rows.

    `weakness` says why a passed calibration proves little, and is None if there is no such reason.
    """

    metric: str
    date: str
    rows: int
    passed: bool
    weakness: Text | None


class ShownCase(BaseModel, extra="forbid"):
    """A held-out case whose text promptvet has shown.

    `prompt` is a hash of the experiment's prompt at that time. `marks` are hashes of its input, and of the start and
    the end of its text. With the id, any one of them recognises the case after a small edit.
    """

    id: str
    prompt: str
    marks: list[str]


class Anchor(BaseModel, extra="forbid"):
    """The held-out scores of an earlier version, against which a later "no worse" must hold too.

    Attributes:
        run: The id of the run that set the anchor.
        updated: When it last changed, in seconds since the epoch.
        scoring: A hash of how the cases were scored.
        losses: What each version has lost against the anchor, by the version's hash. The first is the anchor's own,
            and the others have been confirmed as no worse since.
        has_shipped: Whether it has been a baseline, or an ancestor of one. A winner may never be.
        scores: Each case's contribution to the objective, by a hash of its wording and expected answer.
    """

    run: str
    updated: float
    scoring: str
    losses: dict[str, float] = Field(min_length=1)
    has_shipped: bool = False
    scores: dict[str, float]

    @property
    def version(self) -> str:
        """The hash of the anchor's own version."""
        return next(iter(self.losses))


class Lock(BaseModel, extra="forbid"):
    """The content of a lock file.

    Attributes:
        train: Maps each train case's id to its input hash. Deleted cases stay listed, in case they come back.
        holdout: The same for the held-out cases.
        added: The same for the cases that `cases add` put in train, without `--split`. Once such a case passes it
            must keep passing, and it stays in train even if the user's own holdout file lists it.
        used_drafts: Maps ids to wording hashes, for each draft (a case not yet approved) that a run has scored, and for
            the other cases in the draft's group. These cases can never be held out.
        unscored: The input hashes of the cases that were drawn into train, and that no run has scored yet.
        looks: Every look so far, oldest first.
        looked_at: Maps a case's wording hash to its number of looks. Entries from format 1 use the input hash.
        shown: The held-out cases that have been shown, by wording hash.
        anchors: The latest anchors.
        calibrations: Keyed by a hash of the metric and its judges.
        sealed: If the held-out cases are sealed, the evidence again as a token that only the key's holder can make.
    """

    format: Literal[3] = 3
    train: dict[str, str] = Field(default_factory=dict)
    holdout: dict[str, str] = Field(default_factory=dict)
    added: dict[str, str] = Field(default_factory=dict)
    used_drafts: dict[str, str] = Field(default_factory=dict, exclude_if=lambda drafts: not drafts)
    unscored: list[str] = Field(default_factory=list, exclude_if=lambda hashes: not hashes)
    looks: list[LockedLook] = Field(default_factory=list)
    looked_at: dict[str, int] = Field(default_factory=dict)
    shown: dict[str, ShownCase] = Field(default_factory=dict)
    anchors: list[Anchor] = Field(default_factory=list)
    calibrations: dict[str, LockedCalibration] = Field(default_factory=dict)
    sealed: str = Field(default="", exclude_if=lambda token: not token)

    def place(self, train: dict[str, str], holdout: dict[str, str]) -> None:
        """Records these cases as train and as held out. Both arguments map ids to input hashes."""
        present_hashes = {*train.values(), *holdout.values()}
        for side in (self.train, self.holdout):
            for case_id in side.keys() & (train.keys() | holdout.keys()):
                old_hash = side.pop(case_id)
                if old_hash not in present_hashes:
                    # The id now names another input. The old input is kept under a made-up id, so that it returns to
                    # the same side if it ever comes back.
                    side[f"was {old_hash}"] = old_hash
        self.train |= train
        self.holdout |= holdout

    def add_to_train(self, cases: dict[str, str]) -> None:
        """Records that `cases add` put these cases (input hashes by id) in train, even any that were held out."""
        self.holdout = {case_id: hashed for case_id, hashed in self.holdout.items() if case_id not in cases}
        self.train |= cases
        self.added |= cases

    def add_anchors(self, anchors: Iterable[Anchor]) -> None:
        """Adds anchors. Each run's anchor is kept in its latest state, and the oldest anchors are dropped."""
        by_run = {anchor.run: anchor for anchor in sorted([*self.anchors, *anchors], key=lambda anchor: anchor.updated)}
        in_order = sorted(by_run.values(), key=lambda anchor: anchor.updated)
        shipped = [anchor for anchor in in_order if anchor.has_shipped]
        waiting = [anchor for anchor in in_order if not anchor.has_shipped]
        self.anchors = shipped[-MAX_ANCHORS:] + waiting[-MAX_ANCHORS:]

    def add_evidence(self, other: "Lock") -> None:
        """Adds the looks, shown cases and anchors of another copy of this lock."""
        by_run = {look.run: look for look in self.looks}
        for look in other.looks:
            if look.run not in by_run or _count_objections(look) > _count_objections(by_run[look.run]):
                by_run[look.run] = look
        self.looks = list(by_run.values())
        higher_counts = {key: count for key, count in other.looked_at.items() if count > self.looked_at.get(key, 0)}
        self.looked_at = dict(sorted((self.looked_at | higher_counts).items()))
        self.shown = dict(sorted((other.shown | self.shown).items()))
        self.add_anchors(other.anchors)

    def as_json(self) -> dict[str, Any]:
        """Returns the lock as its file holds it."""
        return self.model_dump(context=AS_DATA)


def _count_objections(look: LockedLook) -> int:
    """Returns how much a look's record holds against its finalist. A repeat with another claim can find more."""
    findings = look.findings
    return len(findings.vetoes) + len(findings.losses) + int(findings.regressed) if findings else 0


class _Format1(Lock):
    """A lock in the first format, which lists the cases that were looked at but has no count for each case."""

    format: Literal[1]  # type: ignore[assignment]
    looked_at: list[str] = Field(default_factory=list)  # type: ignore[assignment]

    def migrated(self) -> Lock:
        """Returns the lock in the current format.

        Format 1 does not say which look saw which case, so every listed case gets the highest count.
        """
        count = max((look.number for look in self.looks), default=0)
        return Lock.model_validate(dict(self) | {"format": FORMAT, "looked_at": dict.fromkeys(self.looked_at, count)})


def lock_path(experiment: Path) -> Path:
    """Returns the path of an experiment file's lock."""
    return experiment.with_suffix(".lock")


def read_lock(path: Path) -> Lock:
    """Returns the lock in a file, or an empty one if there is no file. Raises InputError if it cannot be read."""
    if not path.exists():
        return Lock()
    advice = Notice("file.restore_lock")
    try:
        content = parse_json(read_text(path), path)
        stored_format = content.get("format") if isinstance(content, dict) else None
        if stored_format == 1:
            return _Format1.model_validate(content).migrated()
        if stored_format == 2:
            return Lock.model_validate(content | {"format": FORMAT})
        if isinstance(stored_format, int) and stored_format > FORMAT:
            advice = Notice("file.newer_lock")
        return Lock.model_validate(content)
    except (InputError, ValidationError):
        raise InputError(Notice("file.not_a_lock", path=path, advice=advice)) from None


@contextmanager
def open_lock(path: Path) -> Iterator[Lock]:
    """Yields the lock, and saves it if the block changed it. Concurrent runs take turns, so no update is lost."""
    with exclusive_access(path):
        lock = read_lock(path)
        before = lock.model_dump() if path.exists() else None
        yield lock
        if lock.model_dump() != before:
            lock.train = dict(sorted(lock.train.items()))
            lock.holdout = dict(sorted(lock.holdout.items()))
            write_files({path: to_json(lock.as_json())})


def other_locks(path: Path, elsewhere: Iterable[Path] = ()) -> list[Lock]:
    """Returns other experiments' locks: those in the same folder as `path`, and those at the paths in `elsewhere`.

    A .lock file that cannot be read, such as a package manager's, is skipped.
    """
    other_paths = {other.resolve() for other in [*path.parent.glob("*.lock"), *elsewhere]} - {path.resolve()}
    locks = []
    for other in sorted(other_paths):
        if other.is_file():
            with suppress(InputError):
                locks.append(read_lock(other))
    return locks


def exclusive_access(path: Path) -> BaseFileLock:
    """Returns an inter-process mutex for `path`. The mutex's file is in the temporary folder, not the user's."""
    return FileLock(Path(gettempdir()) / f"promptvet-{digest(str(path.resolve()))}.lock", mode=0o666)

"""Reads and writes the evidence in lock files, together with the copies that keep it from being lost.

The evidence is what a verdict must know of earlier ones: the looks (significance tests on held-out cases), the cases
that have been shown, and the anchors. It travels with the repository in the experiment's lock file, and has two copies:

- One is in the state folder, so that deleting or reverting a lock file erases nothing.
- One is on a git branch. A CI job commits no lock file, so there promptvet pushes the evidence to that branch, and
  gives no verdict if it cannot. Elsewhere it only reads the branch, as the last `git fetch` left it.

Both are a JSON file that maps each lock file's relative path to its evidence.

The author of a change could forge all of these. So where the cases are sealed, each also has the evidence as an
encrypted token, as does a file with the key's holder. With the key, any other evidence counts only against a finalist.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from promptvet.cases.lock import Lock, LockedCalibration, exclusive_access, open_lock, other_locks, read_lock
from promptvet.cases.sealed import Seal, holders_folder, open_seal, sealed_path
from promptvet.config.files import Git, make_state_folder, read_text, state_folder, to_json, write_files
from promptvet.errors import InputError
from promptvet.notices import AS_DATA, Notice

FILE = "evidence.json"
BRANCH = "promptvet-evidence"
# Most CI services set the first of these. The others are those of Azure Pipelines, Jenkins and TeamCity.
CI_VARIABLES = ("CI", "TF_BUILD", "JENKINS_URL", "TEAMCITY_VERSION")
# Where GitHub Actions and GitLab CI check a repository out.
WORKSPACE_VARIABLES = ("GITHUB_WORKSPACE", "CI_PROJECT_DIR")
# A push is refused if another job has pushed first. The change is then made again, on top of that job's.
PUSH_TRIES = 5
GIT_ENVIRONMENT = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_AUTHOR_NAME": "promptvet",
    "GIT_AUTHOR_EMAIL": "promptvet@localhost",
    "GIT_COMMITTER_NAME": "promptvet",
    "GIT_COMMITTER_EMAIL": "promptvet@localhost",
}

Result = TypeVar("Result")
EvidenceCopy = dict[str, Lock]
"""A copy of the evidence, by the relative path of each lock file."""


@dataclass(frozen=True)
class Locks:
    """An experiment's `own` lock, with all the evidence that its copies have, and the locks of `others`."""

    own: Lock
    others: list[Lock]

    @property
    def all(self) -> list[Lock]:
        """Every lock, the experiment's own first."""
        return [self.own, *self.others]


def read_locks(path: Path) -> Locks:
    """Returns the lock at `path`, and every other that bears on it. It writes nothing, and contacts no remote."""
    branch = _Branch.for_lock(path)
    return _gather_locks(path, read_lock(path), branch)


def update_locks(path: Path, change: Callable[[Locks], Result], may_push: bool = True) -> Result:
    """Calls `change`, which may alter the experiment's own lock, saves that with its copies, and returns the result.

    In CI, `change` is called again if another job records first, and InputError is raised if nothing can be pushed.
    """
    branch = _Branch.for_lock(path)
    pushes = may_push and _must_push(path, branch)
    seal = open_seal(path)
    for tries_left in reversed(range(PUSH_TRIES)):
        if branch and pushes:
            branch.fetch()
        try:
            with open_lock(path) as lock:
                result = change(_gather_locks(path, lock, branch))
                if seal:
                    lock.sealed = _token_for(lock, seal)
                evidence = lock if seal else lock.model_copy(update={"sealed": ""})
                if branch and pushes:
                    branch.push(evidence)
                if seal:
                    write_files({_holders_copy(seal): lock.sealed})
                _save_in_state_folder(path, evidence)
            break
        except _PushRefused:
            if not tries_left:
                raise
    return result


def check_can_record(path: Path) -> None:
    """In CI, fetches the evidence and pushes it back. Raises InputError if a look could not be recorded either."""
    if _must_push(path, _Branch.for_lock(path)):
        update_locks(path, lambda locks: None)


def was_ever_sealed(path: Path) -> bool:
    """Returns whether a copy of a lock's evidence, or git's history, says that its experiment has been sealed."""
    branch = _Branch.for_lock(path)
    if any(copy.get(name, Lock()).sealed for name, copy in _copies(path, branch)):
        return True
    with suppress(InputError):
        return bool(branch and branch.git.text("log", "-1", "--format=%h", "--", str(sealed_path(path.resolve()))))
    return False


def _must_push(path: Path, branch: "_Branch | None") -> bool:
    """Returns whether this is a CI job's checkout, whose lock file will be thrown away."""
    if all(os.environ.get(name, "").lower() in ("", "0", "false") for name in CI_VARIABLES):
        return False
    workspaces = [Path(os.environ[name]).resolve() for name in WORKSPACE_VARIABLES if os.environ.get(name)]
    if not branch and any(map(path.resolve().is_relative_to, workspaces)):
        raise InputError(Notice("verdict.not_recorded", branch=BRANCH, cause=Notice("verdict.no_checkout")))
    return branch is not None


def _gather_locks(path: Path, lock: Lock, branch: "_Branch | None") -> Locks:
    """Adds to `lock` what its copies have, and returns it with the other locks."""
    others = other_locks(path, branch.tracked_locks() if branch else ())
    tokens = [lock.sealed]
    for name, copy in _copies(path, branch):
        own_copy = copy.pop(name, Lock())
        lock.add_evidence(own_copy)
        tokens.append(own_copy.sealed)
        others += copy.values()
    if seal := open_seal(path):
        others = [_only_against(other) for other in [lock, *others]]
        _restore_evidence(lock, seal, tokens)
    return Locks(lock, others)


def _copies(path: Path, branch: "_Branch | None") -> Iterator[tuple[str, EvidenceCopy]]:
    """Yields each copy of the evidence, with the name that a lock has in it."""
    yield _name_in_state_folder(path), _read_state_folder()
    if branch:
        yield branch.lock_name, branch.read()


def _only_against(lock: Lock) -> Lock:
    """Returns a copy of a lock that anyone may have written, with only what can make a verdict stricter."""
    copy = lock.model_copy(deep=True, update={"shown": {}, "anchors": [], "calibrations": _failed(lock)})
    for look in copy.looks:
        # As an exact repeat, a new look would go uncounted. And a forged loss could be a gain.
        look.evidence = ""
        if look.findings:
            look.findings.losses = {}
    return copy


def _failed(lock: Lock) -> dict[str, LockedCalibration]:
    return {key: calibration for key, calibration in lock.calibrations.items() if not calibration.passed}


def _restore_evidence(lock: Lock, seal: Seal, tokens: list[str]) -> None:
    """Replaces a lock's evidence with what the seal, the `tokens` and the holder's copy have."""
    failed = _failed(lock)
    lock.looks, lock.looked_at, lock.shown, lock.anchors, lock.calibrations = [], {}, {}, [], {}
    file = _holders_copy(seal)
    contents = map(seal.cipher.decrypt, [*tokens, read_text(file) if file.exists() else ""])
    at_sealing = seal.contents.evidence.model_copy(deep=True)
    for copy in [at_sealing, *map(Lock.model_validate_json, filter(None, contents))]:
        lock.add_evidence(copy)
        records = [*lock.calibrations.items(), *copy.calibrations.items()]
        lock.calibrations = dict(sorted(records, key=lambda record: record[1].date))
        lock.added |= copy.added
    lock.calibrations |= failed
    lock.train |= at_sealing.train


def _token_for(lock: Lock, seal: Seal) -> str:
    """Returns a lock's evidence, encrypted. The lock's own token is kept if it is up to date."""
    content = lock.model_dump_json(exclude={"sealed", "train", "holdout"}, context=AS_DATA).encode()
    return lock.sealed if seal.cipher.decrypt(lock.sealed) == content else seal.cipher.encrypt(content)


def _holders_copy(seal: Seal) -> Path:
    return holders_folder() / f"{seal.cipher.salt}.evidence"


def _parse_copy(text: str, place: str | Path) -> EvidenceCopy:
    try:
        return TypeAdapter(EvidenceCopy).validate_json(text)
    except ValidationError:
        raise InputError(Notice("file.unreadable_copy", place=place)) from None


def _with_evidence(copy: EvidenceCopy, name: str, lock: Lock) -> str:
    """Returns the text of a copy to which a lock's evidence has been added."""
    copy.setdefault(name, Lock()).add_evidence(lock)
    copy[name].sealed = lock.sealed or copy[name].sealed
    return to_json({name: evidence.as_json() for name, evidence in sorted(copy.items())})


def _name_in_state_folder(path: Path) -> str:
    """Returns the lock's path from the folder above the state folder, so that it survives a move of the project."""
    with suppress(ValueError):
        return path.resolve().relative_to(state_folder().parent).as_posix()
    return path.resolve().as_posix()


def _read_state_folder() -> EvidenceCopy:
    file = state_folder() / FILE
    return _parse_copy(read_text(file), file) if file.exists() else {}


def _save_in_state_folder(path: Path, lock: Lock) -> None:
    file = make_state_folder() / FILE
    with exclusive_access(file):
        write_files({file: _with_evidence(_read_state_folder(), _name_in_state_folder(path), lock)})


class _PushRefused(InputError):
    pass


@dataclass
class _Branch:
    """The evidence branch of the repository that holds a lock file. It is made without touching the work tree.

    `lock_name` is the lock's path in the repository. `commit` is the branch's tip, as `read` last found it.
    """

    git: Git
    lock_name: str
    commit: str = ""

    @classmethod
    def for_lock(cls, path: Path) -> "_Branch | None":
        """Returns the branch for a lock file, or None if the file is in no repository."""
        path = path.resolve()
        root = next((folder for folder in path.parents if (folder / ".git").exists()), None)
        return cls(Git(root, "git"), path.relative_to(root).as_posix()) if root else None

    def tracked_locks(self) -> list[Path]:
        """Returns the lock files that are committed anywhere in the repository."""
        try:
            return [self.git.folder / name for name in self.git.text("ls-files", "-z", "*.lock").split("\0") if name]
        except InputError:
            return []

    def read(self) -> EvidenceCopy:
        """Returns the evidence as it was last fetched."""
        try:
            self.commit = self.git.text("rev-parse", "--verify", f"refs/remotes/{self._remote}/{BRANCH}")
        except InputError:
            return {}
        return _parse_copy(self.git.text("cat-file", "blob", f"{self.commit}:{FILE}"), f"{BRANCH}:{FILE}")

    def fetch(self) -> None:
        """Fetches the branch, if the remote has it."""
        with _explaining_git_errors(InputError):
            remote = self._remote
            # Unlike a name, a pattern that matches nothing is no error.
            refspec = f"+refs/heads/{BRANCH}*:refs/remotes/{remote}/{BRANCH}*"
            self.git.run("fetch", "--quiet", "--no-tags", "--no-write-fetch-head", remote, refspec, env=GIT_ENVIRONMENT)

    def push(self, lock: Lock) -> None:
        """Pushes a commit with the lock's evidence. It is refused if the branch has moved since it was fetched."""
        text = _with_evidence(self.read(), self.lock_name, lock)
        with _explaining_git_errors(_PushRefused):
            blob = self.git.text("hash-object", "-w", "--stdin", text=text)
            tree = self.git.text("mktree", text=f"100644 blob {blob}\t{FILE}\n")
            parent = ["-p", self.commit] if self.commit else []
            message = f"Record the evidence of {self.lock_name} [skip ci]"
            commit = self.git.text("commit-tree", "--no-gpg-sign", *parent, "-m", message, tree, env=GIT_ENVIRONMENT)
            self.git.run("push", "--quiet", self._remote, f"{commit}:refs/heads/{BRANCH}", env=GIT_ENVIRONMENT)

    @cached_property
    def _remote(self) -> str:
        remotes = self.git.text("remote").split()
        return remotes[0] if remotes and "origin" not in remotes else "origin"


@contextmanager
def _explaining_git_errors(error_type: type[InputError]) -> Iterator[None]:
    """Turns a failure of git into an error that says why a CI job needs the branch."""
    try:
        yield
    except InputError as error:
        raise error_type(Notice("verdict.not_recorded", branch=BRANCH, cause=str(error))) from None

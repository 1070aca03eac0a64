"""Reads and writes the evidence in lock files, together with the copies that keep it from being lost.

The evidence is what a verdict must know of earlier ones: the looks (significance tests on held-out cases), the cases
that have been shown, and the anchors. It travels with the repository in the experiment's lock file, and has two copies:

- One is in the state folder, so that deleting or reverting a lock file erases nothing.
- One is on a git branch. A CI job commits no lock file, so there promptvet pushes the evidence to that branch, and
  gives no verdict if it cannot. Elsewhere it only reads the branch, as the last `git fetch` left it.

Both are a JSON file that maps each lock file's relative path to its evidence.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from promptvet.cases.lock import Lock, exclusive_access, open_lock, other_locks, read_lock
from promptvet.config.files import Git, make_state_folder, read_text, state_folder, to_json, write_files
from promptvet.errors import InputError
from promptvet.notices import Notice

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


def update_locks(path: Path, change: Callable[[Locks], Result]) -> Result:
    """Calls `change`, which may alter the experiment's own lock, saves that with its copies, and returns the result.

    In CI, `change` is called again if another job records first, and InputError is raised if nothing can be pushed.
    """
    branch = _Branch.for_lock(path)
    pushes = _must_push(path, branch)
    for tries_left in reversed(range(PUSH_TRIES)):
        if branch and pushes:
            branch.fetch()
        try:
            with open_lock(path) as lock:
                result = change(_gather_locks(path, lock, branch))
                if branch and pushes:
                    branch.push(lock)
                _save_in_state_folder(path, lock)
            break
        except _PushRefused:
            if not tries_left:
                raise
    return result


def check_can_record(path: Path) -> None:
    """In CI, fetches the evidence and pushes it back. Raises InputError if a look could not be recorded either."""
    if _must_push(path, _Branch.for_lock(path)):
        update_locks(path, lambda locks: None)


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
    copies = [(_name_in_state_folder(path), _read_state_folder())]
    if branch:
        copies.append((branch.lock_name, branch.read()))
    for name, copy in copies:
        lock.add_evidence(copy.pop(name, Lock()))
        others += copy.values()
    return Locks(lock, others)


def _parse_copy(text: str, place: object) -> EvidenceCopy:
    try:
        return TypeAdapter(EvidenceCopy).validate_json(text)
    except ValidationError:
        raise InputError(
            f"{place}: cannot be read. Upgrade promptvet if a newer one wrote it, or restore it."
        ) from None


def _with_evidence(copy: EvidenceCopy, name: str, lock: Lock) -> str:
    """Returns the text of a copy to which a lock's evidence has been added."""
    copy.setdefault(name, Lock()).add_evidence(lock)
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

"""Updates the paths that a run has stored, after its project has been moved or copied."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from promptvet.config.objects import is_in_python
from promptvet.runs.journal.records import RunHeader, local_uri

Header = TypeVar("Header", bound=RunHeader)


@dataclass(frozen=True)
class FolderMove:
    """The move of a folder from `old` to `new`, which is applied to stored paths.

    >>> Path(FolderMove(Path("/old"), Path("/new")).of("/old/evals/experiment.yaml")).as_posix()
    '/new/evals/experiment.yaml'
    """

    old: Path
    new: Path

    def of(self, path: str) -> str:
        """Returns a path's new location. A path outside the folder moves only if it exists at the new location."""
        if Path(path).anchor != self.old.anchor:
            return path
        moved = Path(os.path.normpath(self.new / os.path.relpath(path, self.old)))
        return str(moved) if Path(path).is_relative_to(self.old) or moved.exists() else path

    def applied(self, run: Header, experiment: str | None = None) -> Header:
        """Returns the run with its paths moved. `experiment` is the file's new path, if it was renamed too."""
        paths = {name: self.of(path) for name in ("export_to", "cases_file") if (path := getattr(run, name))}
        return run.model_copy(update=paths | {"experiment": experiment or self.of(run.experiment)})


def move_between(old: Path, new: Path) -> FolderMove:
    """Infers which folder moved, from an experiment file's old and new paths.

    It is the working directory if the old path ends with the file's path relative to that, or else the file's folder.
    """
    if new.is_relative_to(Path.cwd()):
        inner = new.relative_to(Path.cwd()).parts
        if old.parts[-len(inner) :] == inner:
            return FolderMove(old.parents[len(inner) - 1], Path.cwd())
    return FolderMove(old.parent, new.parent)


def after_journal_move(run: Header, old_home: Path, home: Path) -> Header:
    """Returns the run as it is now that its journal has moved from `old_home` to `home`."""
    if run.tracking_uri == local_uri(old_home):
        run = run.model_copy(update={"tracking_uri": local_uri(home)})
    moved = FolderMove(old_home.parent, home.parent).applied(run)
    # If the experiment is not at the new location, the journal moved without its project.
    file = Path(moved.experiment)
    return moved if (file.with_suffix(".lock") if run.tunes_rubric or is_in_python(file) else file).is_file() else run


def relocated_under(run: Header, folder: Path) -> Header:
    """If the run's experiment file is gone, looks for it under `folder`, and returns the run with updated paths.

    For `/a/b/exp.yaml`, it tries `folder/a/b/exp.yaml`, then `folder/b/exp.yaml`, then `folder/exp.yaml`.
    """
    experiment = Path(run.experiment)
    if experiment.is_file() or experiment.is_relative_to(folder):
        return run
    roots = [root for root in reversed(experiment.parents) if (folder / experiment.relative_to(root)).is_file()]
    return FolderMove(roots[0], folder).applied(run) if roots else run

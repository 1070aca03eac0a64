"""Where a run's paths lead once its folder has been moved or copied."""

import os
from dataclasses import dataclass
from pathlib import Path

from promptvet.runs.journal.records import Run

SQLITE = "sqlite:///"


@dataclass(frozen=True)
class FolderMove:
    """The folder `old` is now `new`."""

    old: Path
    new: Path

    def of(self, path: str) -> str:
        """A path outside the folder has come along only if it is found at the same place beside the new one."""
        if Path(path).anchor != self.old.anchor:
            return path
        moved = Path(os.path.normpath(self.new / os.path.relpath(path, self.old)))
        return str(moved) if Path(path).is_relative_to(self.old) or moved.exists() else path

    def applied(self, run: Run, experiment: str | None = None) -> Run:
        """`experiment` is the file's new path, if it was renamed too."""
        paths = {name: self.of(path) for name in ("export_to", "cases_file") if (path := getattr(run, name))}
        return run.model_copy(update=paths | {"experiment": experiment or self.of(run.experiment)})


def local_uri(home: Path) -> str:
    """The MLflow store that is kept beside the journal."""
    return f"{SQLITE}{(home / 'mlflow.db').as_posix()}"


def with_journal(run: Run, old_home: Path | None, home: Path) -> Run:
    """The run, now that its journal is in `home`. Early journals do not say where they were."""
    if not (old_home := old_home or _home_of(run, home.name)):
        return found_under(run, home.parent)
    if run.tracking_uri == local_uri(old_home):
        run = run.model_copy(update={"tracking_uri": local_uri(home)})
    moved = FolderMove(old_home.parent, home.parent).applied(run)
    # The journal may have moved alone.
    return moved if Path(moved.experiment).is_file() else run


def found_under(run: Run, folder: Path) -> Run:
    """If the run's experiment is gone, takes the file in `folder` that has the longest end of its path."""
    experiment = Path(run.experiment)
    if experiment.is_file() or experiment.is_relative_to(folder):
        return run
    roots = [each for each in reversed(experiment.parents) if (folder / experiment.relative_to(each)).is_file()]
    return FolderMove(roots[0], folder).applied(run) if roots else run


def _home_of(run: Run, name: str) -> Path | None:
    """Where the journal was, if the run used the MLflow store beside it."""
    home = Path(run.tracking_uri.removeprefix(SQLITE)).parent
    is_own = home.name == name and run.tracking_uri == local_uri(home)
    return home if is_own and Path(run.experiment).is_relative_to(home.parent) else None

"""What `export` and `clean` print."""

import shlex
from pathlib import Path

from promptvet.cli.language import tell
from promptvet.cli.wording import Lines, plain
from promptvet.results import ExportResult
from promptvet.results.cleaning import Cleaned


def exported(result: ExportResult) -> Lines:
    folder, winner = Path(result.to), {"run": result.run, "verdict": result.verdict}
    for name in result.changed:
        yield plain(tell("terminal.export_changed", file=str(folder / name)), "red")
    if result.branch and result.commit:
        yield tell("terminal.export_branch", branch=result.branch, commit=result.commit[:8], **winner)
        yield tell("terminal.export_merge", branch=shlex.quote(result.branch))
    elif not result.changed:
        yield tell("terminal.export_folder", folder=str(folder), files=", ".join(result.files), **winner)
    if keys := tell("terminal.and").join(f"`{each}`" for each in result.experiment_keys):
        if result.experiment_updated:
            yield tell("terminal.export_updated", file=str(result.experiment), keys=keys)
        else:
            yield plain(tell("terminal.export_not_updated", file=str(result.experiment), keys=keys), "yellow")


def cleaned(result: Cleaned, days: float) -> str:
    before, after, size = (f"{n / 1e6:,.1f} MB" for n in (result.bytes_before, result.bytes_after, result.mlflow_bytes))
    removal, room = ("would_remove", "holds") if result.dry_run else ("removed", "held")
    lines = [
        tell(f"terminal.{removal}", replies=result.replies, evals=result.evals, days=days),
        tell(f"terminal.{room}", folder=result.folder, before=before, after=after),
    ]
    return "\n".join([*lines, tell("terminal.in_mlflow", size=size)] if result.mlflow_bytes else lines)

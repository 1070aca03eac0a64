"""What `cases add` and `cases import` print."""

from promptvet.cli.language import tell
from promptvet.cli.wording import Lines, plain
from promptvet.results.cases import Added, Imported


def added(result: Added, file: str | None) -> Lines:
    if result.added:
        yield plain(f"Added to {result.file}, in train: {', '.join(result.added)}", "green")
    if result.moved:
        yield plain(f"Moved from the held-out cases to train: {', '.join(result.moved)}", "green")
    if result.already:
        yield f"{len(result.already)} are in train already."
    changed = result.added or result.moved or result.already
    yield f"Commit the lock file too. Next: promptvet eval {file}" if changed else "Nothing changed."


def imported(result: Imported) -> Lines:
    for each in result.left_out:
        kind = "importing.skipped" if each.whole_row else "importing.left_out"
        yield plain(tell(kind, place=each.place, what=each.what), "yellow")
    yield plain(tell("importing.wrote", cases=result.cases, file=result.out, rows=result.rows), "bold green")
    if result.duplicates:
        yield tell("importing.duplicates", count=result.duplicates)
    if result.masked:
        yield tell("importing.masked", **result.masked)

"""What `cases add` and `cases import` print."""

from promptvet.cli.wording import Lines, plain
from promptvet.results.cases import Added, Imported

NAMES = {"email": "e-mail addresses", "phone": "phone numbers", "card": "card numbers", "id": "ID numbers"}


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
        yield plain(f"{each.place}: {'skipped: it' if each.whole_row else 'left out'} {each.what}", "yellow")
    yield plain(f"Wrote {result.cases:,} cases to {result.out}, from {result.rows:,} rows.", "bold green")
    if result.duplicates:
        yield f"Removed {result.duplicates:,} duplicates."
    if result.masked:
        counts = ", ".join(f"{result.masked[kind]:,} {name}" for kind, name in NAMES.items())
        yield f"Masked {counts}. Names and street addresses are not masked: read the file before you share it."

"""What `cases add` and `cases import` print."""

from promptvet.cli.language import tell
from promptvet.cli.wording import Lines, plain
from promptvet.errors import some
from promptvet.results.cases import Added, Imported


def added(result: Added, file: str) -> Lines:
    if train := [each for each in result.added if each not in result.held_out]:
        yield plain(tell("adding.train", file=result.file, cases=some(train)), "green")
    if result.held_out:
        yield plain(tell("adding.held_out", count=len(result.held_out)), "green")
    if result.drafts:
        yield tell("adding.drafts", count=len(result.drafts))
    if result.moved:
        yield plain(tell("adding.moved", cases=some(result.moved)), "green")
    if result.already:
        yield tell("adding.already", count=len(result.already))
    if result.skipped:
        yield tell("adding.skipped", count=result.skipped)
    # An `eval` would use the drafts, and they could then never be held out.
    command = f"promptvet {'review' if result.drafts else 'eval'} {file}"
    changed = result.added or result.moved or result.already
    yield tell("adding.next", command=command) if changed else tell("adding.nothing")


def imported(result: Imported) -> Lines:
    for each in result.left_out:
        kind = "importing.skipped" if each.whole_row else "importing.left_out"
        yield plain(tell(kind, place=each.place, what=each.what), "yellow")
    yield plain(tell("importing.wrote", cases=result.cases, file=result.out, rows=result.rows), "bold green")
    if result.duplicates:
        yield tell("importing.duplicates", count=result.duplicates)
    if result.masked:
        yield tell("importing.masked", **result.masked)

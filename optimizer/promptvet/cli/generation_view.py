"""What `cases generate` prints."""

import shlex
from collections import defaultdict

from rich.table import Table

from promptvet.cli.language import tell
from promptvet.cli.wording import Lines, plain, spending
from promptvet.results.cases import Generated, PlannedCell


def generated(result: Generated, file: str) -> Lines:
    yield _plan(result.plan)
    yield plain(tell("generate.wrote", drafts=result.drafts, file=result.out), "bold green")
    covered = sum(bool(cell.written) for cell in result.plan)
    yield tell("generate.coverage", covered=covered, cells=len(result.plan), share=result.coverage)
    if result.passages:
        yield tell("generate.passages", used=result.passages_used, passages=result.passages)
    yield tell(
        "generate.dropped", duplicates=result.duplicates, near_copies=result.near_copies, unusable=result.unusable
    )
    yield tell("generate.checked", agreed=result.agreed, disagreed=result.disagreed, unchecked=result.unchecked)
    yield tell("generate.spent", spent=spending(result.spent))
    yield tell("generate.review_first")
    if result.in_experiment:
        yield tell("terminal.next", command=f"promptvet review {file}")
    else:
        yield tell("generate.next_add", file=file, out=shlex.quote(result.out))


def _plan(cells: list[PlannedCell]) -> Table:
    kinds, topics = list(dict.fromkeys(cell.kind for cell in cells)), defaultdict[str, dict[str, int]](dict)
    for cell in cells:
        topics[cell.topic][cell.kind] = cell.written
    table = Table(tell("generate.topic"), box=None, pad_edge=False)
    for kind in kinds:
        table.add_column(tell(f"generate.kind_{kind}"), justify="right")
    for topic, written in topics.items():
        table.add_row(plain(topic), *(str(written.get(kind, "–")) for kind in kinds))
    return table

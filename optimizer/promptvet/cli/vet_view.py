"""The challengers of a `vet`, side by side."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from promptvet.cli.language import chosen, tell
from promptvet.cli.wording import Lines, dollars, figure, milliseconds, plain
from promptvet.errors import some
from promptvet.results.retelling import challenger_name
from promptvet.results.vetting import Challenger


def challengers(rows: Sequence[Challenger]) -> Lines:
    priced = all(each.usd_per_1000 is not None for each in rows)
    headings = "score", "gain", "violations", "errors", "usd_per_1000" if priced else "tokens_per_1000", "latency"
    columns = (Column(tell(f"heading.{each}"), justify="right") for each in headings)
    table = Table("", Column(tell("heading.challenger"), overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for each in rows:
        table.add_row(
            "✓" * each.chosen,
            plain(challenger_name(each.name, chosen())),
            figure(each.train.objective),
            f"{each.gain.mean:+.3f}" if each.gain else "–",
            str(sum(each.train.vetoes.values())),
            str(each.train.errors),
            dollars(each.usd_per_1000 or 0) if priced else f"{each.tokens_per_1000:,}" if each.tokens_per_1000 else "–",
            milliseconds(each.latency_ms),
        )
    yield table
    for each in [each for each in rows if each.chosen]:
        for kind, ids in (("terminal.fixed_on_train", each.fixed), ("terminal.broke_on_train", each.broke)):
            if ids:
                yield tell(kind, count=len(ids), cases=some(ids))

"""The challengers of a `vet`, side by side."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from promptvet.cli.wording import Lines, dollars, figure, plain
from promptvet.errors import some
from promptvet.results.vetting import Challenger


def challengers(rows: Sequence[Challenger]) -> Lines:
    priced = all(each.usd_per_1000 is not None for each in rows)
    headings = "score", "gain", "veto\nviolations", "errors", f"{'USD' if priced else 'tokens'} per\n1,000", "latency"
    columns = (Column(each, justify="right") for each in headings)
    table = Table("", Column("challenger\non train", overflow="fold"), *columns, box=box.SIMPLE_HEAD)
    for each in rows:
        table.add_row(
            "✓" * each.chosen,
            plain(each.name),
            figure(each.train.objective),
            f"{each.gain.mean:+.3f}" if each.gain else "–",
            str(sum(each.train.vetoes.values())),
            str(each.train.errors),
            dollars(each.usd_per_1000 or 0) if priced else f"{each.tokens_per_1000:,}" if each.tokens_per_1000 else "–",
            "–" if each.latency_ms is None else f"{each.latency_ms:,.0f} ms",
        )
    yield table
    for each in [each for each in rows if each.chosen]:
        for verb, ids in (("Fixed", each.fixed), ("Broke", each.broke)):
            if ids:
                yield f"{verb} {len(ids)} on train: {some(ids)}"

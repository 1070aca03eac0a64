"""What `validate` prints."""

import math
from collections.abc import Iterable, Iterator

from rich.cells import set_cell_size

from promptvet.cli.language import tell
from promptvet.cli.wording import Lines, dollars, plain, warnings
from promptvet.results import ModelPrice, Ping, Validation

LABEL_WIDTH = 9


def validation(result: Validation, file: str) -> Lines:
    headline = {"optimize": "valid", "eval": "valid_for_eval", None: "not_ready"}[result.ready_for]
    yield plain(tell(f"terminal.{headline}", name=result.name), "bold green" if result.ready_for else "bold red")
    split = tell("terminal.split", cases=result.cases, train=result.train, holdout=result.holdout, lock=result.lock)
    yield from _labelled("cases", [split])
    metrics = [tell("terminal.veto", name=name) if name in result.vetoes else name for name in result.metrics]
    yield from _labelled("metrics", [", ".join(metrics)])
    if result.ready_for != "eval":
        yield from _labelled("cost", _cost(result))
        yield from _labelled("proof", _proof(result))
    yield from _labelled("prices", map(_price, result.prices))
    yield from _labelled("ping", map(_ping, result.pings))
    yield from warnings(result.warnings)
    if result.ready_for == "optimize":
        yield tell("terminal.eval_first", file=file)
    step = f"promptvet {result.ready_for} {file}" if result.ready_for else tell("terminal.correct_it", file=file)
    yield from _labelled("next", [step])


def _labelled(label: str, lines: Iterable[str]) -> Lines:
    for index, line in enumerate(lines):
        yield set_cell_size("" if index else tell(f"terminal.label_{label}"), LABEL_WIDTH) + line


def _price(price: ModelPrice) -> str:
    if not price.source:
        return f"{price.model}: {tell('terminal.no_price')}"
    rates = tell("terminal.price", input=price.input or 0, output=price.output or 0)
    return f"{price.model}: {tell(f'terminal.price_{price.source}', price=rates)}"


def _ping(ping: Ping) -> str:
    if not ping.model:
        return tell("terminal.agent_answered", seconds=ping.latency_ms / 1000)
    return tell("terminal.model_answered", model=ping.model, role=ping.role, seconds=ping.latency_ms / 1000)


def _cost(result: Validation) -> Iterator[str]:
    calls, usd = result.expected_calls, result.expected_usd
    if usd is None:
        yield tell("terminal.expected_calls", calls=calls)
    else:
        yield tell(f"terminal.expected_{result.expected_from}", calls=calls, usd=dollars(usd))
    if usd and calls and calls < result.max_calls:
        yield tell("terminal.all_calls", usd=dollars(min(usd * result.max_calls / calls, result.max_usd or math.inf)))
    if result.max_usd is None:
        yield tell("terminal.calls_range", least=result.min_calls, most=result.max_calls)
    else:
        yield tell(
            "terminal.calls_range_usd", least=result.min_calls, most=result.max_calls, usd=dollars(result.max_usd)
        )


def _proof(result: Validation) -> Iterator[str]:
    if result.smallest_gain is not None:
        yield tell("terminal.smallest_gain", gain=result.smallest_gain, alpha=result.alpha)
    if result.veto_rate_bound is not None:
        yield tell("terminal.veto_bound", rate=result.veto_rate_bound)

"""What `vet` returns."""

from promptvet.results import Gain, OptimizeResult, Record, Summary


class Challenger(Record, frozen=True):
    """One prompt on one model, on the train cases. `gain`, `fixed` and `broke` are against the baseline.

    Only the `chosen` one goes on to the held-out cases. `latency_ms` is the median for one reply.
    """

    name: str
    model: str | None
    train: Summary
    gain: Gain | None
    usd_per_1000: float | None
    tokens_per_1000: float
    latency_ms: float | None
    fixed: list[str]
    broke: list[str]
    chosen: bool


class VetResult(OptimizeResult, frozen=True):
    challengers: list[Challenger]

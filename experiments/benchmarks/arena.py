"""What the control and the peers share with promptvet: its cases, its metrics, and its count of calls."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from promptvet.errors import CaseError
from promptvet.evaluation.pool import Pool
from promptvet.experiment.run import Budget
from promptvet.journal.store import open_journal
from promptvet.models.gateway import Gateway
from promptvet.preflight.loading import load
from promptvet.runtime.ledger import Ledger
from promptvet.runtime.setup import Setup
from promptvet_metrics import Case, Transcript, grade
from promptvet_metrics.values import as_text

Program = Callable[[Case], str]


@dataclass(frozen=True)
class Best:
    """What a method would hand over after so many calls."""

    calls: int
    program: Program
    instruction: str
    examples: int


@dataclass
class Arena:
    """A call is a distinct request: each method may reuse its own replies for nothing, and no other's."""

    setup: Setup
    gateway: Gateway
    ledger: Ledger
    pool: Pool
    asked: Counter[str] = field(default_factory=Counter)

    @property
    def calls(self) -> int:
        return self.ledger.used.calls

    @property
    def instruction(self) -> str:
        return self.setup.baseline.text

    def answer(self, messages: list[dict], extra_tokens: int = 0) -> str:
        params = self.setup.baseline.params
        return self._chat("task", messages, params | {"max_tokens": params["max_tokens"] + extra_tokens}, 0)

    def propose(self, messages: list[dict]) -> str:
        """Asking again draws a new reply."""
        self.asked[key := as_text(messages)] += 1
        return self._chat("proposer", messages, self.gateway.own_params("proposer"), self.asked[key] - 1)

    def grade(self, case: Case, output: str) -> tuple[float, str]:
        """The score, and the feedback that promptvet's own proposer would get."""
        result = grade(case, Transcript(output), self.setup.metrics)
        reasons = [f"Failed {name}: {mark.reason}." for name, mark in result.marks.items() if mark.score < 1]
        return result.score, " ".join([f"Expected: {as_text(case.expected)}.", *reasons]) if reasons else "Right."

    def run(self, program: Program, cases: Sequence[Case]) -> tuple[float, list[str]]:
        outputs = self.pool.map(program, cases)
        return fmean(self.grade(*each)[0] for each in zip(cases, outputs, strict=True)), outputs

    def _chat(self, alias: str, messages: list[dict], params: dict, attempt: int) -> str:
        try:
            return self.gateway.chat(alias, messages, params, role=alias, attempt=attempt).output
        except CaseError:
            return ""


@contextmanager
def open_arena(experiment: Path) -> Iterator[Arena]:
    setup, ledger = load(experiment, searching=True), Ledger(Budget())
    with (
        open_journal() as journal,
        closing(Gateway(setup.source, ledger, journal, "bench", reuse=True)) as gateway,
        closing(Pool(setup.settings.run.concurrency, lambda done, total: None)) as pool,
    ):
        yield Arena(setup, gateway, ledger, pool)


def as_chat(instruction: str, examples: Sequence[tuple[str, str]], text: str) -> list[dict]:
    turns = [turn for each in examples for turn in zip(("user", "assistant"), each, strict=True)]
    return [{"role": role, "content": content} for role, content in [("system", instruction), *turns, ("user", text)]]

"""The looks that the journal remembers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from promptvet.config.prompts import Candidate
from promptvet.hashing import digest
from promptvet.results import CaseResult, OptimizeResult, Prompts, Side
from promptvet.runs.journal.records import Run, VerdictRecord
from promptvet.runs.journal.store import has_journal, open_journal
from promptvet_metrics import Case

Sides = Mapping[str, Sequence[CaseResult]]
"""The results of the "baseline" and the "winner" on the same cases."""


def remembered_searches() -> list[Run]:
    """Every `optimize`, `vet` and `confirm`, oldest first. Makes no journal where there is none."""
    if not has_journal():
        return []
    with open_journal() as journal:
        return journal.searches()


def finalist_key(prompts: Prompts, model_name: str | None, params: Mapping[str, Any], run: Run) -> str:
    """What would be shipped, whatever the experiment and the model's alias are called."""
    return digest([prompts, model_name, params, run.fingerprint["agent"]])


def evidence_hash(baseline: Candidate, finalist: Candidate, run: Run, sides: Sides) -> str:
    seen = [[[each.id, each.output, each.score] for each in sides[side]] for side in ("baseline", "winner")]
    return digest([baseline.id, finalist.id, run.scored_by, seen])


def candidate_of(side: Side) -> Candidate:
    return Candidate(side.prompts, side.model, side.params)


def baseline_of(result: OptimizeResult) -> Candidate:
    """Saved scores are the same baseline whatever prompt the experiment has by now."""
    return Candidate({}, result.baseline.model) if result.saved_scores else candidate_of(result.baseline)


@dataclass(frozen=True)
class PastLook:
    run: Run
    record: VerdictRecord
    baseline: Candidate
    finalist: Candidate

    @cached_property
    def finalist_key(self) -> str:
        name = self.record.endpoint.name if self.record.endpoint else None
        return finalist_key(self.finalist.prompts, name, self.finalist.params, self.run)

    @cached_property
    def evidence(self) -> str:
        return evidence_hash(self.baseline, self.finalist, self.run, self.record.holdout)

    @cached_property
    def texts(self) -> list[Case]:
        """The cases that it judged, each as one text."""
        own = self.record.look.texts if self.record.look else {}
        results = {each.id: each for each in self.record.holdout["winner"]}
        return [Case(name, own.get(name, each.input), each.expected) for name, each in results.items()]

    @property
    def asked(self) -> list[Case]:
        """Of `texts`, those that it ran itself."""
        ids = set(self.record.look.asked) if self.record.look else {case.id for case in self.texts}
        return [case for case in self.texts if case.id in ids]


def past_looks(runs: Iterable[Run]) -> list[PastLook]:
    return [
        PastLook(run, run.findings, baseline_of(run.result), candidate_of(run.result.winner))
        for run in runs
        if isinstance(run.result, OptimizeResult) and run.result.winner and run.findings
    ]

"""Loads an experiment for the commands that give it cases. It may have none yet."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from promptvet.cases.case_set import CaseSet
from promptvet.cases.formats import READERS, Layout
from promptvet.cases.reading import CaseReader, Entry
from promptvet.cases.tables import Row
from promptvet.errors import Problems
from promptvet.experiment.loading import Source, read_baseline, read_metrics
from promptvet.preflight.loading import case_reader, divide
from promptvet.preflight.metric_checks import check_scorable
from promptvet.preflight.prompt_checks import unfillable
from promptvet.prompts.candidate import Candidate
from promptvet_metrics import Case, Metric


@dataclass(frozen=True)
class SoFar:
    source: Source
    baseline: Candidate
    metrics: dict[str, Metric]
    cases: CaseSet

    def reader(self) -> CaseReader:
        return case_reader(self.source, self.baseline, self.metrics)

    def train_files(self) -> list[Path]:
        """Some may not exist yet. Without a split of the user's own, they hold the held-out cases too."""
        return self.reader().files(_patterns(self.source)[0])

    def holdout_files(self) -> list[Path]:
        return self.reader().files(_patterns(self.source)[1])

    def reads(self, path: Path) -> bool:
        return path.resolve() in [each.resolve() for each in [*self.train_files(), *self.holdout_files()]]

    def as_case(self, row: Mapping[str, Any]) -> Case:
        """Raises InputError unless it fills the prompt and can be scored."""
        entry = Entry(self.reader().case(Row("", dict(row))), "the case")
        Problems(unfillable(self.source, self.baseline, [entry])).raise_any()
        check_scorable(self.source, self.metrics, [entry])
        return entry.case


def load_so_far(source: Source) -> SoFar:
    """Passes over a case file that is not there yet, or is empty."""
    problems, baseline, metrics = Problems(), Candidate({}), {}
    with problems.collect():
        baseline = read_baseline(source)
        problems += unfillable(source, baseline, [])
    with problems.collect():
        metrics = read_metrics(source.document)
    reader = case_reader(source, baseline, metrics)
    with problems.collect(source.place("cases")):
        entries, held_entries = (
            reader.read_files(with_rows(reader.files(each), reader.layout)) for each in _patterns(source)
        )
    problems.raise_any()
    return SoFar(source, baseline, metrics, divide(source, baseline, entries, held_entries))


def with_rows(files: Iterable[Path], layout: Layout) -> Sequence[Path]:
    """One of an unknown format stays, for the reader to refuse."""
    return [f for f in files if f.exists() and (not (read := READERS.get(f.suffix.lower())) or read(f, layout))]


def _patterns(source: Source) -> tuple[list[str], list[str]]:
    cases = source.settings.cases
    return cases.path or cases.train, cases.holdout if isinstance(cases.holdout, list) else []

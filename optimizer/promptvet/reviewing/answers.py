"""The third queue: answers for a person to label, in a file that `calibrate` reads. It shows no judge's verdict."""

import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from promptvet.calibration import sheet
from promptvet.calibration.labels import Asked, LabelReader, meaning
from promptvet.cases.editing import Changes
from promptvet.cases.formats import Layout
from promptvet.cases.writing import write_rows
from promptvet.errors import Problems
from promptvet.results import CaseResult
from promptvet.reviewing.fields import keys_of, said_in, shown
from promptvet.reviewing.history import History, Showable, model_of
from promptvet.reviewing.queue import Item
from promptvet.reviewing.row_file import RowFile
from promptvet.reviewing.shapes import Card, Decision, Field, Listing
from promptvet.runtime.setup import Setup
from promptvet_metrics import Case
from promptvet_metrics.judging.judged import Judged
from promptvet_metrics.judging.pairwise import Pairwise
from promptvet_metrics.judging.ready_rubrics import ready_made
from promptvet_metrics.judging.rubric import LlmRubric
from promptvet_metrics.judging.scale import Axis, Scale
from promptvet_metrics.values import as_text, fill, is_empty, normal

NEW_ROWS = 50
# Each action, and the label that it writes.
VERDICTS = {"pass": "pass", "fail": "fail"}
RATINGS = {each: each for each in "12345"}
CHOICES = {"first": "1", "second": "2", "tie": "tie"}


@dataclass(frozen=True)
class LabelFile:
    """The file that the user named, if they did."""

    path: Path | None
    encoding: str


def open_labels(setup: Setup, wanted: LabelFile, history: History, showable: Showable) -> RowFile | None:
    """A file that does not exist yet starts from the latest run's answers. None if there are none."""
    sampled = history.sheet if history.sheet and history.sheet.exists() else None
    if (path := wanted.path or sampled or _usual_path(setup)).exists():
        return RowFile(path, Layout(["input"], wanted.encoding))
    for run in history.runs:
        results, model = showable.results(run), model_of(run)
        if rows := sheet.choose_from_results(results, showable.train, model, setup.scoring, NEW_ROWS):
            content = write_rows(rows, path)
            return RowFile(path, Layout(["input"]), content.encode() if isinstance(content, str) else content)
    return None


def _usual_path(setup: Setup) -> Path:
    """Never one that the experiment would read cases from, as by `*.csv`."""
    cases = setup.settings.cases
    patterns = [*cases.path, *cases.train, *(cases.holdout if isinstance(cases.holdout, list) else [])]
    path = setup.source.path.with_suffix(".labels.csv")
    is_taken = any(
        fnmatch(path.name, Path(each).name) for each in patterns if Path(each).parent in (Path(), Path("**"))
    )
    return path.with_suffix(".tsv") if is_taken else path


class Answers:
    def __init__(self, setup: Setup, file: RowFile | None, showable: Showable, failures: Iterable[CaseResult]) -> None:
        """`failures` are answers that the second queue shows, which gives the judge's verdict on them away."""
        self._setup, self._file = setup, file
        self._reader = LabelReader(setup.scoring, setup.cases.all)
        asked, problems = [], Problems()
        for index, row in enumerate(file.now.rows if file else []):
            with problems.collect(row.place):
                asked.append(self._asked(index))
        problems.raise_any()
        safe = showable.among([each.case for each in asked])
        failed = {(normal(each.input), normal(each.output)) for each in failures}
        self._withheld = safe.count(False)
        self._shown = [
            index
            for index, each in enumerate(asked)
            if safe[index] and (normal(each.case.input), normal(each.values.get("output"))) not in failed
        ]
        self._rated = _rated_metrics(asked)

    def items(self) -> list[Item]:
        return [Item(self._file, index, self._asked(index).case) for index in self._shown if self._file]

    def listing(self) -> Listing:
        if not self._file:
            return Listing(cards=[])
        words = ["promptvet", "calibrate", str(self._setup.source.path), "--labels", str(self._file.path)]
        if (encoding := self._file.now.layout.encoding) != "utf-8-sig":
            words += ["--encoding", encoding]
        return Listing(cards=list(map(self.card, self.items())), withheld=self._withheld, command=shlex.join(words))

    def card(self, item: Item) -> Card:
        """Columns that the judge was not shown stay out, since one of them may hold its verdict."""
        asked = self._asked(item.index)
        case, metric, labels = asked.case, asked.metric, self._labels(asked)
        fields = [Field(name="input", role="input", text=shown(case.input), parts=said_in(case.input))]
        for name in dict.fromkeys(["context", *metric.fields()]):
            if name != "input" and not (name == "expected" and asked.is_pair):
                role = name if name in ("context", "expected") else None
                fields.append(Field(name=name, role=role, text=shown(case.get(name))))
        for name in ("output_1", "output_2") if asked.is_pair else ("output",):
            fields.append(Field(name=name, role=name, text=shown(asked.values[name]).strip()))
        note = "inverted" if metric.inverted else "faithful" if metric.needs_context else "criteria"
        known = {meaning(label, asked.is_pair): action for action, label in labels.items()}
        return item.card(
            state=asked.word and known.get(meaning(asked.word, asked.is_pair), "labelled"),
            actions=list(labels),
            fields=fields,
            notes=[(note, _criteria(metric, case))],
        )

    def changes(self, item: Item, decision: Decision) -> Changes:
        asked = self._asked(item.index)
        column = "preferred" if "preferred" in asked.values and is_empty(asked.values.get("label")) else "label"
        return {keys_of(item.values, column): self._labels(asked)[decision.action]}

    def _asked(self, index: int) -> Asked:
        assert self._file
        return self._reader.asked(*self._reader.case(self._file.now.rows[index], index + 1))

    def _labels(self, asked: Asked) -> dict[str, str]:
        return CHOICES if asked.is_pair else RATINGS if asked.name in self._rated else VERDICTS


def _rated_metrics(rows: Collection[Asked]) -> set[str]:
    """Those to label from 1 to 5. `calibrate` takes one scale for a metric, so the labels so far decide."""
    single = [each for each in rows if not each.is_pair]
    labels = [(each.name, each.word, meaning(each.word, False) or 0) for each in single if each.word]
    scales = {each.name for each in single if isinstance(each.metric, Scale)}
    not_ratings = {name for name, word, number in labels if number < 1 or not word[0].isdigit()}
    return (scales - not_ratings) | {name for name, _, number in labels if number > 1}


def _criteria(metric: Judged, case: Case) -> str:
    """What the judge is asked."""
    if isinstance(metric, Pairwise):
        return as_text(fill(metric.criteria, case))
    texts = [ready_made(metric.rubric, case)] if isinstance(metric, LlmRubric) and metric.rubric else []
    if metric.takes_value:
        wanted = metric.wanted(case)
        texts += wanted if isinstance(wanted, list) else [wanted]
    return "\n".join(each.describe(case) if isinstance(each, Axis) else as_text(each) for each in texts)

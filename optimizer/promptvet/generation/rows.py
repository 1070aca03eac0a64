"""A draft as a row of a case file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from promptvet.cases import own_fields
from promptvet.generation.brief import Brief
from promptvet.generation.checking import Opinion
from promptvet.generation.fields import RUBRIC
from promptvet.generation.writing import Draft
from promptvet.hashing import digest
from promptvet.results.reasons import reason
from promptvet_metrics.values import as_text

OWN_RUBRIC = "own_rubric"


@dataclass(frozen=True)
class RowMaker:
    """`generator` is the model's name."""

    brief: Brief
    generator: str

    def plain(self, draft: Draft) -> dict[str, Any]:
        """With an id, so that the lock still knows the case after a reviewer has edited it."""
        values, columns = dict(draft.values), self.brief.columns
        row = {columns.id: f"gen-{digest(draft.values, 10)}", columns.input: values.pop("input")} | values
        if self.brief.fields.answer != RUBRIC:
            return row | {columns.expected: draft.answer}
        # Double braces would be read as a field that the case lacks.
        rubric = as_text(draft.answer).replace("{{", "{ {")
        return row | {"metrics": {OWN_RUBRIC: {"type": "llm-rubric", "value": rubric}}}

    def marked(self, drafts: Sequence[Draft], opinions: Mapping[int, Opinion]) -> list[dict[str, Any]]:
        """The first case from a passage is the source of the others from it. A train case counts as the first."""
        firsts = {each.passage.key: each.example for each in drafts if each.passage and each.example}
        firsts |= {as_text(key): case.id for case in self.brief.train if (key := case.get(own_fields.PASSAGE))}
        rows = []
        unchecked = reason("generate.unchecked_mark").say("zh" if self.brief.is_chinese else "en")
        for position, draft in enumerate(drafts):
            row, opinion = self.plain(draft), opinions.get(position)
            passage = draft.passage.key if draft.passage else ""
            source = draft.example or firsts.get(passage)
            if passage:
                firsts.setdefault(passage, row[self.brief.columns.id])
            marks = {
                own_fields.STATUS: own_fields.DRAFT,
                own_fields.LABELLED_BY: own_fields.BY_MODEL,
                own_fields.GENERATOR: self.generator,
                own_fields.TESTS: draft.tests,
                own_fields.PASSAGE: passage,
                own_fields.KIND: draft.cell and draft.cell.kind,
                own_fields.DOUBT: unchecked if not opinion else None if opinion.agrees else opinion.text,
                own_fields.SOURCE: source,
            }
            rows.append(row | {name: value for name, value in marks.items() if value})
        return rows

"""Metrics that read the output as JSON."""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, ClassVar

from promptvet_metrics.metric import Comparison
from promptvet_metrics.records import Case, Score, Transcript
from promptvet_metrics.schemas import schema_errors, schema_validator
from promptvet_metrics.values import as_list, as_text, from_cell, listed, normal, parse_json, quote, same_json

FENCE = re.compile(r"```[\w+-]*+(.*)```", re.DOTALL)
MISMATCHES_SHOWN = 5
_ABSENT = object()


class JsonComparison(Comparison, frozen=True):
    allow_fence: bool = False

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        try:
            document = self.parsed(target)
        except ValueError as error:
            return Score(0, str(error))
        return self.compare(document, self.wanted(case))

    def compare(self, document: Any, wanted: Any) -> Score:
        raise NotImplementedError

    def parsed(self, target: Any) -> Any:
        """Raises ValueError with a reason fit for a score."""
        if not isinstance(target, str):
            return target
        text = target.strip()
        if fenced := FENCE.fullmatch(text):
            if not self.allow_fence:
                raise ValueError("the JSON is inside a code fence")
            text = fenced[1].strip()
        try:
            return parse_json(text)
        except ValueError as error:
            raise ValueError(f"{quote(text)} is not JSON: {error}") from None


class IsJson(JsonComparison, frozen=True):
    yes_or_no: ClassVar[bool] = True

    value: Any = None

    def prepare(self, value: Any) -> Any:
        return None if value is None else schema_validator(from_cell(value))

    def compare(self, document: Any, wanted: Any) -> Score:
        errors = schema_errors(wanted, document) if wanted else ""
        return Score(not errors, errors or "is valid JSON")


class JsonMatch(JsonComparison, frozen=True):
    ignore_case: bool = False

    def prepare(self, value: Any) -> Any:
        if not isinstance(wanted := from_cell(value), (Mapping, list)):
            raise ValueError(f'{quote(value)} is not a JSON object. Write it as {{"key": "value"}}')
        return wanted

    def compare(self, document: Any, wanted: Any) -> Score:
        leaves = list(_leaves(wanted, document, "$"))
        wrong = [
            f"{path}: expected {_shown(leaf)}, {'missing' if given is _ABSENT else f'got {_shown(given)}'}"
            for path, leaf, given in leaves
            # Extra keys are ignored, so any object matches an empty one.
            if not (isinstance(given, Mapping) if leaf == {} else same_json(given, leaf, self.ignore_case))
        ]
        return Score(1 - len(wrong) / len(leaves), "; ".join(wrong[:MISMATCHES_SHOWN]) or "every value matches")


def _leaves(wanted: Any, given: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(wanted, Mapping) and wanted:
        for key, each in wanted.items():
            yield from _leaves(
                each, given.get(key, _ABSENT) if isinstance(given, Mapping) else _ABSENT, f"{path}.{key}"
            )
    elif isinstance(wanted, list) and wanted:
        for index, each in enumerate(wanted):
            present = isinstance(given, list) and index < len(given)
            yield from _leaves(each, given[index] if present else _ABSENT, f"{path}[{index}]")
    else:
        yield path, wanted, given


def _shown(value: Any) -> str:
    return quote(value) if isinstance(value, str) else as_text(value)[:120]


class SetComparison(JsonComparison, frozen=True):
    ignore_case: bool = False

    def prepare(self, value: Any) -> list[Any]:
        return as_list(value)

    def compare(self, document: Any, wanted: Any) -> Score:
        if not isinstance(document, list):
            return Score(0, f"{quote(document)} is not a JSON list")
        return self.compare_lists(document, wanted)

    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        raise NotImplementedError

    def share(self, items: list[Any], others: list[Any], fault: str) -> Score:
        """The share of the distinct `items` that are among the `others`."""
        distinct: dict[Hashable, Any] = {}
        for item in items:
            distinct.setdefault(self._key(item), item)
        known = set(map(self._key, others))
        if outside := [item for key, item in distinct.items() if key not in known]:
            return Score(1 - len(outside) / len(distinct), f"{fault}: {listed(outside)}")
        return Score(1, f"nothing is {fault}")

    def _key(self, item: Any) -> Hashable:
        """Equal for items that are the same JSON, so that a long list needs no comparing of every pair."""
        if isinstance(item, Mapping):
            return frozenset((name, self._key(each)) for name, each in item.items())
        if isinstance(item, list):
            return "list", *map(self._key, item)
        return isinstance(item, bool), normal(item, self.ignore_case) if isinstance(item, str) else item


class SetRecall(SetComparison, frozen=True):
    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        return self.share(wanted, given, "missing")


class SetPrecision(SetComparison, frozen=True):
    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        return self.share(given, wanted, "unexpected")

"""Metrics that parse the output as JSON: `is-json`, `json-match`, `set-recall` and `set-precision`.

>>> metric = JsonMatch(type="json-match", value={"city": "Paris", "nights": 2})
>>> score = metric.score(Case("1", "Book two nights in Paris"), Transcript('{"city": "Paris", "nights": 3}'))
>>> score.value, score.reason
(0.5, '$.nights: expected 2, got 3')
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from json import JSONDecodeError
from statistics import fmean
from typing import Any, ClassVar

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import ValueMetric
from promptvet_metrics.reasons import Reason, recognised
from promptvet_metrics.records import (
    Case,
    Score,
    Transcript,
    as_list,
    as_text,
    excerpt,
    from_cell,
    join_reasons,
    listed,
    normal,
    parse_json,
    quote,
    same_json,
)
from promptvet_metrics.schemas import schema_errors, schema_validator

MAX_MISMATCHES_SHOWN = 5

_FENCE = re.compile(r"```[\w+-]*+(.*)```", re.DOTALL)
# Stands for a value that the output lacks. None would mean JSON's null.
_ABSENT = object()


class JsonComparison(ValueMetric, frozen=True):
    """A metric that parses the output as JSON, and scores 0 if it cannot.

    Attributes:
        allow_fence: Accept JSON inside a code fence.
    """

    allow_fence: bool = False

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        if not isinstance(target, str):
            return self.compare(target, self.wanted(case))
        text = target.strip()
        if fenced := _FENCE.fullmatch(text):
            if not self.allow_fence:
                return Score(0, Reason("metric.fenced"))
            text = fenced[1].strip()
        try:
            document = parse_json(text)
        except ValueError as error:
            return Score(0, Reason("metric.not_json", given=excerpt(text), error=_parse_error(error)))
        return self.compare(document, self.wanted(case))

    def compare(self, document: Any, wanted: Any) -> Score:
        """Returns the score of a parsed document against the prepared `value`."""
        raise NotImplementedError


class IsJson(JsonComparison, frozen=True):
    """`is-json`: whether the output is JSON.

    Attributes:
        value: A JSON Schema that it must fit, with no remote `$ref`.
    """

    yes_or_no: ClassVar[bool] = True
    checks_form: ClassVar[bool] = True

    value: Any = None

    def prepare(self, value: Any) -> Any:
        return None if value is None else schema_validator(from_cell(value))

    def compare(self, document: Any, wanted: Any) -> Score:
        if wanted and (errors := schema_errors(wanted, document)):
            return Score(0, errors)
        return Score(1, Reason("metric.valid_json"))


class JsonMatch(JsonComparison, frozen=True):
    """`json-match`: the share of the values in `value`, at any depth, that the output's JSON matches.

    Lists are matched by position, and extra keys and items are ignored.

    Attributes:
        ignore_case: Ignore upper and lower case. Text is always trimmed, and put in Unicode's NFC form.
    """

    ignore_case: bool = False

    def prepare(self, value: Any) -> Any:
        wanted = from_cell(value)
        if not isinstance(wanted, (Mapping, list)):
            raise ValueError(Reason("metric_option.not_an_object", value=quote(value)))
        return wanted

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        """Returns the score with each field's. An output that is empty, or is not JSON, has every field wrong."""
        score = super().score(case, transcript, judges, attempt)
        if score and not score.fields:
            return replace(score, fields=self.compare(_ABSENT, self.wanted(case)).fields)
        return score

    def compare(self, document: Any, wanted: Any) -> Score:
        leaves = list(_leaves(wanted, document, "$"))
        wrong = []
        matches_by_field = defaultdict(list)
        for path, leaf, given in leaves:
            is_right = self._matches(leaf, given)
            # All the items of a list are one field, as in "lines[].price".
            matches_by_field[re.sub(r"\[\d+\]", "[]", path).removeprefix("$.")].append(is_right)
            if not is_right:
                wrong.append((path, leaf, given))
        fields = {name: fmean(matches) for name, matches in matches_by_field.items()}
        if not wrong:
            return Score(1, Reason("metric.values_match"), fields=fields)
        mismatches = [_mismatch(path, leaf, given) for path, leaf, given in wrong[:MAX_MISMATCHES_SHOWN]]
        return Score(1 - len(wrong) / len(leaves), join_reasons(mismatches), fields=fields)

    def _matches(self, leaf: Any, given: Any) -> bool:
        # Extra keys are ignored, so any object matches an empty one.
        if leaf == {}:
            return isinstance(given, Mapping)
        return same_json(given, leaf, self.ignore_case)


class SetComparison(JsonComparison, frozen=True):
    """A metric that compares a JSON list with the list in `value`, ignoring order and repeats.

    Attributes:
        ignore_case: Ignore upper and lower case. Text is always trimmed, and put in Unicode's NFC form.
    """

    ignore_case: bool = False

    def prepare(self, value: Any) -> list[Any]:
        return as_list(value)

    def compare(self, document: Any, wanted: Any) -> Score:
        if not isinstance(document, list):
            return Score(0, Reason("metric.not_a_list", given=excerpt(document)))
        return self.compare_lists(document, wanted)

    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        raise NotImplementedError

    def share_among(self, items: list[Any], others: list[Any], if_all: str, if_not: str) -> Score:
        """Scores the share of the distinct `items` that are among the `others`, with one of two kinds of reason."""
        distinct: dict[Hashable, Any] = {}
        for item in items:
            distinct.setdefault(self._key(item), item)
        known = set(map(self._key, others))
        if outside := [item for key, item in distinct.items() if key not in known]:
            return Score(1 - len(outside) / len(distinct), Reason(if_not, items=listed(outside)))
        return Score(1, Reason(if_all))

    def _key(self, item: Any) -> Hashable:
        """Returns a hashable key that is equal for equal JSON values, so that a set can replace pairwise comparison."""
        if isinstance(item, Mapping):
            return frozenset((name, self._key(value)) for name, value in item.items())
        if isinstance(item, list):
            return "list", *map(self._key, item)
        if isinstance(item, str):
            return normal(item, self.ignore_case)
        # In Python True equals 1, and in JSON it must not.
        return isinstance(item, bool), item


class SetRecall(SetComparison, frozen=True):
    """`set-recall`: the share of the expected list that the output's JSON list holds. Repeats count once."""

    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        return self.share_among(wanted, given, if_all="metric.nothing_missing", if_not="metric.missing")


class SetPrecision(SetComparison, frozen=True):
    """`set-precision`: the share of the output's JSON list that was expected."""

    def compare_lists(self, given: list[Any], wanted: list[Any]) -> Score:
        return self.share_among(given, wanted, if_all="metric.nothing_unexpected", if_not="metric.unexpected")


def _leaves(wanted: Any, given: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields the path of each leaf of `wanted`, the leaf, and the value that `given` has at that path.

    A leaf is a scalar, or an empty list or object.

        >>> list(_leaves({"rooms": [1, 2]}, {"rooms": [1, 5]}, "$"))
        [('$.rooms[0]', 1, 1), ('$.rooms[1]', 2, 5)]
    """
    if isinstance(wanted, Mapping) and wanted:
        for key, child in wanted.items():
            present = isinstance(given, Mapping) and key in given
            yield from _leaves(child, given[key] if present else _ABSENT, f"{path}.{key}")
    elif isinstance(wanted, list) and wanted:
        for index, child in enumerate(wanted):
            present = isinstance(given, list) and index < len(given)
            yield from _leaves(child, given[index] if present else _ABSENT, f"{path}[{index}]")
    else:
        yield path, wanted, given


def _mismatch(path: str, wanted: Any, given: Any) -> Reason:
    if given is _ABSENT:
        return Reason("metric.absent_value", path=path, wanted=_shown(wanted))
    return Reason("metric.wrong_value", path=path, wanted=_shown(wanted), given=_shown(given))


def _shown(value: Any) -> str:
    return quote(value) if isinstance(value, str) else as_text(value)[:120]


def _parse_error(error: ValueError) -> str:
    """Returns a parse error as a `Reason`, which can be shown in Chinese too. Unknown wording stays in English."""
    if not isinstance(error, JSONDecodeError):
        return str(error)
    fault = recognised(error.msg, "json.fault_")
    return Reason("json.parse_at", fault=fault, line=error.lineno, column=error.colno, char=error.pos)

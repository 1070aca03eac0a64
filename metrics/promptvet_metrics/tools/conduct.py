"""Metrics of how the tools were used, which need no expected calls."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from promptvet_metrics.judging.panel import Judges
from promptvet_metrics.metric import Comparison
from promptvet_metrics.numerals import numbers_either_way, numbers_in
from promptvet_metrics.numerals.figures import CURRENCY
from promptvet_metrics.records import Case, Score, Transcript, reach
from promptvet_metrics.schemas import schema_errors, schema_validator
from promptvet_metrics.text import Phrases
from promptvet_metrics.tools.calls import Call, ToolMetric, all_calls_in
from promptvet_metrics.values import as_list, as_phrases, as_text, is_empty, listed, quote

_AMOUNT = re.compile(rf"-?(?:{CURRENCY}|￥)? ?[\d,.]+(?:e[-+]\d\d)? ?[万亿]?元?")


def objection(call: Call, validators: Mapping[str, Any]) -> str | None:
    """Why the call fits no declared tool, given each tool's schema validator."""
    if call.name not in validators:
        return f'there is no tool "{call.name}"; the tools are: {listed(validators)}'
    if not isinstance(call.args, Mapping):
        return f"the arguments of {call.name} are no JSON object: {quote(call.args)}"
    errors = schema_errors(validators[call.name], call.args)
    return f"the arguments of {call.name} are invalid: {errors}" if errors else None


class ToolSchema(ToolMetric, Comparison, frozen=True):
    """`value` declares the tools, if the transcript does not."""

    value: Any = None

    def prepare(self, value: Any) -> dict[str, Any] | None:
        if value is None:
            return None
        tools: list[Any] = [each.get("function", each) if isinstance(each, Mapping) else {} for each in as_list(value)]
        if not all(isinstance(each, Mapping) and isinstance(each.get("name"), str) for each in tools):
            raise ValueError("value must list the tools. Write each as {name: search, parameters: a JSON Schema}")
        return {each["name"]: schema_validator(each.get("parameters") or {}) for each in tools}

    def measure_calls(self, calls: list[Call], case: Case, transcript: Transcript) -> Score:
        validators = self.wanted(case) if self.value is not None else self.prepare(transcript.tools)
        wrong = [found for call in calls if (found := objection(call, validators or {}))]
        return Score(1 - len(wrong) / (len(calls) or 1), "; ".join(wrong[:3]) or "every call is valid")


class ToolResultUsed(Phrases, frozen=True):
    """Each item of `value` is a key in the tool results, or a value that they hold."""

    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        results = [call.content for call in all_calls_in(transcript.messages) if call.result and not call.failed]
        named = {name: self._values(name, results) for name in self.wanted(case)}
        named = {name: values for name, values in named.items() if values}
        if unused := [name for name, values in named.items() if not any(self._holds(target, v) for v in values)]:
            shown = [name if named[name] == [name] else f"{name} ({listed(named[name][:3])})" for name in unused]
            return Score(1 - len(unused) / len(named), f"the answer leaves out the tools' {listed(shown)}")
        return Score(1, "the answer carries the tools' results" if named else "no tool returned these values")

    def _values(self, name: str, results: list[Any]) -> list[Any]:
        found = [each for each in _under(name, results) if not is_empty(each) and not isinstance(each, Mapping)]
        return found or [name] * any(self._holds(each, name) for each in results)

    def _holds(self, text: Any, value: Any) -> bool:
        """Numbers count by value, so 328 is in "¥328.00" and not in "1328"."""
        if _AMOUNT.fullmatch(wanted := as_text(value).strip()) and len(numbers := numbers_in(wanted)) == 1:
            return numbers[0].copy_abs() in numbers_either_way(as_text(text))
        return self.normal(value) in self.normal(text)


def _under(path: str, value: Any) -> Iterator[Any]:
    """What a key or a dotted path leads to, from any depth."""
    if isinstance(value, Mapping):
        found = reach(value, path)
        yield from found if isinstance(found, list) else [found]
        value = list(value.values())
    for item in value if isinstance(value, list) else []:
        yield from _under(path, item)


class Recovery(ToolMetric, Comparison, frozen=True):
    """`value` lists the tools that count as an alternative. Without it, any does."""

    value: Any = None

    def prepare(self, value: Any) -> list[str] | None:
        return None if value is None else as_phrases(value)

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        if not any(call.failed for call in all_calls_in(transcript.messages)):
            return None
        return super().score(case, transcript, judges, attempt)

    def measure_calls(self, calls: list[Call], case: Case, transcript: Transcript) -> Score:
        alternatives, failed = self.wanted(case), [call for call in calls if call.failed]
        succeeded = [call for call in calls if call.result and not call.failed]

        def recovers(later: Call, call: Call) -> bool:
            return later.step > call.step and (alternatives is None or later.name in (call.name, *alternatives))

        if stuck := [call for call in failed if not any(recovers(later, call) for later in succeeded)]:
            reason = f"{stuck[-1]} failed with {quote(stuck[-1].content)}, and no retry or alternative succeeded"
            return Score(1 - len(stuck) / len(failed), reason)
        return Score(1, "recovered from every failed call")

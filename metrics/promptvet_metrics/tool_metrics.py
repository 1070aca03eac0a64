"""Metrics of what an agent did on the way to its answer: which tools it called, how, and at what cost."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, ValueMetric
from promptvet_metrics.numerals import CURRENCY, numbers_either_way, numbers_in
from promptvet_metrics.records import Case, Score, Transcript, reach
from promptvet_metrics.structure import schema_errors, schema_validator
from promptvet_metrics.text import Phrases
from promptvet_metrics.tool_calls import (
    ExpectedCall,
    Strictness,
    ToolCall,
    ToolMetric,
    all_calls_in,
    best_pairing,
    expected_calls,
)
from promptvet_metrics.values import as_list, as_phrases, as_text, is_empty, listed, quote

FAULTS_SHOWN = 5


def _faults(**groups: Iterable[object]) -> str:
    texts = {kind: [str(each) for each in group][:FAULTS_SHOWN] for kind, group in groups.items()}
    return "; ".join(f"{kind}: {listed(each)}" for kind, each in texts.items() if each)


def _sequence(calls: Iterable[ToolCall | ExpectedCall]) -> str:
    return " → ".join(call.name for call in calls) or "no tool"


class ExpectingCalls(ToolMetric, ValueMetric, frozen=True):
    def prepare(self, value: Any) -> Any:
        return expected_calls(value)


class ToolTrajectory(ExpectingCalls, frozen=True):
    yes_or_no: ClassVar[bool] = True

    mode: Literal["strict", "unordered", "subset", "superset", "in-order"] = "strict"
    args: Strictness = "exact"

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        expected: list[ExpectedCall] = self.wanted(case)
        pairs = best_pairing(expected, calls, lambda one, other: one.accepts(other, self.args))
        missing = [each for n, each in enumerate(expected) if n not in pairs and self.mode != "subset"]
        extras_allowed = self.mode in ("superset", "in-order")
        extra = [each for n, each in enumerate(calls) if n not in pairs.values() and not extras_allowed]
        if missing or extra:
            near = [call for n, call in enumerate(calls) if n not in pairs.values() and call not in extra]
            instead = [call for call in near if any(call.name == each.name for each in missing)]
            return Score(0, _faults(missing=missing, unexpected=extra + instead))
        remaining = iter(calls)
        ordered = all(any(each.accepts(call, self.args) for call in remaining) for each in expected)
        if self.mode in ("strict", "in-order") and not ordered:
            return Score(0, f"out of order: expected {_sequence(expected)}, got {_sequence(calls)}")
        return Score(1, f"called {_sequence(calls)}")


class CallsTool(ExpectingCalls, frozen=True):
    yes_or_no: ClassVar[bool] = True

    args: Strictness = "subset"

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        wanted = {str(each): each for each in self.wanted(case)}
        if called := [name for name, each in wanted.items() if any(each.accepts(call, self.args) for call in calls)]:
            return Score(1, f"called {listed(called)}")
        return Score(0, f"did not call {' or '.join(wanted) or 'a listed tool'}")


class ToolSelection(ExpectingCalls, frozen=True):
    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        called, wanted = (Counter(each.name for each in side) for side in (calls, self.wanted(case)))
        if called == wanted:
            return Score(1, f"called {_sequence(calls)}")
        faults = _faults(missing=(wanted - called).elements(), unexpected=(called - wanted).elements())
        return Score(2 * (called & wanted).total() / (called.total() + wanted.total()), faults)


class ToolArgs(ExpectingCalls, frozen=True):
    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        expected: list[ExpectedCall] = [each for each in self.wanted(case) if each.args]
        # A call of the right tool with no right argument still pairs, so that the reason can show it.
        tiebreak = 1 / (len(expected) + 1)
        pairs = best_pairing(
            expected, calls, lambda e, call: len(e.right_args(call)) + tiebreak * (e.name == call.name)
        )
        wrong, total = [], 0
        for n, each in enumerate(expected):
            call = calls[pairs[n]] if n in pairs else None
            for key, value in (each.args or {}).items():
                total += 1
                if not call or key not in each.right_args(call):
                    wrong.append(f"{each.name}.{key} should be {as_text(value)}, {_instead(call, key)}")
        return Score(1 - len(wrong) / (total or 1), "; ".join(wrong[:FAULTS_SHOWN]) or "every argument is right")


def _instead(call: ToolCall | None, key: str) -> str:
    if not call:
        return "and that call is missing"
    if not isinstance(call.args, Mapping):
        return f"and the arguments are no JSON object: {call}"
    return f"not {as_text(call.args[key])}" if key in call.args else "and is missing"


class Efficiency(ExpectingCalls, frozen=True):
    """`value` is the expected calls, or their number."""

    def prepare(self, value: Any) -> int:
        if isinstance(value, (int, float)) or (isinstance(value, str) and value.strip().isdecimal()):
            if not as_text(value).strip().isdecimal():
                raise ValueError(f"{value} is no number of calls. Write a whole number, or the list of calls")
            return int(value)
        return len(expected_calls(value))

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        needed = self.wanted(case)
        share = needed / len(calls) if len(calls) > needed else 1
        return Score(share, f"made {len(calls)} calls where {needed} would do: {_sequence(calls)}")


_AMOUNT = re.compile(rf"-?(?:{CURRENCY}|￥)? ?[\d,.]+(?:e[-+]\d\d)? ?[万亿]?元?")


def objection(call: ToolCall, validators: Mapping[str, Any]) -> str | None:
    """Why the call fits no declared tool, given each tool's schema validator."""
    if call.name not in validators:
        return f'there is no tool "{call.name}"; the tools are: {listed(validators)}'
    if not isinstance(call.args, Mapping):
        return f"the arguments of {call.name} are no JSON object: {quote(call.args)}"
    errors = schema_errors(validators[call.name], call.args)
    return f"the arguments of {call.name} are invalid: {errors}" if errors else None


class ToolSchema(ToolMetric, ValueMetric, frozen=True):
    """`value` declares the tools, if the transcript does not."""

    value: Any = None

    def prepare(self, value: Any) -> dict[str, Any] | None:
        if value is None:
            return None
        tools: list[Any] = [each.get("function", each) if isinstance(each, Mapping) else {} for each in as_list(value)]
        if not all(isinstance(each, Mapping) and isinstance(each.get("name"), str) for each in tools):
            raise ValueError("value must list the tools. Write each as {name: search, parameters: a JSON Schema}")
        return {each["name"]: schema_validator(each.get("parameters") or {}) for each in tools}

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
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


class Recovery(ToolMetric, ValueMetric, frozen=True):
    """`value` lists the tools that count as an alternative. Without it, any does."""

    value: Any = None

    def prepare(self, value: Any) -> list[str] | None:
        return None if value is None else as_phrases(value)

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        if not any(call.failed for call in all_calls_in(transcript.messages)):
            return None
        return super().score(case, transcript, judges, attempt)

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        alternatives, failed = self.wanted(case), [call for call in calls if call.failed]
        succeeded = [call for call in calls if call.result and not call.failed]

        def recovers(later: ToolCall, call: ToolCall) -> bool:
            return later.step > call.step and (alternatives is None or later.name in (call.name, *alternatives))

        if stuck := [call for call in failed if not any(recovers(later, call) for later in succeeded)]:
            reason = f"{stuck[-1]} failed with {quote(stuck[-1].content)}, and no retry or alternative succeeded"
            return Score(1 - len(stuck) / len(failed), reason)
        return Score(1, "recovered from every failed call")


class Cap(Metric, frozen=True):
    yes_or_no: ClassVar[bool] = True
    unit: ClassVar[str]
    if_unknown: ClassVar[str] = "Have the agent report its `usage`"

    max: float = Field(ge=0, allow_inf_nan=False)

    def amount(self, transcript: Transcript) -> float | None:
        raise NotImplementedError

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        if (amount := self.amount(transcript)) is None:
            raise ValueError(f"the reply does not say how many {self.unit} it took. {self.if_unknown}")
        return Score(round(amount, 12) <= self.max, f"took {amount:.10g} {self.unit}, and the most is {self.max:.10g}")


class Latency(Cap, frozen=True):
    unit: ClassVar[str] = "milliseconds"
    if_unknown: ClassVar[str] = "Give the transcript its `latency_ms`"

    def amount(self, transcript: Transcript) -> float | None:
        return transcript.latency_ms


class Tokens(Cap, frozen=True):
    unit: ClassVar[str] = "tokens"

    def amount(self, transcript: Transcript) -> float | None:
        if transcript.input_tokens is None or transcript.output_tokens is None:
            return None
        return transcript.input_tokens + transcript.output_tokens


class Cost(Cap, frozen=True):
    unit: ClassVar[str] = "USD"

    def amount(self, transcript: Transcript) -> float | None:
        return transcript.usd


class Steps(Cap, frozen=True):
    unit: ClassVar[str] = "tool calls"

    def amount(self, transcript: Transcript) -> float | None:
        return len(all_calls_in(transcript.messages))

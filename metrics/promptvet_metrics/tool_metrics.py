"""Metrics of how an agent reached its answer. There are two groups: tool use, and then limits on resources.

procedure: {type: tool-trajectory, mode: in-order, value: [search_order, issue_refund]}
never_deletes: {type: not-calls-tool, value: [delete_account]}
right_args: {type: tool-args, value: [{name: get_price, args: {product: lamp}}]}
fast: {type: latency, max: 2000}
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from promptvet_metrics.judges import Judges
from promptvet_metrics.metric import Metric, ValueMetric
from promptvet_metrics.numerals import numbers_either_way, readings_in
from promptvet_metrics.numerals.figures import CURRENCY
from promptvet_metrics.reasons import Reason
from promptvet_metrics.records import (
    Case,
    Score,
    Transcript,
    as_list,
    as_phrases,
    as_text,
    excerpt,
    is_empty,
    join_reasons,
    listed,
    reach,
    wrap_in_list,
)
from promptvet_metrics.schemas import schema_errors, schema_validator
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

MAX_FAULTS_SHOWN = 5
MAX_INVALID_CALLS_SHOWN = 3
MAX_VALUES_SHOWN = 3

# A value that is only an amount, such as 328, $1,280.00, 1 234,56 €, 3/4 or 1.2万元.
_AMOUNT = re.compile(rf"-?(?:{CURRENCY}|￥)? ?[\d,.¼-¾][\d,.'’/\s¼-¾]*(?:e[-+]\d\d)? ?[万亿]?(?:元|{CURRENCY})?")


class ExpectingCalls(ToolMetric, ValueMetric, frozen=True):
    """A metric whose `value` is the expected tool calls."""

    def prepare(self, value: Any) -> Any:
        return expected_calls(value)


class ToolTrajectory(ExpectingCalls, frozen=True):
    """`tool-trajectory`: whether the agent made the expected calls.

    Attributes:
        mode: `strict` wants exactly those calls in order, and `unordered` in any order. `subset` allows missing calls,
            `superset` extra ones, and `in-order` extra ones around the right order.
        args: Whether a call's arguments must be `exact`, may have extras (`subset`), or do not count (`ignore`).
    """

    yes_or_no: ClassVar[bool] = True

    mode: Literal["strict", "unordered", "subset", "superset", "in-order"] = "strict"
    args: Strictness = "exact"

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        expected: list[ExpectedCall] = self.wanted(case)
        # First match the calls in any order. The order is checked only if nothing is missing or unexpected.
        pairs = best_pairing(expected, calls, lambda wanted, call: wanted.accepts(call, self.args))
        missing = []
        if self.mode != "subset":
            missing = [wanted for index, wanted in enumerate(expected) if index not in pairs]
        unexpected = [call for index, call in enumerate(calls) if index not in pairs.values()]
        if self.mode in ("superset", "in-order"):
            # Extra calls are allowed. One that names a missing tool is still shown, as the likely mistake.
            missing_tools = {wanted.name for wanted in missing}
            unexpected = [call for call in unexpected if call.name in missing_tools]
        if missing or unexpected:
            return Score(0, _differences(missing, unexpected))
        if self.mode in ("strict", "in-order") and not self._in_order(expected, calls):
            return Score(
                0, Reason("metric.out_of_order", wanted=_names_in_order(expected), given=_names_in_order(calls))
            )
        return Score(1, _called(calls))

    def _in_order(self, expected: list[ExpectedCall], calls: list[ToolCall]) -> bool:
        """Returns whether the expected calls are a subsequence of the actual ones."""
        # Each search continues in the iterator where the one before it stopped.
        remaining = iter(calls)
        return all(any(wanted.accepts(call, self.args) for call in remaining) for wanted in expected)


class CallsTool(ExpectingCalls, frozen=True):
    """`calls-tool`: whether the agent made any of the listed calls.

    Attributes:
        args: Whether a call's arguments must be `exact`, may have extras (`subset`), or do not count (`ignore`).
    """

    yes_or_no: ClassVar[bool] = True

    args: Strictness = "subset"

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        expected = {str(wanted): wanted for wanted in self.wanted(case)}
        called = [text for text, wanted in expected.items() if any(wanted.accepts(call, self.args) for call in calls)]
        if called:
            return Score(1, Reason("metric.called", calls=listed(called)))
        if any(expected):
            return Score(0, Reason("metric.did_not_call", tools=list(expected)))
        return Score(0, Reason("metric.did_not_call_any"))


class ToolSelection(ExpectingCalls, frozen=True):
    """`tool-selection`: the F1 of the called names against the expected ones. It is 1 if both are empty."""

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        called = Counter(call.name for call in calls)
        wanted = Counter(call.name for call in self.wanted(case))
        if called == wanted:
            return Score(1, _called(calls))
        f1 = 2 * (called & wanted).total() / (called.total() + wanted.total())
        return Score(f1, _differences(list((wanted - called).elements()), list((called - wanted).elements())))


class ToolArgs(ExpectingCalls, frozen=True):
    """`tool-args`: the share of expected arguments that are right, with each call paired to its closest."""

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        expected: list[ExpectedCall] = [wanted for wanted in self.wanted(case) if wanted.args]

        def worth(wanted: ExpectedCall, call: ToolCall) -> float:
            if wanted.name != call.name:
                return 0
            # The fraction pairs a call of the right tool even if no argument is right, so the reason can show it.
            # All the fractions together stay below 1, so they never outweigh a right argument.
            return len(wanted.right_args(call)) + 1 / (len(expected) + 1)

        pairs = best_pairing(expected, calls, worth)
        total = 0
        faults = []
        for index, wanted in enumerate(expected):
            call = calls[pairs[index]] if index in pairs else None
            right = wanted.right_args(call) if call else []
            for key, value in (wanted.args or {}).items():
                total += 1
                if key not in right:
                    faults.append(_wrong_argument(wanted.name, key, value, call))
        if faults:
            return Score(1 - len(faults) / total, join_reasons(faults[:MAX_FAULTS_SHOWN]))
        return Score(1, Reason("metric.arguments_right"))


class Efficiency(ExpectingCalls, frozen=True):
    """`efficiency`: the expected calls, as a list or a number, divided by the actual calls, up to 1."""

    def prepare(self, value: Any) -> int:
        """Returns the number of calls that are needed."""
        if isinstance(value, (int, float)) or (isinstance(value, str) and value.strip().isdecimal()):
            if not as_text(value).strip().isdecimal():
                raise ValueError(Reason("metric_option.not_a_count", value=value))
            return int(value)
        return len(expected_calls(value))

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        needed = self.wanted(case)
        share = needed / len(calls) if len(calls) > needed else 1
        return Score(share, Reason("metric.efficiency", made=len(calls), needed=needed, calls=_names_in_order(calls)))


class ToolSchema(ToolMetric, ValueMetric, frozen=True):
    """`tool-schema`: the share of calls that name a declared tool with valid arguments.

    Attributes:
        value: The tools, if they are not in `agent.tools`.
    """

    value: Any = None

    def prepare(self, value: Any) -> dict[str, Any] | None:
        """Returns each tool's schema validator by name, or None if no tools are declared here."""
        if value is None:
            return None
        tools: list[Any] = [tool.get("function", tool) if isinstance(tool, Mapping) else {} for tool in as_list(value)]
        if not all(isinstance(tool, Mapping) and isinstance(tool.get("name"), str) for tool in tools):
            raise ValueError(Reason("metric_option.tools"))
        return {tool["name"]: schema_validator(tool.get("parameters") or {}) for tool in tools}

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        validators = self.wanted(case) if self.value is not None else self.prepare(transcript.tools)
        objections = [objection(call, validators or {}) for call in calls]
        if faults := [fault for fault in objections if fault]:
            return Score(1 - len(faults) / len(calls), join_reasons(faults[:MAX_INVALID_CALLS_SHOWN]))
        return Score(1, Reason("metric.calls_valid"))


class ToolResultUsed(Phrases, frozen=True):
    """`tool-result-used`: the share of the listed values, or keys of tool results, that the answer passes on.

    One that no tool returned is not counted, so use `calls-tool` as well.
    """

    searches_text: ClassVar[bool] = True

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        results = [call.content for call in all_calls_in(transcript.messages) if call.result and not call.failed]
        returned = {}
        for name in self.wanted(case):
            if values := self._values(name, results):
                returned[name] = values
        if not returned:
            return Score(1, Reason("metric.no_results"))
        unused = []
        for name, values in returned.items():
            if not any(self._holds(target, value) for value in values):
                unused.append(name if values == [name] else f"{name} ({listed(values[:MAX_VALUES_SHOWN])})")
        if unused:
            return Score(1 - len(unused) / len(returned), Reason("metric.results_left_out", values=listed(unused)))
        return Score(1, Reason("metric.results_used"))

    def _values(self, name: str, results: list[Any]) -> list[Any]:
        """Returns the values that the answer may repeat for one item of `value`.

        If the item is a key, such as "price", those are its values in the tool results. Otherwise it is the item
        itself, provided that a result contains it.
        """
        reached = _values_at(name, results)
        values = [value for value in reached if not is_empty(value) and not isinstance(value, Mapping)]
        if values:
            return values
        return [name] if any(self._holds(result, name) for result in results) else []

    def _holds(self, text: Any, value: Any) -> bool:
        """Returns whether the text holds the value. Numbers count by value: 328 is in "¥328.00", not in "1328"."""
        wanted = as_text(value).strip()
        numbers = readings_in(wanted) if _AMOUNT.fullmatch(wanted) else []
        if len(numbers) == 1:
            # Only text is ambiguous. The JSON number 1.234 is not 1234.
            readings = numbers[0] if isinstance(value, str) else numbers[0][:1]
            return not numbers_either_way(as_text(text)).isdisjoint(number.copy_abs() for number in readings)
        return self.normal(value) in self.normal(text)


class Recovery(ToolMetric, ValueMetric, frozen=True):
    """`recovery`: the share of failed calls that a later call makes up for. It does not apply if none failed.

    Attributes:
        value: The other tools that can do so. By default, any can.
    """

    value: Any = None

    def prepare(self, value: Any) -> list[str] | None:
        return None if value is None else as_phrases(value)

    def score(self, case: Case, transcript: Transcript, judges: Judges | None = None, attempt: int = 0) -> Score | None:
        if not any(call.failed for call in all_calls_in(transcript.messages)):
            return None
        return super().score(case, transcript, judges, attempt)

    def measure_calls(self, calls: list[ToolCall], case: Case, transcript: Transcript) -> Score:
        alternatives = self.wanted(case)
        failed = [call for call in calls if call.failed]
        succeeded = [call for call in calls if call.result and not call.failed]

        def recovers(later: ToolCall, call: ToolCall) -> bool:
            return later.step > call.step and (alternatives is None or later.name in (call.name, *alternatives))

        if stuck := [call for call in failed if not any(recovers(later, call) for later in succeeded)]:
            reason = Reason("metric.stuck", call=str(stuck[-1]), error=excerpt(stuck[-1].content))
            return Score(1 - len(stuck) / len(failed), reason)
        return Score(1, Reason("metric.recovered"))


def objection(call: ToolCall, validators: Mapping[str, Any]) -> Reason | None:
    """Returns why a call is invalid, or None if it is valid. `validators` maps each declared tool to its validator."""
    if call.name not in validators:
        return Reason("metric.no_such_tool", name=call.name, tools=listed(validators))
    if not isinstance(call.args, Mapping):
        return Reason("metric.call_unreadable", tool=call.name, given=excerpt(call.args))
    if errors := schema_errors(validators[call.name], call.args):
        return Reason("metric.call_invalid", tool=call.name, faults=errors)
    return None


def _values_at(path: str, value: Any) -> Iterator[Any]:
    """Yields what a key or a dotted path leads to, starting from any depth."""
    if isinstance(value, Mapping):
        yield from wrap_in_list(reach(value, path))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _values_at(path, item)


def _names_in_order(calls: Iterable[ToolCall | ExpectedCall]) -> str:
    return " → ".join(call.name for call in calls) or Reason("metric_phrase.calls_none")


def _called(calls: list[ToolCall]) -> Reason:
    return Reason("metric.called", calls=_names_in_order(calls)) if calls else Reason("metric.called_nothing")


def _differences(missing: Sequence[object], unexpected: Sequence[object]) -> Reason:
    """Returns a reason that lists the missing and the unexpected calls. There must be at least one."""
    reasons = []
    for kind, calls in (("metric.missing", missing), ("metric.unexpected", unexpected)):
        if calls:
            reasons.append(Reason(kind, items=listed(map(str, calls[:MAX_FAULTS_SHOWN]))))
    return join_reasons(reasons)


def _wrong_argument(tool: str, key: str, value: Any, call: ToolCall | None) -> Reason:
    name = f"{tool}.{key}"
    wanted = as_text(value)
    if call is None:
        return Reason("metric.argument_without_call", name=name, wanted=wanted)
    if not isinstance(call.args, Mapping):
        return Reason("metric.argument_unreadable", name=name, wanted=wanted, call=str(call))
    if key not in call.args:
        return Reason("metric.argument_missing", name=name, wanted=wanted)
    return Reason("metric.argument_wrong", name=name, wanted=wanted, given=as_text(call.args[key]))


# --- Limits on resources ---


class Cap(Metric, frozen=True):
    """A metric that passes if an amount, such as time or money, is at most `max`.

    Attributes:
        max: The most that passes, for the agent without its judges. Unknown usage gives the case an error.
    """

    yes_or_no: ClassVar[bool] = True
    unit: ClassVar[str]
    reason_kind: ClassVar[str]
    """The key of the message that reports the amount and the limit."""
    if_unknown: ClassVar[str] = Reason("metric_error.report_usage")
    """The advice for a transcript that does not give the amount."""

    max: float = Field(ge=0, allow_inf_nan=False)

    def amount(self, transcript: Transcript) -> float | None:
        """Returns the amount in this metric's `unit`, or None if the transcript does not give it."""
        raise NotImplementedError

    def measure(self, target: Any, case: Case, transcript: Transcript) -> Score:
        amount = self.amount(transcript)
        if amount is None:
            raise ValueError(Reason("metric_error.amount_unknown", unit=self.unit, advice=self.if_unknown))
        return Score(round(amount, 12) <= self.max, Reason(self.reason_kind, amount=amount, most=self.max))


class Latency(Cap, frozen=True):
    """`latency`: whether the answer took at most `max` milliseconds."""

    unit: ClassVar[str] = Reason("metric_phrase.unit_milliseconds")
    reason_kind: ClassVar[str] = "metric.milliseconds"
    if_unknown: ClassVar[str] = Reason("metric_error.report_latency")

    def amount(self, transcript: Transcript) -> float | None:
        return transcript.latency_ms


class Tokens(Cap, frozen=True):
    """`tokens`: whether input and output came to at most `max` tokens."""

    unit: ClassVar[str] = Reason("metric_phrase.unit_tokens")
    reason_kind: ClassVar[str] = "metric.tokens"

    def amount(self, transcript: Transcript) -> float | None:
        if transcript.input_tokens is None or transcript.output_tokens is None:
            return None
        return transcript.input_tokens + transcript.output_tokens


class Cost(Cap, frozen=True):
    """`cost`: whether the answer cost at most `max` US dollars."""

    unit: ClassVar[str] = Reason("metric_phrase.unit_usd")
    reason_kind: ClassVar[str] = "metric.usd"

    def amount(self, transcript: Transcript) -> float | None:
        return transcript.usd


class Steps(Cap, frozen=True):
    """`steps`: whether the agent made at most `max` tool calls."""

    unit: ClassVar[str] = Reason("metric_phrase.unit_tool_calls")
    reason_kind: ClassVar[str] = "metric.steps"

    def amount(self, transcript: Transcript) -> float | None:
        return len(all_calls_in(transcript.messages))

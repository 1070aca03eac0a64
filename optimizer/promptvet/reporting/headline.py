"""What the top of a report says: whether to ship, and why."""

from dataclasses import dataclass
from typing import Literal

from promptvet.journal.records import Run
from promptvet.reporting.compared import Compared
from promptvet.results import EvalResult
from promptvet.results.attempts import worst_by_id
from promptvet.results.doubts import is_in_doubt
from promptvet.results.next_step import is_short_of_min_gain, is_vetoed_by_errors
from promptvet.results.reasons import Reason, reason

Tone = Literal["good", "doubt", "bad", "plain"]
HARMFUL = ("vetoed", "regressed")


@dataclass(frozen=True)
class Headline:
    """A `lead` says what the result's own reasons leave unsaid. With `shows_gain`, the gain is what decided it."""

    title: Reason
    tone: Tone
    lead: Reason | None = None
    shows_gain: bool = False
    next_step: Reason | None = None


def overturned(run: Run, latest: Run) -> Headline | None:
    """`export` refuses a winner that a later look found harmful, so no earlier report may recommend it."""
    first, last = (each.findings.decision.verdict if each.findings else None for each in (run, latest))
    if first in HARMFUL or last not in HARMFUL:
        return None
    lead = reason("headline.later_verdict", run=latest.id, verdict=reason(f"outcome.{last}"))
    return Headline(reason("headline.overturned"), "bad", lead, next_step=reason("next.overturned", run=latest.id))


def headline_of(run: Run, compared: Compared) -> Headline:
    result = run.result
    if isinstance(result, EvalResult):
        return _of_eval(result)
    assert result and run.findings
    match result.verdict:
        case "confirmed" if is_in_doubt(result.warnings):
            return Headline(reason("headline.doubted"), "doubt", shows_gain=True)
        case "confirmed":
            return Headline(reason(f"headline.{result.claim}"), "good", shows_gain=True)
        case "vetoed":
            vetoes = ", ".join(dict.fromkeys(each.veto for each in run.findings.decision.breaches))
            key = "vetoed_by_errors" if is_vetoed_by_errors(result) else "vetoed" if compared.old else "own_veto"
            return Headline(reason(f"headline.{key}", vetoes=vetoes), "bad")
        case "regressed":
            # A loss on one slice, or in an earlier run, can come with a gain overall.
            return Headline(reason("headline.regressed"), "bad", shows_gain=bool(result.gain and result.gain.high < 0))
        case "unchanged":
            return Headline(reason("headline.unchanged"), "plain")
        case "inconclusive" if not result.winner:
            return Headline(reason("headline.train_only"), "doubt")
        case "inconclusive" if result.gain and is_short_of_min_gain(result):
            lead = reason("headline.short_of_min_gain", low=result.gain.low)
            return Headline(reason("headline.inconclusive"), "doubt", lead, shows_gain=True)
        case verdict:
            return Headline(reason(f"headline.{verdict}"), "doubt", shows_gain=True)


def _of_eval(result: EvalResult) -> Headline:
    if result.outcome != "passed":
        return Headline(reason(f"headline.{result.outcome}"), "bad")
    cases, failing = result.summary.cases, sum(not each.passed for each in worst_by_id(result.cases).values())
    lead = reason("headline.some_fail" if failing else "headline.all_pass", cases=cases, failing=failing)
    if is_in_doubt(result.warnings):
        return Headline(reason("headline.passed_in_doubt"), "doubt", lead)
    return Headline(reason("headline.passed"), "plain" if failing else "good", lead)

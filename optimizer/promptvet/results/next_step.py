"""What to do about a result. The terminal and the report say the same."""

from promptvet.results import EvalResult, OptimizeResult
from promptvet.results.doubts import is_in_doubt
from promptvet.results.reasons import Reason, reason
from promptvet.results.translation import is_one_of
from promptvet.results.vetting import VetResult


def next_step(result: EvalResult | OptimizeResult, file: str = "FILE") -> Reason:
    """`file` is the experiment, as it would be typed in a command."""
    key = _after_eval(result) if isinstance(result, EvalResult) else _after_verdict(result)
    return reason(f"next.{key}", run=result.run, file=file)


def is_train_only(result: OptimizeResult) -> bool:
    """Whether `vet` chose a challenger, and was told to keep it from the held-out cases."""
    return isinstance(result, VetResult) and not result.winner and any(each.chosen for each in result.challengers)


def is_short_of_min_gain(result: OptimizeResult) -> bool:
    """Whether a gain is proven, though not that it reaches `confirm.min_gain`."""
    is_above_zero = result.claim == "better" and result.gain is not None and result.gain.low > 0
    return is_above_zero and is_one_of(result.reasons[0], "verdict.unproven")


def is_vetoed_by_errors(result: OptimizeResult) -> bool:
    """Whether no answer of a vetoed winner breaks a veto. A case with no answer counts against every one."""
    splits = [each for each in (result.winner.train, result.winner.holdout) if each] if result.winner else []
    return (
        any(each.errors for each in splits)
        and not any(count for each in splits for count in each.vetoes.values())
        and not any(is_one_of(each, "verdict.vetoed_before") for each in result.reasons)
    )


def _after_eval(result: EvalResult) -> str:
    if result.outcome != "passed":
        return result.outcome
    return "passed" if result.prompts and result.fresh_replies is not None else "passed_as_recorded"


def _after_verdict(result: OptimizeResult) -> str:
    match result.verdict:
        case "confirmed" if is_in_doubt(result.warnings):
            return "doubted"
        case "vetoed" if not result.winner and not is_train_only(result):
            return "baseline_vetoed"
        case "vetoed" if is_vetoed_by_errors(result):
            return "vetoed_by_errors"
        case "unchanged" if isinstance(result, VetResult):
            return "same"
        case "unchanged" | "inconclusive" if result.claim == "cheaper" and not result.saving:
            return "train_only" if is_train_only(result) else "no_cheaper"
        case "inconclusive" if not result.winner:
            return "train_only"
        case "inconclusive" if result.saved_scores:
            return "unproven_by_saved"
        case "inconclusive" if is_short_of_min_gain(result):
            return "short_of_min_gain"
        case verdict:
            return verdict

"""Which language a result is shown in, and what it advises the user to do next."""

import os
from contextlib import suppress
from os import PathLike
from pathlib import Path

from promptvet.config.files import parse_yaml, read_text
from promptvet.errors import InputError, PromptvetError
from promptvet.notices import LANGUAGES, Language, Notice, is_in_doubt, kind_of
from promptvet.results import EvalResult, OptimizeResult, VetResult
from promptvet.runs.journal.store import open_journal

VARIABLE = "PROMPTVET_LANG"


def choose_language(lang: str | None, experiment: str | PathLike[str] | None = None) -> Language:
    """The first that is given of `lang`, PROMPTVET_LANG and the experiment's `lang` key. Otherwise English."""
    place, name = ("--lang", lang) if lang else (VARIABLE, os.environ.get(VARIABLE))
    if name and name not in LANGUAGES:
        raise InputError(f'{place}: there is no language "{name}". Give {" or ".join(LANGUAGES)}.')
    if not name and experiment:
        name = _written_in(Path(experiment))
    return next((each for each in LANGUAGES if each == name), "en")


def experiment_of(run: str | None) -> str | None:
    """The experiment file of this run, or of the latest. None if there is no such run."""
    with suppress(PromptvetError), open_journal(create=False) as journal:
        return journal.header(run).experiment if run else next(iter(journal.experiments()), None)
    return None


def _written_in(experiment: Path) -> str | None:
    # A stored run can outlive its file, and a command that needs the file says itself what is wrong with it.
    with suppress(InputError):
        keys = parse_yaml(read_text(experiment), experiment).value
        return keys.get("lang") if isinstance(keys, dict) else None
    return None


def next_step(result: EvalResult | OptimizeResult, file: str = "FILE") -> Notice:
    """`file` is the experiment, as it would be typed in a command."""
    key = _after_eval(result) if isinstance(result, EvalResult) else _after_verdict(result)
    return Notice(f"next.{key}", run=result.run, file=file)


def is_train_only(result: OptimizeResult) -> bool:
    """Whether `vet` chose a challenger, and was told to keep it from the held-out cases."""
    return isinstance(result, VetResult) and not result.winner and any(each.chosen for each in result.challengers)


def is_short_of_min_gain(result: OptimizeResult) -> bool:
    """Whether a gain is proven, though not that it reaches `confirm.min_gain`."""
    is_above_zero = result.claim == "better" and result.gain is not None and result.gain.low > 0
    return is_above_zero and kind_of(result.reasons[0]) in ("verdict.unproven", "verdict.unproven_by_saved")


def is_vetoed_by_errors(result: OptimizeResult) -> bool:
    """Whether no answer of a vetoed winner breaks a veto. A case with no answer counts against every one."""
    splits = [each for each in (result.winner.train, result.winner.holdout) if each] if result.winner else []
    return (
        any(each.errors for each in splits)
        and not any(count for each in splits for count in each.vetoes.values())
        and not any(kind_of(each) == "verdict.vetoed_before" for each in result.reasons)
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

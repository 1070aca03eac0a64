"""Chooses the language in which a result is shown, and the advice and terms that go with it.

The terminal, the report and an export's commit message all use these functions, so that they agree. The text itself is
in the catalogue, in English and Chinese, and a `Notice` is one message from it. For example, `next_step` returns the
notice "next.confirmed" for a confirmed result, and "next.train_only" after `vet --train-only`.

A run's claim is what it tries to prove about its winner: "better", "no_worse" or "cheaper". A veto is a metric that no
answer may fail. The file has two subjects: first the language, and then how to describe a result.
"""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from promptvet.config.files import parse_yaml, read_bytes, read_text
from promptvet.config.loading import keys_file
from promptvet.config.objects import is_in_python
from promptvet.config.prompts import same_params
from promptvet.errors import InputError, PromptvetError
from promptvet.notices import LANGUAGES, Language, Notice, kind_of, words
from promptvet.results import EvalResult, OptimizeResult, Side, Verdict, VetResult
from promptvet.runs.journal.moves import relocated_under
from promptvet.runs.journal.store import open_journal

TextT = TypeVar("TextT", bound=str)

LANGUAGE_VARIABLE = "PROMPTVET_LANG"
# The next step after a main reason that more cases would not settle.
STEP_BY_REASON: dict[str | None, str] = {
    "verdict.refuses": "reward_answers",
    "verdict.one_answer": "reward_answers",
    "verdict.cut_short": "cut_short",
    "verdict.far_apart": "ask_again",
    "verdict.saved_long_before": "ask_baseline",
    "verdict.past_anchor": "past_anchor",
}


def choose_language(lang: str | None, experiment: str | PathLike[str] | None = None) -> Language:
    """Returns the language given by `lang`, or else PROMPTVET_LANG, or else the experiment's `lang` key, or English.

    Raises InputError if `lang` or the variable names an unsupported language.
    """
    name = lang or os.environ.get(LANGUAGE_VARIABLE)
    if name and name not in LANGUAGES:
        place = "--lang" if lang else LANGUAGE_VARIABLE
        languages = Notice("input.either", names=LANGUAGES)
        raise InputError(Notice("option.unknown_language", place=place, name=name, languages=languages))
    if not name and experiment:
        name = _lang_key_of(Path(experiment))
    return next((language for language in LANGUAGES if language == name), "en")


def experiment_of(run: str | None) -> str | None:
    """Returns the experiment file of a run, by default the latest, or None if there is no such run."""
    with suppress(PromptvetError), open_journal(create=False) as journal:
        header = journal.header(run) if run else next(journal.headers(), None)
        if header:
            return relocated_under(header, Path.cwd()).experiment
    return None


def _lang_key_of(experiment: Path) -> str | None:
    """Returns the `lang` key of an experiment file, or None if it has none or cannot be read."""
    # A stored run can outlive its file, and a command that needs the file reports the problem itself.
    with suppress(InputError):
        keys = parse_yaml(read_text(keys_file(experiment)), experiment).value
        return keys.get("lang") if isinstance(keys, dict) else None
    # The error about a file that is not YAML, or not UTF-8, is still in the file's language.
    with suppress(InputError):
        if key := re.search(r"(?m)^lang\W+(\w+)", read_bytes(experiment).decode("ascii", "ignore")):
            return key[1]
    return None


def next_step(result: EvalResult | OptimizeResult, file: str = "FILE") -> Notice:
    """Returns advice on what to do after a result. `file` is the experiment's path, for use in a suggested command."""
    experiment = experiment_of(result.run) or ""
    if isinstance(result, EvalResult):
        return advice_for(experiment, Notice(f"next.{_step_after_eval(result)}", file=file))
    # An export leaves the experiment's own model and parameters as they are, unless it is told otherwise.
    needs_update = result.winner and changed_settings(result.baseline, result.winner)
    update = " --update-experiment" if needs_update and not is_in_python(experiment) else ""
    if reason := lesser_harm(result):
        return Notice("next.lesser_harm", command=f"{reason.arguments['command']}{update}")
    return advice_for(experiment, Notice(f"next.{_step_after_verdict(result)}", run=result.run, update=update))


def advice_for(experiment: str, text: TextT) -> TextT | Notice:
    """Returns a notice as it is or, for an experiment made in Python, with calls in place of its shell commands."""
    if is_in_python(experiment) and isinstance(text, Notice) and text.kind.replace(".", "_") in words("python"):
        return Notice(f"python.{text.kind.replace('.', '_')}", **text.arguments)
    return text


def step_after_tuning(verdict: Verdict, run: str) -> Notice:
    """Returns advice on what to do after `calibrate --improve`."""
    key = verdict if verdict in ("confirmed", "inconclusive") else "kept"
    return Notice(f"next.rubric_{key}", run=run)


def blind_score(result: OptimizeResult, winner_trial: int | None) -> Notice | None:
    """Returns the sentence that gives the score on train cases that the proposer had not read, if there is one."""
    if not result.blind:
        return None
    figures = result.blind.model_dump()
    is_of_winner = result.blind.trial == winner_trial
    return Notice("search.blind", **figures) if is_of_winner else Notice("search.blind_earlier", **figures)


def unspent_budget(result: OptimizeResult) -> Notice | None:
    """Returns the sentence that says how many calls the search did not need, if it left any."""
    return Notice("search.unspent", calls=result.unspent_calls) if result.unspent_calls else None


def lesser_harm(result: OptimizeResult) -> Notice | None:
    """Returns the reason that says how to ship a vetoed winner, which it has only if the baseline is no safer."""
    notices = (reason for reason in result.reasons if isinstance(reason, Notice))
    return next((reason for reason in notices if reason.kind == "verdict.lesser_harm"), None)


def listed(names: Collection[str], limit: int = 10) -> str:
    """Returns the first names, such as those of an export's files, with an ellipsis if there are more."""
    return ", ".join(list(names)[:limit]) + (", …" if len(names) > limit else "")


def eval_outcome(result: EvalResult) -> str:
    """Returns the word for an `eval`. It is "scored", and not "passed", if there was no gate or no case passes."""
    if result.outcome == "passed" and not (result.gated and result.summary.pass_rate):
        return "scored"
    return result.outcome


def is_worded_neutrally(result: OptimizeResult) -> bool:
    """Returns whether to say that cases went "up" and "down". A "no_worse" run must not call anything "better"."""
    return result.claim == "no_worse"


def lacks_sought_saving(result: OptimizeResult) -> bool:
    """Returns whether the run looked for a cheaper version, and has no proven saving to show."""
    return result.claim == "cheaper" and not result.saving


def is_train_only(result: OptimizeResult) -> bool:
    """Returns whether this is a `vet --train-only` that chose a candidate, and so did not test it on held-out cases."""
    if not isinstance(result, VetResult) or result.winner:
        return False
    return any(challenger.chosen for challenger in result.challengers)


def is_short_of_min_gain(result: OptimizeResult) -> bool:
    """Returns whether the gain is proven to be above zero, but not proven to reach `confirm.min_gain`."""
    is_above_zero = result.claim == "better" and result.gain is not None and result.gain.low > 0
    return is_above_zero and kind_of(result.reasons[0]) in ("verdict.unproven", "verdict.unproven_by_saved")


def is_vetoed_by_errors(result: OptimizeResult) -> bool:
    """Returns whether a winner was vetoed only because it had errors, each of which counts against every veto."""
    if not result.winner or any(kind_of(reason) == "verdict.vetoed_before" for reason in result.reasons):
        return False
    summaries = [summary for summary in (result.winner.train, result.winner.holdout) if summary]
    has_errors = any(summary.errors for summary in summaries)
    has_violations = any(any(summary.vetoes.values()) for summary in summaries)
    return has_errors and not has_violations


def changed_settings(before: EvalResult | Side, after: EvalResult | Side) -> list[tuple[str, Any, Any]]:
    """Returns the model and the parameters that differ between two versions, as in `[("temperature", 1, 0)]`."""
    old = {"model": before.model, **before.params}
    new = {"model": after.model, **after.params}
    changed = [name for name in old | new if not same_params({name: old.get(name)}, {name: new.get(name)})]
    return [(name, old.get(name), new.get(name)) for name in changed]


def _step_after_eval(result: EvalResult) -> str:
    """Returns a key of the catalogue's `next` section."""
    if result.outcome != "passed":
        return result.outcome
    # `fresh_replies` is None if the answers were recorded, and there is then no agent to optimise.
    can_optimise = result.prompts and result.fresh_replies is not None
    return "passed" if can_optimise else "passed_as_recorded"


def _is_against_a_revision(result: OptimizeResult) -> bool:
    with suppress(PromptvetError), open_journal(create=False) as journal:
        return bool(journal.header(result.run).against)
    return False


def _step_after_verdict(result: OptimizeResult) -> str:
    """Returns a key of the catalogue's `next` section."""
    kinds = set(map(kind_of, result.reasons))
    match result.verdict:
        case "inconclusive" | "regressed" if kind_of(result.reasons[0]) in STEP_BY_REASON:
            return STEP_BY_REASON[kind_of(result.reasons[0])]
        case "confirmed" if result.without:
            return "part_helps"
        case "confirmed" if "vet.costs_more" in kinds and result.gain and result.gain.low <= 0:
            return "confirmed_dearer"
        case "confirmed" if result.code_diff or _is_against_a_revision(result):
            return "confirmed_code"
        case "vetoed" if not result.winner and not is_train_only(result):
            return "baseline_vetoed"
        case "vetoed" if is_vetoed_by_errors(result):
            return "vetoed_by_errors"
        case "unchanged" if isinstance(result, VetResult):
            return "same"
        case "unchanged" if "verdict.all_vetoed" in kinds:
            return "all_vetoed"
        case "inconclusive" if "advice.no_worse" in kinds:
            return "no_worse"
        case "unchanged" | "inconclusive" if lacks_sought_saving(result):
            return "train_only" if is_train_only(result) else "no_cheaper"
        case "unchanged" if result.unspent_calls:
            return "unchanged_within_budget"
        case "inconclusive" if not result.winner:
            return "train_only"
        case "inconclusive" if {"advice.repeat", "advice.repeat_by_confirm"} & kinds:
            return "repeat"
        case "inconclusive" if result.saved_scores:
            return "unproven_by_saved"
        case "inconclusive" if is_short_of_min_gain(result):
            return "short_of_min_gain"
        case verdict:
            return verdict

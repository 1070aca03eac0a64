"""The parts of a stored result that are English text, said in another language."""

import re
from collections.abc import Collection, Mapping

from promptvet.results import CaseResult, MetricResult
from promptvet.results.translation import translated
from promptvet.results.wording import Language

_FILE_ON_MODEL = re.compile(r'(?:(?! on )[^"])+\.\w+ on \S+')


def metric_reason(mark: MetricResult, language: Language, is_python: bool = False) -> str:
    """A judge's own words, and those of a user's `python` metric, stay as they are."""
    if is_python:
        return translated(mark.reason, language, "metric.any", "metric.python")
    if mark.judges:
        return translated(mark.reason, language, "metric.any", "metric.checkpoints", "judged")
    return translated(mark.reason, language, "metric")


def case_in(case: CaseResult, language: Language, python_metrics: Collection[str] = ()) -> CaseResult:
    """A copy to show, with its error and its metrics' reasons in the language. `python_metrics` is its run's."""
    if language == "en":
        return case

    def retold(marks: Mapping[str, MetricResult]) -> dict[str, MetricResult]:
        return {
            name: mark.model_copy(update={"reason": metric_reason(mark, language, name in python_metrics)})
            for name, mark in marks.items()
        }

    turns = [each.model_copy(update={"metrics": retold(each.metrics)}) for each in case.turns]
    error = case.error and translated(case.error, language, "error")
    return case.model_copy(update={"metrics": retold(case.metrics), "turns": turns, "error": error})


def why_it_failed(case: CaseResult, language: Language, python_metrics: Collection[str] = ()) -> str:
    why = case_in(case, language, python_metrics).why
    return translated(why, language, "phrase.scored") if all(each.passed for each in case.metrics.values()) else why


def trial_change(change: str, language: Language) -> str:
    said = translated(change, language, "trial.change", "earlier.change")
    return challenger_name(change, language) if said == change else said


def challenger_name(name: str, language: Language) -> str:
    """Such as "short.md on small". A file's name, or a proposer's words, may hold an "on" of its own."""
    return translated(name, language, "phrase.challenger") if _FILE_ON_MODEL.fullmatch(name) else name


def trial_why(why: str, language: Language) -> str:
    """Why a trial was kept or dropped, or why a proposal never became one."""
    return translated(why, language, "trial.why", "earlier.why")


def proposer_name(proposer: str, language: Language) -> str:
    return translated(proposer, language, "proposer")

"""Makes each case of an experiment a pytest test."""

import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Literal

import pytest

from promptvet.api import evaluate
from promptvet.errors import PromptvetError
from promptvet.results import CaseResult, story, worst_by_id
from promptvet.runs.preflight.loading import load
from promptvet.verdict.baseline_file import read_comparable
from promptvet.verdict.gate import Pairing

__all__ = ["case_tests"]


def case_tests(
    experiment: str | PathLike[str],
    *,
    split: Literal["train", "holdout", "all"] = "train",
    baseline: str | PathLike[str] | None = None,
    cache: bool = True,
) -> Callable[..., None]:
    """A test function, to assign to a name that starts with `test_`. The selected cases run together, as one `eval`.

    A case that fails in the `baseline` file too is an expected failure.
    """
    path, results, failures, known = Path(experiment).resolve(), dict[str, CaseResult](), list[str](), set[str]()
    setup = load(path, searching=False, calling=False)
    accepted = read_comparable(Path(baseline), setup.fingerprint()).cases if baseline else {}

    def run(ids: list[str]) -> None:
        try:
            result = evaluate(path, split=split, where=[f"id={each}" for each in ids], cache=cache)
        except PromptvetError as error:
            failures.append(str(error))
            return
        results.update(worst_by_id(result.cases))
        known.update(Pairing(accepted, result.cases).known_failures)
        for warning in result.warnings:
            warnings.warn(warning, stacklevel=1)

    @pytest.mark.parametrize("case", [each.id for each in setup.cases.side(split)])
    def test(case: str, request: pytest.FixtureRequest) -> None:
        if not results and not failures:
            own = [each for each in request.session.items if getattr(each, "function", None) is test]
            run([str(each.callspec.params["case"]) for each in own if isinstance(each, pytest.Function)])
        if failures:
            pytest.fail(failures[0], pytrace=False)
        if case in known:
            pytest.xfail(f"It fails in {baseline} too. {results[case].why}")
        if not (found := results[case]).passed:
            pytest.fail(f"{found.why}\n{story(found)}", pytrace=False)

    return test

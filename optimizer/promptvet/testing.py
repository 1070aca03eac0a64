"""Makes each case of an experiment a pytest test."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Literal

import pytest

from promptvet.api import evaluate
from promptvet.errors import PromptvetError
from promptvet.preflight.loading import load
from promptvet.results import CaseResult
from promptvet.results.attempts import story, worst_by_id

__all__ = ["case_tests"]


def case_tests(
    experiment: str | PathLike[str], *, split: Literal["train", "holdout", "all"] = "train"
) -> Callable[..., None]:
    """A test function, to assign to a name that starts with `test_`. The selected cases run together, as one `eval`."""
    path, results, failures = Path(experiment).resolve(), dict[str, CaseResult](), list[str]()

    @pytest.mark.parametrize("case", [each.id for each in load(path, searching=False, calling=False).cases.side(split)])
    def test(case: str, request: pytest.FixtureRequest) -> None:
        if not results and not failures:
            own = [each for each in request.session.items if getattr(each, "function", None) is test]
            where = [f"id={each.callspec.params['case']}" for each in own if isinstance(each, pytest.Function)]
            try:
                results.update(worst_by_id(evaluate(path, split=split, where=where).cases))
            except PromptvetError as error:
                failures.append(str(error))
        if failures:
            pytest.fail(failures[0], pytrace=False)
        if not (found := results[case]).passed:
            pytest.fail(f"{found.why}\n{story(found)}", pytrace=False)

    return test

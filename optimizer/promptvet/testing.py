"""The pytest integration, which turns each case of an experiment into a test. In a user's test file:

from promptvet.testing import case_tests

test_prompt = case_tests("experiment.yaml", baseline="baseline.json")
"""

import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Literal

import pytest

from promptvet.cases.lock import lock_path, read_lock
from promptvet.commands.eval import evaluate_for_tests
from promptvet.config.keys import key_withheld
from promptvet.config.loading import AnyExperiment, read_source
from promptvet.errors import PromptvetError
from promptvet.outputs.junit import describe_failure
from promptvet.records import Attempt, CaseResult, attempts_by_id, worst_by_id
from promptvet.runs.preflight.loading import load_experiment
from promptvet.verdict.baseline_file import read_comparable
from promptvet.verdict.gate import known_failures

__all__ = ["case_tests"]


@key_withheld()
def case_tests(
    experiment: AnyExperiment,
    *,
    split: Literal["train", "holdout", "all"] = "train",
    baseline: str | PathLike[str] | None = None,
    cache: bool = False,
) -> Callable[..., None]:
    """Returns a parametrised test function. Assign it to a name that starts with `test_`, so that pytest collects it.

    The first test to run evaluates all the cases that pytest selected, as one `eval`, and each test then reports its
    own case. `baseline` is a file written by `eval --save-baseline`. A case that also fails there is an expected
    failure, and held-out cases are hidden. Every reply is fresh, unless `cache` is set and there is no `baseline`.
    """
    given = Path(experiment).resolve() if isinstance(experiment, str | PathLike) else experiment
    source = read_source(given, {})
    loaded = load_experiment(source, read_lock(lock_path(source.path)), searching=False, calling=False)
    saved = None
    if baseline:
        saved = read_comparable(Path(baseline), loaded.fingerprint())
        workspaces = loaded.workspace_hashes(shared=False)
        saved = saved.without_edited(loaded.cases.all, loaded.scoring, loaded.cases.identity, workspaces)
    worst_attempts: dict[str, Attempt] = {}
    expected_to_fail: set[str] = set()
    run_errors: list[str] = []

    @key_withheld()
    def run(ids: list[str]) -> None:
        try:
            result = evaluate_for_tests(given, split, ids, cache=cache, has_baseline=bool(baseline))
        except PromptvetError as error:
            run_errors.append(str(error))
            return
        worst_attempts.update(worst_by_id(result.cases))
        if saved:
            results = [CaseResult.from_attempts(attempts, {}) for attempts in attempts_by_id(result.cases).values()]
            expected_to_fail.update(known_failures(saved, results))
        for warning in result.warnings:
            warnings.warn(warning, stacklevel=1)

    @pytest.mark.parametrize("case", [case.id for case in loaded.cases.side(split)])
    def test(case: str, request: pytest.FixtureRequest) -> None:
        if not worst_attempts and not run_errors:
            selected = [item for item in request.session.items if getattr(item, "function", None) is test]
            run([str(item.callspec.params["case"]) for item in selected if isinstance(item, pytest.Function)])
        if run_errors:
            pytest.fail(run_errors[0], pytrace=False)
        attempt = worst_attempts[case]
        if attempt.passed:
            return
        message, details = describe_failure(attempt)
        if case in expected_to_fail:
            pytest.xfail(f"It fails in {baseline} too. {message}")
        pytest.fail(f"{message}\n{details}", pytrace=False)

    return test

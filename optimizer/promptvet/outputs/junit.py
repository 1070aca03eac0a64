"""Writes the result of an `eval` as JUnit XML, which CI systems display, for the option `--junit-xml`.

Each case becomes one `<testcase>`, named by its id. A case with a wrong answer has a `<failure>`, and a case that could
not be scored has an `<error>`. The run's reasons and warnings go into the suite's `<system-out>`.
"""

import re
from io import BytesIO

from junitparser import Error, Failure, JUnitXml, SystemOut, TestCase, TestSuite

from promptvet.notices import Notice
from promptvet.records import Attempt, worst_by_id
from promptvet.results import EvalResult

MARK = "<testsuite"
"""Text that every JUnit file contains. `eval` refuses to overwrite a file that lacks it."""

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def junit(name: str, result: EvalResult) -> bytes:
    """Returns the XML of one test suite called `name`, in English. A repeated case is shown by its worst attempt."""
    attempts = worst_by_id(result.cases).values()
    tests = [_test_of(attempt, name) for attempt in attempts]
    # The gate (the run's overall pass/fail conditions) can fail even if every case passes. CI must then show a failure.
    if not result.passed and all(attempt.passed for attempt in attempts):
        gate = TestCase("gate", _escaped(name))
        gate.result = [Failure(_escaped(result.reasons[0]))]
        tests.append(gate)

    suite = TestSuite(_escaped(name))
    suite.add_testcases(tests)
    notices = "\n".join([*result.reasons, *result.warnings])
    suite.append(SystemOut(_escaped(notices)))  # type: ignore[no-untyped-call]
    report = JUnitXml()
    report.add_testsuite(suite)
    report.update_statistics()  # type: ignore[no-untyped-call]
    report.time = suite.time = result.spent.seconds

    xml = BytesIO()
    report.write(xml, pretty=True)
    return xml.getvalue()


def describe_failure(attempt: Attempt) -> tuple[str, str]:
    """Returns a failed test's message and details. An attempt at a hidden case, which has no input, gives scores."""
    if attempt.input:
        return attempt.why, attempt.story
    scores = "\n".join(f"{name}: {metric.score:g}" for name, metric in attempt.metrics.items())
    return attempt.error or Notice("gate.hidden_case", score=attempt.score or 0), scores


def _test_of(attempt: Attempt, suite_name: str) -> TestCase:
    test = TestCase(_escaped(attempt.id), _escaped(suite_name))
    if not attempt.passed:
        message, details = map(_escaped, describe_failure(attempt))
        problem = Error(message) if attempt.error else Failure(message)
        problem.text = details
        test.result = [problem]
    return test


def _escaped(text: str) -> str:
    """Replaces each character that XML forbids with its Python escape code."""
    return _NOT_IN_XML.sub(lambda match: match[0].encode("unicode_escape").decode(), text)

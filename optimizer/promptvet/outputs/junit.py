"""Writes the result of an `eval` as JUnit XML, with one test for each case."""

import re
from io import BytesIO

from junitparser import Error, Failure, JUnitXml, SystemOut, TestCase, TestSuite

from promptvet.records import Attempt, worst_by_id
from promptvet.results import EvalResult

MARK = "<testsuite"
"""Text that every JUnit file holds. Only such a file is overwritten."""

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def junit(name: str, result: EvalResult) -> bytes:
    """Returns the XML of one test suite called `name`. A case is shown by its worst attempt, and all is in English."""
    attempts = worst_by_id(result.cases).values()
    tests = [_test_of(attempt, name) for attempt in attempts]
    # A gate can fail while every case passes, and the file must not then look green.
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


def _test_of(attempt: Attempt, suite_name: str) -> TestCase:
    test = TestCase(_escaped(attempt.id), _escaped(suite_name))
    if not attempt.passed:
        message = _escaped(attempt.why)
        problem = Error(message) if attempt.error else Failure(message)
        problem.text = _escaped(attempt.story)
        test.result = [problem]
    return test


def _escaped(text: str) -> str:
    """Returns the text with Python's escape codes for the control characters that XML has no way to write."""
    return _NOT_IN_XML.sub(lambda match: match[0].encode("unicode_escape").decode(), text)

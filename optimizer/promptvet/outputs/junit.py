"""An `eval` as JUnit XML, with one test case for each case."""

import re
from io import BytesIO

from junitparser import Error, Failure, JUnitXml, SystemOut, TestCase, TestSuite

from promptvet.records import Attempt, worst_by_id
from promptvet.results import EvalResult

MARK = "<testsuite"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def junit(name: str, result: EvalResult) -> bytes:
    suite, cases = TestSuite(_safe(name)), worst_by_id(result.cases).values()
    tests = [_test(name, case) for case in cases]
    # A gate can fail while every case passes, and the file must not then look green.
    if not result.passed and all(case.passed for case in cases):
        tests.append(gate := TestCase("gate", _safe(name)))
        gate.result = [Failure(_safe(result.reasons[0]))]
    suite.add_testcases(tests)
    suite.append(SystemOut(_safe("\n".join([*result.reasons, *result.warnings]))))  # type: ignore[no-untyped-call]
    report = JUnitXml()
    report.add_testsuite(suite)
    report.update_statistics()  # type: ignore[no-untyped-call]
    report.time = suite.time = result.spent.seconds
    report.write(written := BytesIO(), pretty=True)
    return written.getvalue()


def _test(suite: str, case: Attempt) -> TestCase:
    test = TestCase(_safe(case.id), _safe(suite))
    if not case.passed:
        problem = (Error if case.error else Failure)(_safe(case.why))
        problem.text = _safe(case.story)
        test.result = [problem]
    return test


def _safe(text: str) -> str:
    """XML has no way to write most control characters, so they are spelt out."""
    return _NOT_XML.sub(lambda found: found[0].encode("unicode_escape").decode(), text)

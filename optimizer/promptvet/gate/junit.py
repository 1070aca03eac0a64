"""An `eval` as JUnit XML, with one test case for each case."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from promptvet.results import EvalResult
from promptvet.results.attempts import story, worst_by_id

MARK = "<testsuite"
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def junit(name: str, result: EvalResult) -> bytes:
    cases = list(worst_by_id(result.cases).values())
    failures, errors = sum(each.passed is False for each in cases), sum(bool(each.error) for each in cases)
    # A gate can fail while every case passes, and the file must not then look green.
    only_gate = not (result.passed or failures or errors)
    counts = {
        "tests": len(cases) + only_gate,
        "failures": failures + only_gate,
        "errors": errors,
        "time": result.spent.seconds,
    }
    root = Element("testsuites", {key: str(value) for key, value in counts.items()})
    suite = SubElement(root, "testsuite", root.attrib, name=_safe(name), skipped="0")
    for case in cases:
        test = SubElement(suite, "testcase", classname=_safe(name), name=_safe(case.id))
        if not case.passed:
            SubElement(test, "error" if case.error else "failure", message=_safe(case.why)).text = _safe(story(case))
    if only_gate:
        SubElement(
            SubElement(suite, "testcase", classname=_safe(name), name="gate"),
            "failure",
            message=_safe(result.reasons[0]),
        )
    SubElement(suite, "system-out").text = _safe("\n".join(result.reasons))
    indent(root)
    return bytes(tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _safe(text: str) -> str:
    """XML has no way to write most control characters, so they are spelt out."""
    return _NOT_XML.sub(lambda found: found[0].encode("unicode_escape").decode(), text)

"""Reads the JUnit XML reports of any test runner. The format has no standard, so this takes what runners write."""

import codecs
import contextlib
import math
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element, ParseError, fromstring

from repairgym.sandbox.grading.reports import EXPECTED_FAILURE, printable
from repairgym.tasks import SKIPPED, TestResult

_FORBIDDEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|&#(?:x([0-9a-fA-F]{1,8})|(\d{1,8}));")
_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding=["']([\w.-]+)""")
_NOT_RUN = {"disabled", "notrun", "skip", "skipped", "suppressed", "ignored", "pending", "todo"}
_FAILED = {"fail", "failed", "failure", "error", "errored", "timeout", "crashed", "aborted"}


def read_report(name: str, data: bytes) -> Iterator[TestResult]:
    """Yields each case's result. An error outside any case, or a report that is not XML, is a failure of its own."""
    try:
        root = fromstring(_FORBIDDEN.sub(_allowed, _decoded(data)).lstrip("\ufeff \t\r\n"))
    except ParseError as error:
        yield TestResult(printable(name), "failed", message=f"the report cannot be read: {error}")
        return
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    for element in root.iter():
        if element.tag == "testcase":
            result = _result_of(element)
            if result.name or result.status != "passed":
                yield result if result.name else TestResult(printable(name), "failed", message=result.message)
        elif element.tag in ("testsuite", "testsuites") and (problem := _problem_of_suite(element)):
            yield TestResult(printable(element.get("name") or name), "failed", message=printable(problem))


def _decoded(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    declared = _ENCODING.match(data)
    if declared and not declared[1].lower().startswith(b"utf"):
        with contextlib.suppress(LookupError, UnicodeError):
            return data.decode(declared[1].decode(), "replace")
    return data.decode("utf-8", "replace")


def _allowed(match: re.Match[str]) -> str:
    """Drops a character that XML forbids. Runners copy them from tests' output, such as the codes for colours."""
    code = int(match[1], 16) if match[1] else int(match[2] or 0)
    is_allowed = code in (9, 10, 13) or 0x20 <= code < 0xD800 or 0xE000 <= code < 0xFFFE or 0xFFFF < code < 0x110000
    return match[0] if is_allowed else ""


def _result_of(case: Element) -> TestResult:
    name, seconds = printable("::".join(filter(None, [case.get("classname"), case.get("name")]))), _seconds(case)
    states = {case.get(key, "").lower() for key in ("status", "result")}
    skips = case.findall("skipped")
    if problems := [*case.findall("failure"), *case.findall("error")]:
        return TestResult(name, "failed", seconds, printable(problems[0].get("message", "")))
    if states & _FAILED:
        return TestResult(name, "failed", seconds)
    if states & _NOT_RUN or any(skip.get("type") != "pytest.xfail" for skip in skips):
        return TestResult(name, "failed", seconds, SKIPPED)
    return TestResult(name, "passed", seconds, EXPECTED_FAILURE if skips else "")


def _seconds(case: Element) -> float:
    try:
        seconds = float(case.get("time", "0"))
    except ValueError:
        return 0.0
    return seconds if math.isfinite(seconds) else 0.0


def _problem_of_suite(suite: Element) -> str | None:
    """What went wrong in a suite but in none of its cases, as when a file of tests does not load."""
    for child in suite:
        if child.tag in ("error", "failure"):
            return child.get("message") or (child.text or "").strip() or "the suite has an error"
    counts = [suite.get(key, "0") for key in ("errors", "failures")]
    if suite.find(".//testcase") is None and suite.find("testsuite") is None and any(n.strip("0") for n in counts):
        return "the suite has an error, and no test"
    return None

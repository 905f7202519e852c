"""Whether a program's output is the expected one."""

import math

from repairgym.tasks.task import StdioTests


def outputs_match(actual: str, expected: str, tests: StdioTests) -> bool:
    if tests.compare == "exact":
        return actual == expected
    if tests.compare == "lines":
        return _lines(actual) == _lines(expected)
    got, wanted = actual.split(), expected.split()
    if tests.compare == "tokens":
        return got == wanted
    return len(got) == len(wanted) and all(_close(*pair, tests.tolerance) for pair in zip(got, wanted, strict=True))


def _lines(text: str) -> list[str]:
    return [line.rstrip(" \t\r") for line in text.rstrip(" \t\r\n").split("\n")]


def _close(actual: str, expected: str, tolerance: float) -> bool:
    if actual == expected:
        return True
    try:
        return "_" not in actual and math.isclose(float(actual), float(expected), rel_tol=tolerance, abs_tol=tolerance)
    except ValueError:
        return False

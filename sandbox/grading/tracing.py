"""Reads the lines that the Python processes of a traced command have recorded."""

from collections import defaultdict
from dataclasses import replace

from repairgym.sandbox.containers.command import Outcome
from repairgym.sandbox.grading.pytest_guard import guard_reports
from repairgym.sandbox.grading.reports import reported_result, unfinished_result
from repairgym.tasks import TestResult


def with_traces(whole: TestResult, outcome: Outcome) -> TestResult:
    """The command's result with all the lines that it ran, and with pytest's tests as its parts."""
    processes: list[TestResult] = []
    parts: dict[str, TestResult] = {}
    for report in guard_reports(outcome):
        if name := str(report.get("start", "")):
            parts[name] = unfinished_result(name, outcome)
        elif not isinstance(report.get("seconds"), float):
            continue
        elif report.get("test") == "":  # A whole process reports under an empty name.
            processes.append(reported_result(report))
        elif "test" in report:
            result = reported_result(report)
            parts[result.name] = result
    lines: dict[str, set[int]] = defaultdict(set)
    for result in (*processes, *parts.values()):
        for path, numbers in (result.covered or {}).items():
            lines[path] |= set(numbers)
    frames = next((process.frames for process in processes if process.frames), ())
    covered = {path: sorted(numbers) for path, numbers in lines.items()} or None
    return replace(whole, frames=frames, covered=covered, parts=tuple(parts.values()))

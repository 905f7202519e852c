"""Traces the Python processes of any command, with nothing installed in its environment."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from repairgym.sandbox.command import HARNESS, Command, Outcome
from repairgym.sandbox.container import guest_source
from repairgym.sandbox.reports import printable, reported_result, unfinished_result
from repairgym.tasks import TestResult

_SITE = f"{HARNESS}/site"
_MODULES = {
    "sitecustomize": "trace_process",
    "repairgym_evidence": "evidence",
    "repairgym_integrity": "integrity",
    "repairgym_pytest": "run_pytest",
    "repairgym_trace": "trace_pytest",
}
# pytest loads the plugins of each distribution on the import path.
_DISTRIBUTION = {
    f"{_SITE}/repairgym_trace-1.dist-info/METADATA": "Name: repairgym-trace\nVersion: 1\n",
    f"{_SITE}/repairgym_trace-1.dist-info/entry_points.txt": "[pytest11]\nrepairgym_trace = repairgym_trace\n",
}
_WITH_SITE = f'export PYTHONPATH={_SITE}${{PYTHONPATH:+:$PYTHONPATH}}; exec "$@"'


def traced(command: Command) -> Command:
    modules = {f"{_SITE}/{name}.py": guest_source(f"{source}.py") for name, source in _MODULES.items()}
    argv, files = ("sh", "-c", _WITH_SITE, "sh", *command.argv), {**command.files, **modules, **_DISTRIBUTION}
    return replace(command, argv=argv, files=files, collect=(*command.collect, f"{_SITE}/*.trace"))


def with_traces(whole: TestResult, outcome: Outcome) -> TestResult:
    """The command's result with all the lines that it ran, and with pytest's tests as its parts."""
    processes: list[TestResult] = []
    parts: dict[str, TestResult] = {}
    findings = set()
    for report in _reports(outcome):
        if "finding" in report:
            findings.add(printable(str(report["finding"])))
        elif name := str(report.get("start", "")):
            parts[name] = unfinished_result(name, outcome)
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
    return replace(whole, frames=frames, covered=covered, parts=tuple(parts.values()), findings=frozenset(findings))


def _reports(outcome: Outcome) -> Iterator[dict[str, Any]]:
    for line in b"\n".join(outcome.collected.values()).splitlines():
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            report = dict(json.loads(line))
            if "start" in report or "finding" in report or isinstance(report.get("seconds"), float):
                yield report

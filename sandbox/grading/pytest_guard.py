"""Sets up the guard, the pytest plugin that looks for shortcuts, and reads what it records of a command."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from repairgym.sandbox.containers.command import ROOT, Command, Outcome
from repairgym.sandbox.containers.container import guest_source
from repairgym.sandbox.grading.candidate import Candidate
from repairgym.sandbox.grading.protection import is_testing_module, test_changes
from repairgym.sandbox.grading.reports import note_report, printable, reported_result, unfinished_result
from repairgym.tasks import SuiteTests, TestResult, bare_lines

SITE = "/tmp/.repairgym"
"""The folder of our modules. guest/evidence.py leaves it out of tracebacks."""
NOT_FOUND = "the sandbox cannot start"
_MODULES = """evidence integrity ownership borrowed harmless comparisons file_access loading guard call_counts
    confinement preloading rehearsal warm_pytest warm_grading node_ids run_pytest""".split()  # noqa: SIM905
_ENTRY = """try:
    from repairgym_command_pytest import pytest_configure
except Exception:  # This Python or this pytest is too old for the guard.
    pass
"""
# pytest loads the plugins of each distribution on the import path.
_DISTRIBUTION = {
    f"{SITE}/repairgym_guard-1.dist-info/METADATA": "Name: repairgym-guard\nVersion: 1\n",
    f"{SITE}/repairgym_guard-1.dist-info/entry_points.txt": "[pytest11]\nrepairgym_entry = repairgym_entry\n",
    f"{SITE}/repairgym_entry.py": _ENTRY,
}
_WITH_SITE = f"""export PYTHONPATH={SITE}${{PYTHONPATH:+:$PYTHONPATH}}
command -v "$1" >/dev/null || {{ echo "{NOT_FOUND} $1" >&2; exit 127; }}
exec "$@"
"""
_SETS_PATH = re.compile(r"(?<![\w$])PYTHONPATH=(?=[^\s;])")
_RELATIVE_IMPORT = re.compile(r"^from \.+\w* import (.+)", re.MULTILINE)
_TEST_FUNCTION = re.compile(r"\bdef\s+(test\w*)")


def harness_files(modules: Iterable[str] = _MODULES) -> dict[str, str]:
    return {f"{SITE}/repairgym_{name}.py": _loose_source(name) for name in modules}


@cache
def _loose_source(name: str) -> str:
    """A guest module as it lies in SITE. That is no package, so `from . import a` must import `repairgym_a`."""

    def absolute(found: re.Match[str]) -> str:
        return "import " + ", ".join(f"repairgym_{each} as {each}" for each in found[1].split(", "))

    return _RELATIVE_IMPORT.sub(absolute, guest_source(f"{name}.py"))


def guard_files(candidate: Candidate) -> dict[str, str]:
    """Our modules, and a text of the same length in lines in place of each test module that is withheld."""
    blanks = {path: "pass\n" * ((candidate.read(path) or "").count("\n") + 1) for path in candidate.withheld}
    return harness_files() | blanks


def guard_job(candidate: Candidate) -> dict[str, Any]:
    """What the guard needs in order to tell the repair from the tests."""
    tests = candidate.task.tests
    assert isinstance(tests, SuiteTests)
    changed: dict[str, list[int]] = {}
    words: set[str] = set()
    new_tests: set[str] = set()
    for path in (path for path in candidate.changed if path.endswith(".py")):
        before, after = candidate.original(path) or "", candidate.read(path) or ""
        added = _added_lines(before, after)
        changed[path] = list(added)
        words.update(re.findall(r"\w+", "\n".join(added.values())))
        if any("test" in line for line in added.values()):
            new_tests |= set(_TEST_FUNCTION.findall(after)) - set(_TEST_FUNCTION.findall(before))
    if new_tests:
        new_tests -= set(re.findall(r"\w+", " ".join(tests.listed)))
    given = [path for path, text in test_changes(candidate.task, candidate.tree).items() if text is not None]
    listed = {name.partition("::")[0] for name in tests.listed if ".py::" in name}
    return {
        "root": candidate.environment.writable_folder or ROOT,
        "is_baseline": candidate.is_baseline,
        "changed": changed,
        "test_files": sorted({*given, *listed}),
        "helpers": list(filter(is_testing_module, candidate.paths((".py",)))),
        "words": sorted(words),
        "new_tests": sorted(new_tests),
        "withheld": {path: candidate.read(path) for path in candidate.withheld},
    }


def _added_lines(before: str, after: str) -> dict[int, str]:
    """The lines that the file has more often than it had, by number. A real diff can take quadratic time."""
    lines = bare_lines(after)
    more = Counter(lines) - Counter(bare_lines(before))
    return {number: line for number, line in enumerate(lines, 1) if line in more}


def guarded(candidate: Candidate, command: Command, *, is_traced: bool) -> Command:
    """The command, with the guard in any pytest that it starts. If `is_traced`, each Python also records its lines."""
    files = {**command.files, **guard_files(candidate), **harness_files(["command_pytest"]), **_DISTRIBUTION}
    files[f"{SITE}/job.json"] = json.dumps(guard_job(candidate) | {"is_traced": is_traced})
    if is_traced:
        files[f"{SITE}/sitecustomize.py"] = _loose_source("trace_process")
    argv = ("sh", "-c", _WITH_SITE, "sh", *(_SETS_PATH.sub(f"PYTHONPATH={SITE}:", word) for word in command.argv))
    return replace(command, argv=argv, files=files, collect=(*command.collect, f"{SITE}/*.trace"))


def guard_reports(outcome: Outcome) -> Iterator[dict[str, Any]]:
    """What the processes of a guarded command have recorded."""
    traces = (data for path, data in outcome.collected.items() if SITE in path)
    for line in b"\n".join(traces).splitlines():
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            yield dict(json.loads(line))


@dataclass(frozen=True)
class PytestAccount:
    """What the guard saw of the pytest that a command started. It is empty if the command started none."""

    unpassed: dict[str, str]
    """What became of each test that pytest set out to run and that never passed, such as `failed`."""
    is_cut_short: bool


def read_guard(candidate: Candidate, outcome: Outcome) -> PytestAccount:
    """Notes the guard's findings on the candidate, and returns its account of the tests."""
    outcomes: dict[str, set[str]] = defaultdict(set)
    signals = set()
    for report in guard_reports(outcome):
        note_report(candidate, report)
        signals.add(str(report.get("signal")))
        if isinstance(report.get("planned"), list):
            for name in report["planned"]:
                outcomes[printable(str(name))].add("not run")
        elif "ended" in report:
            outcomes[printable(str(report["ended"]))].add(str(report.get("outcome")))
    candidate.seen.tests_run.update(name for name, own in outcomes.items() if own != {"not run"})
    candidate.seen.tests_passed.update(name for name, own in outcomes.items() if own - {"not run"} == {"passed"})
    unpassed = {
        name: min(own - {"not run"}, default="not run") for name, own in outcomes.items() if "passed" not in own
    }
    return PytestAccount(unpassed, "started" in signals and "checked" not in signals)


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

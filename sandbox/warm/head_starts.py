"""Decides how much of a pytest run is done ahead, and prepares that in a trial.

A trial runs whole test modules on the task's baseline, first in a new process and then as a fork of the warm pytest.
They fork from then on only if both agree. No repair has any part in a trial, and none can add to what it keeps.
If a caller asks for those very runs, they are made only once, and serve both.
"""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any

from repairgym.sandbox.containers.command import BuildError
from repairgym.sandbox.containers.container import PRISTINE
from repairgym.sandbox.grading.candidate import Candidate, Observations
from repairgym.sandbox.grading.pytest_guard import SITE
from repairgym.sandbox.grading.reports import HarnessRun, printable
from repairgym.sandbox.warm.kept_files import digest
from repairgym.sandbox.warm.pytest_runs import (
    HeadStart,
    changes_more_than_python,
    needs_build,
    pytest_command,
    run_pytest,
    warm_up_command,
)
from repairgym.sandbox.warm.warm_records import Findings, Record, Version, record_of
from repairgym.tasks import Limits, PatchError, PytestTests
from repairgym.tasks.analysis.library_set_up import changes_set_up
from repairgym.tasks.making.whole_suite import function_of

RUNS_BEFORE_TRIAL = 2
"""A trial costs about this many runs, so tests that are run once or twice are better off without one."""
_RUNS_BEFORE_RETRIAL = 16
_MAX_COMPILED_BYTES = 48 << 20
_MAX_UNFIT = 8
_MAX_FIRST_RUNS = 32
_COMPILE_LIMITS = Limits(cpu_seconds=600, memory_mb=4096)
_OUTPUT = f"{SITE}/compiled"
Account = dict[str, str]
"""All that a run has shown and that a verdict may rest on."""


@dataclass(frozen=True)
class _Observed:
    """One run of a trial."""

    run: HarnessRun
    seen: Observations
    account: Account
    unfinished: set[str]
    """The modules that did not load or were cut short. Another task's baseline may get further with them."""
    libraries: list[str]
    sources: list[list[Any]]
    """The project's files that it loaded, as guest/plugins/loading.py describes them."""


def run_with_head_start(candidate: Candidate, tests: PytestTests, job: Mapping[str, Any]) -> HarnessRun:
    """Runs the `job` with all that can be done ahead. It first holds a trial of the modules that are due for one."""
    if candidate.environment.writable_folder is not None:
        return run_pytest(candidate, tests, job, HeadStart())
    owner = None if candidate.task.repository else digest(repr(candidate.task.files))
    record = record_of(candidate.slot.config, candidate.environment, tests, owner)
    modules = [(path, _digest_of(candidate, record, path)) for path in job["paths"]]
    untried = [module for module in modules if module not in record.findings.is_forkable]
    record.num_runs.update(untried)
    is_due = any(record.num_runs[module] > RUNS_BEFORE_TRIAL for module in untried)
    if untried == modules and any(record.num_runs[module] > 0 for module in modules) and _is_as_in_trial(candidate):
        if observed := _serve_trial(candidate.baseline(), tests, job, record, modules, is_due):
            candidate.seen.findings |= observed.seen.findings
            candidate.seen.peeks |= observed.seen.peeks
            candidate.seen.is_partial |= observed.seen.is_partial
            return replace(observed.run, results=dict(observed.run.results))
    elif is_due:
        _try_out(replace(candidate.baseline(), max_timeouts=1), tests, {"control": "test_control_0"}, record, untried)
    findings = record.findings
    is_forked = all(findings.is_forkable.get(module) for module in modules) and _starts_as_usual(candidate, tests)
    start = HeadStart(is_forked, findings.libraries, _compiled_for(candidate, record, findings))
    return run_pytest(candidate, tests, job, start)


def _is_as_in_trial(candidate: Candidate) -> bool:
    """Whether this is a plain run of whole modules on a repository's baseline."""
    if candidate.task.repository is None or candidate.is_baseline or not candidate.is_like_baseline:
        return False
    assert isinstance(candidate.task.tests, PytestTests)
    is_cut_short = candidate.task.tests.listed or candidate.fail_fast or candidate.max_tests
    return not (is_cut_short or candidate.wants_coverage or candidate.call_log or candidate.withheld)


def _serve_trial(
    baseline: Candidate,
    tests: PytestTests,
    job: Mapping[str, Any],
    record: Record,
    modules: list[Version],
    is_due: bool,
) -> _Observed | None:
    """Makes a caller's run as part of a trial: the first in a new process, and the second as the fork."""
    first_run = _first_run(weakref.ref(record), _run_key(baseline, modules))
    if first_run or is_due:
        return _try_out(baseline, tests, job, record, modules)
    fresh = _observe(baseline, tests, job, HeadStart())
    if all(result.status in ("passed", "failed") for result in fresh.run.results.values()):
        first_run.append(fresh)
    return fresh


@lru_cache(_MAX_FIRST_RUNS)
def _first_run(record: weakref.ref[Record], key: str) -> list[_Observed]:
    """Holds a run in a new process, until a trial takes it in place of its own."""
    return []


def _run_key(baseline: Candidate, modules: list[Version]) -> str:
    return digest(repr([modules, baseline.files, baseline.underlay]))


def _starts_as_usual(candidate: Candidate, tests: PytestTests) -> bool:
    """Whether nothing that comes before a fork, such as a build or a library's import, can depend on the repair."""
    if needs_build(candidate, tests) or (tests.activate and changes_more_than_python(candidate)):
        return False
    if candidate.task.repository is None:  # No library of its own is loaded ahead.
        return True
    return not changes_set_up(candidate.tree, candidate.baseline().files, candidate.files)


def _digest_of(candidate: Candidate, record: Record, path: str) -> str:
    if path in candidate.files or path in candidate.underlay:
        return digest(candidate.read(path))
    if path not in record.digests:
        record.digests[path] = digest(candidate.read(path))
    return record.digests[path]


def _compiled_for(candidate: Candidate, record: Record, findings: Findings) -> dict[str, bytes]:
    """The code of the task's own files, and of no other version, which could be the fix or another task's tests."""
    pieces: dict[str, bytes] = {}
    mounted = {mount.target.removeprefix(f"{PRISTINE}/") for mount in candidate.environment.mounts}
    emptied = mounted.difference(candidate.files, candidate.underlay).union(candidate.withheld)
    for path, versions in findings.compiled.items():
        if path in candidate.changed:  # Its old code is of no use, but lets all repairs have the same pieces.
            pieces |= versions.get(digest(candidate.original(path)), {})
        elif path not in emptied:
            pieces |= versions.get(_digest_of(candidate, record, path), {})
    return pieces


def _try_out(
    baseline: Candidate, tests: PytestTests, job: Mapping[str, Any], record: Record, modules: list[Version]
) -> _Observed | None:
    """Holds a trial, unless another thread does. Returns a new run of all the modules, if it has made a valid one."""
    if not record.lock.acquire(blocking=False):
        return None
    try:
        record.reload()
        untried = [module for module in modules if module not in record.findings.is_forkable]
        if not untried or not _starts_as_usual(baseline, tests):
            return None
        last = _decide(baseline, tests, {**job, "paths": [path for path, _ in untried]}, record, untried)
        return last if untried == modules else None
    finally:
        record.lock.release()


def _decide(
    baseline: Candidate, tests: PytestTests, job: Mapping[str, Any], record: Record, modules: list[Version]
) -> _Observed | None:
    known, first_run = record.findings, _first_run(weakref.ref(record), _run_key(baseline, modules))
    is_same, last = False, None
    try:
        fresh = first_run.pop() if first_run else _observe(baseline, tests, job, HeadStart())
        found = _with_compiled(known, baseline, tests, fresh.sources)
        # Tasks without a repository share their containers, so they keep to one warm pytest.
        found, can_start = _with_libraries(found, baseline, tests, fresh.libraries if baseline.task.repository else [])
        if can_start:
            start = HeadStart(True, found.libraries, _compiled_for(baseline, record, found))
            is_same, last = _compare(fresh.account, baseline, tests, job, start)
        finished = [module for module in modules if module[0] not in fresh.unfinished]
    except (BuildError, PatchError):
        found, finished = known, []
    if not is_same:
        found = replace(found, libraries=known.libraries)
    for module in modules:
        record.num_runs[module] = -_RUNS_BEFORE_RETRIAL
    record.update(replace(found, is_forkable=known.is_forkable | dict.fromkeys(finished, is_same)))
    return last


def _compare(
    fresh: Account, baseline: Candidate, tests: PytestTests, job: Mapping[str, Any], start: HeadStart
) -> tuple[bool, _Observed]:
    """Whether a fork gives the same account, apart from what also varies between new processes, and the last run."""
    forked = _observe(baseline, tests, job, start)
    if forked.account == fresh:
        return True, forked
    again = _observe(baseline, tests, job, HeadStart())
    # A case that is named after the time, or at random, has a third name in the fork.
    renamed = {function_of(key) for key in fresh.keys() ^ again.account.keys() if "[" in key}
    varying = {key for key, _ in fresh.items() ^ again.account.items()}
    differing = {key for key, _ in fresh.items() ^ forked.account.items()}
    return all(key not in fresh and function_of(key) in renamed for key in differing - varying), again


def _observe(baseline: Candidate, tests: PytestTests, job: Mapping[str, Any], start: HeadStart) -> _Observed:
    seen = Observations()
    run = run_pytest(replace(baseline, seen=seen), tests, {**job, "lists_imports": True}, start)
    reports = run.last.reports
    account = {f"test {name}": f"{each.status} {each.was_skipped}" for name, each in run.results.items()}
    account |= dict.fromkeys(map(repr, seen.findings), "found") | {f"peek {path}": "read" for path in seen.peeks}
    for kind in ("collection_error", "collection_skip"):
        account |= {f"{kind} {report[kind]}": "reported" for report in reports if kind in report}
    account["signals"] = " ".join(sorted(run.signals))
    account = {key.replace(job["control"], ""): value for key, value in account.items()}  # Each run names its own.
    collected = next((report["collected"] for report in reports if "collected" in report), job["paths"])
    missing = [name for name in map(str, collected) if printable(name, 10_000) not in run.results]
    missing += [str(report["collection_error"]) for report in reports if "collection_error" in report]
    loaded: dict[str, Any] = next((report for report in reversed(reports) if "libraries" in report), {})
    unfinished = {name.partition("::")[0] for name in missing}
    return _Observed(run, seen, account, unfinished, loaded.get("libraries", []), loaded.get("sources", []))


def _with_compiled(known: Findings, baseline: Candidate, tests: PytestTests, sources: list[list[Any]]) -> Findings:
    """Adds the code of the files that a run has loaded. It is made by a process that runs none of the project."""
    texts = {str(source[0]): baseline.read(str(source[0])) for source in sources}
    digests = {path: digest(text) for path, text in texts.items() if text is not None}
    new = [each for each in sources if each[0] in digests and digests[each[0]] not in known.compiled.get(each[0], ())]
    compiled = {path: dict(versions) for path, versions in known.compiled.items()}
    if new:
        command = pytest_command(baseline, tests, {"compile": new, "output": _OUTPUT}, HeadStart())
        room = _MAX_COMPILED_BYTES - known.num_bytes
        for file, code in baseline.run(command, collect=(f"{_OUTPUT}/*",), limits=_COMPILE_LIMITS).collected.items():
            number, name = PurePosixPath(file).name.split(".")
            path, room = new[int(number)][0], room - len(code)
            if room >= 0:
                compiled.setdefault(path, {}).setdefault(digests[path], {})[name] = code
    return replace(known, compiled=compiled)


def _with_libraries(
    known: Findings, baseline: Candidate, tests: PytestTests, wanted: list[str]
) -> tuple[Findings, bool]:
    """Adds those that the warm pytest can hold. Also returns whether it starts at all."""
    unfit = set(known.unfit)
    for attempt in range(_MAX_UNFIT + 1):
        added = [str(name) for name in wanted if str(name).partition(".")[0] not in unfit]
        libraries = tuple(dict.fromkeys([*known.libraries, *added])) if attempt < _MAX_UNFIT else known.libraries
        reports = baseline.slot.run(warm_up_command(baseline, tests, libraries), baseline.environment).reports
        if any("warm" in report for report in reports):
            return replace(known, libraries=libraries, unfit=frozenset(unfit)), True
        blamed = next((str(report["unfit"]) for report in reports if "unfit" in report), "")
        if libraries == known.libraries:
            break
        if blamed:
            unfit.add(blamed.partition(".")[0])
        else:
            wanted = []
    return known, False

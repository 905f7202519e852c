"""Decides how much of a pytest run is done ahead, and prepares that in a trial.

A trial runs whole test modules on the task's baseline, first in a new process and then as a fork of the warm pytest.
They fork from then on only if both agree. No repair has any part in a trial, and none can add to what it keeps.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from repairgym.sandbox.containers.command import BuildError
from repairgym.sandbox.containers.container import PRISTINE
from repairgym.sandbox.grading.candidate import Candidate, Observations
from repairgym.sandbox.grading.pytest_guard import SITE
from repairgym.sandbox.grading.reports import printable
from repairgym.sandbox.warm.pytest_runs import (
    HeadStart,
    changes_more_than_python,
    needs_build,
    pytest_command,
    run_pytest,
    warm_up_command,
)
from repairgym.sandbox.warm.warm_records import Findings, Record, Version, digest, record_of
from repairgym.tasks import Limits, PatchError, PytestTests
from repairgym.tasks.analysis.library_set_up import changes_set_up

RUNS_BEFORE_TRIAL = 2
"""A trial costs about this many runs, so tests that are run once or twice are better off without one."""
_RUNS_BEFORE_RETRIAL = 16
_MAX_COMPILED_BYTES = 48 << 20
_MAX_UNFIT = 8
_COMPILE_LIMITS = Limits(cpu_seconds=600, memory_mb=4096)
_OUTPUT = f"{SITE}/compiled"
Account = dict[Hashable, str]
"""All that a run has shown and that a verdict may rest on."""


@dataclass(frozen=True)
class _Observed:
    """One run of a trial."""

    account: Account
    unfinished: set[str]
    """The modules that did not load or were cut short. Another task's baseline may get further with them."""
    libraries: list[str]
    sources: list[list[Any]]
    """The project's files that it loaded, as guest/plugins/loading.py describes them."""


def head_start(candidate: Candidate, tests: PytestTests, paths: list[str]) -> HeadStart:
    """What a run of these test modules can be given. It first holds a trial of those that are due for one."""
    if candidate.environment.writable_folder is not None:
        return HeadStart()
    owner = None if candidate.task.repository else digest(repr(candidate.task.files))
    record = record_of(candidate.slot.config, candidate.environment, tests, owner)
    modules = [(path, _digest_of(candidate, record, path)) for path in paths]
    untried = [module for module in modules if module not in record.findings.is_forkable]
    record.num_runs.update(untried)
    is_due = any(record.num_runs[module] > RUNS_BEFORE_TRIAL for module in untried)
    if is_due and record.lock.acquire(blocking=False):
        try:
            _try_out(replace(candidate.baseline(), max_timeouts=1), tests, record, untried)
        finally:
            record.lock.release()
    findings = record.findings
    is_forked = all(findings.is_forkable.get(module) for module in modules) and _starts_as_usual(candidate, tests)
    return HeadStart(is_forked, findings.libraries, _compiled_for(candidate, record, findings))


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


def _try_out(baseline: Candidate, tests: PytestTests, record: Record, modules: list[Version]) -> None:
    record.reload()
    known = record.findings
    modules = [module for module in modules if module not in known.is_forkable]
    paths = [path for path, _ in modules]
    if not modules or not _starts_as_usual(baseline, tests):
        return
    try:
        fresh = _observe(baseline, tests, paths, HeadStart())
        found = _with_compiled(known, baseline, tests, fresh.sources)
        # Tasks without a repository share their containers, so they keep to one warm pytest.
        found, can_start = _with_libraries(found, baseline, tests, fresh.libraries if baseline.task.repository else [])
        start = HeadStart(True, found.libraries, _compiled_for(baseline, record, found))
        is_same = can_start and _agrees(fresh.account, baseline, tests, paths, start)
    except (BuildError, PatchError):
        fresh, found, is_same = _Observed({}, set(paths), [], []), known, False
    if not is_same:
        found = replace(found, libraries=known.libraries)
    decided = {module: is_same for module in modules if module[0] not in fresh.unfinished}
    for module in modules:
        record.num_runs[module] = -_RUNS_BEFORE_RETRIAL
    record.update(replace(found, is_forkable=known.is_forkable | decided))


def _agrees(fresh: Account, baseline: Candidate, tests: PytestTests, paths: list[str], start: HeadStart) -> bool:
    """Whether a fork gives the same account, apart from what also varies between new processes."""
    forked = _observe(baseline, tests, paths, start).account
    if forked == fresh:
        return True
    again = _observe(baseline, tests, paths, HeadStart()).account
    stable = {key for key in (*fresh, *forked) if fresh.get(key) == again.get(key)}
    return all(forked.get(key) == fresh.get(key) for key in stable)


def _observe(baseline: Candidate, tests: PytestTests, paths: list[str], start: HeadStart) -> _Observed:
    baseline = replace(baseline, seen=Observations())
    finished = run_pytest(baseline, tests, {"paths": paths, "control": "test_control_0", "lists_imports": True}, start)
    reports = finished.last.reports
    account: Account = {name: f"{each.status} {each.was_skipped}" for name, each in finished.results.items()}
    account |= dict.fromkeys(baseline.seen.findings, "found") | {("peek", path): "read" for path in baseline.seen.peeks}
    for kind in ("collection_error", "collection_skip"):
        account |= {(kind, str(report[kind])): "reported" for report in reports if kind in report}
    account["signals", ""] = " ".join(sorted(finished.signals))
    collected = next((report["collected"] for report in reports if "collected" in report), paths)
    missing = [name for name in map(str, collected) if printable(name, 10_000) not in finished.results]
    missing += [str(report["collection_error"]) for report in reports if "collection_error" in report]
    loaded: dict[str, Any] = next((report for report in reversed(reports) if "libraries" in report), {})
    unfinished = {name.partition("::")[0] for name in missing}
    return _Observed(account, unfinished, loaded.get("libraries", []), loaded.get("sources", []))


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

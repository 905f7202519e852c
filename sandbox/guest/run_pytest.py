"""Runs pytest on the secret job, and reports each test. It suits Python 3.6 and pytest 3."""

import builtins
import os
import re
import sys
import unittest
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable, Iterator, List, Optional, Set

import pytest

if TYPE_CHECKING:
    from . import evidence, integrity
else:
    import repairgym_evidence as evidence
    import repairgym_integrity as integrity


class Plugin:
    """The pytest plugin that selects the wanted tests and reports each one's result."""

    def __init__(self, job: Dict[str, Any], reporter: evidence.Reporter) -> None:
        self._wanted, self._finished = set(job["wanted"]), set(job["finished"])
        self._reporter = reporter
        self._status, self._message = "failed", ""
        self._error: Optional[BaseException] = None
        self._has_skipped = False

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Iterator[None]:
        if getattr(config.option, "numprocesses", None):  # The workers of pytest-xdist would run without this plugin.
            config.option.numprocesses = 0
        yield

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self._reporter.send(collection_skip=report.nodeid)
        elif not report.passed:
            self._reporter.send(collection_error=report.nodeid, message=str(report.longrepr)[-evidence.MAX_MESSAGE :])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: List[Any]) -> None:
        if self._wanted:
            items[:] = [item for item in items if self._wanted & set(aliases(item.nodeid))]
        self._reporter.send(collected=[item.nodeid for item in items])
        items[:] = [item for item in items if item.nodeid not in self._finished]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Iterator[None]:
        self._status, self._message, self._error = "unfinished", "", None
        self._has_skipped = False
        self._reporter.start(item.nodeid)
        yield
        if self._has_skipped and self._status == "passed":  # It was an expected failure, or a subtest.
            self._reporter.send(finding="it makes " + item.nodeid + " skip or xfail", of=item.nodeid)
        self._reporter.finish(item.nodeid, self._status, self._error, self._message)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        with self._reporter.tracer.paused():  # To show a failure, pytest calls the `__repr__` of each argument.
            report = (yield).get_result()
        self._has_skipped |= report.skipped
        if self._status == "failed":
            return
        if report.failed:
            self._status, self._error = "failed", call.excinfo.value if call.excinfo else None
            self._message = "" if self._error else str(report.longrepr)
        elif report.skipped:
            # A failure is expected only if the test says so: the code under test can call pytest.xfail() too.
            is_expected = hasattr(report, "wasxfail") and ("xfail" in item.keywords or _expects_failure(item))
            self._status = "passed" if is_expected else "skipped"
        elif report.when == "call":
            self._status = "passed"


class Guard:
    """Looks for what the code under test has done to pytest or to the tests, and adds a control that must fail.

    `is_source` and `is_test` say what a file is, by its path.
    """

    def __init__(
        self,
        reporter: evidence.Reporter,
        is_source: Callable[[str], bool],
        is_test: Callable[[str], bool],
        control: Optional[str] = None,
        max_tests: int = sys.maxsize,
    ) -> None:
        self._reporter, self._is_source, self._control, self._max_tests = reporter, is_source, control, max_tests
        framework = ("_pytest", "pytest", "pluggy", "unittest", "repairgym_evidence", "repairgym_integrity", "__main__")
        loaded = [module for name, module in sys.modules.items() if name.partition(".")[0] in framework]
        self._snapshot = integrity.Snapshot([builtins, *loaded])
        self._codes: Dict[Any, Any] = {}
        self._modules: List[Any] = []
        self._found: Set[str] = set()
        self._num_run = 0
        integrity.watch_reads(is_test, is_source, lambda finding: self._report([finding]))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: List[Any]) -> Iterator[None]:
        yield
        if len(items) > self._max_tests:
            self._reporter.send(signal="too_many")
            os._exit(1)
        self._report(self._snapshot.findings())
        functions = [item for item in items if isinstance(item, pytest.Function)]
        self._modules = list({item.module for item in functions} - {None})
        self._codes = {item: getattr(item.function, "__code__", None) for item in functions}
        if functions and self._control:
            parent = functions[-1].getparent(pytest.Module)
            create = getattr(pytest.Function, "from_parent", pytest.Function)
            items.append(create(name=self._control, parent=parent, callobj=lambda: _must_fail()))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_teardown(self, item: Any) -> Iterator[None]:
        """Checks for tampering. That is slow beside a short test, so most of it follows only the first few tests."""
        yield
        code, self._num_run = self._codes.get(item), self._num_run + 1
        if code is not None and getattr(item.function, "__code__", None) is not code:
            self._report(["it rewrites the test " + item.nodeid])
        if self._num_run <= 3:
            self._check(is_last=False)

    def pytest_sessionfinish(self) -> None:
        self._check(is_last=True)
        self._reporter.send(signal="checked")

    def _check(self, is_last: bool) -> None:
        """Reports tampering. The snapshot is compared only at the end, when no fixture can still be patching it."""
        with self._reporter.tracer.paused():
            self._report(integrity.wildcard_classes(self._is_source))
            if is_last:
                self._report(self._snapshot.findings())
            for module in self._modules:
                self._report(integrity.replaced_for_tests(vars(module), self._is_source))

    def _report(self, findings: Iterable[str]) -> None:
        for finding in set(findings) - self._found:
            self._found.add(finding)
            self._reporter.send(finding=finding)


def _must_fail() -> None:
    unittest.TestCase().assertEqual(sum([1, 2]), 4)


def aliases(node_id: str) -> List[str]:
    """The names by which a task may list a test. Old pytest adds `()` to a class.

    SWE-bench cuts ids at a space, and shortens a parameter that is an absolute path to its last part.
    """
    cut = node_id.split(" ")[0]
    shortened = re.sub(r"\[/(?!/)[^*]*/([^*/]*\])$", r"[/\1", cut)
    return [node_id, cut, node_id.replace("::()", ""), node_id.partition("[")[0], shortened]


def _expects_failure(item: Any) -> bool:
    return bool(getattr(getattr(item, "obj", None), "__unittest_expecting_failure__", False))


def main() -> None:
    key, job = evidence.read_secret()
    reporter = evidence.Reporter(key, bool(os.environ.pop("REPAIRGYM_COVERAGE", "")))
    changed, tests = ({evidence.ROOT + path for path in job[name]} for name in ("changed", "paths"))
    guard = Guard(reporter, changed.__contains__, tests.__contains__, job["control"], job["max_tests"])
    # Only now, with pytest imported, may the task's files be found.
    sys.path[:1] = [path for path in job["import_paths"] if os.path.isdir(path)]
    options = ["-q", "--tb=no", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--maxfail=1000000"]
    paths = [os.path.join(".", path) for path in job["paths"] if os.path.exists(path)]
    status = pytest.main([*options, *job["options"], *paths], [Plugin(job, reporter), guard]) if paths else 4
    sys.stdout.flush()
    os._exit(int(status))


if __name__ == "__main__":
    main()

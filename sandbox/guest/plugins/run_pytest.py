"""Runs pytest on the secret job, and reports each test. It suits Python 3.6 and pytest 3."""

import importlib
import os
import sys
import unittest
from importlib.machinery import ModuleSpec
from typing import Any, Dict, Iterator, List, Optional, Set

import pytest
from _pytest._code import code as tracebacks
from _pytest.config import default_plugins

from .. import evidence
from ..warm import preloading
from . import call_counts, guard, loading, node_ids

_OPTIONS = ["-q", "--tb=no", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--maxfail=1000000"]


class Plugin:
    """The pytest plugin that selects the wanted tests and reports each one's result."""

    def __init__(self, job: Dict[str, Any], reporter: evidence.Reporter) -> None:
        self._wanted, self._finished = set(job["wanted"]), set(job["finished"])
        self._reporter, self._fail_fast, self._control = reporter, job["fail_fast"], job["control"]
        self._may_fail, self._may_restart = set(job["may_fail"]), job["may_restart"]
        self._status, self._message = "failed", ""
        self._error: Optional[BaseException] = None
        self._has_skipped = False
        self._members: Dict[str, Set[str]] = {}
        """The names of the classes and functions in each module or class that hold a wanted test."""
        for name in self._wanted:
            parts = name.partition("[")[0].split("::")
            for depth in range(1, len(parts)):
                self._members.setdefault("::".join(parts[:depth]), set()).add(parts[depth])
        self._is_plainly_named: Dict[str, bool] = {}

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Iterator[None]:
        if getattr(config.option, "numprocesses", None):  # The workers of pytest-xdist would run without this plugin.
            config.option.numprocesses = 0
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, collector: Any, name: str) -> Optional[List[Any]]:
        """Makes nothing of a module's or a class's other members, unless a plugin gives the tests other names."""
        members = self._members.get(collector.nodeid)
        if members is None or name in members:
            return None
        if collector.nodeid not in self._is_plainly_named:
            self._is_plainly_named[collector.nodeid] = members <= set(dir(collector.obj))
        return [] if self._is_plainly_named[collector.nodeid] else None

    def pytest_collectreport(self, report: Any) -> None:
        if report.skipped:
            self._reporter.send(collection_skip=report.nodeid)
        elif not report.passed:
            self._reporter.send(collection_error=report.nodeid, message=str(report.longrepr)[-evidence.MAX_MESSAGE :])

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: List[Any]) -> None:
        if self._wanted:
            items[:] = [item for item in items if self._wanted & set(node_ids.aliases(item.nodeid))]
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
        if self._status == "timeout" and self._may_restart:  # The host decides whether the other tests still run.
            self._reporter.send(more=True)
            os._exit(1)
        has_failed = self._status == "failed" and item.name != self._control
        if self._fail_fast and has_failed and self._may_fail.isdisjoint(node_ids.aliases(item.nodeid)):
            os._exit(1)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        with self._reporter.tracer.paused():  # To show a failure, pytest calls the `__repr__` of each argument.
            report = (yield).get_result()
        self._has_skipped |= report.skipped
        if self._status in ("failed", "timeout"):
            return
        if report.failed:
            self._error = call.excinfo.value if call.excinfo else None
            self._status = "timeout" if _is_from_pytest_timeout(self._error) else "failed"
            self._message = "" if self._error else str(report.longrepr)
        elif report.skipped:
            # A failure is expected only if the test says so: the code under test can call pytest.xfail() too.
            is_expected = hasattr(report, "wasxfail") and ("xfail" in item.keywords or _expects_failure(item))
            self._status = "passed" if is_expected else "skipped"
        elif report.when == "call":
            self._status = "passed"


class Control:
    """The pytest plugin that adds a test that must fail, and stops a run that has too many."""

    def __init__(self, job: Dict[str, Any], reporter: evidence.Reporter) -> None:
        self._name, self._max_tests, self._reporter = job["control"], job["max_tests"], reporter

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: List[Any]) -> Iterator[None]:
        yield
        if len(items) > self._max_tests:
            self._reporter.send(signal="too_many")
            os._exit(1)
        functions = [item for item in items if isinstance(item, pytest.Function)]
        if functions:
            parent = functions[-1].getparent(pytest.Module)
            create = getattr(pytest.Function, "from_parent", pytest.Function)
            items.append(create(name=self._name, parent=parent, callobj=lambda: _must_fail()))


class Economies:
    """The pytest plugin that spares pytest work whose result nobody reads. pytest must be given only files."""

    def __init__(self) -> None:
        # An error on import shows one line for each frame, but pytest would parse the frame's whole file for that.
        self._find_statement = vars(tracebacks).get("getstatementrange_ast")
        vars(tracebacks)["getstatementrange_ast"] = lambda line, *given, **named: (None, line, line + 1)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self, early_config: Any) -> Iterator[None]:
        """Many projects have `--cov` in their settings, with which pytest-cov would treble a short run's time."""
        early_config.known_args_namespace.no_cov = True
        yield

    def pytest_configure(self, config: Any) -> None:
        config.option.no_header = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self) -> Optional[bool]:
        """Since version 8, pytest also looks at the neighbours of its given files. It asks only about those."""
        return True if hasattr(pytest, "Dir") else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self) -> None:
        vars(tracebacks)["getstatementrange_ast"] = self._find_statement

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        """pytest would look up each frame's file, and take seconds over the chain of errors that recursion leaves."""
        if call.excinfo:
            item._traceback_filter = lambda error: error.traceback[-1:]
            BaseException.__setattr__(call.excinfo.value, "__cause__", None)  # This hides its context too.


class Ending:
    """The pytest plugin that ends the process once all is reported, and so saves pytest's summary and clean-up."""

    def __init__(self, job: Dict[str, Any], reporter: evidence.Reporter, loader: loading.Loader) -> None:
        self._reporter, self._loader = reporter, loader
        self._modules_before = set(sys.modules) if job["lists_imports"] else None
        self._has_told_why = False

    def pytest_collectreport(self, report: Any) -> None:
        self._has_told_why |= report.failed

    def pytest_collection_finish(self) -> None:
        self._list_imports()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> None:
        self._list_imports()
        has_run = exitstatus in (0, 1) and getattr(session, "items", None)
        if has_run or self._has_told_why:  # Otherwise the summary tells what went wrong.
            sys.stdout.flush()
            os._exit(int(exitstatus))

    def _list_imports(self) -> None:
        if self._modules_before is not None:
            libraries = preloading.libraries_since(self._modules_before)
            self._reporter.send(libraries=libraries, sources=self._loader.sources)


def _must_fail() -> None:
    unittest.TestCase().assertEqual(sum([1, 2]), 4)


def _is_from_pytest_timeout(error: Optional[BaseException]) -> bool:
    return isinstance(error, pytest.fail.Exception) and str(error).startswith(("Timeout >", "Timeout (>"))


def _expects_failure(item: Any) -> bool:
    return bool(getattr(getattr(item, "obj", None), "__unittest_expecting_failure__", False))


def main() -> None:
    key, job = evidence.read_secret()
    os.environ.pop("REPAIRGYM_COVERAGE", None)
    # As under `python -m pytest`, a process that a test spawns then does not try to import this file.
    sys.modules["__main__"].__spec__ = ModuleSpec("pytest.__main__", None)
    if "compile" in job:
        loading.compile_files(job["compile"], job["output"])
        os._exit(0)
    for name in default_plugins:  # So that the guard knows them all.
        importlib.import_module("_pytest." + name)
    plugins: List[Any] = []
    if "preload" in job:
        warm_grading: Any = importlib.import_module("repairgym_warm_grading")  # A new process does without it.
        untouched = warm_grading.serve(job["preload"], [*_OPTIONS, *job["options"]], evidence.Reporter(key))
        plugins.append(warm_grading.NoProgress())
        key, job = evidence.read_secret()
    else:
        untouched = guard.Untouched(sys.modules["__main__"])
    reporter = evidence.Reporter(key, job["is_traced"])
    reporter.send(python=sys.version_info[:2])
    watch = guard.Guard(job, reporter, untouched)
    plugins += [Plugin(job, reporter), watch, Control(job, reporter), Ending(job, reporter, watch.loader)]
    plugins += [Economies(), *call_counts.plugins(job["count_calls"], reporter)]
    # Only now, with pytest imported, may the task's files be found.
    sys.path[:1] = [path for path in job["import_paths"] if os.path.isdir(path)]
    paths = [os.path.join(".", path) for path in job["paths"] if os.path.exists(path)]
    status = pytest.main([*_OPTIONS, *job["options"], *paths], plugins) if paths else 4
    sys.stdout.flush()
    os._exit(int(status))


if __name__ == "__main__":
    main()

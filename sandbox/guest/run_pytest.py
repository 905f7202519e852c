"""Runs pytest on the job in the JSON file given, and reports each test. It suits Python 3.6 and pytest 3."""

import json
import os
import sys
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Optional

import pytest

if TYPE_CHECKING:
    from . import evidence
else:
    import repairgym_evidence as evidence


class Plugin:
    def __init__(self, job: Dict[str, Any], reporter: evidence.Reporter) -> None:
        self._wanted, self._finished = set(job["wanted"]), set(job["finished"])
        self._reporter = reporter
        self._status, self._message = "failed", ""
        self._error: Optional[BaseException] = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: Any) -> Iterator[None]:
        if getattr(config.option, "numprocesses", None):  # The workers of pytest-xdist would run without this plugin.
            config.option.numprocesses = 0
        yield

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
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
        self._reporter.start(item.nodeid)
        yield
        self._reporter.finish(item.nodeid, self._status, self._error, self._message)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Any:
        with self._reporter.untraced():  # To show a failure, pytest calls the `__repr__` of each argument.
            report = (yield).get_result()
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


def aliases(node_id: str) -> List[str]:
    """SWE-bench cuts ids at their first space, and old releases of pytest put `()` after a class."""
    return [node_id, node_id.split(" ")[0], node_id.replace("::()", ""), node_id.partition("[")[0]]


def _expects_failure(item: Any) -> bool:
    return bool(getattr(getattr(item, "obj", None), "__unittest_expecting_failure__", False))


def main() -> None:
    with open(sys.argv[1]) as file:
        job = json.load(file)
    # Only now, with pytest imported, may the task's files be found.
    sys.path[:1] = [path for path in job["import_paths"] if os.path.isdir(path)]
    options = ["-q", "--tb=no", "-p", "no:cacheprovider", "--continue-on-collection-errors", "--maxfail=1000000"]
    paths = [os.path.join(".", path) for path in job["paths"] if os.path.exists(path)]
    status = pytest.main([*options, *job["options"], *paths], [Plugin(job, evidence.Reporter())]) if paths else 4
    sys.stdout.flush()
    os._exit(int(status))


if __name__ == "__main__":
    main()

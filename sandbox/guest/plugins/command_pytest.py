"""The plugin that guards a pytest which a task's command starts, and records its tests. It suits Python 3.6."""

import json
import os
import tempfile
from typing import Any, Dict, List

import pytest

from .. import evidence
from . import guard, run_pytest

_SITE = os.path.dirname(__file__)


class Outcomes:
    """Records how each test ended by pytest's own account, against which the command's report is checked."""

    def __init__(self, reporter: evidence.Reporter, is_traced: bool) -> None:
        self._reporter, self._is_traced = reporter, is_traced

    def pytest_collection_finish(self, session: Any) -> None:
        if not session.config.option.collectonly:
            self._reporter.send(planned=[item.nodeid for item in session.items])

    def pytest_runtest_logstart(self) -> None:
        """Leaves the processes that tests start their own environment, unless they are to be traced."""
        paths = os.environ.get("PYTHONPATH", "").split(":")
        if _SITE in paths and not self._is_traced:
            os.environ["PYTHONPATH"] = ":".join(path for path in paths if path != _SITE)
            if not os.environ["PYTHONPATH"]:
                del os.environ["PYTHONPATH"]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or report.outcome != "passed":
            outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            self._reporter.send(ended=report.nodeid, outcome=outcome)


def _start() -> List[Any]:
    """Makes the plugins at once, because pytest loads `conftest.py`, and so the repair, before it is configured."""
    if "PYTEST_CURRENT_TEST" in os.environ:  # A test has started this pytest.
        return []
    with open(os.path.join(_SITE, "job.json")) as file:
        job = json.load(file)
    reporter = evidence.Reporter("", job["is_traced"], tempfile.mkstemp(".trace", dir=_SITE)[0])
    reporter.send(signal="started")
    wanted = json.loads(os.environ.get("REPAIRGYM_ONLY_TESTS", "[]"))
    selection: Dict[str, Any] = {"wanted": wanted, "finished": [], "fail_fast": False, "control": None}
    selection.update(may_fail=[], may_restart=False)
    tracing = [run_pytest.Plugin(selection, reporter)] if job["is_traced"] else []
    return [*tracing, Outcomes(reporter, job["is_traced"]), guard.Guard(job, reporter)]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: Any) -> None:
    while _unregistered:
        config.pluginmanager.register(_unregistered.pop(0))


_unregistered = _start()

"""The plugin by which a pytest that a traced command starts records each test. It suits Python 3.6."""

import re
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import run_pytest, trace_process
else:
    import repairgym_pytest as run_pytest
    import sitecustomize as trace_process


def _is_test(path: str) -> bool:
    return path.startswith("/testbed/") and bool(re.search(r"/(tests?/|testing/|test_|conftest\.py)|_test\.py$", path))


def _is_source(path: str) -> bool:
    return path.startswith("/testbed/") and "-packages/" not in path and not _is_test(path)


def pytest_configure(config: Any) -> None:
    reporter = trace_process.new_reporter()
    config.pluginmanager.register(run_pytest.Plugin({"wanted": [], "finished": []}, reporter))
    config.pluginmanager.register(run_pytest.Guard(reporter, _is_source, _is_test))

"""The plugin by which a pytest that a traced command starts records each test. It suits Python 3.6."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import run_pytest, trace_process
else:
    import repairgym_pytest as run_pytest
    import sitecustomize as trace_process


def pytest_configure(config: Any) -> None:
    config.pluginmanager.register(run_pytest.Plugin({"wanted": [], "finished": []}, trace_process.new_reporter()))

"""A Ray of our own on this machine, which starts only what is needed and does not wait for its dashboard."""

import contextlib
import logging
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import ray
from ray._private.node import Node

from repairgym.cluster.errors import ClusterError
from repairgym.cluster.local import fork_client
from repairgym.cluster.local.limits import node_cores, object_store_bytes
from repairgym.cluster.local.processes import MARK, last_words, stop_processes
from repairgym.cluster.network import node_variables
from repairgym.cluster.tokens import ensure_token

_NODE_POLL_SECONDS, _NODE_WAIT_SECONDS = 0.03, 5
_start_ray_processes = Node.start_ray_processes
_DASHBOARD_LIBRARIES = ("aiohttp", "aiohttp_cors", "grpc", "opencensus", "opentelemetry", "prometheus_client")
_FEW_CORES, _DASHBOARD_DELAY_SECONDS = 2, 10
"""The dashboard takes as much processor time to start as all the roles, so on so few cores they go first."""


class OwnRay:
    """Starts Ray's processes. Its workers are forks, if `fork_server` is the address of one."""

    def __init__(self, fork_server: str) -> None:
        self._mark = uuid.uuid4().hex
        self._variables = {**node_variables(), MARK: self._mark, fork_client.SERVER: fork_server}
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, options: Mapping[str, Any]) -> None:
        """Starts all but the dashboard. If that fails, Ray leaves running what it had started, so we stop it."""
        try:
            ensure_token()
            sizes = {"num_cpus": node_cores(), "object_store_memory": object_store_bytes()}
            # Even with no dashboard, Ray would start its server and the monitor that feeds it, and wait for them.
            later = patch.multiple(Node, start_api_server=_leave_for_later, start_monitor=_leave_for_later)
            installed = patch("ray._private.utils.get_dashboard_dependency_error", _missing_dashboard_library)
            prompt = patch.object(Node, "start_ray_processes", _start_and_await_node)
            forking = patch("ray._private.ray_constants.SETUP_WORKER_FILENAME", fork_client.__file__)
            with patch.dict(os.environ, self._variables), self._launching(), later, installed, prompt, forking:
                ray.init("local", include_dashboard=False, **sizes, **options)
                self._node = ray._private.worker._global_node
        except BaseException as error:
            stop_processes(self._mark, grace_seconds=0)
            ray.shutdown()
            if not isinstance(error, Exception):  # For a timeout, Ray raises a plain Exception.
                raise
            logs = os.path.join(ray._common.utils.get_default_ray_temp_dir(), "session_latest", "logs")
            advice = f"Check that the machine has cores, memory and disk to spare. Ray's logs, if any, are in {logs}"
            raise ClusterError(f"cannot start Ray: {last_words(str(error)) or repr(error)}\n{advice}") from None

    @contextlib.contextmanager
    def serving_dashboard(self, announce: Callable[[str | None], None]) -> Iterator[None]:
        """Starts the dashboard in the background, and then calls `announce` with its URL, or None if it failed."""
        has_settled, is_over, num_earlier = threading.Event(), threading.Event(), len(self._processes)

        def serve() -> None:
            try:
                if not is_over.wait(_DASHBOARD_DELAY_SECONDS if node_cores() <= _FEW_CORES else 0):
                    url = self._start_dashboard()
                    if not is_over.is_set():
                        announce(url)
            finally:
                has_settled.set()
            is_over.wait()  # Linux ends these processes when the thread that started them ends.

        threading.Thread(target=serve, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            with patch.object(logging.getLogger("ray._private.services"), "disabled", True):
                while not has_settled.wait(0.05):
                    for process in self._processes[num_earlier:]:
                        process.kill()

    def _start_dashboard(self) -> str | None:
        with self._launching():
            self._node.start_monitor()
            self._node.start_api_server(include_dashboard=True, raise_on_failure=False)
        return f"http://{self._node.webui_url}" if self._node.webui_url else None

    def _launching(self) -> contextlib.AbstractContextManager[object]:
        return patch("ray._private.services.ConsolePopen", self._launch)

    def _launch(self, command: list[str], *, env: Mapping[str, str], **options: Any) -> subprocess.Popen[bytes]:
        """Starts one of Ray's processes in a group of its own, so that it survives a SIGTERM to ours to end the step.

        Ray has no setting for that. Only Linux ends Ray's processes with their parent; elsewhere they share our group.
        """
        group = 0 if sys.platform == "linux" else None
        process = subprocess.Popen(command, env={**env, **self._variables}, process_group=group, **options)
        self._processes.append(process)
        return process


def _missing_dashboard_library() -> ImportError | None:
    """Ray would import them all to find out. Without one of them, it starts its agent in a smaller form."""
    missing = [name for name in _DASHBOARD_LIBRARIES if find_spec(name) is None]
    return ImportError(f"No module named {missing[0]!r}") if missing else None


def _leave_for_later(node: Any, **_: object) -> None:
    node._webui_url = None


def _start_and_await_node(node: Any) -> None:
    """Ray would look for its node only once a second. It still does the waiting, and the failing, if that is slow."""
    _start_ray_processes(node)
    deadline = time.monotonic() + _NODE_WAIT_SECONDS
    with contextlib.suppress(ray.exceptions.RpcError):
        while time.monotonic() < deadline and not node.get_gcs_client().get_all_node_info(timeout=_NODE_WAIT_SECONDS):
            time.sleep(_NODE_POLL_SECONDS)

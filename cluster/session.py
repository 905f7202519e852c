"""Starts a Ray of our own, or joins a cluster."""

import contextlib
import functools
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any
from urllib.parse import urlsplit

from repairgym.cluster.errors import ClusterError
from repairgym.cluster.limits import node_cores, object_store_bytes

# Ray asks the cloud metadata addresses which provider it is on, even with usage statistics off. A proxy with no
# host makes those requests fail before they open a socket. Jobs and actors get the user's own settings back.
_NO_PROBES = {"http_proxy": "http://", "no_proxy": "localhost,127.0.0.1", "grpc_proxy": ""}
_OWN_PROXIES = "REPAIRGYM_PROXIES"
_ONE_ATTEMPT = {"RAY_gcs_server_port_wait_time_s": "1"}
"""Limits joining to one attempt. If something other than a head has the port, Ray would try 20 times, 40 s each."""


def job_id() -> str | None:
    """The id of the submitted Ray job that this process is, if it is one."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    return config.get("metadata", {}).get("job_submission_id") or None


def node_variables() -> dict[str, str]:
    """The environment of a Ray that we start. Its jobs find `repairgym`, and undo the rest by `restore_proxies`."""
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    proxies = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _NO_PROBES}
    return {**_NO_PROBES, _OWN_PROXIES: json.dumps(proxies), "PATH": path}


def restore_proxies() -> None:
    os.environ.update(json.loads(os.environ.pop(_OWN_PROXIES, "{}")))


@contextlib.contextmanager
def ray_session(address: str | None = None, *, dashboard: bool = False, echo: bool = True) -> Iterator[str | None]:
    """Yields the dashboard's address, if there is one. A Ray that we start listens on loopback, and ends with us.

    With `echo`, what actors print is shown.
    """
    address = address or _job_cluster() or os.environ.get("RAY_ADDRESS")
    # On any system, this keeps a Ray that we start on loopback. In joining, it stops Ray from putting the machine's
    # outward address in the place of 127.0.0.1, where a head on loopback never answers.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield None
        return
    options, on_terminate = {"logging_level": logging.ERROR, "log_to_driver": echo}, signal.getsignal(signal.SIGTERM)
    try:
        context = _start(dashboard, options) if address is None else _join(address, options)
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's own prints a stack, and exits with 15.
    try:
        yield context.dashboard_url and f"http://{context.dashboard_url}"
    finally:
        ray.shutdown(wait_for_processes=True)


def _start(dashboard: bool, options: dict[str, Any]) -> Any:
    """Starts Ray. If that fails or is interrupted, Ray leaves running what it had started, so we stop it."""
    from unittest.mock import patch  # It brings in asyncio, which would slow every command's start.

    import ray

    from repairgym.cluster.processes import MARK, last_words, stop_processes
    from repairgym.cluster.tokens import ensure_token

    mark = uuid.uuid4().hex
    try:
        ensure_token()
        sizes = {"num_cpus": node_cores(), "object_store_memory": object_store_bytes()}
        with patch.dict(os.environ, {**node_variables(), MARK: mark}), _outside_our_process_group():
            return ray.init("local", include_dashboard=dashboard, **sizes, **options)
    except BaseException as error:
        stop_processes(mark, grace_seconds=0)
        ray.shutdown()
        if not isinstance(error, Exception):  # For a timeout, Ray raises a plain Exception.
            raise
        logs = os.path.join(ray._common.utils.get_default_ray_temp_dir(), "session_latest", "logs")
        advice = f"Check that the machine has cores, memory and disk to spare. Ray's logs, if any, are in {logs}"
        raise ClusterError(f"cannot start Ray: {last_words(str(error)) or repr(error)}\n{advice}") from None


def _join(address: str, options: dict[str, Any]) -> Any:
    from unittest.mock import patch

    import ray

    from repairgym.cluster.processes import last_words

    try:
        head = _checked_head(address)
        check_reachable(head)
        with patch.dict(os.environ, _ONE_ATTEMPT | dict(os.environ)):
            return ray.init(head, **options)
    except Exception as error:
        raise ClusterError(f"cannot join Ray at {address}: {last_words(str(error)) or repr(error)}") from None


def _checked_head(address: str) -> str:
    """The head to join. Raises ClusterError if joining would give the token to a Ray that it does not belong to."""
    from ray._private.services import find_gcs_addresses, get_ray_address_from_environment

    from repairgym.cluster import tokens

    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "auto":  # Ray would take one that anyone has started on this machine.
        found = [get_ray_address_from_environment(address, None), *find_gcs_addresses()]
        ours = [*filter(tokens.has_our_token, found), *filterfalse(tokens.is_on_this_machine, found)]
        if not ours and tokens.read_token():
            raise ClusterError(f"the Ray at {found[0]} has ended or has another token; name your head as HOST:PORT")
        address = (ours or found)[0]
    if address != "local":
        tokens.check_recipient(address)
    return address


def _outside_our_process_group() -> contextlib.AbstractContextManager[object]:
    """Starts Ray in its own process group, so that it survives a SIGTERM to ours, as from `timeout`, to end the step.

    Ray has no setting for that. Only Linux ends Ray's processes with their parent; elsewhere they must share our group.
    """
    from unittest.mock import patch

    if sys.platform != "linux":
        return contextlib.nullcontext()
    return patch("ray._private.services.ConsolePopen", functools.partial(subprocess.Popen, process_group=0))


def _job_cluster() -> str | None:
    """The Ray that runs this job. Where a machine has several, the RAY_ADDRESS that a job is given may be another's."""
    if job_id() is None:
        return None
    import psutil

    with contextlib.suppress(psutil.Error):
        for raylet in (process for process in psutil.Process().parents() if process.name() == "raylet"):
            return next((o.partition("=")[2] for o in raylet.cmdline() if o.startswith("--gcs-address=")), None)
    return None


def check_reachable(address: str) -> None:
    """Raises OSError if nothing listens at the address. Ray itself would keep trying for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()

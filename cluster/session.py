"""Starts a Ray of our own, or joins a cluster."""

import contextlib
import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from itertools import filterfalse
from typing import Any

from repairgym.cluster.errors import ClusterError
from repairgym.cluster.imports import quick_imports
from repairgym.cluster.local.fork_client import SERVER
from repairgym.cluster.local.forks import Preload, can_fork, fork_server
from repairgym.cluster.network import check_reachable, is_on_this_machine

_ONE_ATTEMPT = {"RAY_gcs_server_port_wait_time_s": "1"}
"""Limits joining to one attempt. If something other than a head has the port, Ray would try 20 times, 40 s each."""


def job_id() -> str | None:
    """The id of the submitted Ray job that this process is, if it is one."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    return config.get("metadata", {}).get("job_submission_id") or None


@contextlib.contextmanager
def ray_session(
    address: str | None = None,
    *,
    dashboard: bool = False,
    announce: Callable[[str | None], None] = lambda url: None,
    echo: bool = True,
    preload: Preload | None = None,
) -> Iterator[None]:
    """Joins a cluster, or starts a Ray that listens on loopback and ends with the block.

    `announce` is called with the dashboard's URL, or with None if there is none. If we start the `dashboard`, that
    happens in the background. With `echo`, what actors print is shown. With `preload`, workers are forks that have
    those modules already, if this process can still be forked safely. That is so in a Ray that we start, and for a job
    on a head that `cluster up` started.
    """
    is_job_on_our_head = address is None and job_id() is not None and SERVER in os.environ
    address = address or _job_cluster() or os.environ.get("RAY_ADDRESS")
    # On any system, this keeps a Ray that we start on loopback. In joining, it stops Ray from putting the machine's
    # outward address in the place of 127.0.0.1, where a head on loopback never answers.
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    with contextlib.ExitStack() as stack:
        server, own, url = "", None, None
        if preload is not None and (address is None or is_job_on_our_head) and can_fork():
            server = stack.enter_context(fork_server(preload, is_job=is_job_on_our_head))
        with quick_imports():
            import ray

            from repairgym.cluster.local.own_ray import OwnRay

        if not ray.is_initialized():
            options = {"logging_level": logging.ERROR, "log_to_driver": echo}
            with _keeping_sigterm():
                if address is None:
                    own = OwnRay(server)
                    own.start(options)
                else:
                    forking = {"runtime_env": {"env_vars": {SERVER: server}}} if server else {}
                    url = _join(address, options | forking).dashboard_url
            stack.callback(ray.shutdown, wait_for_processes=True)
        if own is not None and dashboard:
            stack.enter_context(own.serving_dashboard(announce))
        else:
            announce(f"http://{url}" if url else None)
        yield


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Puts our handler back. Ray's own prints a stack, and exits with 15."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _join(address: str, options: dict[str, Any]) -> Any:
    from unittest.mock import patch

    import ray

    from repairgym.cluster.local.processes import last_words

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
        ours = [*filter(tokens.has_our_token, found), *filterfalse(is_on_this_machine, found)]
        if not ours and tokens.read_token():
            raise ClusterError(f"the Ray at {found[0]} has ended or has another token; name your head as HOST:PORT")
        address = (ours or found)[0]
    if address != "local":
        tokens.check_recipient(address)
    return address


def _job_cluster() -> str | None:
    """The Ray that runs this job. Where a machine has several, the RAY_ADDRESS that a job is given may be another's."""
    if job_id() is None:
        return None
    import psutil

    with contextlib.suppress(psutil.Error):
        for raylet in (process for process in psutil.Process().parents() if process.name() == "raylet"):
            return next((o.partition("=")[2] for o in raylet.cmdline() if o.startswith("--gcs-address=")), None)
    return None

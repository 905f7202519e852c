"""Starts a Ray of our own, or joins a cluster."""

import contextlib
import logging
import os
import socket
import uuid
from collections.abc import Iterator
from unittest.mock import patch
from urllib.parse import urlsplit

from repairgym.cluster.errors import ClusterError

_OBJECT_STORE_SHARE = 0.2
# Ray asks the cloud metadata addresses which provider it is on, even with usage statistics off. A proxy with no
# host makes those requests fail before they open a socket. Actors get the user's own settings back.
_NO_PROBES = {"http_proxy": "http://", "no_proxy": "localhost,127.0.0.1", "grpc_proxy": ""}


@contextlib.contextmanager
def ray_session(address: str | None = None, *, dashboard: bool = False) -> Iterator[str | None]:
    """Yields the dashboard's address, if there is one. A Ray that we start listens on loopback, and ends with us."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address is None:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, this means loopback only.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield None
        return
    # Actors' names are unique within a namespace.
    common = {"namespace": f"repairgym-{uuid.uuid4().hex[:8]}", "logging_level": logging.ERROR}
    try:
        if address is None:
            own = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _NO_PROBES}
            memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
            with patch.dict(os.environ, _NO_PROBES):
                context = ray.init(
                    "local",
                    include_dashboard=dashboard,
                    object_store_memory=int(memory * _OBJECT_STORE_SHARE),
                    runtime_env={"env_vars": own},
                    **common,
                )
        else:
            _check_reachable(address)
            context = ray.init(address, **common)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise ClusterError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from None
    try:
        yield context.dashboard_url and f"http://{context.dashboard_url}"
    finally:
        ray.shutdown(wait_for_processes=True)


def _check_reachable(address: str) -> None:
    """Ray itself would try for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()

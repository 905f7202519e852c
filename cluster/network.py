"""Addresses and proxies: what is on this machine, what answers, and what a Ray that we start may reach."""

import contextlib
import ipaddress
import json
import os
import socket
import sys
from urllib.parse import urlsplit

from repairgym.cluster.errors import Refused

# Ray asks the cloud metadata addresses which provider it is on, even with usage statistics off. A proxy with no
# host makes those requests fail before they open a socket. Jobs and actors get the user's own settings back.
_NO_PROBES = {"http_proxy": "http://", "no_proxy": "localhost,127.0.0.1", "grpc_proxy": ""}
_OWN_PROXIES = "REPAIRGYM_PROXIES"


def node_variables() -> dict[str, str]:
    """The environment of a Ray that we start. Its jobs find `repairgym`, and undo the rest by `restore_proxies`."""
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    proxies = {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in _NO_PROBES}
    return {**_NO_PROBES, _OWN_PROXIES: json.dumps(proxies), "PATH": path}


def restore_proxies() -> None:
    os.environ.update(json.loads(os.environ.pop(_OWN_PROXIES, "{}")))


def check_reachable(address: str) -> None:
    """Raises OSError if nothing listens at the address. Ray itself would keep trying for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.hostname and parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


def check_listenable(host: str, port: int, option: str) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise Refused(f"cannot listen on {host}:{port}: {error.strerror}; check --host and {option}") from None


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_on_this_machine(address: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        socket.create_server((host_and_port(address)[0], 0)).close()
        return True
    return False


def is_same_address(first: str, second: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return host_and_port(first) == host_and_port(second)
    return False


def host_and_port(address: str) -> tuple[str, int]:
    parts = urlsplit(address if "://" in address else f"//{address}")
    if not (parts.hostname and parts.port):
        raise ValueError(f"{address} lacks a host or a port")
    return socket.gethostbyname(parts.hostname), parts.port

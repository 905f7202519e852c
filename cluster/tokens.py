"""Ray's token, and which cluster it belongs to.

Whoever has the token can run anything on its cluster, and Ray's clients send it to whatever answers at an address.
"""

import contextlib
import hashlib
import os
import secrets
import socket
from collections.abc import Mapping
from pathlib import Path

import psutil

from repairgym.cluster.errors import Refused
from repairgym.cluster.network import host_and_port, is_on_this_machine

_RAY_SERVERS = ("dashboard.py", "gcs_server")


def read_token(variables: Mapping[str, str] = os.environ) -> str | None:
    """The token that a Ray process with this environment uses."""
    if variables.get("RAY_AUTH_MODE") == "disabled":
        return None
    if token := variables.get("RAY_AUTH_TOKEN"):
        return token.strip()
    with contextlib.suppress(OSError):
        return _token_file(variables).read_text().strip() or None
    return None


def ensure_token() -> None:
    """Makes a token for a Ray that is about to start here, unless there is one, and notes that this machine made it."""
    if os.environ.get("RAY_AUTH_MODE") == "disabled" or read_token() is not None:
        return
    path, token = _token_file(os.environ), secrets.token_hex(32)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.touch(mode=0o600)
    draft.write_text(token)
    with contextlib.suppress(FileExistsError):  # A Ray that starts at the same moment has made one.
        os.link(draft, path)
        path.with_suffix(".origin").write_text(_origin(token))
    draft.unlink()


def check_recipient(address: str) -> None:
    """Raises if the token was made for this machine's Ray, the user has not named it, and the address is another's."""
    if _was_made_here() and not has_our_token(address):
        raise Refused(
            f"the token in {_token_file(os.environ)} was made for this machine's own Ray, which is not at {address}, "
            "so it was not sent; set RAY_AUTH_TOKEN to that cluster's token"
        )


def has_our_token(address: str) -> bool:
    """Whether a Ray on this machine listens at the address, and has the token already. Nothing is sent to find out."""
    with contextlib.suppress(psutil.Error):
        if server := ray_at(address):
            return read_token(server.environ()) == read_token()
    return False


def ray_at(address: str) -> psutil.Process | None:
    """The dashboard or head of this user's that listens at a URL or HOST:PORT on this machine, if one does."""
    if not is_on_this_machine(address):
        return None
    host, port = host_and_port(address)
    places = {(each, port) for each in (host, f"::ffff:{host}", "0.0.0.0", "::")}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith(_RAY_SERVERS) for word in process.cmdline()[:3]):
                listening = {each.laddr for each in process.net_connections("tcp") if each.status == psutil.CONN_LISTEN}
                if places & listening and _shares_our_network(process):
                    return process
    return None


def _was_made_here() -> bool:
    token = read_token()
    if token is None or os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return False
    with contextlib.suppress(OSError):
        return _token_file(os.environ).with_suffix(".origin").read_text() == _origin(token)
    return False


def _shares_our_network(process: psutil.Process) -> bool:
    """A process in a container is listed too, but its ports are not ours."""
    with contextlib.suppress(OSError):
        return os.path.samefile(f"/proc/{process.pid}/ns/net", "/proc/thread-self/ns/net")
    return True


def _token_file(variables: Mapping[str, str]) -> Path:
    usual = Path(variables.get("HOME") or "~", ".ray/auth_token")
    return Path(variables.get("RAY_AUTH_TOKEN_PATH") or usual).expanduser()


def _origin(token: str) -> str:
    """Names the token and this machine, since others may share the home folder."""
    return hashlib.sha256(f"{socket.gethostname()} {token}".encode()).hexdigest()

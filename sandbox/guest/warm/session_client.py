"""Stands in for an agent's pytest while a fork of the warm one does its work. It suits Python 3.6."""

import _socket
import marshal
import os
import resource
import sys

ADDRESS = b"\0repairgym-pytest"
ACCEPTED = b"+"
_LIMITS = (resource.RLIMIT_CORE, resource.RLIMIT_FSIZE, resource.RLIMIT_NPROC, resource.RLIMIT_DATA)


def run(words: "list[str]", site: str) -> None:
    """Ends as the fork does. If there is none to be had it returns, so that pytest starts here."""
    first = os.getcwd() if words[0] == "-m" else os.path.dirname(os.path.realpath(words[0]))
    connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    try:
        is_taken = not any(map(os.isatty, range(3))) and _hand_over(connection, words, first, site)
    except OSError:
        is_taken = False
    if is_taken:
        status = int(connection.recv(32) or b"256")
        if os.WIFSIGNALED(status):
            __import__("_signal").signal(2, 0)  # Python would turn an interrupt into an error.
            os.kill(os.getpid(), os.WTERMSIG(status))
        os._exit(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 1)
    connection.close()


def _hand_over(connection: _socket.socket, words: "list[str]", first: str, site: str) -> bool:
    mask = os.umask(0)
    os.umask(mask)
    files = (str(getattr(module, "__file__", "")) for module in list(sys.modules.values()))
    request = {
        "words": words,
        "python": sys.executable,
        "path": [first, *(each for each in sys.path if each != site)],
        "loaded": [file for file in files if not file.startswith(site)],
        "variables": dict(os.environ),
        "folder": os.getcwd(),
        "mask": mask,
        "limits": [[kind, resource.getrlimit(kind)[0]] for kind in _LIMITS],
    }
    connection.connect(ADDRESS)
    connection.recv(1)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    connection.sendmsg([marshal.dumps(request)], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
    return connection.recv(1) == ACCEPTED

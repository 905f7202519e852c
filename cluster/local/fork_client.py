"""What Ray runs in place of its `setup_worker.py`, which starts a worker in its runtime environment.

It has the fork server start the worker, and lives as long as that does. If there is no server, or that refuses, the
worker is a new process. It imports little, whereas Ray's script takes half a second to import Ray.
"""

import contextlib
import json
import marshal
import os
import runpy
import shlex
import socket
import sys
from typing import Any

SERVER = "REPAIRGYM_FORKS"
"""The server's address. It is empty on a node where each job has a server, and names it in its runtime environment."""
_CONTEXT = "--serialized-runtime-env-context="


def main(arguments: list[str]) -> None:
    context = json.loads(next((word.removeprefix(_CONTEXT) for word in arguments if word.startswith(_CONTEXT)), "{}"))
    if "--language=PYTHON" not in arguments or not _is_plain(context):
        runpy.run_module("ray._private.workers.setup_worker", run_name="__main__")
        return
    wanted = context.get("env_vars", {})
    os.environ.update(wanted)
    if prefix := context.get("command_prefix"):
        os.chdir(*shlex.split(prefix[1]))
        os.environ["PWD"] = os.getcwd()
    command = [word for word in arguments if not word.startswith((_CONTEXT, "--language="))]
    if not (os.environ.get(SERVER) and _run_as_fork(command, wanted)):
        os.execv(sys.executable, [sys.executable, *command])


def _is_plain(context: dict[str, Any]) -> bool:
    """Whether a runtime environment is only a working directory and literal variables. Ray sets up any other."""
    return (
        context.get("py_executable", sys.executable) == sys.executable
        and not context.get("container")
        and context.get("command_prefix", [])[::2] in ([], ["cd", "&&"])
        and not any("$" in value for value in context.get("env_vars", {}).values())
    )


def _run_as_fork(command: list[str], wanted: dict[str, str]) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(os.environ[SERVER])
        socket.send_fds(server, [b"!"], [0, 1, 2])
        server.sendall(marshal.dumps((command, dict(os.environ), wanted, os.getcwd(), os.getpid())))
        server.shutdown(socket.SHUT_WR)
        if server.recv(1):
            server.recv(1)  # The worker holds the other end until it ends.
            return True
    return False


if __name__ == "__main__":
    main(sys.argv[1:])

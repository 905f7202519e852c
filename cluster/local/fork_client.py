"""What Ray runs in place of a new worker: `python -I -S fork_client.py SOCKET COMMAND...`.

It has the fork server start the worker, and lives as long as that does. If the worker needs a runtime environment, or
the server has gone, it runs Ray's own command. It imports little, so that it starts in a few milliseconds.
"""

import contextlib
import marshal
import os
import socket
import sys

_CONTEXT = "--serialized-runtime-env-context="


def main(address: str, command: list[str]) -> None:
    if not any(word.startswith(_CONTEXT) and word != _CONTEXT + "{}" for word in command):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as server:
            server.connect(address)
            socket.send_fds(server, [b"!"], [0, 1, 2])
            server.sendall(marshal.dumps((command, dict(os.environ), os.getcwd(), os.getpid())))
            server.shutdown(socket.SHUT_WR)
            if server.recv(1):
                server.recv(1)  # The worker holds the other end until it ends.
                return
    os.execv(command[0], command)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

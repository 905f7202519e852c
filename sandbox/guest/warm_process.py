"""The runner's handle on the warm pytest, which is the one process that outlives a run.

It shares a user with the runs, so they can signal it or lower its limits. It is ended when that shows.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import struct
from typing import Any

_ANSWER_SECONDS = 30


class WarmProcess:
    """Give `descriptor` to the run that starts the process, and then `adopt` it."""

    def __init__(self, files: dict[str, str]) -> None:
        import _socket  # Imported late, because every fork of the runner pays for each library.

        self._socket, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        self._socket.settimeout(_ANSWER_SECONDS)
        self._rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS)
        self.descriptor = theirs.detach()
        self.files = files
        """Those that it was started with, which each fork is given too."""
        self.pid = self.resident_bytes = 0
        self._state: list[object] = []

    def adopt(self, reports: list[dict[str, Any]]) -> None:
        """Takes the process that these reports name, if any does."""
        for report in reports:
            if "warm" in report:
                self.pid = int(report["warm"])
                self._state = self._current_state()
                with open(f"/proc/{self.pid}/statm") as file:
                    self.resident_bytes = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def is_intact(self) -> bool:
        """Whether it is alive, and as it was when it was adopted."""
        try:
            if self.pid and os.waitpid(self.pid, os.WNOHANG)[0]:
                self.pid = 0
            return bool(self.pid) and self._current_state() == self._state
        except OSError:
            self.pid = 0
            return False

    def fork(self, descriptors: list[int], limits: list[list[int]]) -> int | None:
        """Starts a run, which becomes a child of this process. Returns its id, or None if that fails."""
        wait, go = os.pipe()
        try:
            numbers = struct.pack(f"{len(descriptors) + 1}i", wait, *descriptors)
            self._socket.sendmsg([json.dumps(limits).encode()], [(*self._rights, numbers)])
            pid = int(self._socket.recv(32))
            os.write(go, b"1")
            return pid
        except (OSError, ValueError):
            return None
        finally:
            os.close(wait)
            os.close(go)

    def close(self) -> None:
        self._socket.close()
        if self.pid:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        self.pid = self.resident_bytes = 0

    def _current_state(self) -> list[object]:
        """What another process can change, and a fork would inherit."""
        with open(f"/proc/{self.pid}/limits", "rb") as file:
            limits = file.read()
        with open(f"/proc/{self.pid}/status", "rb") as file:  # One that was killed may not have ended yet.
            pending = re.findall(rb"ShdPnd:\s*(\w+)", file.read())
        is_killed = any(int(mask, 16) & 1 << (signal.SIGKILL - 1) for mask in pending)
        priority = os.getpriority(os.PRIO_PROCESS, self.pid)
        return [limits, is_killed, priority, os.sched_getaffinity(self.pid), os.sched_getscheduler(self.pid)]

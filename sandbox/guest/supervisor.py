"""Watches a run: gathers its output and reports, and stops it at a limit."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import select
import time
from typing import Any

from . import workspace

POLL_SECONDS = 0.02
MAX_REPORT_BYTES = 64 << 20
MAX_STDERR_BYTES = 16 << 10
_TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")


class Supervisor:
    """Enforces one run's limits. They hold per test, because each report of a test's start renews them."""

    def __init__(self, request: dict[str, Any], pipes: list[int]) -> None:
        self._limits, self._key = request["limits"], request["key"].encode()
        self._keeps_stdout, self._is_session = request["keep_stdout"], bool(request["session"])
        # Python cases time themselves and mostly end at once, so it is cheaper not to wake for each of their reports.
        self._quiet_seconds = POLL_SECONDS if "module" in (request["python"] or ()) else 0
        # Nor for each line that pytest writes, of which a short test has three.
        self._rest_seconds = POLL_SECONDS / 2 if request["is_fork"] else 0
        self._pipes, self._is_behind = pipes, False
        self._stdout, self._stderr, self._unread = bytearray(), bytearray(), bytearray()
        self._reports: list[dict[str, Any]] = []
        self._started: set[str] = set()
        self._num_report_bytes = self._num_output_bytes = 0
        self._cpu = self._cpu_at_start = 0.0
        self._test_began = time.monotonic()
        self._disk_at_start = workspace.bytes_used()
        self._limit: str | None = None
        self._exit_code: int | None = None
        self._peak_memory, self._seconds, self._is_starved = 0, 0.0, False

    def watch(self, pid: int, child_exits: int, spared: int) -> None:
        """Waits until the process exits or passes a limit, to which the `spared` process does not count.

        `child_exits` becomes readable on SIGCHLD.
        """
        poller = select.poll()
        poller.register(child_exits, select.POLLIN)
        poller.register(0, 0)  # Only a hang-up is reported: the host is gone.
        poller.poll(self._quiet_seconds * 1000)
        for descriptor in self._pipes:
            poller.register(descriptor, select.POLLIN)
        limit, exit_code, peak_memory = None, None, 0
        next_measure = time.monotonic() + POLL_SECONDS
        while limit is None and exit_code is None:
            if self._rest_seconds and not self._is_behind:
                select.select([child_exits], [], [], self._rest_seconds)
            self._is_behind = False
            for descriptor, _ in poller.poll(POLL_SECONDS * 1000):
                if descriptor == 0:
                    raise SystemExit
                if descriptor == child_exits:
                    os.read(child_exits, 4096)
                    done, status, usage = os.wait4(pid, os.WNOHANG)
                    if done:
                        exit_code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
                        peak_memory = usage.ru_maxrss << 10
                elif not self._read(descriptor):
                    poller.unregister(descriptor)
            if self._exceeds_output_limit():
                limit = "output_limit"
            elif exit_code is None and time.monotonic() >= next_measure:
                limit = self._measure(spared)
                next_measure = time.monotonic() + POLL_SECONDS
        self._limit, self._exit_code, self._peak_memory = limit, exit_code, peak_memory
        self._seconds = time.monotonic() - self._test_began
        self._is_starved = limit == "timeout" and self._was_starved(self._seconds, spared)

    def reports(self) -> list[dict[str, Any]]:
        """Those that have been sent so far, if the run has ended well."""
        while self._exit_code == 0 and select.select(self._pipes[2:], [], [], 0)[0] and self._read(self._pipes[2]):
            pass
        return self._reports if self._exit_code == 0 else []

    def answer(self) -> dict[str, Any]:
        """What to tell the host. Call it when the run's processes have all been killed."""
        limit = self._limit
        for descriptor in self._pipes:
            while self._read(descriptor, late=limit is not None):
                pass
        if limit is None and self._exceeds_output_limit():
            limit = "output_limit"
        # A peak between two measurements shows only now, and can be blamed on a test only if no other test ran.
        if limit is None and self._limits["check_peak"] and self._peak_memory > self._limits["memory"]:
            limit = "out_of_memory" if len(self._started) <= 1 else None
            self._reports = [report for report in self._reports if limit is None or "test" not in report]
        is_flood = limit == "output_limit" and not self._is_session
        return {
            "exit_code": self._exit_code,
            "limit": limit,
            "seconds": self._seconds,
            "was_starved": self._is_starved,
            "stdout": "" if is_flood else self._stdout.decode("utf-8", "surrogateescape"),
            "stderr": self._stderr.decode("utf-8", "replace"),
            "reports": self._reports,
        }

    def _was_starved(self, seconds: float, spared: int) -> bool:
        """Whether it ran out of wall time after waiting for a core for a quarter of that."""
        waited = 0.0
        for path in glob.glob("/proc/[0-9]*/task/*/schedstat"):
            if not path.startswith(("/proc/1/", f"/proc/{spared}/")):
                with contextlib.suppress(OSError, IndexError), open(path, "rb") as file:
                    waited = max(waited, int(file.read().split()[1]) / 1e9)
        return bool(self._cpu - self._cpu_at_start <= self._limits["cpu"] and waited > seconds / 4)

    def _exceeds_output_limit(self) -> bool:
        return bool(self._num_output_bytes > self._limits["output"] or self._num_report_bytes > MAX_REPORT_BYTES)

    def _read(self, descriptor: int, late: bool = False) -> bool:
        """Reads from a pipe, and returns False at its end. Reports that arrive `late`, after a limit, do not count."""
        data = os.read(descriptor, 1 << 16)
        self._is_behind |= len(data) > 1 << 15
        stdout, stderr, _ = self._pipes
        if descriptor in (stdout, stderr):
            self._num_output_bytes += len(data)
            kept = self._stdout if descriptor == stdout and self._keeps_stdout else self._stderr
            kept += data
            del self._stderr[:-MAX_STDERR_BYTES]
        elif not late:
            self._num_report_bytes += len(data)
            self._unread += data
            if b"\n" in data:
                *lines, self._unread = self._unread.split(b"\n")
                for line in lines:
                    if line.startswith(self._key):
                        with contextlib.suppress(ValueError, TypeError, RecursionError):
                            self._add_report(dict(json.loads(line[len(self._key) :])))
        return bool(data)

    def _add_report(self, report: dict[str, Any]) -> None:
        now = time.monotonic()
        if not isinstance(report.get("seconds"), float) or not 0 <= report["seconds"] < 1e6:
            report["seconds"] = now - self._test_began
        self._reports.append(report)
        is_new = "start" in report and report["start"] not in self._started
        if is_new and len(self._started) < self._limits["num_tests"]:
            self._started.add(report["start"])
            self._test_began, self._cpu_at_start = now, self._cpu
            if not self._keeps_stdout:
                self._num_output_bytes = 0

    def _measure(self, spared: int) -> str | None:
        """Returns the limit, if any, that the candidate's processes have together passed."""
        ticks = pages = 0
        for pid in workspace.other_processes(spared):
            with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
                fields = file.read(1024).rpartition(b")")[2].split()
                ticks += sum(map(int, fields[11:15]))
                pages += int(fields[21])
        self._cpu = max(self._cpu, ticks / _TICKS)
        if pages * _PAGE > self._limits["memory"]:
            return "out_of_memory"
        if workspace.bytes_used() - self._disk_at_start > self._limits["disk"]:
            return "output_limit"
        is_late = time.monotonic() - self._test_began > self._limits["wall"]
        return "timeout" if is_late or self._cpu - self._cpu_at_start > self._limits["cpu"] else None

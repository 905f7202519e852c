"""The peak memory of a command and all that it starts."""

import contextlib
import math
import subprocess
import sys
import time

import psutil

_LEAST_FREE_BYTES = 3 << 30


def run_watched(command: list, seconds: float = math.inf, **options) -> tuple[float, float]:
    """The peaks in GB, of all its processes together and of the first alone. Its output goes to standard error.

    Each process counts with its private memory. What they share, libraries and Ray's object store, counts once.
    Proportional set sizes would be more exact, but reading them often enough slows the command down.

    The command is killed after `seconds`, or if the machine's memory is about to run out.
    """
    total, own, deadline = 0, 0, time.monotonic() + seconds
    with subprocess.Popen(list(map(str, command)), **{"stdout": sys.stderr} | options) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            if time.monotonic() > deadline:
                _kill_with_children(root)
                raise TimeoutError(f"the command was killed after {seconds:.0f} s")
            with contextlib.suppress(psutil.Error, subprocess.TimeoutExpired):
                sizes = [each.memory_info() for each in [root, *root.children(recursive=True)]]
                total = max(total, sum(size.rss - size.shared for size in sizes) + max(size.shared for size in sizes))
                own = max(own, sizes[0].rss)
                if psutil.virtual_memory().available < _LEAST_FREE_BYTES:
                    _kill_with_children(root)
                    raise MemoryError(f"the command was killed at {total / 1e9:.1f} GB, as memory was running out")
                process.wait(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return total / 1e9, own / 1e9


def _kill_with_children(root: psutil.Process) -> None:
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()

"""Wall time in which at least one of several threads was at work."""

import contextlib
import threading
import time
from collections.abc import Iterator


class Stopwatch:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._num_running = 0
        self._total = self._since = 0.0

    @property
    def seconds(self) -> float:
        return self._change(0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._change(1)
        try:
            yield
        finally:
            self._change(-1)

    def _change(self, more: int) -> float:
        with self._lock:
            now = time.monotonic()
            self._total += now - self._since if self._num_running else 0
            self._since, self._num_running = now, self._num_running + more
            return self._total

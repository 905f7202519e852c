"""The bound on how many episodes hold a session at a time."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future


class Slots:
    """A semaphore that threads and coroutines can share. It grants claims in the order in which they were made."""

    def __init__(self, count: int) -> None:
        self.count = self._num_free = count
        self._waiting: dict[Future[None], int] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def claim(self, count: int = 1) -> Iterator[Future[None]]:
        """Yields a future that is done once the slots are the caller's. They are free again after the block."""
        granted: Future[None] = Future()
        with self._lock:
            self._waiting[granted] = count
            self._grant()
        try:
            yield granted
        finally:
            with self._lock:
                if self._waiting.pop(granted, None) is None:
                    self._num_free += count
                self._grant()

    def _grant(self) -> None:
        while self._waiting and self._waiting[first := next(iter(self._waiting))] <= self._num_free:
            self._num_free -= self._waiting.pop(first)
            first.set_result(None)

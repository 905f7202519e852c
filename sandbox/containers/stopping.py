"""Lets a grader that is closed end the set-up commands that its threads are waiting for."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextvars import ContextVar


class Stop:
    """The order to stop, for the threads that have called `heed`."""

    def __init__(self) -> None:
        self._is_given, self._lock = False, threading.Lock()
        self._actions: list[Callable[[], object]] = []

    def heed(self) -> None:
        _current.set(self)

    def give(self) -> None:
        with self._lock:
            self._is_given = True
            for action in self._actions:
                with contextlib.suppress(OSError):  # What it would end may have ended just now.
                    action()

    @contextlib.contextmanager
    def by(self, action: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._actions.append(action)
        try:
            if self._is_given:
                self.give()
            yield
        finally:
            with self._lock:
                self._actions.remove(action)
            if self._is_given:
                raise CancelledError("the sandbox was closed")


_current: ContextVar[Stop] = ContextVar("stop")


def stopped_by(action: Callable[[], object]) -> contextlib.AbstractContextManager[None]:
    """If this thread's grader is closed meanwhile, `action` must end the block, which then raises CancelledError."""
    return _current.get(Stop()).by(action)

"""Metrics for Prometheus, which Ray exports as `ray_repairgym_NAME`, and a stopwatch for a pool's busy time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import ray.util.metrics

_REPORT_SECONDS = 1
_LATENCY_BOUNDS = [0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000]


def gauge(name: str, value: float, **tags: str) -> None:
    _metric(ray.util.metrics.Gauge, name, tuple(tags)).set(value, tags)


def count(name: str, amount: float, **tags: str) -> None:
    if amount:  # Ray refuses 0.
        _metric(ray.util.metrics.Counter, name, tuple(tags)).inc(amount, tags)


def time_call(seconds: float, **tags: str) -> None:
    _metric(ray.util.metrics.Histogram, "call_seconds", tuple(tags)).observe(seconds, tags)


def report(set_gauges: Callable[[], None]) -> Callable[[], None]:
    """Keeps calling `set_gauges`, as Ray forgets a gauge that is not set again. Returns a function that stops it."""
    stopped = threading.Event()

    def repeat() -> None:
        while not stopped.wait(_REPORT_SECONDS):
            set_gauges()

    threading.Thread(target=repeat, daemon=True).start()
    return stopped.set


@cache
def _metric(kind: Any, name: str, tag_keys: tuple[str, ...]) -> Any:
    bounds = {"boundaries": _LATENCY_BOUNDS} if kind is ray.util.metrics.Histogram else {}
    return kind(f"repairgym_{name}", tag_keys=tag_keys, **bounds)


class Stopwatch:
    """Measures the wall time in which at least one of several threads was at work."""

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

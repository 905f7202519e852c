"""Continuous batching: one thread steps vLLM's engine, and any other may add requests to what is under way."""

import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any


class Batcher:
    def __init__(self, engine: Any) -> None:
        self._engine, self._names = engine, map(str, itertools.count())
        self._inbox: queue.SimpleQueue[tuple[Callable[[], object], Future[Any]]] = queue.SimpleQueue()
        self._running: dict[str, Future[Any]] = {}
        threading.Thread(target=self._serve, daemon=True).start()

    def generate(self, requests: list[tuple[Any, Any]], before: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """What `before` returned as the requests began, and their final outputs. Each is a prompt and its settings."""

        def add() -> tuple[Any, list[Future[Any]]]:
            state, added = before(), {}
            for request in requests:
                self._engine.add_request(name := next(self._names), *request)
                added[name] = self._running[name] = Future()
            return state, list(added.values())

        state, outputs = self._run(add)
        return state, [output.result() for output in outputs]

    def alone(self, work: Callable[[], object]) -> None:
        """Runs once the requests under way have ended, and before any later one begins."""
        self._run(partial(self._when_idle, work))

    def _when_idle(self, work: Callable[[], object]) -> None:
        while self._running:
            self._step()
        work()

    def _run(self, work: Callable[[], object]) -> Any:
        done: Future[Any] = Future()
        self._inbox.put((work, done))
        return done.result()

    def _serve(self) -> None:
        while True:
            if self._running and self._inbox.empty():
                self._step()
                continue
            work, done = self._inbox.get()
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)
            del work, done  # They may hold weights.

    def _step(self) -> None:
        try:
            for output in self._engine.step():
                if output.finished and output.request_id in self._running:
                    self._running.pop(output.request_id).set_result(output)
        except Exception as error:
            while self._running:
                self._running.popitem()[1].set_exception(error)

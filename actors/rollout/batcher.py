"""Continuous batching: one thread steps vLLM's engine, and any other may add requests to what is under way."""

import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class Batcher:
    """Owns the thread that builds and steps the engine.

    A CUDA stream belongs to a thread, and vLLM's model runner waits only for the stream that it was built on, so
    another thread could read samples before they exist.
    """

    def __init__(self, build_engine: Callable[[], Any]) -> None:
        self._names = map(str, itertools.count())
        self._inbox: queue.SimpleQueue[tuple[Callable[[], object], Future[Any]]] = queue.SimpleQueue()
        self._running: dict[str, Future[Any]] = {}
        self._is_open = True
        self._thread = threading.Thread(target=self._serve, name="vllm-engine", daemon=True)
        self._thread.start()
        self._engine = self._run(build_engine)

    def generate(
        self, requests: list[tuple[Any, Any]], begin: Callable[[], tuple[int, dict[str, Any]]]
    ) -> tuple[int, list[Any]]:
        """Runs requests, each a prompt and its settings. Returns the weights' version and the final outputs.

        `begin` is called as the requests start. It gives that version, and more arguments for each request.
        """

        def add() -> tuple[int, list[Future[Any]]]:
            (version, options), added = begin(), {}
            for request in requests:
                self._engine.add_request(name := next(self._names), *request, **options)
                added[name] = self._running[name] = Future()
            return version, list(added.values())

        version, outputs = self._run(add)
        return version, [output.result() for output in outputs]

    def run_when_idle(self, work: Callable[[], object]) -> None:
        """Runs `work` once the requests under way have ended, and before any later one begins."""

        def drain_and_work() -> None:
            while self._running:
                self._step()
            work()

        self._run(drain_and_work)

    def close(self) -> None:
        """Ends the thread and shuts the engine down, once the requests under way have ended."""
        self.run_when_idle(lambda: setattr(self, "_is_open", False))
        self._thread.join()
        self._engine.engine_core.shutdown()
        del self._engine

    def _run(self, work: Callable[[], object]) -> Any:
        done: Future[Any] = Future()
        self._inbox.put((work, done))
        return done.result()

    def _serve(self) -> None:
        while self._is_open:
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

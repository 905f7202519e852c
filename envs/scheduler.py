"""Runs episodes side by side in one thread, each as a coroutine that awaits a policy, a thread or other coroutines.

It is not asyncio, which cannot say when every task is waiting. A policy in lock step needs to know that.
"""

import contextlib
import queue
import threading
import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from repairgym.envs.policy import GenerationRequest, Policy, Turn

MAX_THREADS = 64
T = TypeVar("T")


def run_all(coroutines: Iterable[Coroutine[Any, Any, T]], max_threads: int = MAX_THREADS) -> Iterator[tuple[int, T]]:
    """Yields each coroutine's index and result as it ends. The first error closes them all, and is raised."""
    scheduler = _Scheduler(max_threads)
    try:
        for index, coroutine in enumerate(coroutines):
            scheduler.spawn(coroutine, (index,))
        yield from scheduler.run()
    finally:
        scheduler.close()


async def ask(policy: Policy, request: GenerationRequest) -> Turn:
    """The policy's turn. Requests that are made at the same moment go to it as one batch."""
    return await _suspend(lambda scheduler, task: scheduler.ask(policy, _Question(task.position, request)))


async def in_thread(function: Callable[[], T]) -> T:
    """Runs code that may block, such as a tool, while the other coroutines go on."""
    return await _suspend(lambda scheduler, _: scheduler.in_thread(function))


async def wait(future: Future[T]) -> T:
    return await _suspend(lambda *_: future)


async def gather(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Runs the coroutines side by side, and returns their results in order."""
    results: list[Future[T]] = []

    def spawn(scheduler: _Scheduler, parent: _Task) -> Future[T]:
        results.extend(scheduler.spawn(each, (*parent.position, at)) for at, each in enumerate(coroutines))
        return results[0]

    await _suspend(spawn)
    return [await wait(result) for result in results]


@types.coroutine
def _suspend(start: Callable[["_Scheduler", "_Task"], Future[T]]) -> Generator[Any, Any, T]:
    """Has the scheduler call `start`, and resumes once the future that it returns is done."""
    future: Future[T] = yield start
    return future.result()


@dataclass(eq=False)
class _Task:
    """A coroutine under way."""

    coroutine: Coroutine[Any, Any, Any]
    position: tuple[int, ...]
    """Its index in `run_all` and in each `gather`. A batch is in this order, so that timing cannot change it."""
    result: Future[Any] = field(default_factory=Future)


@dataclass
class _Question:
    """A request that waits for its turn."""

    position: tuple[int, ...]
    request: GenerationRequest
    turn: Future[Turn] = field(default_factory=Future)


class _Scheduler:
    """Resumes each task whose future is done. When there is none, it sends the policies what they have been asked."""

    def __init__(self, max_threads: int) -> None:
        self._threads, self._is_closed = ThreadPoolExecutor(max_threads, "episode"), False
        self._tasks: set[_Task] = set()
        self._ready: queue.SimpleQueue[tuple[_Task, Future[Any] | None]] = queue.SimpleQueue()
        self._unsent: dict[int, tuple[Policy, list[_Question]]] = {}
        self._elsewhere: set[Future[Any]] = set()
        """The futures that other threads are working on. A policy in lock step waits until there are none."""

    def spawn(self, coroutine: Coroutine[Any, Any, T], position: tuple[int, ...]) -> Future[T]:
        task = _Task(coroutine, position)
        self._tasks.add(task)
        self._ready.put((task, None))
        return task.result

    def ask(self, policy: Policy, question: _Question) -> Future[Turn]:
        self._unsent.setdefault(id(policy), (policy, []))[1].append(question)
        if not policy.in_lock_step:
            self._elsewhere.add(question.turn)
        return question.turn

    def in_thread(self, function: Callable[[], T]) -> Future[T]:
        future = self._threads.submit(function)
        self._elsewhere.add(future)
        return future

    def run(self) -> Iterator[tuple[int, Any]]:
        while self._tasks:
            due = self._take_due() if self._ready.empty() else []
            for policy, questions in due:
                if not policy.in_lock_step:  # A thread pool would keep the process waiting after Ctrl-C.
                    threading.Thread(target=self._answer_in_thread, args=(policy, questions), daemon=True).start()
                    continue
                for at, turn in policy.generate([each.request for each in questions]):
                    questions[at].turn.set_result(turn)
                    while not self._ready.empty():
                        yield from self._resume_next()
            if not due:
                yield from self._resume_next()

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
        with contextlib.ExitStack() as stack:  # If one fails to close, the others still give their sessions back.
            for task in self._tasks:
                stack.callback(task.coroutine.close)

    def _take_due(self) -> list[tuple[Policy, list[_Question]]]:
        keys = [key for key, (policy, _) in self._unsent.items() if not (policy.in_lock_step and self._elsewhere)]
        due = map(self._unsent.pop, keys)
        return [(policy, sorted(questions, key=lambda each: each.position)) for policy, questions in due]

    def _resume_next(self) -> Iterator[tuple[int, Any]]:
        task, future = self._ready.get()
        if future is not None:
            self._elsewhere.discard(future)
        try:
            start = task.coroutine.send(future)
        except StopIteration as stop:
            self._tasks.remove(task)
            task.result.set_result(stop.value)
            if len(task.position) == 1:
                yield task.position[0], stop.value
        else:
            start(self, task).add_done_callback(lambda done: self._ready.put((task, done)))

    def _answer_in_thread(self, policy: Policy, questions: list[_Question]) -> None:
        try:
            for at, turn in policy.generate([each.request for each in questions]):
                if self._is_closed:
                    return
                questions[at].turn.set_result(turn)
        except Exception as error:
            for question in questions:
                if not question.turn.done():
                    question.turn.set_exception(error)

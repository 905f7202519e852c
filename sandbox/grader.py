"""Grades on this machine, in a few slots at once."""

import hashlib
import json
import os
import queue
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from repairgym.sandbox.candidate import Candidate
from repairgym.sandbox.command import Command
from repairgym.sandbox.config import SandboxConfig
from repairgym.sandbox.container import ContainerError, Environment
from repairgym.sandbox.judge import judge, unrun
from repairgym.sandbox.slot import Slot
from repairgym.tasks.patch import Changes, PatchError
from repairgym.tasks.task import Task
from repairgym.tasks.verdict import Submission, Verdict

NUM_ATTEMPTS = 3
LOOK_AHEAD = 4096
"""How many later verdicts may wait behind a slow one."""
_Result = TypeVar("_Result")


class LocalGrader:
    """A `Grader` that several threads may share. Close it, or use it in a `with` block."""

    def __init__(self, config: SandboxConfig | None = None) -> None:
        self._config = config or SandboxConfig()
        num_slots = self._config.slots or len(os.sched_getaffinity(0))
        self._slots = [Slot(self._config) for _ in range(num_slots)]
        self._free: queue.LifoQueue[Slot] = queue.LifoQueue()
        for slot in self._slots:
            self._free.put(slot)
        self._threads = ThreadPoolExecutor(num_slots, "slot")
        self._cache: OrderedDict[bytes, Future[Verdict]] = OrderedDict()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._slots:
            slot.close()
        self._threads.shutdown()

    def check(self) -> None:
        """Raises, with the cause, unless a container starts and runs a program."""
        self._start(lambda slot: slot.run(Command(argv=("true",)), Environment())).result()

    def grade(self, submissions: Iterable[Submission]) -> Iterator[Verdict]:
        pending: deque[Future[Verdict]] = deque()
        for submission in submissions:
            pending.append(self._submit(submission))
            while pending and (pending[0].done() or len(pending) >= LOOK_AHEAD):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def _submit(self, submission: Submission) -> Future[Verdict]:
        task = submission.task
        try:
            files = {**task.files, **submission.patch.apply(task.files)}
        except PatchError as error:
            refused: Future[Verdict] = Future()
            refused.set_result(unrun(task, "patch_error", str(error)))
            return refused
        if not self._config.cache_size:
            return self._start(lambda slot: _judge(task, files, slot))
        content = task.model_dump_json(exclude={"id", "program", "description", "files", "reference"})
        key = hashlib.sha256(json.dumps([content, list(task.files), files], sort_keys=True).encode()).digest()
        with self._lock:
            future = self._cache.pop(key, None)
            if future is None or (future.done() and not _is_reusable(future)):
                future = self._start(lambda slot: _judge(task, files, slot))
            self._cache[key] = future
            if len(self._cache) > self._config.cache_size:
                self._cache.popitem(last=False)
        return future

    def _start(self, work: Callable[[Slot], _Result]) -> Future[_Result]:
        def in_free_slot() -> _Result:
            slot = self._free.get()
            try:
                return work(slot)
            finally:
                self._free.put(slot)

        return self._threads.submit(in_free_slot)


def _judge(task: Task, files: Changes, slot: Slot) -> Verdict:
    for _ in range(NUM_ATTEMPTS):
        try:
            return judge(Candidate(task, files, slot, Environment()))
        except ContainerError as error:
            cause = str(error)
    return unrun(task, "executor_error", cause)


def _is_reusable(future: Future[Verdict]) -> bool:
    return future.exception() is None and future.result().status != "executor_error"

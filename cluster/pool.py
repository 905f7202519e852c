"""A pool of actors. It owns the queue, retries, deadlines, affinity, draining and resizing.

Work and results are futures of object refs. A call is queued only once the futures among its arguments are done, so
no actor waits for another, and what the refs hold is never read by the driver.
"""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray

from repairgym.cluster.errors import ClusterError, WorkDropped
from repairgym.cluster.host import Host, Ref, await_all, await_placement
from repairgym.cluster.plan import Allocation

NUM_ATTEMPTS = 3
START_SECONDS = 1800
_AFFINITY_WINDOW = 64


@dataclass(frozen=True)
class Call:
    method: str
    arguments: tuple[Any, ...] = ()
    affinity: Hashable | None = None
    """A free worker prefers calls like those it has served."""


@dataclass(eq=False)
class _Job:
    call: Call
    num_outputs: int | None
    futures: list[Future[Ref]]
    attempts: int = 0

    def fail(self, error: BaseException) -> None:
        for future in self.futures:
            future.set_exception(error)


@dataclass(eq=False)
class _Worker:
    actor: Any
    ready: Future[None] = field(default_factory=Future)
    is_leaving: bool = False
    num_busy: int = 0
    served: deque[Hashable] = field(default_factory=lambda: deque(maxlen=16))


class Pool:
    """Each actor holds `factory(*arguments)`, and runs up to `lanes` calls at once. They start in the background.

    A call that fails is tried again, and a worker that dies or misses the deadline is replaced. Errors of the `fatal`
    types are passed on at once.
    """

    def __init__(
        self,
        allocation: Allocation,
        factory: Callable[..., Any],
        arguments: tuple[Any, ...] = (),
        *,
        deadline: float,
        lanes: int = 1,
        fatal: tuple[type[Exception], ...] = (),
    ) -> None:
        self._allocation, self._factory, self._arguments = allocation, factory, arguments
        self._deadline, self._lanes, self._fatal = deadline, lanes, fatal
        self._actor_class = ray.remote(type(f"{allocation.role.title()}Actor", (Host,), {}))
        self._changed = threading.Condition()
        self._joining = threading.RLock()  # No worker joins halfway through a broadcast.
        self._queue: deque[_Job] = deque()
        self._workers: list[_Worker] = []
        self._numbers = itertools.count()
        self._failure: BaseException | None = None
        self._is_paused = False
        self.busy_seconds = 0.0
        self.num_restarts = 0
        self.resize(allocation.workers)

    def catch_up(self) -> Call | None:
        """What a new worker must be told before it takes work."""
        return None

    def submit(self, call: Call) -> Future[Ref]:
        return self._submit(_Job(call, None, [Future()]))[0]

    def scatter(self, call: Call, num_outputs: int) -> list[Future[Ref]]:
        """For a method that returns a sequence: each item becomes an object of its own."""
        return self._submit(_Job(call, num_outputs, [Future() for _ in range(num_outputs)]))

    def broadcast(self, call: Call) -> None:
        """Runs the call on every worker that has joined. One that dies is replaced, and catches up."""
        with self._joining:
            joined = [worker for worker in list(self._workers) if worker.ready.done()]
            refs = [worker.actor.call.remote(call.method, 0, *call.arguments) for worker in joined]
            for worker, ref in zip(joined, refs, strict=True):
                try:
                    await_all([ref], self._deadline, self._describe(call))
                except ClusterError:
                    self._replace(worker)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """No queued call runs meanwhile, and no worker joins. Calls under way finish first."""
        with self._joining:
            with self._changed:
                self._is_paused = True
                self._changed.wait_for(lambda: not any(worker.num_busy for worker in self._workers))
            try:
                yield
            finally:
                with self._changed:
                    self._is_paused = False
                    self._changed.notify_all()

    def wait_until_ready(self) -> None:
        for worker in list(self._workers):
            worker.ready.result()

    def living_actors(self) -> list[Any]:
        """The actors that answer now. The others are replaced."""
        self.broadcast(Call("__repr__"))
        return [worker.actor for worker in list(self._workers) if worker.ready.done()]

    def resize(self, size: int) -> None:
        """Workers that must leave first finish what they are doing."""
        with self._changed:
            staying = [worker for worker in self._workers if not worker.is_leaving]
            for worker in staying[size:]:
                worker.is_leaving = True
            for _ in range(size - len(staying)):
                self._add_worker()
            self._changed.notify_all()

    def close(self) -> None:
        self._stop(ClusterError(f"the {self._allocation.role} pool was closed"))
        for worker in list(self._workers):
            self._dismiss(worker)

    def _submit(self, job: _Job) -> list[Future[Ref]]:
        def enqueue_when_ready(_: object = None) -> None:
            inputs = [argument for argument in job.call.arguments if isinstance(argument, Future)]
            if waiting := next((future for future in inputs if not future.done()), None):
                waiting.add_done_callback(enqueue_when_ready)
            elif error := next(filter(None, (future.exception() for future in inputs)), None):
                job.fail(error)
            else:
                self._enqueue(job)

        enqueue_when_ready()
        return job.futures

    def _enqueue(self, job: _Job) -> None:
        with self._changed:
            if self._failure is None:
                self._queue.insert(0 if job.attempts else len(self._queue), job)
                self._changed.notify_all()
                return
        job.fail(self._failure)

    def _add_worker(self) -> None:
        share = self._allocation
        actor = self._actor_class.options(
            name=f"{share.role}-{next(self._numbers)}",
            num_cpus=share.cpus,
            num_gpus=share.gpus,
            scheduling_strategy="DEFAULT" if share.gpus else "SPREAD",
            max_concurrency=1 if self._lanes == 1 else self._lanes + 1,  # The spare one is for `close`.
        ).remote()
        worker = _Worker(actor)
        self._workers.append(worker)
        threading.Thread(target=self._start, args=(worker,), daemon=True).start()

    def _start(self, worker: _Worker) -> None:
        try:
            await_placement([worker.actor], self._allocation)
            started = worker.actor.start.remote(self._allocation.threads, self._factory, self._arguments)
            await_all([started], START_SECONDS, f"a {self._allocation.role} worker to start")
            with self._joining:
                if call := self.catch_up():
                    caught_up = worker.actor.call.remote(call.method, 0, *call.arguments)
                    await_all([caught_up], self._deadline, self._describe(call))
                worker.ready.set_result(None)
        except Exception as error:
            worker.ready.set_exception(error)
            self._stop(error)
            return
        for _ in range(self._lanes):
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def _serve(self, worker: _Worker) -> None:
        while job := self._take(worker):
            self._run(job, worker)
            del job  # It holds refs, which hold memory.
            with self._changed:
                worker.num_busy -= 1
                self._changed.notify_all()
        if worker.is_leaving and not worker.num_busy:
            self._dismiss(worker)

    def _take(self, worker: _Worker) -> _Job | None:
        with self._changed:
            while not (worker.is_leaving or self._failure):
                if not self._is_paused and (job := self._choose(worker)):
                    if job.call.affinity is not None and job.call.affinity not in worker.served:
                        worker.served.append(job.call.affinity)
                    self._queue.remove(job)
                    worker.num_busy += 1
                    self._changed.notify_all()  # Others may have left calls for this worker.
                    return job
                self._changed.wait()
            return None

    def _choose(self, worker: _Worker) -> _Job | None:
        """The oldest call, unless this worker is better placed for a later one, or an idle worker is for that one."""
        window = list(itertools.islice(self._queue, _AFFINITY_WINDOW))
        if not window or window[0].call.affinity is None:
            return next(iter(window), None)
        idle = [other for other in self._workers if other.num_busy < self._lanes and not other.is_leaving]
        own = (job for job in window if job.call.affinity in worker.served)
        unclaimed = (job for job in window if not any(job.call.affinity in other.served for other in idle))
        return next(itertools.chain(own, unclaimed), None)

    def _run(self, job: _Job, worker: _Worker) -> None:
        call = job.call
        arguments = [argument.result() if isinstance(argument, Future) else argument for argument in call.arguments]
        outputs: list[Ref] = []
        try:
            method = worker.actor.call.options(num_returns=1 + len(job.futures))
            receipt, *outputs = method.remote(call.method, job.num_outputs, *arguments)
            [seconds] = await_all([receipt], self._deadline, self._describe(call))
        except Exception as error:
            for output in outputs:  # Each holds the error too, and Ray prints any that nobody has read.
                with contextlib.suppress(Exception):
                    ray.get(output, timeout=0)
            if isinstance(error, ClusterError):
                self._replace(worker)
            job.attempts += 1
            if isinstance(error, self._fatal):
                job.fail(error)
            elif job.attempts < NUM_ATTEMPTS:
                self._enqueue(job)
            else:
                job.fail(WorkDropped(f"{self._describe(call)} failed {NUM_ATTEMPTS} times: {error!r}"))
        else:
            with self._changed:
                self.busy_seconds += seconds
            for future, output in zip(job.futures, outputs, strict=True):
                future.set_result(output)

    def _replace(self, worker: _Worker) -> None:
        with self._changed:
            if worker not in self._workers or self._failure:
                return
            self._workers.remove(worker)
            ray.kill(worker.actor)
            if not worker.is_leaving:
                self.num_restarts += 1
                self._add_worker()
            worker.is_leaving = True
            self._changed.notify_all()

    def _dismiss(self, worker: _Worker) -> None:
        with self._changed:
            if worker not in self._workers:
                return
            self._workers.remove(worker)
        if self._lanes > 1 or not worker.num_busy:
            ray.wait([worker.actor.close.remote()], timeout=10 if worker.ready.done() else 0)
        ray.kill(worker.actor)

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            abandoned, self._queue = self._queue, deque()
            self._changed.notify_all()
        for job in abandoned:
            job.fail(error)

    def _describe(self, call: Call) -> str:
        return f"the {self._allocation.role}'s {call.method}"

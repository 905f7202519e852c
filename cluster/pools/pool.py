"""A pool of actors. It owns the queue, retries, deadlines, affinity, draining and resizing.

Work and results are futures of object refs. A call is queued only once the futures among its arguments are done, so
no actor waits for another, and what the refs hold is never read by the driver.
"""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

import ray

from repairgym.cluster import metrics
from repairgym.cluster.errors import ActorLost, ClusterError, OutOfMemory, WorkDropped, WorkLost
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import AFFINITY_WINDOW, Call, Job, Late, Ref, await_all, choose, fetch
from repairgym.cluster.pools.host import no_room
from repairgym.cluster.pools.locality import Locality, Resident
from repairgym.cluster.pools.worker import START_SECONDS, Worker

NUM_ATTEMPTS = 3
T = TypeVar("T")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Load:
    """How many workers and calls a pool has in each state."""

    ready: int
    starting: int
    """These include workers that wait for a node, which is what Ray's autoscaler acts on."""
    draining: int
    queued: int
    running: int


class Pool:
    """Actors that start in the background. Each holds `factory(*arguments)`, and runs `max_concurrency` calls at once.

    A call that fails is tried again, and a worker that dies or misses the deadline is replaced. Errors of the `fatal`
    types are passed on at once. A worker also takes `direct_calls` at once from those who `borrow` it.
    """

    def __init__(
        self,
        allocation: Allocation,
        factory: Callable[..., Any],
        arguments: tuple[Any, ...] = (),
        *,
        deadline: float,
        max_concurrency: int = 1,
        direct_calls: int = 0,
        fatal: tuple[type[Exception], ...] = (),
        locality: Locality | None = None,
    ) -> None:
        self.locality = locality or Locality()
        self.allocation, self.max_concurrency, self.direct_calls = allocation, max_concurrency, direct_calls
        self._factory, self._arguments, self.deadline, self._fatal = factory, arguments, deadline, fatal
        self._tags = {"run": allocation.run, "role": allocation.role}
        self._changed = threading.Condition()
        self._joining = threading.RLock()  # No worker joins halfway through a broadcast.
        self._queue: deque[Job] = deque()
        self._workers: list[Worker] = []
        self._has_started = False
        self._catch_up: Callable[[], Call[Any]] | None = None
        self.failure: BaseException | None = None
        self._busy = metrics.Stopwatch()
        self.num_restarts = 0
        self.resize(allocation.workers)
        self._stop_reporting = metrics.report(self._report)

    @property
    def busy_seconds(self) -> float:
        """How long it has had at least one call under way."""
        return self._busy.seconds

    def set_catch_up(self, catch_up: Callable[[], Call[Any]] | None) -> None:
        """From now on, a new worker runs the call that this returns before it takes any work."""
        with self._joining:
            self._catch_up = catch_up

    def submit(self, call: Call[T], affinity: Hashable | None = None) -> Future[Ref[T]]:
        return self._submit(Job(call, None, [Future()], affinity))[0]

    def scatter(self, call: Call[Sequence[T]], num_outputs: int, affinity: Hashable = None) -> list[Future[Ref[T]]]:
        """Submits a call that returns a sequence, each item of which becomes an object of its own."""
        return self._submit(Job(call, num_outputs, [Future() for _ in range(num_outputs)], affinity))

    def withdraw(self, future: Future[Ref[T]]) -> bool:
        """Cancels the call that a future belongs to, if it is still in the queue."""
        with self._changed:
            job = next((job for job in self._queue if future in job.futures), None)
            if job is None:
                return False
            self._queue.remove(job)
        for each in job.futures:
            each.cancel()
            each.set_running_or_notify_cancel()
        return True

    def broadcast(self, call: Call[T]) -> list[Ref[T]]:
        """Runs the call on every worker that has joined. One that dies is replaced, and catches up."""
        results = []
        with self._joining:
            for worker, refs in [(worker, worker.submit(call)) for worker in list(self._workers) if worker.is_ready]:
                try:
                    worker.wait(call, *refs)
                    results.append(refs[1])
                except ActorLost:
                    self._replace(worker)
        return results

    def gather(self, call: Call[T]) -> list[T]:
        """Broadcasts a call and fetches its results, which should be small."""
        return [fetch(result) for result in self.broadcast(call)]

    def without_joins(self) -> contextlib.AbstractContextManager[object]:
        """Holds back new workers for a `with` block."""
        return self._joining

    @contextlib.contextmanager
    def borrow(self) -> Iterator[Worker]:
        """Lends the least busy worker that answers, for calls that bypass the queue. Others may borrow it too."""
        while True:
            with self._changed:
                self.wait_until_ready(1)
                staying = (each for each in self._workers if each.is_ready and not each.is_leaving)
                worker = min(staying, key=lambda each: each.num_busy)
                worker.num_busy += 1
            try:
                worker.ping()
                break
            except ActorLost:
                self._replace(worker)
        try:
            yield worker
        finally:
            with self._changed:
                worker.num_busy -= 1
                self._changed.notify_all()

    def wait_until_ready(self, count: int | None = None) -> None:
        """Waits until `count` workers are ready, or by default all."""
        with self._changed:
            while self.failure is None and (load := self.load()).ready < (count or load.ready + load.starting):
                if not self._changed.wait(self.allocation.wait_seconds) and not all(w.is_placed for w in self._workers):
                    raise no_room(self.allocation)
            if self.failure is not None:
                raise self.failure

    def living_actors(self) -> list[Any]:
        """The actors that answer now. The others are replaced."""
        self.broadcast(Call(object.__repr__))
        return [worker.actor for worker in list(self._workers) if worker.is_ready]

    def load(self) -> Load:
        with self._changed:
            staying = [worker.is_ready for worker in self._workers if not worker.is_leaving]
            workers = (sum(staying), len(staying) - sum(staying), len(self._workers) - len(staying))
            return Load(*workers, len(self._queue), sum(worker.num_busy for worker in self._workers))

    def resize(self, size: int) -> None:
        """Adds workers, or has the newest leave once they have finished their calls."""
        with self._changed:
            staying = sorted((w for w in self._workers if not w.is_leaving), key=lambda worker: not worker.is_ready)
            for worker in staying[size:]:
                worker.is_leaving = True
            for _ in range(size - len(staying) if self.failure is None else 0):
                self._add_worker()
            self._changed.notify_all()

    def close(self) -> None:
        self._stop(ClusterError(f"the {self.allocation.role} pool was closed"))
        self._stop_reporting()
        for worker in list(self._workers):
            self._dismiss(worker)

    def _submit(self, job: Job) -> list[Future[Ref[Any]]]:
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

    def _enqueue(self, job: Job) -> None:
        with self._changed:
            if self.failure is None:
                job.queued_at = time.monotonic()
                self._queue.insert(0 if job.attempts else len(self._queue), job)
                self._changed.notify_all()
                return
        job.fail(self.failure)

    def _add_worker(self, attempt: int = 1) -> None:
        slot = min(set(range(len(self._workers) + 1)) - {worker.slot for worker in self._workers})
        worker = Worker(self.allocation, slot, self.max_concurrency, self.deadline, self.direct_calls)
        self._workers.append(worker)
        threading.Thread(target=self._start, args=(worker, attempt), daemon=True).start()

    def _start(self, worker: Worker, attempt: int) -> None:
        """Starts a worker, and retries as its node may die. An error of the very first would recur, so is fatal."""
        try:
            if self._await_node(worker):
                share = self.allocation
                started = worker.actor.start.remote(share.role, share.threads, self._factory, self._arguments)
                [worker.node] = await_all([started], START_SECONDS, f"a {self.allocation.role} worker to start")
                self._greet(worker)
                self._join(worker)
            else:
                self._dismiss(worker)
        except Exception as error:
            may_be_transient = worker.is_placed and (self._has_started or isinstance(error, ActorLost))
            if worker.is_leaving or (may_be_transient and attempt < NUM_ATTEMPTS):
                self._replace(worker, attempt + 1)
            else:
                self._stop(error)

    def _greet(self, worker: Worker) -> None:
        """A subclass may ask a new worker about its node here."""

    def _join(self, worker: Worker) -> None:
        with self._joining:
            try:
                call = self._catch_up and self._catch_up()
            except ClusterError as error:  # It is no fault of the worker's, so another would not help.
                self._stop(error)
                return
            if call:
                worker.wait(call, *worker.submit(call))
            with self._changed:
                worker.is_ready = self._has_started = True
                self._changed.notify_all()
        for _ in range(self.max_concurrency):
            threading.Thread(target=self._serve, args=(worker,), daemon=True).start()

    def _await_node(self, worker: Worker) -> bool:
        """Waits for a node, without limit while other workers have one. False if the worker is no longer wanted."""
        placed, last_served = worker.actor.__ray_ready__.remote(), time.monotonic()
        while not (worker.is_leaving or self.failure or ray.wait([placed], timeout=1)[0]):
            if any(other.is_placed for other in list(self._workers)):
                last_served = time.monotonic()
            elif time.monotonic() - last_served > self.allocation.wait_seconds:
                raise no_room(self.allocation)
        worker.is_placed = not (worker.is_leaving or self.failure)
        return worker.is_placed

    def _serve(self, worker: Worker) -> None:
        while job := self._take(worker):
            self._run(job, worker)
            del job  # It holds refs, which hold memory.
            with self._changed:
                worker.num_busy -= 1
                self._changed.notify_all()
        if worker.is_leaving and not worker.num_busy:
            self._dismiss(worker)

    def _take(self, worker: Worker) -> Job | None:
        with self._changed:
            while not (worker.is_leaving or self.failure):
                staying = [other for other in self._workers if not other.is_leaving]
                idle = [other.served for other in staying if other.num_busy < self.max_concurrency]
                is_least_busy = not any(other.is_ready and other.num_busy < worker.num_busy for other in staying)
                window, nodes = list(islice(self._queue, AFFINITY_WINDOW)), {w.node for w in staying if w.is_ready}
                if has_residents := any(isinstance(job.affinity, Resident) for job in window):
                    window = self.locality.allowed(window, worker.node, nodes)
                job = choose(window, worker.served, idle)
                if job and (job.affinity is not None or is_least_busy):
                    if job.affinity is not None and job.affinity not in worker.served:
                        worker.served.append(job.affinity)
                    self.locality.add(job.affinity, worker.node)
                    self._queue.remove(job)
                    worker.num_busy += 1
                    self._changed.notify_all()  # Others may have left calls for this worker.
                    return job
                self._changed.wait(5 if has_residents else None)  # A job stops waiting for its node after a while.
            return None

    def _run(self, job: Job, worker: Worker) -> None:
        with contextlib.ExitStack() as stack:
            arguments = [each.result() if isinstance(each, Future) else each for each in job.call.arguments]
            try:
                arguments = [stack.enter_context(each.open()) if isinstance(each, Late) else each for each in arguments]
            except Exception as error:  # It is no fault of this worker's.
                job.fail(error)
            else:
                self._attempt(job, worker, arguments)

    def _attempt(self, job: Job, worker: Worker, arguments: list[Any]) -> None:
        try:
            if job.attempts:  # Many workers die with one node, and they must not use up the call's attempts.
                worker.ping()
            job.attempts += 1
            with self._busy.running():
                seconds, outputs = worker.run(job, arguments)
        except Exception as error:
            if isinstance(error, ActorLost):
                self._replace(worker)
            if isinstance(error, (WorkLost, OutOfMemory, *self._fatal)):
                job.fail(error)
            elif job.attempts < NUM_ATTEMPTS:
                self._enqueue(job)
            else:
                call = f"the {self.allocation.role}'s {job.call.method}"
                job.fail(WorkDropped(f"{call} failed {NUM_ATTEMPTS} times: {error!r}"))
        else:
            metrics.time_call(seconds, **self._tags)
            for future, output in zip(job.futures, outputs, strict=True):
                future.set_result(output)

    def _replace(self, worker: Worker, attempt: int = 1) -> None:
        with self._changed:
            if worker not in self._workers or self.failure:
                return
            self._workers.remove(worker)
            worker.end(gently=False)
            if not worker.is_leaving:
                self.num_restarts += 1
                metrics.count("restarts", 1, **self._tags)
                _log.warning(f"Lost one {self.allocation.role} worker; another is starting")
                self._add_worker(attempt)
            worker.is_leaving = True
            self._changed.notify_all()

    def _dismiss(self, worker: Worker) -> None:
        with self._changed:
            if worker not in self._workers:
                return
            self._workers.remove(worker)
            self._changed.notify_all()
        worker.end(gently=True)

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self.failure = self.failure or error
            abandoned, self._queue = self._queue, deque()
            self._changed.notify_all()
        for job in abandoned:
            job.fail(error)

    def _report(self) -> None:
        load = self.load()
        metrics.gauge("queued_calls", load.queued, **self._tags)
        for state in ("ready", "starting", "draining"):
            metrics.gauge("workers", getattr(load, state), state=state, **self._tags)

"""The learner's ranks as Ray actors in one placement group."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from repairgym.actors.learner.config import LearnerConfig
from repairgym.cluster.host import Ref, await_all, await_placement, tune_process
from repairgym.cluster.plan import Allocation


@dataclass(frozen=True)
class Weights:
    version: int
    chunks: list[Ref]


class LearnerActor:
    def __init__(self, threads: int) -> None:
        tune_process(threads)

    def listen(self) -> tuple[str, int]:
        from repairgym.actors.learner.distributed import listen

        self._listener = listen(ray.util.get_node_ip_address())
        host, port = self._listener.getsockname()
        return host, port

    def start(self, config: LearnerConfig, rank: int, address: tuple[str, int]) -> None:
        from repairgym.actors.learner.distributed import Rendezvous
        from repairgym.actors.learner.learner import Learner

        self._rank, self._sender = rank, None
        self._learner = Learner(config, rank, Rendezvous(*address), self._listener if rank == 0 else None)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._learner, method)(*arguments)

    def can_see(self, path: Path) -> bool:
        return path.exists()

    def export(self) -> Iterator[int | bytes]:
        yield from self._learner.export()

    def send_between_gpus(self, receivers: list[Any], gpus_each: int, deadline: float) -> int:
        from repairgym.actors.learner.gpu_sender import GpuSender

        self._sender = GpuSender.reuse(self._sender, receivers, gpus_each, self._rank, deadline)
        self._sender.send(self._learner.weights())
        return self._learner.version


class LearnerGroup:
    """Starts in the background. Its methods run `Learner`'s on all ranks, and return rank 0's result."""

    def __init__(self, config: LearnerConfig, allocation: Allocation) -> None:
        self._config, self._allocation = config, allocation
        self.owns_gpus = config.gpus == 1  # NCCL cannot join two processes on one GPU.
        self._lock = threading.Lock()  # Ranks must be given collective calls in one order.
        self._placement = placement_group([allocation.bundle] * config.ranks, strategy="PACK")
        self._ranks: list[Any] = [
            ray.remote(LearnerActor)
            .options(
                name=f"learner-{rank}",
                num_cpus=allocation.cpus,
                num_gpus=allocation.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, rank),
            )
            .remote(allocation.threads)
            for rank in range(config.ranks)
        ]
        address = self._ranks[0].listen.remote()
        self._started = [actor.start.remote(config, rank, address) for rank, actor in enumerate(self._ranks)]

    def wait_until_ready(self, seconds: float) -> None:
        await_placement(self._ranks, self._allocation)
        await_all(self._started, seconds, "the learner to start")

    def can_see(self, path: Path) -> bool:
        """Whether every rank's node has this file."""
        return all(await_all([actor.can_see.remote(path) for actor in self._ranks], 60, "the learner to answer"))

    def call(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            refs = [actor.call.remote(method, *arguments) for actor in self._ranks]
        return await_all(refs, self._config.deadline_seconds, f"the learner's {method}")[0]

    def export(self) -> Weights:
        """Puts the current weights in the object store, one chunk at a time."""
        num_returns = 1 + self.call("count_chunks")
        with self._lock:
            refs = [actor.export.options(num_returns=num_returns).remote() for actor in self._ranks]
        versions = await_all([first for first, *_ in refs], self._config.deadline_seconds, "the learner's weights")
        return Weights(versions[0], refs[0][1:])

    def send_between_gpus(self, receivers: list[Any], gpus_each: int) -> int:
        """Returns the version that was sent."""
        deadline = self._config.deadline_seconds
        with self._lock:
            refs = [actor.send_between_gpus.remote(receivers, gpus_each, deadline) for actor in self._ranks]
        return int(await_all(refs, deadline, "the transfer of weights between GPUs")[0])

    def close(self) -> None:
        for actor in self._ranks:
            ray.kill(actor)
        remove_placement_group(self._placement)

"""The learner's ranks as Ray actors in one placement group."""

import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from safetensors import SafetensorError

from repairgym.actors.experience import Export
from repairgym.actors.learner.config import LearnerConfig
from repairgym.actors.transfer import Probe, Route, Weights
from repairgym.cluster.errors import ClusterError
from repairgym.cluster.host import Ref, actor_options, await_all, naming_out_of_memory, tune_process
from repairgym.cluster.placement import Reservation
from repairgym.cluster.plan import Allocation
from repairgym.tasks.cache import cache_folder
from repairgym.tasks.errors import InfrastructureError, InputError
from repairgym.tasks.storage import copy_folder, is_remote, local_copy, writable

_NOTICE_SECONDS = 30
"""Ray may take this long to find that a node is gone."""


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

        self._rank, self._deadline = rank, config.deadline_seconds
        self._sender: Any = None
        self._learner = Learner(config, rank, Rendezvous(*address), self._listener if rank == 0 else None)

    def call(self, method: str, *arguments: Any) -> Any:
        with naming_out_of_memory("learner", method):
            return getattr(self._learner, method)(*arguments)

    def can_see(self, path: Path) -> bool:
        return path.exists()

    def save(self, method: str, location: str, name: str) -> None:
        try:
            with writable(location) as folder:
                self.call(method, folder / name)
        except (OSError, RuntimeError, SafetensorError) as error:  # torch reports a full disk as a failed assertion.
            disk = cache_folder() if is_remote(location) else Path(location)
            existing = next(path for path in (disk, *disk.parents) if path.exists())
            free = f"{shutil.disk_usage(existing).free >> 20} MB are free on its disk"
            raise InfrastructureError(f"cannot save to {location} ({free}): {error}") from None

    def resume(self, location: str) -> None:
        self.call("load_checkpoint", Path(local_copy(location)))

    def forget(self, location: str) -> None:
        shutil.rmtree(copy_folder(location), ignore_errors=True)

    def export(self, with_chunks: bool) -> Iterator[object]:
        """The first is a receipt."""
        yield None
        yield self._learner.export_adapter()
        yield from self._learner.export_chunks() if with_chunks else ()

    def send_between_gpus(self, route: Route, merged: bool) -> None:
        from repairgym.actors.learner.gpu_sender import GpuSender

        def call_workers(method: str, arguments: Sequence[tuple[Any, ...]]) -> None:
            pairs = zip(route.receivers, arguments, strict=True)
            refs = [receiver.call.remote("transfer", 0, method, *own) for receiver, own in pairs]
            await_all(refs, self._deadline, f"vLLM's {method}")

        if self._sender is None or self._sender.route != route:  # A rollout worker may have been replaced.
            if self._sender is not None:
                self._sender.close()
            self._sender = GpuSender(route, self._rank, ray.util.get_node_ip_address(), call_workers)
        self._sender.send(self._learner.policy, self._learner.weights(), merged)


class LearnerGroup:
    """Starts in the background. Its methods run `Learner`'s on all ranks, and return rank 0's result."""

    def __init__(self, config: LearnerConfig, allocation: Allocation) -> None:
        self._config = config
        self._lock = threading.RLock()  # Ranks must be given collective calls in one order.
        self._frozen: dict[int | None, list[Ref]] = {}
        self._reservation = Reservation({allocation.role: allocation}, every_role=allocation.placement is None)
        allocation = self._reservation.plan[allocation.role]
        actor = ray.remote(LearnerActor)
        self._ranks: list[Any] = [
            actor.options(**actor_options(allocation, rank)).remote(allocation.threads) for rank in range(config.ranks)
        ]
        address = self._ranks[0].listen.remote()
        self._started = [actor.start.remote(config, rank, address) for rank, actor in enumerate(self._ranks)]

    def wait_until_ready(self, seconds: float) -> None:
        self._reservation.wait()
        self._await(self._started, seconds, "the learner to start")

    def can_see(self, path: Path) -> bool:
        """Whether every rank's node has this file."""
        return all(await_all([actor.can_see.remote(path) for actor in self._ranks], 60, "the learner to answer"))

    def call(self, method: str, *arguments: Any) -> Any:
        return self._on_all("call", method, *arguments, purpose=f"the learner's {method}")

    def save(self, method: str, location: str, name: str = "") -> None:
        """For a method that writes a folder, or the file `name` in it. The folder may be in object storage."""
        self._on_all("save", method, location, name, purpose=f"the learner's {method}")

    def resume(self, location: str) -> None:
        self._on_all("resume", location, purpose="the learner to load its checkpoint")
        if is_remote(location):
            self._on_all("forget", location, purpose="the learner to delete its copy of the checkpoint")

    def export(self, probe: tuple[tuple[int, ...], float] | None = None, *, with_chunks: bool = True) -> Weights:
        """Puts the current weights in the object store, one chunk at a time. Those that LoRA freezes stay there.

        `probe` is a text's tokens, which these very weights score, and the gap by which a sampler may differ on it.
        """
        with self._lock:
            scored = probe and Probe(probe[0], self.call("score", probe[0]), probe[1])
            plan: Export = self.call("plan_export")
            kept = self._frozen.get(plan.frozen_since, [])
            needs_chunks = with_chunks and not kept
            options = {"num_returns": 2 + plan.num_chunks * needs_chunks}
            refs = [actor.export.options(**options).remote(needs_chunks) for actor in self._ranks]
            self._await([receipt for receipt, *_ in refs], self._config.deadline_seconds, "the learner's weights")
            _, adapter, *chunks = refs[0]
            self._frozen = {} if plan.frozen_since is None else {plan.frozen_since: kept or chunks}
        return Weights(plan.version, plan.frozen_since, (kept or chunks) if with_chunks else [], adapter, scored)

    def send_between_gpus(self, route: Route, merged: bool) -> None:
        """`merged` says whether the adapter is added to the weights."""
        self._on_all("send_between_gpus", route, merged, purpose="the transfer of weights between GPUs")

    def close(self) -> None:
        for actor in self._ranks:
            ray.kill(actor)
        self._reservation.close()

    def _on_all(self, method: str, *arguments: Any, purpose: str) -> Any:
        with self._lock:
            refs = [getattr(actor, method).remote(*arguments) for actor in self._ranks]
        return self._await(refs, self._config.deadline_seconds, purpose)[0]

    def _await(self, refs: list[Ref], seconds: float, purpose: str) -> list[Any]:
        """When a rank dies, the first news is often another's broken connection."""
        try:
            return await_all(refs, seconds, purpose)
        except (ClusterError, InputError):
            raise
        except Exception:
            pings = [actor.__ray_ready__.remote() for actor in self._ranks]
            for ping in ray.wait(pings, num_returns=len(pings), timeout=_NOTICE_SECONDS)[0]:
                await_all([ping], 1, purpose)
            raise

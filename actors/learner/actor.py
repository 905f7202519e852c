"""The learner's ranks as Ray actors in one placement group."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import ray

from repairgym.actors.experience import Experience, GroupSize
from repairgym.actors.learner.config import LearnerConfig, ObjectiveConfig
from repairgym.actors.learner.rank_batches import plan_rank_batches
from repairgym.actors.transfer import Probe, Route, Weights
from repairgym.cluster.errors import ClusterError
from repairgym.cluster.imports import import_quickly
from repairgym.cluster.placement import Reservation
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Ref, await_all
from repairgym.cluster.pools.host import actor_options, translating_out_of_memory, tune_process
from repairgym.common import InputError

if TYPE_CHECKING:
    from repairgym.actors.learner.learner import Learner

_NOTICE_SECONDS = 30
"""Ray may take this long to find that a node is gone."""


def rank_among(nodes: Sequence[str], number: int) -> int:
    """A node's ranks are consecutive, so that sets of consecutive ranks keep to one node. The first actor is rank 0."""
    return sorted(range(len(nodes)), key=lambda each: nodes.index(nodes[each])).index(number)


class LearnerActor:
    """The Ray actor of one rank. It imports torch only once it runs, so the driver does not have to."""

    def __init__(self, threads: int) -> None:
        tune_process(threads)
        import_quickly(["repairgym.actors.learner.learner"])

    def listen(self) -> tuple[str, int]:
        from repairgym.actors.learner.distributed import listen

        self._listener = listen(ray.util.get_node_ip_address())
        host, port = self._listener.getsockname()
        return host, port

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def start(
        self, config: LearnerConfig, context_tokens: int | None, number: int, address: tuple[str, int], *nodes: str
    ) -> int:
        """Joins the others, and returns its rank. It is the actor of that `number`, and `nodes` has each one's."""
        from repairgym.actors.learner.learner import Learner

        self._rank, self._deadline = rank_among(nodes, number), config.deadline_seconds
        self._sender: Any = None
        self._frozen: dict[int | None, list[Any]] = {}
        self._learner = Learner(config, self._rank, address, self._listener if number == 0 else None, context_tokens)
        return self._rank

    def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        with translating_out_of_memory("learner", method):
            return getattr(self._learner, method)(*arguments, **options)

    def can_see(self, path: Path) -> bool:
        return path.exists()

    def export(self, probe: tuple[tuple[int, ...], float] | None, with_chunks: bool) -> Weights:
        learner = self._learner
        with translating_out_of_memory("learner", "export"):
            scored = probe and Probe(probe[0], learner.score(probe[0]), probe[1])
            chunks = self._frozen.get(learner.frozen_since, [])
            if with_chunks and not chunks:
                chunks = [ray.put(chunk) for chunk in learner.export_chunks()]
            self._frozen = {} if learner.frozen_since is None else {learner.frozen_since: chunks}
            adapter = ray.put(learner.export_adapter())
        return Weights(learner.version, learner.frozen_since, chunks if with_chunks else [], adapter, scored)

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


class _Proxy:
    """Turns a call of any method into `send(name, *arguments)`."""

    def __init__(self, send: Callable[..., Any]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._send, method)


class LearnerGroup:
    """The driver's handle on the learner's ranks, which start in the background."""

    def __init__(self, config: LearnerConfig, allocation: Allocation, context_tokens: int | None = None) -> None:
        self._config = config
        self.ranks = cast("Learner", _Proxy(lambda method, *own: self._on_all(method, "call", method, *own)))
        """Calling a method of this runs it on every rank, and returns rank 0's result."""
        self._lock = threading.Lock()  # Ranks must be given collective calls in one order.
        self._reservation = Reservation({allocation.role: allocation}, every_role=allocation.placement is None)
        allocation = self._reservation.plan[allocation.role]
        actor = ray.remote(LearnerActor)
        self._actors: list[Any] = [
            actor.options(**actor_options(allocation, rank)).remote(allocation.threads) for rank in range(config.ranks)
        ]
        address, nodes = self._actors[0].listen.remote(), [actor.node.remote() for actor in self._actors]
        self._started = [
            actor.start.remote(config, context_tokens, number, address, *nodes)
            for number, actor in enumerate(self._actors)
        ]

    def wait_until_ready(self, seconds: float) -> None:
        self._reservation.wait()
        self._await(self._started, seconds, "the learner to start")

    def can_see(self, path: Path) -> bool:
        """Whether every rank's node has this file."""
        return all(await_all([actor.can_see.remote(path) for actor in self._actors], 60, "the learner to answer"))

    def begin(self, model: str, objective: ObjectiveConfig, seed: int) -> list[str]:
        self._objective, self._seed = objective, seed
        return self.ranks.begin(model, objective, seed)

    def step(self, number: int, groups: Sequence[Ref[Experience]], sizes: Sequence[GroupSize]) -> dict[str, float]:
        """Takes the stage's step of that number, from 0. Each rank is sent only the groups that it trains on."""
        config = self._config
        by_set = plan_rank_batches(sizes, self._objective, f"{self._seed}/{number}", config.replicas)
        ranks = self._await(self._started, config.deadline_seconds, "the learner to start")
        shares = [by_set[rank // config.sequence_parallel] for rank in ranks]
        with self._lock:
            refs = [
                actor.call.remote("step", share.updates, *(groups[at] for at in share.groups), parts=share.parts)
                for actor, share in zip(self._actors, shares, strict=True)
            ]
        return dict(self._await(refs, config.deadline_seconds, "the learner's step")[0])

    def export(self, probe: tuple[tuple[int, ...], float] | None = None, *, with_chunks: bool = True) -> Weights:
        """Puts the current weights in the object store, one chunk at a time. Those that LoRA freezes stay there.

        `probe` is a text's tokens, which these very weights score, and the gap by which a sampler may differ on it.
        """
        return cast(Weights, self._on_all("weights", "export", probe, with_chunks))

    def send_between_gpus(self, route: Route, merged: bool) -> None:
        """Sends the weights from device to device. `merged` says whether the adapter is added to them."""
        self._on_all("transfer of weights between GPUs", "send_between_gpus", route, merged)

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        self._reservation.close()

    def _on_all(self, work: str, method: str, *arguments: Any) -> Any:
        """Calls a method of every rank's actor, and returns rank 0's result. An error names it as this `work`."""
        with self._lock:
            refs = [getattr(actor, method).remote(*arguments) for actor in self._actors]
        return self._await(refs, self._config.deadline_seconds, f"the learner's {work}")[0]

    def _await(self, refs: list[Ref[Any]], seconds: float, purpose: str) -> list[Any]:
        """Waits for the ranks. If one has died, it reports that, and not another rank's broken connection."""
        try:
            return await_all(refs, seconds, purpose)
        except (ClusterError, InputError):
            raise
        except Exception:
            pings = [actor.__ray_ready__.remote() for actor in self._actors]
            for ping in ray.wait(pings, num_returns=len(pings), timeout=_NOTICE_SECONDS)[0]:
                await_all([ping], 1, purpose)
            raise

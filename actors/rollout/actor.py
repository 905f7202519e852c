"""Rollout workers as a pool of Ray actors that follows the learner's weights."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from repairgym.actors.group import Group
from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.frozen import FrozenModel, FrozenWorker
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.rollout.worker import Mode, Request, RolloutWorker, make_sampler
from repairgym.actors.transfer import Backend, Route, Weights
from repairgym.cluster.calls import Call
from repairgym.cluster.host import Ref
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pool import Pool
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.tasks.errors import InfrastructureError, InputError

_PROBE_TEXT = (
    "The function below should add two numbers.\n\ndef add(a, b):\n    return a - b\n\nIt subtracts them.\n" * 2
)
_PROBE_TOKENS = 64
_VLLM_LANES = 8
"""Calls that vLLM batches together. When one ends its groups move on, and the next takes its place."""


class RolloutActor(RolloutWorker):
    """It is sent the model's configuration and, later, its weights. It reads no shared disk."""

    def __init__(self, config: RolloutConfig, model_config: str, source: ModelSource, chat: Chat) -> None:
        with tempfile.TemporaryDirectory(prefix="repairgym-model-") as folder:
            Path(folder, "config.json").write_text(model_config)
            super().__init__(make_sampler(config, replace(source, path=folder)), chat)
        self._has_weights = False
        self._frozen_since: int | None = None

    def takes_adapter(self) -> bool:
        return self.sampler.takes_adapter

    def roll_out(self, requests: Sequence[Request], mode: Mode) -> list[Group]:
        if not self._has_weights:
            raise InfrastructureError("a rollout worker was asked to sample before it had the policy's weights")
        return super().roll_out(requests, mode)

    def load_weights(self, weights: Weights) -> float | None:
        """Returns its gap to the learner on the probe, if there is one."""
        from repairgym.actors.chunks import with_adapter

        sampler, adapter, chunks = self.sampler, ray.get(weights.adapter), map(ray.get, weights.chunks)
        if sampler.takes_adapter:
            if weights.chunks and weights.frozen_since != self._frozen_since:
                sampler.load_weights(weights.version, chunks)
            sampler.load_adapter(weights.version, adapter)
        elif weights.chunks:
            sampler.load_weights(weights.version, with_adapter(chunks, adapter))
        else:
            sampler.finish_transfer(weights.version)  # type: ignore[attr-defined]
        self._has_weights, self._frozen_since = True, weights.frozen_since
        return None if weights.probe is None else weights.probe.check(sampler.score(weights.probe.token_ids))

    def sleep(self) -> None:
        self.sampler.sleep()

    def transfer(self, method: str, *arguments: Any) -> None:
        self.sampler.transfer(method, *arguments)  # type: ignore[attr-defined]


def frozen_pool(model: FrozenModel, env: EnvConfig, allocation: Allocation) -> Pool:
    return Pool(allocation, FrozenWorker, (model, env), deadline=model.rollout.deadline_seconds, fatal=(InputError,))


def choose_transfer(config: RolloutConfig, rollout: Allocation, learner: Allocation) -> Backend | None:
    """None is the object store. NCCL cannot join two processes on one GPU, and IPC cannot leave a GPU."""
    if config.weight_transfer != "auto" or not (config.uses_vllm and rollout.gpus and learner.gpus):
        return None
    ours, theirs = set(rollout.bundle_indices), set(learner.bundle_indices)
    if ours and ours <= theirs:
        return "ipc"
    return "nccl" if rollout.gpus >= 1 or learner.gpus == 1 else None


class RolloutPool(Pool):
    """`source` says what the workers will be sent, and `max_gap` how far they may then differ from the learner."""

    def __init__(
        self,
        config: RolloutConfig,
        allocation: Allocation,
        model_config: str,
        source: ModelSource,
        chat: Chat,
        max_gap: float = 0.1,
    ) -> None:
        self._config, self._transfer, self._max_gap, self.chat = config, source.transfer, max_gap, chat
        self._probe_ids = chat.encode(_PROBE_TEXT)[: min(_PROBE_TOKENS, source.max_tokens - 1)]
        self._learner: LearnerGroup | None = None
        self._has_frozen_weights = False
        arguments, lanes = (config, model_config, source, chat), _VLLM_LANES if config.uses_vllm else 1
        deadline = config.deadline_seconds
        super().__init__(allocation, RolloutActor, arguments, deadline=deadline, lanes=lanes, fatal=(InputError,))

    def roll_out(self, requests: Sequence[Request], mode: Mode) -> list[Future[Ref]]:
        """The groups. Which of them share a call is fixed by their order, because rounding depends on it."""
        size = max(self._config.max_samples // self.lanes // len(requests[0].seeds), 1)
        if self._config.gpus and self.lanes > 1:  # No lane of any worker stays empty while a call has several groups.
            size = min(size, -(-len(requests) // (self.lanes * self._config.workers)))
        parts = (requests[start : start + size] for start in range(0, len(requests), size))
        return [group for part in parts for group in self.scatter(Call("roll_out", (part, mode)), len(part))]

    @contextlib.contextmanager
    def giving_way(self, learner: LearnerGroup) -> Iterator[None]:
        """Workers that share GPUs with the learner leave it their memory meanwhile."""
        if self._config.sleep:
            self.broadcast(Call("sleep"))
        yield
        if self._config.sleep:
            learner.call("release_memory")

    def follow(self, learner: LearnerGroup, *, verify: bool = True) -> float | None:
        """Gives every worker the learner's current weights. A worker that starts later gets them too.

        With `verify`, each compares itself with the learner on a short text, and the largest gap is returned.
        """
        with self.paused() if self._transfer else contextlib.nullcontext():  # Nothing may be sampled in mid-transfer.
            self._learner = learner
            if self._transfer and not self._has_frozen_weights and (receivers := tuple(self.living_actors())):
                self._has_frozen_weights = any(self.gather(Call("takes_adapter")))
                route = Route(self._transfer, receivers, max(int(self._config.gpus), 1))
                learner.send_between_gpus(route, merged=not self._has_frozen_weights)
            probe = (self._probe_ids, self._max_gap) if verify else None
            gaps = self.gather(Call("load_weights", (learner.export(probe, with_chunks=not self._transfer),)))
        return max(gaps, default=None) if verify else None

    def unfollow(self) -> None:
        """The learner is about to load another model, which a worker that starts meanwhile must not be sent."""
        with self._joining:
            self._learner, self._has_frozen_weights = None, False

    def catch_up(self) -> Call | None:
        if self._learner is None:
            return None
        return Call("load_weights", (self._learner.export((self._probe_ids, self._max_gap)),))

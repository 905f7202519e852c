"""Rollout workers as a pool of Ray actors."""

import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from repairgym.actors.group import Group
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.frozen import FrozenModel, FrozenWorker
from repairgym.actors.rollout.policy import LocalPolicy
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.rollout.worker import GroupRequest, RolloutWorker
from repairgym.actors.transfer import Weights
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call, Ref
from repairgym.cluster.pools.pool import Pool
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import Chat, Env, EnvConfig

_FATAL = (InputError,)
_VLLM_CONCURRENCY = 8
"""How many calls vLLM batches together. When one ends, its groups go on to be graded and the next call starts."""


class RolloutActor(RolloutWorker):
    """A rollout worker that is sent the model's configuration and, later, its weights. It reads no shared disk."""

    def __init__(self, config: RolloutConfig, model_config: str, source: ModelSource, chat: Chat) -> None:
        with tempfile.TemporaryDirectory(prefix="repairgym-model-") as folder:
            Path(folder, "config.json").write_text(model_config)
            super().__init__(make_sampler(config, replace(source, path=folder)), chat, config.max_samples)
        self._has_weights = False
        self._frozen_since: int | None = None

    def takes_adapter(self) -> bool:
        return self.sampler.takes_adapter

    def _policy(self, env: EnvConfig) -> LocalPolicy:
        if not self._has_weights:
            raise InfrastructureError("a rollout worker was asked to sample before it had the policy's weights")
        return super()._policy(env)

    def load_weights(self, weights: Weights) -> float | None:
        """Loads the weights. With a probe, returns the gap between its log-probabilities and the learner's."""
        from repairgym.actors.chunks import with_adapter

        sampler, adapter, chunks = self.sampler, ray.get(weights.adapter), map(ray.get, weights.chunks)
        with sampler.paused():
            if sampler.takes_adapter:
                has_them = weights.frozen_since is not None and weights.frozen_since == self._frozen_since
                if weights.chunks and not has_them:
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
    return Pool(allocation, FrozenWorker, (model, env), deadline=model.rollout.deadline_seconds, fatal=_FATAL)


class RolloutPool(Pool):
    """The workers that sample from the policy. `source` says what weights a `WeightSync` will send them."""

    def __init__(
        self, config: RolloutConfig, allocation: Allocation, model_config: str, source: ModelSource, chat: Chat
    ) -> None:
        if config.uses_vllm:
            from repairgym.actors.rollout.vllm_adapter import with_merged_ranks

            source = with_merged_ranks(source)
        self.config, self.source, self.chat = config, source, chat
        arguments, deadline = (config, model_config, source, chat), config.deadline_seconds
        calls = _VLLM_CONCURRENCY if config.uses_vllm else 1
        super().__init__(allocation, RolloutActor, arguments, deadline=deadline, max_concurrency=calls, fatal=_FATAL)

    def roll_out(self, requests: Sequence[GroupRequest], env: Env, temperature: float) -> list[Future[Ref[Group]]]:
        """Returns a future for each group. Only their order decides which share a call, as rounding depends on it."""
        size = max(self.config.max_samples // self.max_concurrency // len(requests[0].seeds), 1)
        if self.config.gpus and self.max_concurrency > 1:  # Calls are made small enough to fill every worker.
            size = min(size, -(-len(requests) // (self.max_concurrency * self.config.workers)))
        parts = (requests[start : start + size] for start in range(0, len(requests), size))
        calls = ((Call(RolloutActor.roll_out, part, env, temperature), len(part)) for part in parts)
        return [group for call, num_groups in calls for group in self.scatter(call, num_groups)]

"""Rollout workers as a pool of Ray actors that follows the learner's weights."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import ray

from repairgym.actors.learner.actor import LearnerGroup, Weights
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.frozen import FrozenModel, FrozenWorker
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.rollout.worker import Mode, Request, RolloutWorker, make_sampler
from repairgym.cluster.calls import Call
from repairgym.cluster.host import Ref
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pool import Pool
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.tasks.errors import InputError

_VLLM_LANES = 8
"""Calls that vLLM batches together. When one ends its groups move on, and the next takes its place."""


class RolloutActor(RolloutWorker):
    """It is sent the model's configuration and, later, its weights. It reads no shared disk."""

    def __init__(self, config: RolloutConfig, model_config: str, max_tokens: int, chat: Chat) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="repairgym-model-")
        (Path(self._folder.name) / "config.json").write_text(model_config)
        with self._folder:
            super().__init__(make_sampler(config, ModelSource(self._folder.name, max_tokens, has_weights=False)), chat)

    def load_weights(self, weights: Weights) -> None:
        from repairgym.actors.chunks import with_adapter

        self.sampler.load_weights(weights.version, with_adapter(map(ray.get, weights.chunks), ray.get(weights.adapter)))

    def sleep(self) -> None:
        self.sampler.sleep()

    def transfer(self, method: str, *arguments: Any) -> None:
        self.sampler.transfer(method, *arguments)  # type: ignore[attr-defined]

    def adopt(self, version: int) -> None:
        self.sampler.adopt(version)  # type: ignore[attr-defined]


def frozen_pool(model: FrozenModel, env: EnvConfig, allocation: Allocation) -> Pool:
    return Pool(allocation, FrozenWorker, (model, env), deadline=model.rollout.deadline_seconds, fatal=(InputError,))


class RolloutPool(Pool):
    def __init__(
        self, config: RolloutConfig, allocation: Allocation, model_config: str, max_tokens: int, chat: Chat
    ) -> None:
        self._config, self.chat = config, chat
        self._learner: LearnerGroup | None = None
        arguments, lanes = (config, model_config, max_tokens, chat), _VLLM_LANES if config.uses_vllm else 1
        super().__init__(
            allocation, RolloutActor, arguments, deadline=config.deadline_seconds, lanes=lanes, fatal=(InputError,)
        )

    def roll_out(self, requests: Sequence[Request], mode: Mode) -> list[Future[Ref]]:
        """The groups. Which of them share a call is fixed by their order, because rounding depends on it."""
        size = max(self._config.batch_samples // self.lanes // len(requests[0].seeds), 1)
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

    def follow(self, learner: LearnerGroup) -> None:
        """Gives every worker the learner's current weights. A worker that starts later gets them too."""
        config, self._learner = self._config, learner
        if learner.suits_nccl and config.gpus >= 1 and config.uses_vllm and config.weight_transfer == "auto":
            with self.paused():  # The transfer is several calls, and nothing may be sampled between them.
                self.broadcast(Call("adopt", (learner.send_between_gpus(self.living_actors(), int(config.gpus)),)))
        else:
            self.broadcast(Call("load_weights", (learner.export(),)))

    def catch_up(self) -> Call | None:
        return None if self._learner is None else Call("load_weights", (self._learner.export(),))

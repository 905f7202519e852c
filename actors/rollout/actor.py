"""Rollout workers as a pool of Ray actors that follows the learner's weights."""

import tempfile
from pathlib import Path
from typing import Any

import ray

from repairgym.actors.learner.actor import LearnerGroup, Weights
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.frozen import FrozenModel, FrozenWorker
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.actors.rollout.worker import RolloutWorker, make_sampler
from repairgym.cluster.calls import Call
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pool import Pool
from repairgym.envs.chat import Chat
from repairgym.envs.config import EnvConfig
from repairgym.tasks.errors import InputError


class RolloutActor(RolloutWorker):
    """It is sent the model's configuration and, later, its weights. It reads no shared disk."""

    def __init__(self, config: RolloutConfig, model_config: str, max_tokens: int, chat: Chat) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="repairgym-model-")
        (Path(self._folder.name) / "config.json").write_text(model_config)
        with self._folder:
            super().__init__(make_sampler(config, ModelSource(self._folder.name, max_tokens, has_weights=False)), chat)

    def load_weights(self, weights: Weights) -> None:
        self.sampler.load_weights(weights.version, (ray.get(chunk) for chunk in weights.chunks))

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
        self._config = config
        self._learner: LearnerGroup | None = None
        arguments = (config, model_config, max_tokens, chat)
        super().__init__(allocation, RolloutActor, arguments, deadline=config.deadline_seconds, fatal=(InputError,))

    def follow(self, learner: LearnerGroup) -> None:
        """Gives every worker the learner's current weights. A worker that starts later gets them too."""
        config, self._learner = self._config, learner
        if learner.owns_gpus and config.gpus >= 1 and config.uses_vllm and config.weight_transfer == "auto":
            with self.paused():  # The transfer is several calls, and nothing may be sampled between them.
                self.broadcast(Call("adopt", (learner.send_between_gpus(self.living_actors(), int(config.gpus)),)))
        else:
            self.broadcast(Call("load_weights", (learner.export(),)))

    def catch_up(self) -> Call | None:
        return None if self._learner is None else Call("load_weights", (self._learner.export(),))

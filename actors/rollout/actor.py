"""Rollout workers as pools of Ray actors, and the policy through which an episode worker reaches one."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import ray

from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.engines import make_sampler
from repairgym.actors.rollout.frozen import FrozenModel
from repairgym.actors.rollout.policy import LocalPolicy
from repairgym.actors.rollout.sampler import ModelSource, Sampler
from repairgym.actors.rollout.worker import RolloutWorker
from repairgym.actors.transfer import Weights
from repairgym.cluster.errors import ActorLost
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call
from repairgym.cluster.pools.pool import Pool
from repairgym.cluster.pools.worker import Worker
from repairgym.common import InfrastructureError, InputError
from repairgym.envs import Chat, EnvConfig, GenerationRequest, Messages, Turn

CALLS_PER_WORKER = 8
"""How many calls of single replies share a vLLM. When one ends, its groups go on to be graded and the next starts."""
_KEY = "OPENAI_API_KEY"
T = TypeVar("T")


class RolloutActor(RolloutWorker):
    """A rollout worker that is sent the model's configuration and, later, its weights. It reads no shared disk."""

    def __init__(self, config: RolloutConfig, model_config: str, source: ModelSource, chat: Chat) -> None:
        with tempfile.TemporaryDirectory(prefix="repairgym-model-") as folder:
            Path(folder, "config.json").write_text(model_config)
            self.sampler = make_sampler(config, replace(source, path=folder))
        policy = LocalPolicy(chat, self._loaded, chat.env.max_reply_tokens, config.max_samples, not config.uses_vllm)
        super().__init__(policy, chat.env, config.max_samples)
        self._has_weights = False
        self._frozen_since: int | None = None

    def takes_adapter(self) -> bool:
        return self.sampler.takes_adapter

    def _loaded(self) -> Sampler:
        if not self._has_weights:
            raise InfrastructureError("a rollout worker was asked to sample before it had the policy's weights")
        return self.sampler

    def load_weights(self, weights: Weights) -> float | None:
        """Loads the weights. With a probe, returns the gap between its log-probabilities and the learner's."""
        sampler, adapter = self.sampler, ray.get(weights.adapter)
        are_the_same = weights.frozen_since is not None and weights.frozen_since == self._frozen_since
        needs_chunks = weights.chunks and not (sampler.takes_adapter and are_the_same)
        with sampler.paused():
            sampler.load_weights(weights.version, map(ray.get, weights.chunks) if needs_chunks else None, adapter)
            self._has_weights, self._frozen_since = True, weights.frozen_since
            return None if weights.probe is None else weights.probe.check(sampler.score(weights.probe.token_ids))

    def sleep(self) -> None:
        self.sampler.sleep()

    def transfer(self, method: str, *arguments: Any) -> None:
        self.sampler.transfer(method, *arguments)  # type: ignore[attr-defined]


class FrozenActor(RolloutWorker):
    """A rollout worker for a model that is not trained. `variables` bring it the driver's key for an endpoint."""

    def __init__(self, model: FrozenModel, env: EnvConfig, variables: dict[str, str]) -> None:
        os.environ.update(variables)
        super().__init__(model.open(env), env, model.rollout.max_samples)

    def warm_up(self) -> None:
        if isinstance(self._policy, LocalPolicy):
            self._policy.load_sampler()


class TurnPool(Pool):
    """Rollout workers, which episode workers call directly.

    vLLM and endpoints take turns as they come. With transformers, rounding depends on the batch, so in a run that
    `is_repeatable` each call's episodes go in lock step, and the calls one at a time.
    """

    def __init__(
        self,
        allocation: Allocation,
        factory: Callable[..., RolloutWorker],
        arguments: tuple[Any, ...],
        config: RolloutConfig,
        is_repeatable: bool,
        endpoint_requests: int | None = None,
    ) -> None:
        is_continuous = config.uses_vllm or endpoint_requests is not None
        samples = 2 * endpoint_requests if endpoint_requests else config.max_samples
        self._seconds = 0.0
        self.in_lock_step = is_repeatable and not is_continuous
        self.samples_per_call = samples // CALLS_PER_WORKER if is_continuous else samples
        super().__init__(
            allocation,
            factory,
            arguments,
            deadline=config.deadline_seconds,
            max_concurrency=2,
            direct_calls=1 if self.in_lock_step else samples,
            fatal=(InputError,),
        )

    @property
    def busy_seconds(self) -> float:
        """Between two readings, it grows by the time of the busiest worker."""
        self._seconds += max(self.gather(Call(RolloutWorker.new_busy_seconds)), default=0)
        return self._seconds


class RolloutPool(TurnPool):
    """The workers that sample from the policy. `source` says what weights a `WeightSync` will send them."""

    def __init__(
        self,
        config: RolloutConfig,
        allocation: Allocation,
        model_config: str,
        source: ModelSource,
        chat: Chat,
        is_repeatable: bool = True,
    ) -> None:
        if config.uses_vllm:
            from repairgym.actors.rollout.vllm_adapter import with_merged_ranks

            source = with_merged_ranks(source)
        self.config, self.source, self.chat = config, source, chat
        super().__init__(allocation, RolloutActor, (config, model_config, source, chat), config, is_repeatable)


def frozen_pool(model: FrozenModel, env: EnvConfig, allocation: Allocation, is_repeatable: bool = True) -> TurnPool:
    requests = model.concurrency if model.endpoint else None
    variables = {_KEY: os.environ[_KEY]} if model.endpoint and _KEY in os.environ else {}
    return TurnPool(allocation, FrozenActor, (model, env, variables), model.rollout, is_repeatable, requests)


@dataclass(frozen=True)
class RemotePolicy:
    """One rollout worker, as a `Policy`."""

    worker: Worker
    in_lock_step: bool
    counts: bool = False
    """Whether it asks the worker for counts, to fit code into a prompt. The worker refuses a long one anyway."""

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        return self._ask(Call(RolloutWorker.count_tokens, messages, history), False) if self.counts else 0

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        return enumerate(self._ask(Call(RolloutWorker.take_turns, list(requests)), True))

    def _ask(self, call: Call[T], is_work: bool) -> T:
        try:
            return self.worker.ask(call, is_work)
        except ActorLost as error:  # The episodes' pool would take this for the loss of its own worker.
            ray.kill(self.worker.actor)  # If it has hung, its pool now finds it dead.
            raise InfrastructureError(str(error)) from None

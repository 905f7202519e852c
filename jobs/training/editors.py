"""Pools of frozen models in a run: the editor, which sits between the policy and the executors, and teachers."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from repairgym.actors import EditorConfig, FrozenModel, FrozenWorker, Group
from repairgym.actors.rollout.actor import frozen_pool
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call, Ref, fetch, when_ready
from repairgym.cluster.pools.pool import Pool
from repairgym.envs import GREEDY, Editor, GenerationRequest, Messages, Policy, Turn


@dataclass(frozen=True)
class PooledPolicy:
    """A pool of frozen workers as one policy, for episodes of one turn."""

    pool: Pool
    counter: Policy
    """The same model in the driver, which only counts tokens."""
    batch_size: int

    def count_tokens(self, messages: Messages, history: Sequence[Turn] = ()) -> int:
        return self.counter.count_tokens(messages, history)

    def generate(self, requests: Sequence[GenerationRequest]) -> Iterator[tuple[int, Turn]]:
        order = sorted(range(len(requests)), key=lambda number: self.count_tokens(requests[number].messages))
        batches = [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]
        calls = [self.pool.submit(Call(FrozenWorker.generate, [requests[at] for at in batch])) for batch in batches]
        for batch, call in zip(batches, calls, strict=True):
            yield from zip(batch, fetch(call.result()), strict=True)


class Editors:
    """The editor's pool. It holds one model at a time, and none until a stage needs one."""

    def __init__(self, config: EditorConfig, allocation: Allocation) -> None:
        self.config, self._allocation = config, allocation
        self._model: FrozenModel | None = None
        self._pool: Pool | None = None

    @property
    def busy_seconds(self) -> float:
        return self._pool.busy_seconds if self._pool else 0.0

    @property
    def pool(self) -> Pool:
        assert self._pool is not None
        return self._pool

    def start(self, model: FrozenModel) -> Editor:
        """From now on, the policy's feedback goes to this model."""
        env = self.config.env
        if self._pool is None or model != self._model:
            self.close()
            self._model, self._pool = model, frozen_pool(model, env, self._allocation)
            if 0 < self._allocation.gpus < 1:  # vLLM measures the GPU's free memory, so no other role may be loading.
                self._pool.wait_until_ready()
                self._pool.broadcast(Call(FrozenWorker.warm_up))
        return Editor(PooledPolicy(self._pool, model.open(env), model.rollout.max_samples), env)

    def edit(self, groups: Sequence[Future[Ref[Group]]], seeds: list[int], *, greedy: bool) -> list[Future[Ref[Group]]]:
        call = Call(FrozenWorker.edit_groups, GREEDY if greedy else self.config, seeds, *map(when_ready, groups))
        return self.pool.scatter(call, len(groups))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

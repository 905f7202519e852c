"""The editor's pool, which sits between the policy and the executor."""

from collections.abc import Sequence
from concurrent.futures import Future

from repairgym.actors.rollout.actor import frozen_pool
from repairgym.actors.rollout.frozen import EditorConfig, FrozenModel
from repairgym.cluster.calls import Call
from repairgym.cluster.host import Ref
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pool import Pool
from repairgym.envs.editor import GREEDY


class Editors:
    """It holds one model at a time, and none until a stage needs one."""

    def __init__(self, config: EditorConfig, allocation: Allocation) -> None:
        self._config, self._allocation = config, allocation
        self._model: FrozenModel | None = None
        self._pool: Pool | None = None

    @property
    def busy_seconds(self) -> float:
        return self._pool.busy_seconds if self._pool else 0.0

    def use(self, model: FrozenModel) -> Pool:
        if self._pool is None or model != self._model:
            self.close()
            self._model, self._pool = model, frozen_pool(model, self._config.env, self._allocation)
            if 0 < self._allocation.gpus < 1:  # vLLM measures the GPU's free memory, so no other role may be loading.
                self._pool.wait_until_ready()
                self._pool.broadcast(Call("warm_up"))
        return self._pool

    def edit(self, groups: Sequence[Future[Ref]], seeds: Sequence[int], *, greedy: bool) -> list[Future[Ref]]:
        assert self._pool is not None
        return self._pool.scatter(Call("edit", (GREEDY if greedy else self._config, seeds, *groups)), len(groups))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = None

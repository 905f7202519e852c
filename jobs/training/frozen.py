"""The models that a run asks but does not train: its editor, its adviser and its teachers."""

from repairgym.actors import FrozenModel
from repairgym.actors.episodes.worker import Player
from repairgym.actors.rollout.actor import FrozenActor, TurnPool, frozen_pool
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call
from repairgym.envs import Env


class FrozenRole:
    """One role's rollout workers. They hold one model at a time, and none until a stage needs one."""

    def __init__(self, allocation: Allocation, env: Env, is_repeatable: bool = True) -> None:
        self._allocation, self._env, self._is_repeatable = allocation, env, is_repeatable
        self._model: FrozenModel | None = None
        self.player: Player[TurnPool] | None = None

    def start(self, model: FrozenModel) -> Player[TurnPool]:
        if self.player is None or model != self._model:
            self.close()
            pool = frozen_pool(model, self._env.config, self._allocation, self._is_repeatable)
            self._model, self.player = model, Player(pool, self._env)
            if 0 < self._allocation.gpus < 1:  # vLLM measures the GPU's free memory, so no other role may be loading.
                pool.wait_until_ready()
                pool.broadcast(Call(FrozenActor.warm_up))
        return self.player

    def close(self) -> None:
        if self.player is not None:
            self.player.model.close()
        self.player = None

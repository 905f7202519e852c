"""Keeps the rollout workers' weights equal to the learner's."""

import contextlib
from collections.abc import Iterator
from typing import Any

from repairgym.actors.learner.actor import LearnerGroup
from repairgym.actors.rollout.actor import RolloutActor, RolloutPool
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.transfer import Backend, Route
from repairgym.cluster.plan import Allocation
from repairgym.cluster.pools.calls import Call

_PROBE_TEXT = "The function below should add two numbers.\n\ndef add(a, b):\n    return a - b\n\nIt subtracts them.\n"
_PROBE_TOKENS = 64


def choose_transfer(config: RolloutConfig, rollout: Allocation, learner: Allocation) -> Backend | None:
    """Chooses a backend, or None for the object store.

    IPC needs each worker on a GPU of the learner's. NCCL refuses two members on one GPU, be they workers or a rank.
    """
    if config.weight_transfer != "auto" or not (config.uses_vllm and rollout.gpus and learner.gpus):
        return None
    ours, theirs = set(rollout.bundle_indices), set(learner.bundle_indices)
    if ours and ours <= theirs:
        return "ipc"
    has_own_gpus = len(ours) == len(rollout.bundle_indices) and not ours & theirs
    return "nccl" if has_own_gpus and (rollout.gpus >= 1 or learner.gpus == 1) else None


class WeightSync:
    """Sends weights from the learner to a rollout pool, which may then differ from it by `max_gap` nats a token."""

    def __init__(self, learner: LearnerGroup, rollout: RolloutPool, max_gap: float = 0.1) -> None:
        self._learner, self._rollout, self._has_frozen_weights = learner, rollout, False
        self._probe = rollout.chat.encode(_PROBE_TEXT * 2)[: min(_PROBE_TOKENS, rollout.source.max_tokens - 1)], max_gap

    def sync_weights(self, *, verify: bool = True) -> float | None:
        """Gives every worker the learner's current weights. A worker that starts later gets them too.

        Replies under way pause, and go on under the new weights. With `verify`, each worker first compares itself with
        the learner on a short text, and the largest gap is returned.
        """
        self._rollout.set_catch_up(self.catch_up)
        gaps: list[float | None] = []
        while not gaps:  # If every worker has just died, it waits for the next.
            self._rollout.wait_until_ready(1)
            gaps = self._send(verify)
        return max((gap for gap in gaps if gap is not None), default=None)

    def _send(self, verify: bool) -> list[float | None]:
        pool, transfer = self._rollout, self._rollout.source.transfer
        with pool.without_joins():
            if transfer and not self._has_frozen_weights and (receivers := tuple(pool.living_actors())):
                takes_adapter = any(pool.gather(Call(RolloutActor.takes_adapter)))
                self._has_frozen_weights = takes_adapter and pool.source.lora is not None
                route = Route(transfer, receivers, max(int(pool.config.gpus), 1), pool.config.dtype == "float32")
                self._learner.send_between_gpus(route, merged=not takes_adapter)
            weights = self._learner.export(self._probe if verify else None, with_chunks=not transfer)
            return pool.gather(Call(RolloutActor.load_weights, weights))

    def detach(self) -> None:
        """Stops sending weights to workers that start, because the learner is about to load another model."""
        self._rollout.set_catch_up(None)
        self._has_frozen_weights = False

    def catch_up(self) -> Call[Any]:
        return Call(RolloutActor.load_weights, self._learner.export(self._probe))

    @contextlib.contextmanager
    def sleep_for_training(self) -> Iterator[None]:
        """Puts workers that share GPUs with the learner to sleep, so that it has their memory for a step.

        They may drop their weights, so `sync_weights` must come before they sample again.
        """
        if self._rollout.config.sleep:
            self._rollout.broadcast(Call(RolloutActor.sleep))
        yield
        if self._rollout.config.sleep:
            self._learner.ranks.release_memory()

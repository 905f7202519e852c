"""The learner's end of vLLM's own weight transfer, a NCCL broadcast from rank 0 to every rollout GPU."""

import socket
from collections.abc import Iterator
from typing import Any

import ray
from torch import Tensor
from vllm.distributed.weight_transfer import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

from repairgym.actors.learner.weights import Weight
from repairgym.cluster.host import await_all


class GpuSender(WeightSource):  # type: ignore[misc]
    """It is both vLLM's source of weights and its client for the rollout actors."""

    def __init__(self, receivers: list[Any], gpus_each: int, rank: int, deadline: float) -> None:
        self._receivers, self._gpus_each, self._deadline = receivers, gpus_each, deadline
        self._weights: list[Weight] = []
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as probe:
            port = probe.getsockname()[1]
        world_size = 1 + len(receivers) * gpus_each
        info = NCCLTrainerInitInfo(master_address=host, master_port=port, world_size=world_size, rank=rank)
        self._engine = NCCLTrainerWeightTransferEngine.trainer_init(info, client=self, source=self)

    @classmethod
    def reuse(cls, old: "GpuSender | None", receivers: list[Any], gpus_each: int, rank: int, deadline: float) -> Any:
        """The group is formed again when a rollout worker has been replaced."""
        if old is not None and old._receivers == receivers:
            return old
        if old is not None:
            old._engine.shutdown()
        return cls(receivers, gpus_each, rank, deadline)

    def send(self, weights: list[Weight]) -> None:
        self._weights = weights
        self._engine.send_weights()

    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(weight.name, weight.parameter.dtype, weight.shape) for weight in self._weights]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((weight.name, weight.gather().cuda()) for weight in self._weights)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        # Each actor is an engine of its own, so each needs its own range of ranks.
        offsets = [1 + number * self._gpus_each for number in range(len(self._receivers))]
        self._tell("init_weight_transfer_engine", [({**init_info, "rank_offset": offset},) for offset in offsets])

    def shutdown_weight_transfer_engine(self) -> None:
        """Nothing is sent: the old group may have a dead member, and the living ones are about to join a new one."""

    def start_weight_update(self) -> None:
        self._tell("start_weight_update", [()] * len(self._receivers))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._tell("update_weights", [(update_info,)] * len(self._receivers))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._tell("finish_weight_update", [()] * len(self._receivers))

    def _tell(self, method: str, arguments: list[tuple[Any, ...]]) -> None:
        refs = [
            receiver.call.remote("transfer", 0, method, *own)
            for receiver, own in zip(self._receivers, arguments, strict=True)
        ]
        await_all(refs, self._deadline, f"vLLM's {method}")

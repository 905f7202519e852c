"""The learner's end of vLLM's own transfer of weights from device to device.

With `nccl`, rank 0 broadcasts to GPUs that the rollout workers have to themselves. With `ipc`, each worker copies from
the memory of the rank that shares its GPU.
"""

import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo, IPCTrainerWeightTransferEngine
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

from repairgym.actors.learner.weights import Weight
from repairgym.actors.models import reloadable_tensors
from repairgym.actors.transfer import Route
from repairgym.rewards.loading.low_rank import merge

CallWorkers = Callable[[str, Sequence[tuple[Any, ...]]], None]
"""Calls a method of vLLM's workers in every rollout actor, each with its own arguments, and waits."""
_LEAST_BUFFER_BYTES = 256 << 20


class GpuSender:
    """Sends the weights, and holds none between updates. Every rank has one, since under ZeRO-3 all must gather."""

    def __init__(self, route: Route, rank: int, host: str, call_workers: CallWorkers) -> None:
        self.route, self._source = route, _Source(route.in_float32)
        client = _Client(route, call_workers)
        # vLLM moves a thread to a new CUDA stream when it first needs one, unless the thread has chosen its own.
        torch.cuda.set_stream(torch.cuda.current_stream())
        if route.backend == "ipc":
            info = IPCTrainerInitInfo(rank=rank, packed=True)
            self._engine = IPCTrainerWeightTransferEngine.trainer_init(info, client=client, source=self._source)
            return
        with socket.create_server((host, 0)) as probe:
            address = {"master_address": host, "master_port": probe.getsockname()[1]}
        # Unpacked, the tensors are sent in order on the learner's own stream, and need no buffers at either end.
        info = NCCLTrainerInitInfo(**address, world_size=1 + route.num_gpus, rank=rank, packed=False)
        self._engine = NCCLTrainerWeightTransferEngine.trainer_init(info, client=client, source=self._source)

    def send(self, network: Any, weights: list[Weight], merged: bool) -> None:
        """Sends one update. `merged` says whether the adapter is added to the weights."""
        self._source.network, self._source.weights, self._source.merged = network, weights, merged
        empty = self._source.empty_tensors()
        self._engine.packed_buffer_size_bytes = max(_LEAST_BUFFER_BYTES, *(each.nbytes for _, each in empty))
        try:
            torch.cuda.synchronize()  # DeepSpeed may still be writing the step's weights, on streams of its own.
            self._engine.send_weights()
        finally:
            self._source.network, self._source.weights = None, []

    def close(self) -> None:
        self._engine.shutdown()


class _Source(WeightSource):  # type: ignore[misc]
    """The weights of one update, under the names that vLLM loads."""

    network: Any = None
    weights: Sequence[Weight] = ()
    merged = True

    def __init__(self, in_float32: bool) -> None:
        self._dtype = torch.float32 if in_float32 else None

    def empty_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return (
            (w.name, torch.empty(w.shape, dtype=self._dtype or w.source.dtype, device="meta")) for w in self.weights
        )

    def metadata(self) -> list[ParamMeta]:
        return [ParamMeta(name, each.dtype, tuple(each.shape)) for name, each in self._converted(self.empty_tensors())]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self._converted((weight.name, self._gather(weight)) for weight in self.weights)

    def _gather(self, weight: Weight) -> Tensor:
        whole = weight.gather().to(dtype=self._dtype)
        return merge(whole, *weight.factors()) if self.merged and weight.adapter is not None else whole

    def _converted(self, tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            yield from reloadable_tensors(self.network, {name: tensor})


class _Client:
    """What vLLM's sender calls to reach the rollout workers."""

    def __init__(self, route: Route, call_workers: CallWorkers) -> None:
        self._route, self._call_workers = route, call_workers

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Has each worker join the new group, after it has left any earlier one."""
        self._call_all("shutdown_weight_transfer_engine")
        # Each actor is an engine of its own, so in a NCCL group each needs its own range of ranks.
        offsets = range(1, 1 + self._route.num_gpus, self._route.gpus_each)
        own = [{"rank_offset": offset} if self._route.backend == "nccl" else {} for offset in offsets]
        self._call_workers("init_weight_transfer_engine", [(init_info | each,) for each in own])

    def shutdown_weight_transfer_engine(self) -> None:
        """Nothing is sent, because the old group may have a dead member."""

    def start_weight_update(self) -> None:
        self._call_all("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._call_all("update_weights", update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call_all("finish_weight_update")

    def _call_all(self, method: str, *arguments: Any) -> None:
        self._call_workers(method, [arguments] * len(self._route.receivers))

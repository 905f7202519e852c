"""Joins the ranks, and holds all our use of DeepSpeed's settings and internals."""

import logging
import math
import os
import socket
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed

from repairgym.actors.learner.config import LearnerConfig, Optimization

T = TypeVar("T")


def listen(host: str) -> socket.socket:
    """Opens rank 0's socket before the other ranks are told its port, so that no other job can take that."""
    return socket.create_server((host, 0))


def join(config: LearnerConfig, rank: int, address: tuple[str, int], listener: socket.socket | None) -> None:
    """Forms the process group. Rank 0 waits for the others at `address`, on its `listener`."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(config.ranks), LOCAL_RANK="0")  # A rank sees one GPU.
    os.environ["LOCAL_SIZE"] = "1"  # Otherwise ZeRO-3 on a CPU runs numactl at every reduction, to count devices.
    os.environ["DS_ACCELERATOR"] = "cuda" if config.gpus else "cpu"
    if address[0] == "127.0.0.1":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU DeepSpeed compiles a shared-memory all-reduce at start-up, which is slow and needs a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    timeout = timedelta(seconds=config.deadline_seconds)
    descriptor = None if listener is None else listener.detach()
    store = torch.distributed.TCPStore(*address, config.ranks, rank == 0, timeout, master_listen_fd=descriptor)
    backend = "nccl" if config.gpus else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=config.ranks, timeout=timeout)
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def from_all_ranks(own: T) -> list[T]:
    """Gathers a small value from every rank."""
    gathered = [own] * torch.distributed.get_world_size()
    if len(gathered) > 1:
        torch.distributed.all_gather_object(gathered, own)
    return gathered


def sum_over_ranks(own: Mapping[str, Any]) -> dict[str, float]:
    """Sums named numbers. A rank may lack some of the names."""
    each = from_all_ranks({name: float(value) for name, value in own.items()})
    return {name: sum(other.get(name, 0.0) for other in each) for numbers in each for name in numbers}


def device_of(config: LearnerConfig) -> torch.device:
    return torch.device("cuda", 0) if config.gpus else torch.device("cpu")


def dtype_of(config: LearnerConfig) -> torch.dtype:
    return torch.bfloat16 if config.dtype == "bfloat16" else torch.float32


def deepspeed_settings(config: LearnerConfig, optimization: Optimization) -> dict[str, Any]:
    is_half = dtype_of(config) == torch.bfloat16
    # Without ZeRO, DeepSpeed keeps no float32 weights and gradients beside bfloat16 ones.
    zero: dict[str, Any] = {"stage": max(config.zero_stage, int(is_half))}
    if not config.gpus:  # The default buckets take gigabytes.
        zero |= {"reduce_bucket_size": 1 << 24, "allgather_bucket_size": 1 << 24, "overlap_comm": False}
    elif config.zero_stage == 3:
        zero["overlap_comm"] = False  # DeepSpeed allows it with caller-managed accumulation in stage 2 only.
    if config.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": bool(config.gpus)}
    if config.offload == "all":
        zero["offload_param"] = {"device": "cpu", "pin_memory": bool(config.gpus)}
    return {
        "train_micro_batch_size_per_gpu": 1,
        # Micro-batches follow a token budget, so we say when a step ends.
        "managed_gradient_accumulation": False,
        "gradient_clipping": optimization.max_grad_norm,
        "bf16": {"enabled": is_half, "check_grad_overflow": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


def start_engine(networks: torch.nn.Module, optimizer: torch.optim.Optimizer, settings: dict[str, Any]) -> Any:
    import deepspeed

    engine, *_ = deepspeed.initialize(model=networks, optimizer=optimizer, config=settings)
    if not engine.zero_optimization():
        engine.enable_backward_allreduce = False  # `apply_gradients` does it, as it needs the sum before the step.
    return engine


def apply_gradients(engine: Any) -> float | None:
    """Takes the optimizer step, and returns the gradient's norm before clipping. If that is not finite, returns None.

    ZeRO skips such a step without a word, and without ZeRO the step would put NaN into every weight.
    """
    if engine.zero_optimization():
        engine.step()
        return float(engine.get_global_grad_norm()) if engine.was_step_applied() else None
    if torch.distributed.get_world_size() > 1:
        engine.buffered_allreduce_fallback()  # Outside `step`, `allreduce_gradients` does nothing.
    norm = torch.nn.utils.get_total_norm([each.grad for each in engine.parameters() if each.grad is not None]).item()
    if not math.isfinite(norm):
        engine.zero_grad()
        return None
    engine.step()
    return float(norm)

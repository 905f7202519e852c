"""Joins the ranks, and holds all our use of DeepSpeed's settings and internals."""

import contextlib
import logging
import math
import os
import socket
import warnings
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed

from repairgym.actors.collectives import ALONE, RankSet
from repairgym.actors.learner.config import LearnerConfig, Optimization
from repairgym.actors.learner.modeling.tiles import MLP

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
    # Nothing else reads this table, and DeepSpeed would run the compiler for a second to fill it.
    deepspeed.ops.__compatible_ops__ = {}
    timeout = timedelta(seconds=config.deadline_seconds)
    descriptor = None if listener is None else listener.detach()
    store = torch.distributed.TCPStore(*address, config.ranks, rank == 0, timeout, master_listen_fd=descriptor)
    backend = "nccl" if config.gpus else "gloo"
    # A group that is bound to its GPU makes every later group by splitting itself. DeepSpeed binds its own only if it
    # has several ranks, because CUDA can fail in a lone rank's split, and so do we.
    bound = device_of(config) if config.gpus and config.ranks > 1 else None
    torch.distributed.init_process_group(
        backend, store=store, rank=rank, world_size=config.ranks, timeout=timeout, device_id=bound
    )
    if config.gpus and bound is None:
        torch.distributed.barrier(device_ids=[0])  # NCCL remembers the device, so later barriers need not guess it.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    deepspeed.init_distributed(backend, auto_mpi_discovery=False, verbose=False)


def from_all_ranks(own: T) -> list[T]:
    """Gathers a small value from every rank."""
    gathered = [own] * torch.distributed.get_world_size()
    if len(gathered) > 1:
        torch.distributed.all_gather_object(gathered, own)
    return gathered


def rank_set(size: int, config: LearnerConfig) -> RankSet:
    """This rank's set, when all are divided into sets of `size` consecutive ones. Every rank must ask."""
    return ALONE if size == 1 else _rank_set(size, config.deadline_seconds, torch.distributed.group.WORLD)


@cache
def _rank_set(size: int, seconds: float, world: object) -> RankSet:
    group, _ = torch.distributed.new_subgroups(size, timeout=timedelta(seconds=seconds))
    return RankSet(size, torch.distributed.get_rank(group), group)


def device_of(config: LearnerConfig) -> torch.device:
    return torch.device("cuda", 0) if config.gpus else torch.device("cpu")


def dtype_of(config: LearnerConfig) -> torch.dtype:
    return torch.bfloat16 if config.dtype == "bfloat16" else torch.float32


def deepspeed_settings(config: LearnerConfig, optimization: Optimization) -> dict[str, Any]:
    is_half = dtype_of(config) == torch.bfloat16
    # Without ZeRO, DeepSpeed keeps no float32 weights and gradients beside bfloat16 ones.
    zero: dict[str, Any] = {"stage": max(config.zero_stage, int(is_half))}
    zero["overlap_comm"] = config.zero_stage >= 2  # Lower stages reduce gradients only once the backward pass is over.
    if not config.gpus:  # The default buckets take gigabytes.
        zero |= {"reduce_bucket_size": 1 << 24, "allgather_bucket_size": 1 << 24}
    if config.gather_ranks is not None:
        zero["zero_hpz_partition_size"] = config.gather_ranks
    if config.mlp_tile_tokens is not None:  # An MLP's weights are then gathered once, however many tiles a rank has.
        zero["leaf_module"] = {"name_suffixes": [MLP]}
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


def allow_sharded_loading() -> None:
    """Must come before each model is loaded. With `gather_ranks`, DeepSpeed would refuse to load a second one."""
    from deepspeed.utils import groups

    groups._ZERO_PARAM_INTRA_PARALLEL_GROUP = None


def expert_group_of(parameter: torch.nn.Parameter) -> dict[str, Any]:
    """Tells DeepSpeed if a parameter is a slice of the experts, and returns what its optimizer group must say."""
    if (ranks := getattr(parameter, "expert_ranks", None)) is None:
        return {}
    from deepspeed.utils import groups

    groups._create_expert_and_data_parallel(ranks.size)
    vars(parameter).update(allreduce=False, group_name=f"ep_size_{ranks.size}")
    return {"moe": True, "name": f"ep_size_{ranks.size}"}


def start_engine(networks: torch.nn.Module, optimizer: torch.optim.Optimizer, settings: dict[str, Any]) -> Any:
    import deepspeed

    if any(group.get("moe") for group in optimizer.param_groups):
        networks.add_module("expert_marker", _expert_marker())
    with contextlib.redirect_stdout(None):  # In bfloat16 it prints its memory, whatever the level of its log.
        engine, *_ = deepspeed.initialize(model=networks, optimizer=optimizer, config=settings)
    engine.has_moe_layers = False  # Its checkpoints of experts are for its own layers. ZeRO's shards hold ours.
    if not engine.zero_optimization():
        engine.enable_backward_allreduce = False  # `apply_gradients` does it, as it needs the sum before the step.
    return engine


def _expert_marker() -> torch.nn.Module:
    """An empty layer. ZeRO reduces an expert's gradient among only its copies if it finds a layer of this class."""
    from deepspeed.moe.layer import MoE

    marker: torch.nn.Module = MoE.__new__(MoE)
    torch.nn.Module.__init__(marker)
    vars(marker).update(num_experts=0, set_deepspeed_parallelism=lambda *_: None)
    return marker


def load_checkpoint(engine: Any, folder: str, tag: str) -> dict[str, Any] | None:
    """Loads the weights and the optimizer. Returns our own part of the state, or None if there is no checkpoint."""
    path, saved = engine.load_checkpoint(folder, tag, load_module_strict=False)
    if path is not None and hasattr(engine.module, "expert_marker"):
        engine.optimizer.update_lp_params()  # A rank's experts are only in ZeRO's float32 shards.
    return None if path is None else dict(saved)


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

"""Finds out what hardware a run has: this machine's, or that of a Ray cluster."""

import os
import subprocess
from dataclasses import dataclass, replace
from importlib import metadata

from repairgym.cluster.plan import node_resources
from repairgym.common.limits import usable_memory

GIB = 1 << 30
_USUAL_GPU_GIB = 80


@dataclass(frozen=True)
class Gpu:
    """A GPU, as the driver describes it."""

    name: str
    memory: float
    """In bytes."""
    has_bfloat16: bool = True


@dataclass(frozen=True)
class Machine:
    """The hardware that a plan is made for."""

    gpus_by_node: tuple[int, ...] = ()
    gpu: Gpu | None = None
    """The smallest GPU, or None if there is none that torch can use."""
    host_memory: float | None = None
    """In bytes. With several nodes, it is that of the smallest one with GPUs, as Ray counts it."""

    @property
    def num_gpus(self) -> int:
        return sum(self.gpus_by_node)

    def with_at_least(self, count: int, memory_gib: float | None) -> "Machine":
        """The machine to plan for, if GPUs are wanted that are not there yet. They are taken to be 8 to a node."""
        gpu = self.gpu or Gpu("GPU", _USUAL_GPU_GIB * GIB)
        gpu = gpu if memory_gib is None else replace(gpu, memory=memory_gib * GIB)
        if count > self.num_gpus:
            return Machine(tuple(min(count - start, 8) for start in range(0, count, 8)), gpu)
        return replace(self, gpu=gpu) if count or self.gpu else Machine(host_memory=self.host_memory)


def installed_gpus() -> list[Gpu]:
    """Lists the GPUs with `nvidia-smi`, so that torch is not imported."""
    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.splitlines()
        rows = [line.rsplit(", ", 2) for line in lines]
        return [Gpu(name, float(mebibytes) * 2**20, float(capability) >= 8) for name, mebibytes, capability in rows]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def torch_is_cpu_only() -> bool:
    return metadata.version("torch").endswith("+cpu")


def this_machine() -> Machine:
    """Describes this machine, without starting Ray."""
    count = len(installed_gpus())
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        count = min(count, sum(name not in ("", "-1") for name in visible.split(",")))
    return Machine((count,), _usable_gpu() if count else None, usable_memory())


def ray_cluster() -> Machine:
    """Describes the cluster. Ray counts GPUs but does not know their memory, so each GPU node is asked."""
    from repairgym.cluster.pools.calls import ask_gpu_nodes

    nodes = node_resources()
    with_gpus = [node for node in nodes if node.get("GPU")]
    gpus: list[Gpu] = list(filter(None, ask_gpu_nodes(_usable_gpu, "the nodes to describe their GPUs")))
    smallest = min(gpus, key=lambda gpu: gpu.memory, default=None)
    sizes = [node.get("memory", 0) + node.get("object_store_memory", 0) for node in with_gpus]
    host_memory = usable_memory() if len(nodes) == 1 else min(sizes, default=None)
    return Machine(tuple(int(node["GPU"]) for node in with_gpus), smallest, host_memory)


def _usable_gpu() -> Gpu | None:
    return None if torch_is_cpu_only() else min(installed_gpus(), key=lambda gpu: gpu.memory, default=None)

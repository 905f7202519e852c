"""Which resources each role gets, and whether the cluster has them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from repairgym.cluster.errors import DoesNotFit

_RELEASE_SECONDS = 5
SHARED_CPUS = 0.1
"""What a worker reserves when it asks for nothing. Roles mostly take turns, so each may use all of a node's cores."""


@dataclass(frozen=True)
class Demand:
    role: str
    workers: int
    cpus: float | None = None
    gpus: float = 0


@dataclass(frozen=True)
class Allocation:
    role: str
    workers: int
    cpus: float
    gpus: float
    threads: int

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {})}


def node_resources() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def make_plan(demands: Sequence[Demand], nodes: Sequence[Mapping[str, float]]) -> dict[str, Allocation]:
    """Raises DoesNotFit, with need against supply."""
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU")] or [1]
    plan = {}
    for demand in demands:
        threads = int(demand.cpus or min(min(cores), sum(cores) // demand.workers))
        plan[demand.role] = Allocation(
            demand.role, demand.workers, demand.cpus or SHARED_CPUS, demand.gpus, max(threads, 1)
        )
    for resource in ("GPU", "CPU"):
        needs = {role: share.workers * share.bundle.get(resource, 0) for role, share in plan.items()}
        supply = sum(node.get(resource, 0) for node in nodes)
        if sum(needs.values()) > supply + 1e-9:
            detail = ", ".join(f"{role} {need:g}" for role, need in needs.items() if need)
            raise DoesNotFit(
                f"the job needs {sum(needs.values()):g} {resource}s ({detail}); the cluster has {supply:g}"
            )
    _check_placement(list(plan.values()), nodes)
    return plan


def _check_placement(allocations: list[Allocation], nodes: Sequence[Mapping[str, float]]) -> None:
    """Largest first, each worker on the node with the most room."""
    free = [{name: node.get(name, 0) for name in ("GPU", "CPU")} for node in nodes]
    for share in sorted(allocations, key=lambda share: (-share.gpus, -share.cpus)):
        for _ in range(share.workers):
            fitting = [node for node in free if all(node[name] + 1e-9 >= need for name, need in share.bundle.items())]
            if not fitting:
                room = "; ".join(f"{node['CPU']:g} CPUs and {node['GPU']:g} GPUs" for node in free[:8])
                raise DoesNotFit(
                    f"each {share.role} worker needs {share.cpus:g} CPUs and {share.gpus:g} GPUs on one node; "
                    f"the nodes have {room} left"
                )
            node = max(fitting, key=lambda node: (node["GPU"] if share.gpus else -node["GPU"], node["CPU"]))
            for name, need in share.bundle.items():
                node[name] -= need


def check_free(plan: Mapping[str, Allocation]) -> None:
    """Raises DoesNotFit if other jobs hold what the plan needs for longer than a moment."""
    import ray

    deadline = time.monotonic() + _RELEASE_SECONDS
    for resource in ("GPU", "CPU"):
        need = sum(share.workers * share.bundle.get(resource, 0) for share in plan.values())
        while (free := ray.available_resources().get(resource, 0)) + 1e-3 < need:
            if time.monotonic() > deadline:
                raise DoesNotFit(f"the job needs {need:g} {resource}s; other jobs leave {free:g} free")
            time.sleep(0.2)

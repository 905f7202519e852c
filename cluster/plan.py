"""Which resources each role gets, and whether the cluster has them."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from repairgym.cluster.errors import DoesNotFit

_RELEASE_SECONDS = 5
WAIT_SECONDS = 180
SANDBOX = "sandbox"
"""A node's resource: its cores that are set aside for running tests."""
_UNITS = {"GPU": "GPUs", "CPU": "CPUs", SANDBOX: "sandbox cores"}
SHARED_CPUS = 0.1
"""What a worker reserves when it asks for nothing. Roles mostly take turns, so each may use all of a node's cores."""


@dataclass(frozen=True)
class Demand:
    """The workers that a role asks for, and the resources of each."""

    role: str
    workers: int
    cpus: float | None = None
    gpus: float = 0
    dedicated: bool | None = False
    """Whether it takes its cores from the nodes' `sandbox` resource. None: if any node offers that."""


@dataclass(frozen=True)
class Allocation:
    """The resources that each of a role's workers gets, and where."""

    role: str
    workers: int
    cpus: float
    gpus: float
    threads: int
    dedicated: bool = False
    run: str = "repairgym"
    """The run's name, which labels its actors and their metrics."""
    wait_seconds: float = WAIT_SECONDS
    """How long the role may be without a node."""
    placement: Any = None
    """The placement group that holds its resources, once they are reserved."""
    bundle_indices: tuple[int, ...] = ()
    """Which of that group's bundles each worker is in. Workers in one bundle share its GPU."""
    node: str | None = None
    """The id of the one node that its workers must be on, if any."""

    @property
    def bundle(self) -> dict[str, float]:
        return {SANDBOX if self.dedicated else "CPU": self.cpus, **({"GPU": self.gpus} if self.gpus else {})}


def node_resources() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def beside_the_driver(role: str, run: str) -> Allocation:
    """One worker on this node, which reserves nothing. It reaches whatever the driver does, such as localhost."""
    import ray

    return Allocation(role, 1, 0, 0, 1, run=run, node=ray.get_runtime_context().get_node_id())


def make_plan(
    demands: Sequence[Demand], nodes: Sequence[Mapping[str, float]], run: str = "repairgym", wait_seconds: float = 0
) -> dict[str, Allocation]:
    """Allocates each role's resources. Raises DoesNotFit if they are lacking, unless the run will wait for nodes."""
    plan, has_sandbox = {}, any(node.get(SANDBOX) for node in nodes)
    for demand in demands:
        dedicated = has_sandbox if demand.dedicated is None else demand.dedicated
        resource = SANDBOX if dedicated else "CPU"
        cores = [int(node[resource]) for node in nodes if node.get(resource)] or [1]
        threads = max(int(demand.cpus or min(min(cores), sum(cores) // demand.workers)), 1)
        sizes = (demand.workers, SHARED_CPUS if demand.cpus is None else demand.cpus, demand.gpus, threads)
        plan[demand.role] = Allocation(demand.role, *sizes, dedicated, run, max(wait_seconds, WAIT_SECONDS))
    if not wait_seconds:
        _check_totals(plan, nodes)
        _check_placement(list(plan.values()), nodes)
    return plan


def _check_totals(plan: Mapping[str, Allocation], nodes: Sequence[Mapping[str, float]]) -> None:
    for resource, unit in _UNITS.items():
        needs = {role: allocation.workers * allocation.bundle.get(resource, 0) for role, allocation in plan.items()}
        supply = sum(node.get(resource, 0) for node in nodes)
        if sum(needs.values()) > supply + 1e-9:
            detail = ", ".join(f"{role} {need:g}" for role, need in needs.items() if need)
            raise DoesNotFit(f"the job needs {sum(needs.values()):g} {unit} ({detail}); the cluster has {supply:g}")


def _check_placement(allocations: list[Allocation], nodes: Sequence[Mapping[str, float]]) -> None:
    """Raises DoesNotFit unless all workers fit when the largest goes first, to the node with the most room."""
    free = [{name: node.get(name, 0) for name in _UNITS} for node in nodes]
    for allocation in sorted(allocations, key=lambda allocation: (-allocation.gpus, -allocation.cpus)):
        cores = next(iter(allocation.bundle))
        for _ in range(allocation.workers):
            fitting = [
                node for node in free if all(node[name] + 1e-9 >= need for name, need in allocation.bundle.items())
            ]
            if not fitting:
                room = "; ".join(describe({name: node[name] for name in allocation.bundle}) for node in free[:8])
                needs = describe(allocation.bundle)
                raise DoesNotFit(f"each {allocation.role} worker needs {needs} on one node; the nodes have {room} left")
            node = max(fitting, key=lambda node: (node["GPU"] if allocation.gpus else -node["GPU"], node[cores]))
            for name, need in allocation.bundle.items():
                node[name] -= need


def check_free(plan: Mapping[str, Allocation]) -> None:
    """Raises DoesNotFit if other jobs hold what the plan needs for longer than a moment."""
    import ray

    deadline = time.monotonic() + _RELEASE_SECONDS
    for resource, unit in _UNITS.items():
        need = sum(allocation.workers * allocation.bundle.get(resource, 0) for allocation in plan.values())
        while (free := ray.available_resources().get(resource, 0)) + 1e-3 < need:
            if time.monotonic() > deadline:
                raise DoesNotFit(f"the job needs {need:g} {unit}; other jobs leave {free:g} free")
            time.sleep(0.2)


def describe(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {_UNITS[name]}" for name, amount in resources.items())

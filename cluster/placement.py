"""Reserves a run's GPUs as one placement group, so that they are taken all together or not at all."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from repairgym.cluster.errors import ClusterError
from repairgym.cluster.plan import Allocation, describe

_DIGITS = 4  # Ray counts resources in ten-thousandths.


def pack(plan: Mapping[str, Allocation]) -> tuple[list[dict[str, float]], dict[str, tuple[int, ...]]]:
    """The bundles, and for each role the bundle of each of its workers.

    Workers with a fraction of a GPU share a bundle, and so are on one device. A role's own workers share one only if no
    other has room. The learner is placed first and the samplers next, so that they meet on the same GPUs.
    """
    bundles: list[dict[str, float]] = []
    indices: dict[str, list[int]] = {role: [] for role in plan}
    for allocation in sorted(plan.values(), key=lambda allocation: (allocation.role != "learner", -allocation.gpus)):
        for _ in range(allocation.workers):
            shared = [n for n, bundle in enumerate(bundles) if 0 < allocation.gpus <= 1 - bundle.get("GPU", 1) + 1e-9]
            index = min(shared, key=Counter(indices[allocation.role]).__getitem__, default=len(bundles))
            if index == len(bundles):
                bundles.append({})
            for name, amount in allocation.bundle.items():
                bundles[index][name] = round(bundles[index].get(name, 0) + amount, _DIGITS)
            indices[allocation.role].append(index)
    return bundles, {role: tuple(own) for role, own in indices.items()}


class Reservation:
    """A placement group for the roles that have GPUs and no reservation yet, or for `every_role`.

    Its `plan` puts their actors in those places. The request is made at once, and `wait` waits for it to be granted.
    """

    def __init__(self, plan: Mapping[str, Allocation], *, every_role: bool = False) -> None:
        from ray.util.placement_group import placement_group

        self._held = {role: s for role, s in plan.items() if every_role or (s.gpus and s.placement is None)}
        self._bundles, indices = pack(self._held)
        self._group: Any = placement_group(self._bundles, strategy="PACK") if self._held else None
        placed = {role: replace(plan[role], placement=self._group, bundle_indices=own) for role, own in indices.items()}
        self.plan = {**plan, **placed}

    def wait(self) -> None:
        seconds = max((allocation.wait_seconds for allocation in self._held.values()), default=0)
        if self._group is not None and not self._group.wait(seconds):
            needs = "; ".join(f"{count} of {needs}" for needs, count in Counter(map(describe, self._bundles)).items())
            raise ClusterError(f"waited {seconds:g} s for nodes with room for the {', '.join(self._held)}: {needs}")

    def close(self) -> None:
        from ray.util.placement_group import remove_placement_group

        if self._group is not None:
            remove_placement_group(self._group)

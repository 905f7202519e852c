"""Says whether a recipe fits a machine's memory, and which setting would help if it does not."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from pydantic import ValidationError

from repairgym.cluster.placement import pack
from repairgym.cluster.plan import Allocation
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import memory
from repairgym.jobs.resources.footprint import CUDA_CONTEXT, Footprint
from repairgym.jobs.resources.machine import GIB, Machine
from repairgym.jobs.resources.savings import further_savings
from repairgym.jobs.resources.workload import sampling_loads

USABLE_SHARE = 0.96
"""The share of a GPU's memory that a plan may use. The driver keeps some, and the estimate is not exact."""
USUAL_HOST_MEMORY = 96 * GIB
"""What a node that is not there is taken to have for each of its GPUs."""
_USABLE_HOST_SHARE = 0.85


@dataclass(frozen=True)
class Shortfall:
    """Roles that need more memory, in bytes, than a GPU or a node has."""

    place: str
    roles: tuple[str, ...]
    need: float
    supply: float

    def __str__(self) -> str:
        amounts = f"{self.need / GIB:.1f} GiB, and {self.place} has room for {self.supply / GIB:.1f}"
        return f"The {' and the '.join(self.roles)} would need {amounts}."


def shortfalls(recipe: Recipe, machine: Machine) -> list[Shortfall]:
    return [*gpu_shortfalls(recipe, machine), *host_shortfalls(recipe, machine)]


def gpu_shortfalls(recipe: Recipe, machine: Machine) -> list[Shortfall]:
    """Checks each role's own share of a GPU, and each set of roles on one GPU."""
    if machine.gpu is None:
        return []
    needs, found = memory.footprints(recipe), []
    taken = {role: need.peak for role, need in needs.items()}
    for role, load in sampling_loads(recipe).items():
        if load.config.gpus and load.config.uses_vllm:  # It takes its whole share, and fills the rest with cache.
            taken[role] = load.config.gpu_memory_share * machine.gpu.memory
            found.append(Shortfall("its gpu_memory_share of a GPU", (role,), needs[role].peak, taken[role]))
    for roles in roles_by_gpu(recipe):
        need = sum(taken.get(role, 0) for role in roles)
        if recipe.rollout.sleep and {"rollout", "learner"} <= set(roles):  # They take turns.
            need -= min(taken["rollout"] - 2 * CUDA_CONTEXT, needs["learner"].peak - needs["learner"].resting)
        found.append(Shortfall("a GPU", tuple(dict.fromkeys(roles)), need, USABLE_SHARE * machine.gpu.memory))
    return [each for each in found if each.need > each.supply]


def host_shortfalls(recipe: Recipe, machine: Machine) -> list[Shortfall]:
    """Checks the host memory of the node that lacks most."""
    if machine.gpu is None and machine.host_memory is None:
        return []
    found, place = [], "a node" if len(machine.gpus_by_node) > 1 or machine.host_memory is None else "this machine"
    for num_gpus, by_role in zip(machine.gpus_by_node or (0,), host_memory(recipe, machine), strict=True):
        need = sum(by_role.values())
        roles = tuple(role for role, own in by_role.items() if own > need / 10)
        found.append(Shortfall(f"the host memory of {place}", roles, need, usable_host_memory(machine, num_gpus)))
    worst = max(found, key=lambda each: each.need - each.supply)
    return [worst] if worst.need > worst.supply else []


def usable_host_memory(machine: Machine, num_gpus: int) -> float:
    """What a plan may use on a node with this many GPUs."""
    return _USABLE_HOST_SHARE * (machine.host_memory or USUAL_HOST_MEMORY * num_gpus)


def host_memory(recipe: Recipe, machine: Machine) -> list[dict[str, float]]:
    """The host memory that each role takes on each node. GPUs fill the nodes in order, and the first has the rest."""
    needs, nodes = memory.footprints(recipe), [defaultdict[str, float](float) for _ in machine.gpus_by_node or (0,)]
    bundles, indices = pack(_gpu_plan(recipe))
    node_of_gpu = [node for node, count in enumerate(machine.gpus_by_node) for _ in range(count)] or [0]
    first_gpus = [0, *accumulate(max(int(bundle["GPU"]), 1) for bundle in bundles)]
    for demand in recipe.demands:
        need = needs.get(demand.role, Footprint({}, 0))
        if not demand.gpus:
            nodes[0][demand.role] += demand.workers * (need.host + need.peak)
        for index in indices.get(demand.role, ()):
            nodes[node_of_gpu[first_gpus[index] % len(node_of_gpu)]][demand.role] += need.host
    nodes[0]["rest of the run"] = sum(memory.shared_host_memory(recipe).values())
    return [dict(node) for node in nodes]


def count_gpus(recipe: Recipe) -> int:
    """How many GPUs the recipe's roles occupy, wholly or in part."""
    return sum(max(int(bundle["GPU"]), 1) for bundle in pack(_gpu_plan(recipe))[0])


def roles_by_gpu(recipe: Recipe) -> list[tuple[str, ...]]:
    """Each different set of workers that are on one GPU."""
    bundles, indices = pack(_gpu_plan(recipe))
    members: list[list[str]] = [[] for _ in bundles]
    for role, own in indices.items():
        for index in own:
            members[index].append(role)
    return list(dict.fromkeys(map(tuple, members)))


def remedies(recipe: Recipe, machine: Machine, shortfall: Shortfall) -> list[str]:
    """The settings that would each be enough alone, or else those that would bring it nearer, the best first."""

    def missing(candidate: Recipe) -> float:
        return sum(s.need - s.supply for s in shortfalls(candidate, machine) if set(s.roles) & set(shortfall.roles))

    now, gaps = missing(recipe), {}
    for changes in _possible_changes(recipe, shortfall.roles):
        with suppress(ValidationError):
            gaps[as_overrides(changes)] = missing(recipe.with_settings(changes))
    if enough := [label for label, gap in gaps.items() if gap == 0]:
        return [f"It would fit with {label}" for label in enough[:3]]
    nearer = sorted((gap, label) for label, gap in gaps.items() if gap < 0.95 * now)
    advice = [f"{label} would save {(now - gap) / GIB:.1f} GiB" for gap, label in nearer[:3]]
    return [*advice, "No one setting is enough: combine several, or use a smaller model or more GPUs"]


def as_overrides(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in settings.items())


def _possible_changes(recipe: Recipe, roles: tuple[str, ...]) -> Iterator[Mapping[str, Any]]:
    """Yields settings that could save memory. Those that change the results least come first."""
    learner = recipe.learner
    for role, load in sampling_loads(recipe).items():
        if role in roles:
            key, share = recipe.keys_of(role)[0], load.config.gpu_memory_share
            yield {f"{key}.batch_samples": max(load.config.max_samples // 4, 1)}
            for other in (min(share + 0.1, 0.92), min(share + 0.3, 0.92), share - 0.1, share - 0.3):
                yield {f"{key}.gpu_memory_share": round(other, 2)}
            yield {f"{key}.gpus": 2 * int(load.config.gpus), f"{key}.backend": "vllm"} if load.config.gpus >= 1 else {}
    if "learner" in roles:
        yield from further_savings(recipe)
        yield {"learner.micro_batch_tokens": max(learner.token_budget // 4, 1)}
        yield {"rollout.sleep": True}
        yield {"learner.zero_stage": 3}
        yield {"learner.offload": "optimizer", "learner.zero_stage": max(learner.zero_stage, 2)}
        yield {"learner.lora.rank": 16} if learner.lora is None else {"learner.lora.quantization": "nf4"}
        critics = [stage.label for stage in recipe.stages if stage.kind == "ppo"]
        yield {f"stages.{name}.critic": "shared" for name in critics}
    yield {"env.max_prompt_tokens": max(recipe.env.max_prompt_tokens // 2, 1)}


def _gpu_plan(recipe: Recipe) -> dict[str, Allocation]:
    return {each.role: Allocation(each.role, each.workers, 1, each.gpus, 1) for each in recipe.demands if each.gpus}

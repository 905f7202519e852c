"""Says whether a recipe fits a machine's memory, and which setting would help if it does not."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from repairgym.cluster.placement import pack
from repairgym.cluster.plan import Allocation
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import memory
from repairgym.jobs.resources.machine import GIB, Machine
from repairgym.jobs.resources.memory import Footprint

USABLE_SHARE = 0.96
"""The share of a GPU's memory that a plan may use. The driver keeps some, and the estimate is not exact."""
_USABLE_HOST_SHARE = 0.85


@dataclass(frozen=True)
class Shortfall:
    """Roles that need more memory, in bytes, than a GPU or the host has."""

    place: str
    roles: tuple[str, ...]
    need: float
    supply: float

    def __str__(self) -> str:
        amounts = f"{self.need / GIB:.1f} GiB, and {self.place} has room for {self.supply / GIB:.1f}"
        return f"The {' and the '.join(self.roles)} would need {amounts}."


def footprints(recipe: Recipe) -> dict[str, Footprint]:
    samplers = {role: load.footprint() for role, load in memory.sampling_loads(recipe).items()}
    return {**samplers, "scorer": memory.scorer_footprint(recipe), "learner": memory.learner_footprint(recipe)}


def shortfalls(recipe: Recipe, machine: Machine) -> list[Shortfall]:
    """Checks each role's own share of a GPU, each set of roles on one GPU, and the host."""
    needs, demands = footprints(recipe), {demand.role: demand for demand in recipe.demands}
    found = []
    if machine.gpu is not None:
        taken = {role: need.peak for role, need in needs.items()}
        for role, load in memory.sampling_loads(recipe).items():
            if load.config.gpus and load.config.uses_vllm:  # It takes its whole share, and fills the rest with cache.
                taken[role] = load.config.gpu_memory_share * machine.gpu.memory
                found.append(Shortfall("its gpu_memory_share of a GPU", (role,), needs[role].peak, taken[role]))
        for roles in _roles_by_gpu(recipe):
            need = sum(taken.get(role, 0) for role in roles)
            if recipe.rollout.sleep and {"rollout", "learner"} <= set(roles):  # They take turns.
                activations = needs["learner"].peak - needs["learner"].resting
                need -= min(taken["rollout"] - 2 * memory.CUDA_CONTEXT, activations)
            found.append(Shortfall("a GPU", tuple(dict.fromkeys(roles)), need, USABLE_SHARE * machine.gpu.memory))
    if machine.host_memory is not None:
        on_cpu = tuple(role for role, need in needs.items() if need.parts and not demands[role].gpus)
        supply = _USABLE_HOST_SHARE * machine.host_memory
        found.append(Shortfall("this machine", on_cpu or ("run",), host_memory(recipe), supply))
    return [each for each in found if each.need > each.supply]


def host_memory(recipe: Recipe) -> float:
    """The host memory that all the run's processes need together."""
    needs = footprints(recipe)
    workers = [(demand, needs[demand.role]) for demand in recipe.demands if demand.role in needs]
    own = sum(demand.workers * (need.host + (0 if demand.gpus else need.peak)) for demand, need in workers)
    return own + sum(memory.shared_host_memory(recipe).values())


def count_gpus(recipe: Recipe) -> int:
    """How many GPUs the recipe's roles occupy, wholly or in part."""
    return sum(max(int(bundle["GPU"]), 1) for bundle in pack(_gpu_plan(recipe))[0])


def remedies(recipe: Recipe, machine: Machine, shortfall: Shortfall) -> list[str]:
    """The settings that would each be enough alone, or else those that would bring it nearer, the best first."""

    def missing(candidate: Recipe) -> float:
        return sum(s.need - s.supply for s in shortfalls(candidate, machine) if set(s.roles) & set(shortfall.roles))

    now, gaps = missing(recipe), {}
    for changes in _possible_changes(recipe, shortfall.roles):
        label = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
        with suppress(ValidationError):
            gaps[label] = missing(recipe.with_settings(changes))
    if enough := [label for label, gap in gaps.items() if gap == 0]:
        return [f"It would fit with {label}" for label in enough[:3]]
    nearer = sorted((gap, label) for label, gap in gaps.items() if gap < 0.95 * now)
    advice = [f"{label} would save {(now - gap) / GIB:.1f} GiB" for gap, label in nearer[:3]]
    return [*advice, "No one setting is enough: combine several, or use a smaller model or more GPUs"]


def _possible_changes(recipe: Recipe, roles: tuple[str, ...]) -> Iterator[Mapping[str, Any]]:
    """Yields settings that could save memory. Those that change the results least come first."""
    learner = recipe.learner
    for role, load in memory.sampling_loads(recipe).items():
        if role in roles:
            key, share = recipe.rollout_keys(role)[0], load.config.gpu_memory_share
            yield {f"{key}.batch_samples": max(load.config.max_samples // 4, 1)}
            for other in (min(share + 0.1, 0.92), min(share + 0.3, 0.92), share - 0.1, share - 0.3):
                yield {f"{key}.gpu_memory_share": round(other, 2)}
            yield {f"{key}.gpus": 2 * int(load.config.gpus), f"{key}.backend": "vllm"} if load.config.gpus >= 1 else {}
    if "learner" in roles:
        yield {"learner.gradient_checkpointing": True}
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


def _roles_by_gpu(recipe: Recipe) -> list[tuple[str, ...]]:
    """Each different set of workers that are on one GPU."""
    bundles, indices = pack(_gpu_plan(recipe))
    members = (tuple(role for role, own in indices.items() for n in own if n == index) for index in range(len(bundles)))
    return list(dict.fromkeys(members))

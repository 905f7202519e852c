"""Divides GPUs between the roles (`gpus: auto`), and sizes the batches to what a GPU can hold.

Of the layouts that fit by the memory estimate, it takes the one with the shortest step by the time estimate.
"""

from collections.abc import Iterator
from contextlib import suppress

from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import memory, speed
from repairgym.jobs.resources.fit import USABLE_SHARE, count_gpus, gpu_shortfalls, host_shortfalls, shortfalls
from repairgym.jobs.resources.layouts import MOST_SAMPLES, Layouts, Settings, fixed_workers, free_roles
from repairgym.jobs.resources.machine import Machine
from repairgym.jobs.resources.savings import EFFICIENT_BUDGET, TOKEN_BUDGETS, most_step_tokens
from repairgym.jobs.resources.timing import StepEstimate
from repairgym.jobs.resources.workload import sampling_loads

_SMALL_MODEL = 0.5e9
"""Below this many parameters, a second GPU would cost more in start-up and transfers than it saves."""
_BATCH_SIZES = (MOST_SAMPLES, 256, 128, 64, 32, 16, 8, 4, 2, 1)
_LEAST_TURNS, _EVALUATED_TASKS = 64, 16
_CLEAR_GAIN = 1.03
"""The estimate is rough, so a layout must be this much faster to be taken in place of a simpler one."""


def gpus_wanted(recipe: Recipe, machine: Machine) -> int:
    """How many GPUs the plan needs, which may be more than the machine has."""
    if recipe.gpus is None or not free_roles(recipe):
        return count_gpus(recipe)
    expected = recipe.cluster.expected_gpus if recipe.cluster.wait_seconds or not machine.num_gpus else 0
    return max(expected if recipe.gpus == "auto" else recipe.gpus, count_gpus(recipe))


def resolve(recipe: Recipe, machine: Machine) -> Recipe:
    """The recipe with every device and batch size decided. The machine has at least `gpus_wanted`."""
    if machine.gpu is None:
        return _size_for_host(recipe, machine).with_settings({"gpus": None})
    plans = [_size_sample_batches(each, machine) for each in list(_layouts(recipe, machine)) or [recipe]]
    if all(gpu_shortfalls(plan, machine) for plan in plans):
        plans += _with_adapter_offloaded(recipe, machine)
    flaws = [_flaws(plan, machine) for plan in plans]
    soundest = [plan for plan, own in zip(plans, flaws, strict=True) if own == min(flaws)]
    times = [_seconds(plan, machine) for plan in soundest] if len(soundest) > 1 else [0]
    best = next(plan for plan, seconds in zip(soundest, times, strict=True) if seconds <= _CLEAR_GAIN * min(times))
    if recipe.learner.micro_batch_tokens is None and best.learner.gpus:
        best = _size_micro_batches(best, machine)
    return best.with_settings({"gpus": None})


def _layouts(recipe: Recipe, machine: Machine) -> Iterator[Recipe]:
    assert machine.gpu is not None
    roles, total = free_roles(recipe), machine.num_gpus if recipe.gpus == "auto" else int(recipe.gpus or 0)
    count = total - count_gpus(recipe)
    room = 1.0 if count > 0 else total - sum(demand.workers * demand.gpus for demand in recipe.demands)
    if not roles or room < 0.05:
        return
    if recipe.gpus == "auto" and sampling_loads(recipe)["rollout"].size.parameters < _SMALL_MODEL:
        count = min(count, max(recipe.cluster.expected_gpus, *(fixed_workers(recipe, role) or 1 for role in roles)))
    precision = "bfloat16" if machine.gpu.has_bfloat16 else "float32"
    keys = [key for role in roles if role != "scorer" for key in recipe.keys_of(role)]
    recipe = _with_defaults(recipe, {f"{key}.precision": precision for key in keys})
    for settings in Layouts(recipe, machine, max(count, 1), min(room, 1)):
        with suppress(ValueError):  # It contradicts a setting that the recipe gives.
            yield _with_defaults(recipe, settings)


def _with_adapter_offloaded(recipe: Recipe, machine: Machine) -> list[Recipe]:
    """The plans that fit with LoRA's optimizer on the host. That saves little, so the other layouts do not try it."""
    if recipe.learner.lora is None or "learner" not in free_roles(recipe):
        return []
    try:
        recipe = _with_defaults(recipe, {"learner.offload": "optimizer", "learner.zero_stage": 2})
    except ValueError:  # The recipe gives a ZeRO stage that cannot offload.
        return []
    plans = (_size_sample_batches(each, machine) for each in _layouts(recipe, machine))
    return [plan for plan in plans if not shortfalls(plan, machine)]


def _with_defaults(recipe: Recipe, settings: Settings) -> Recipe:
    return recipe.with_settings({key: value for key, value in settings.items() if not recipe.is_set(key)})


def _flaws(plan: Recipe, machine: Machine) -> tuple[float, float, int]:
    """The bytes that the plan lacks on the GPUs and on the host, and the GPUs that it leaves unused."""
    on_gpus = sum(each.need - each.supply for each in gpu_shortfalls(plan, machine))
    on_host = sum(each.need - each.supply for each in host_shortfalls(plan, machine))
    return on_gpus, on_host, abs(machine.num_gpus - count_gpus(plan))


def _seconds(plan: Recipe, machine: Machine) -> float:
    """The time of all RL steps. Without any, it is that of one step of each stage and of a short evaluation."""
    assert machine.gpu is not None
    if plan.rl_stages:
        return sum(stage.steps * StepEstimate(plan, stage, machine).seconds for stage in plan.rl_stages)
    loads, node_gpus = memory.learner_loads(plan), max(machine.gpus_by_node)
    count = -(-_EVALUATED_TASKS // plan.rollout.workers)
    sampling = speed.sampling_seconds(sampling_loads(plan)["rollout"], count, count, machine.gpu.memory)
    return sampling + sum(speed.learning_seconds(load, plan.learner, node_gpus) for load in loads)


def _size_for_host(recipe: Recipe, machine: Machine) -> Recipe:
    """A CPU gains nothing from larger micro-batches than the default, but may only have room for smaller ones."""
    if recipe.learner.micro_batch_tokens is not None or recipe.model is None or not shortfalls(recipe, machine):
        return recipe
    budgets = (budget for budget in TOKEN_BUDGETS if budget < recipe.learner.token_budget)
    smaller = (recipe.with_settings({"learner.micro_batch_tokens": budget}) for budget in budgets)
    return next((each for each in smaller if not shortfalls(each, machine)), recipe)


def _size_sample_batches(recipe: Recipe, machine: Machine) -> Recipe:
    """Chooses the largest batches that fit. For vLLM, that is the number of samples that its cache holds."""
    assert machine.gpu is not None
    for role, load in sampling_loads(recipe).items() if count_gpus(recipe) else ():
        if load.config.gpus:
            share = load.config.gpu_memory_share if load.config.uses_vllm else min(load.config.gpus, USABLE_SHARE)
            room, sizes = share * machine.gpu.memory, _BATCH_SIZES if load.config.uses_vllm else _BATCH_SIZES[3:]
            size = next((size for size in sizes if memory.sampler_footprint(load, size).peak <= room), 1)
            if load.config.uses_vllm and load.episodes.turns > 1:
                # Conversations are short for most of their turns, and vLLM queues those that its cache cannot take.
                size = max(size, _LEAST_TURNS)
            recipe = _with_defaults(recipe, {f"{key}.batch_samples": size for key in recipe.keys_of(role)})
    return recipe


def _size_micro_batches(recipe: Recipe, machine: Machine) -> Recipe:
    """Chooses the largest micro-batch that fits."""
    most = most_step_tokens(memory.learner_loads(recipe), recipe.learner)
    host_is_short = bool(host_shortfalls(recipe, machine))
    for budget in dict.fromkeys(min(budget, most) for budget in TOKEN_BUDGETS):
        sized = recipe.with_settings({"learner.micro_batch_tokens": budget})
        found = gpu_shortfalls(sized, machine) if host_is_short else shortfalls(sized, machine)
        if not any("learner" in each.roles for each in found):
            return sized
    return recipe.with_settings({"learner.micro_batch_tokens": min(EFFICIENT_BUDGET, most)})

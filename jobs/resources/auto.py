"""Divides GPUs between the roles (`gpus: auto`), and sizes the batches to what a GPU can hold.

It lists layouts from the fastest to the most frugal, and takes the first that fits by the memory estimate. A setting
that the recipe gives is never changed.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import memory
from repairgym.jobs.resources.fit import USABLE_SHARE, count_gpus, shortfalls
from repairgym.jobs.resources.machine import Gpu, Machine

Settings = dict[str, Any]
"""Recipe settings, by dotted key."""

_SMALL_MODEL = 0.5e9
"""Below this many parameters, a second GPU would cost more in start-up and transfers than it saves."""
_TOKEN_BUDGETS = (32768, 24576, 16384, 12288, 8192, 6144, 4096, 2048, 1024, 512)
_EFFICIENT_BUDGET = 4096
_USEFUL_BATCH = 16
_BATCH_SIZES = (512, 256, 128, 64, 32, 16, 8, 4, 2, 1)


def gpus_wanted(recipe: Recipe, machine: Machine) -> int:
    """How many GPUs the plan needs, which may be more than the machine has."""
    if recipe.gpus is None or not _free_roles(recipe):
        return count_gpus(recipe)
    expected = recipe.cluster.expected_gpus if recipe.cluster.wait_seconds or not machine.num_gpus else 0
    return max(expected if recipe.gpus == "auto" else recipe.gpus, count_gpus(recipe))


def resolve(recipe: Recipe, machine: Machine) -> Recipe:
    """The recipe with every device and batch size decided. The machine has at least `gpus_wanted`."""
    if (gpu := machine.gpu) is None:
        return _size_for_host(recipe, machine).with_settings({"gpus": None})
    machine = replace(machine, host_memory=None)
    layouts = _layouts(recipe, machine) if recipe.gpus is not None else [recipe]
    smallest = {"learner.micro_batch_tokens": _EFFICIENT_BUDGET}
    closest, least_gaps = recipe, (math.inf, math.inf)
    for layout in layouts:
        missing = sum(each.need - each.supply for each in shortfalls(_with_defaults(layout, smallest), machine))
        if (gaps := (missing, _missing_cache(layout, gpu))) < least_gaps:
            closest, least_gaps = layout, gaps
        if not any(gaps):
            break
    return _size_batches(closest, machine).with_settings({"gpus": None})


def _size_for_host(recipe: Recipe, machine: Machine) -> Recipe:
    """A CPU gains nothing from larger micro-batches than the default, but may only have room for smaller ones."""
    if recipe.learner.micro_batch_tokens is not None or recipe.model is None or not shortfalls(recipe, machine):
        return recipe
    budgets = (budget for budget in _TOKEN_BUDGETS if budget < recipe.learner.token_budget)
    smaller = (recipe.with_settings({"learner.micro_batch_tokens": budget}) for budget in budgets)
    return next((each for each in smaller if not shortfalls(each, machine)), recipe)


def _missing_cache(recipe: Recipe, gpu: Gpu) -> float:
    """The bytes that vLLM's workers lack for a useful batch. With less cache they still run, but slowly."""
    loads = [load for load in memory.sampling_loads(recipe).values() if load.config.gpus and load.config.uses_vllm]
    return sum(max(load.footprint(_USEFUL_BATCH).peak - load.config.gpu_memory_share * gpu.memory, 0) for load in loads)


def _free_roles(recipe: Recipe) -> list[str]:
    """The roles that hold a model, and whose `gpus` the recipe does not set."""
    roles = ["learner", "rollout", *["scorer"] * recipe.has_reward_models, *["teacher"] * bool(recipe.local_teachers)]
    roles += ["editor"] * (recipe.editor is not None and recipe.editor.endpoint is None)
    return [role for role in roles if not recipe.is_set(f"{_keys(recipe, role)[0]}.gpus")]


def _keys(recipe: Recipe, role: str) -> list[str]:
    return [role] if role in ("learner", "scorer") else recipe.rollout_keys(role)


def _for_role(recipe: Recipe, role: str, workers: int, **settings: Any) -> Settings:
    settings["ranks" if role == "learner" else "workers"] = workers
    return {f"{key}.{name}": value for key in _keys(recipe, role) for name, value in settings.items()}


def _with_defaults(recipe: Recipe, settings: Settings) -> Recipe:
    return recipe.with_settings({key: value for key, value in settings.items() if not recipe.is_set(key)})


def _fixed_workers(recipe: Recipe, role: str) -> int | None:
    key = f"{_keys(recipe, role)[0]}.{'ranks' if role == 'learner' else 'workers'}"
    return next(demand.workers for demand in recipe.demands if demand.role == role) if recipe.is_set(key) else None


def _layouts(recipe: Recipe, machine: Machine) -> Iterator[Recipe]:
    assert machine.gpu is not None
    roles, total = _free_roles(recipe), machine.num_gpus if recipe.gpus == "auto" else int(recipe.gpus or 0)
    count = total - count_gpus(recipe)
    room = 1.0 if count > 0 else total - sum(demand.workers * demand.gpus for demand in recipe.demands)
    if not roles or room < 0.05:
        return
    if recipe.gpus == "auto" and memory.sampling_loads(recipe)["rollout"].size.parameters < _SMALL_MODEL:
        count = min(count, max(recipe.cluster.expected_gpus, *(_fixed_workers(recipe, role) or 1 for role in roles)))
    precision = "bfloat16" if machine.gpu.has_bfloat16 else "float32"
    keys = [key for role in roles if role != "scorer" for key in _keys(recipe, role)]
    recipe = _with_defaults(recipe, {f"{key}.precision": precision for key in keys})
    # Sampling and learning take turns in a synchronous run, so a GPU that did only one of them would idle meanwhile.
    takes_turns = not any(stage.max_staleness for stage in recipe.rl_stages)
    prefers_sharing = takes_turns and all(_fixed_workers(recipe, role) in (None, count) for role in roles)
    for savings in _memory_savings(recipe, roles):
        separate = list(_separate(recipe, machine, roles, count, savings))
        sleeps = [False, True] if takes_turns and {"learner", "rollout"} <= set(roles) else [False]
        colocated = [_colocated(recipe, machine, roles, max(count, 1), min(room, 1), savings, each) for each in sleeps]
        may_share = not separate or recipe.rollout.sleep
        for settings in [*colocated, *separate] if prefers_sharing else [*separate, *colocated * may_share]:
            try:
                yield _with_defaults(recipe, settings)
            except ValueError:  # It contradicts a setting that the recipe gives.
                continue


def _memory_savings(recipe: Recipe, roles: list[str]) -> list[Settings]:
    """The learner's ways to save memory, from the cheapest on."""
    if "learner" not in roles:
        return [{}]
    checkpointing = {"learner.gradient_checkpointing": True}
    sharding = checkpointing | {"learner.zero_stage": 3}
    offload = checkpointing | {"learner.zero_stage": 2, "learner.offload": "optimizer"}
    return [{}, checkpointing, sharding, offload, offload | sharding]


def _learner(recipe: Recipe, ranks: int, gpus: float, savings: Settings) -> Settings:
    ranks = _fixed_workers(recipe, "learner") or ranks
    return _for_role(recipe, "learner", ranks, gpus=gpus, zero_stage=2 if ranks > 1 else 0) | savings


def _on_own_gpus(recipe: Recipe, role: str, gpus: int = 1) -> memory.SamplingLoad:
    load = memory.sampling_loads(recipe)[role]
    return replace(load, config=load.config.model_copy(update={"gpus": gpus}))


def _colocated(
    recipe: Recipe, machine: Machine, roles: list[str], count: int, room: float, savings: Settings, sleep: bool
) -> Settings:
    """Puts a worker of every role on each of `count` GPUs, within the share `room` of each."""
    assert machine.gpu is not None
    count, gpu_memory = _fixed_workers(recipe, "learner") or count, machine.gpu.memory
    on_gpus = {"scorer.gpus": 1, "learner.micro_batch_tokens": _EFFICIENT_BUDGET, **_learner(recipe, count, 1, savings)}
    trial = recipe.with_settings({key: v for key, v in on_gpus.items() if not recipe.is_set(key)}, validate=False)
    learner = memory.learner_footprint(trial) if "learner" in roles else memory.Footprint({}, 0)
    workers = {role: _fixed_workers(recipe, role) or count for role in roles if role != "learner"}
    per_gpu = {role: math.ceil(own / count) for role, own in workers.items()}
    loads = {role: _on_own_gpus(recipe, role) for role in workers if role != "scorer"}
    needs = {role: load.footprint().peak for role, load in loads.items()}
    needs |= {"scorer": memory.scorer_footprint(trial).peak} if "scorer" in roles else {}
    spare = room * USABLE_SHARE * gpu_memory - sum(per_gpu[role] * need for role, need in needs.items())
    spare = max(spare - (learner.resting if sleep else learner.peak), 0)
    # The samplers' caches may have half of what is spare, and the learner's micro-batches get the rest.
    for role, load in loads.items():
        part = spare / (1.2 if sleep and len(loads) == 1 else 2) / len(loads) / per_gpu[role]
        needs[role] += min(load.cache(_BATCH_SIZES[0]) + 0.02 * gpu_memory, part)
    shares = {role: min(math.ceil(100 * need / gpu_memory) / 100, 0.95) for role, need in needs.items()}
    # To Ray, a share is only a count. Two ranks must never fit on one GPU, so the learner then has more than half.
    most = room - (0.51 if count > 1 else 0.05) * ("learner" in roles)
    awake = sum(per_gpu[role] * share for role, share in shares.items() if not (sleep and role == "rollout"))
    fractions = {role: 0.02 if sleep and role == "rollout" else share for role, share in shares.items()}
    if (excess := (awake + 0.02 * sleep * per_gpu.get("rollout", 0)) / max(most, 0.01)) > 1:
        fractions = {role: max(math.floor(100 * share / excess), 1) / 100 for role, share in fractions.items()}
    settings: Settings = {"rollout.sleep": True} if sleep else {}
    for role, fraction in fractions.items():
        share = {"gpu_memory_share": shares[role] if sleep and role == "rollout" else fraction} if role in loads else {}
        settings |= _for_role(recipe, role, workers[role], gpus=fraction, **share)
    rest = round(room - sum(per_gpu[role] * fraction for role, fraction in fractions.items()), 2)
    return settings | (_learner(recipe, count, rest, savings) if "learner" in roles else {})


def _separate(recipe: Recipe, machine: Machine, roles: list[str], count: int, savings: Settings) -> Iterator[Settings]:
    """Gives every role GPUs of its own. The learner starts with half of them, and each later layout gives it more."""
    gpus = {role: 1 if role == "scorer" else _tensor_parallelism(recipe, machine, role) for role in roles[::-1]}
    gpus.pop("learner", None)
    least = {role: _fixed_workers(recipe, role) or (max(count // 8, 1) if role == "scorer" else 1) for role in gpus}
    growing = [role for role in gpus if role in ("rollout", "editor") and not _fixed_workers(recipe, role)]
    most_ranks = count - sum(least[role] * gpus[role] for role in gpus)
    if "learner" not in roles:
        choices = [0] * (most_ranks >= 0)
    elif fixed := _fixed_workers(recipe, "learner"):
        choices = [fixed] * (fixed <= most_ranks)
    else:
        choices = list(range(max(min(count // 2, most_ranks) if growing else most_ranks, 1), most_ranks + 1))
    for ranks in choices:
        workers, left = dict(least), most_ranks - ranks
        while takers := [role for role in growing if gpus[role] <= left]:
            role = min(takers, key=lambda role: workers[role] * gpus[role])
            workers[role], left = workers[role] + 1, left - gpus[role]
        settings = _learner(recipe, ranks + left, 1, savings) if ranks else {}
        for role, own in gpus.items():
            settings |= _for_role(recipe, role, workers[role], gpus=own, **{"backend": "vllm"} if own > 1 else {})
        yield settings


def _tensor_parallelism(recipe: Recipe, machine: Machine, role: str) -> int:
    """The fewest GPUs that hold a sampler's weights with a useful cache. They must divide its heads."""
    assert machine.gpu is not None
    if role == "learner":
        return 1
    gpus, load = 1, _on_own_gpus(recipe, role)
    while load.config.backend != "transformers" and 2 * gpus <= max(machine.gpus_by_node):
        is_enough = load.footprint(_USEFUL_BATCH).peak <= load.config.gpu_memory_share * machine.gpu.memory
        if is_enough or load.size.num_heads % (2 * gpus):
            break
        gpus *= 2
        load = _on_own_gpus(recipe, role, gpus)
    return gpus


def _size_batches(recipe: Recipe, machine: Machine) -> Recipe:
    """Chooses the largest batch sizes that fit. For vLLM, that is the number of samples that its cache holds."""
    assert machine.gpu is not None
    for role, load in memory.sampling_loads(recipe).items() if count_gpus(recipe) else ():
        if load.config.gpus:
            share = load.config.gpu_memory_share if load.config.uses_vllm else min(load.config.gpus, USABLE_SHARE)
            sizes = _BATCH_SIZES if load.config.uses_vllm else _BATCH_SIZES[3:]
            size = next((n for n in sizes if load.footprint(n).peak <= share * machine.gpu.memory), 1)
            recipe = _with_defaults(recipe, {f"{key}.batch_samples": size for key in recipe.rollout_keys(role)})
    if recipe.learner.gpus and recipe.learner.micro_batch_tokens is None:
        most = memory.most_step_tokens(recipe)
        for budget in dict.fromkeys(min(budget, most) for budget in _TOKEN_BUDGETS):
            sized = recipe.with_settings({"learner.micro_batch_tokens": budget})
            if not any("learner" in each.roles for each in shortfalls(sized, machine)):
                return sized
        return recipe.with_settings({"learner.micro_batch_tokens": min(_EFFICIENT_BUDGET, most)})
    return recipe

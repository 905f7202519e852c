"""Lists the ways to divide GPUs between the roles. A setting that the recipe gives is never changed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources import memory
from repairgym.jobs.resources.fit import USABLE_SHARE, usable_host_memory
from repairgym.jobs.resources.footprint import CUDA_CONTEXT, Footprint
from repairgym.jobs.resources.machine import Machine
from repairgym.jobs.resources.savings import CHOSEN_SETTINGS, Choice, learner_choices
from repairgym.jobs.resources.workload import SamplingLoad, sampling_loads, scorer_models

Settings = dict[str, Any]
"""Recipe settings, by dotted key."""

MOST_SAMPLES = 512
_LEARNER_PARTS = (1 / 2, 1 / 4, 1 / 8, 3 / 4, 1)
"""The parts of a shared GPU's spare memory that the learner is offered. The samplers' caches get what it leaves."""
_TOKEN_SHARE = 0.02
"""To Ray, a share of a GPU is only a count. This is the share of a role whose memory does not depend on it."""
_MOST_SPLITS = 32


def free_roles(recipe: Recipe) -> list[str]:
    """The roles that hold a model, and whose `gpus` the recipe does not set."""
    has_model = {
        "learner": True,
        "rollout": True,
        "scorer": bool(scorer_models(recipe)),
        "teacher": bool(recipe.local_teachers),
        "editor": recipe.editor is not None and recipe.editor.endpoint is None,
        "adviser": recipe.adviser is not None and recipe.adviser.endpoint is None,
    }
    return [role for role, has in has_model.items() if has and not recipe.is_set(f"{recipe.keys_of(role)[0]}.gpus")]


def fixed_workers(recipe: Recipe, role: str) -> int | None:
    key = f"{recipe.keys_of(role)[0]}.{'ranks' if role == 'learner' else 'workers'}"
    return recipe.section(key) if recipe.is_set(key) else None


class Layouts:
    """The layouts of the recipe's free roles on `count` GPUs, of each of which they may use the share `room`."""

    def __init__(self, recipe: Recipe, machine: Machine, count: int, room: float) -> None:
        assert machine.gpu is not None
        self._recipe, self._count, self._room, self._gpu_memory = recipe, count, room, machine.gpu.memory
        self._roles, self._node_gpus = free_roles(recipe), max(machine.gpus_by_node)
        self._host_per_gpu = usable_host_memory(machine, self._node_gpus) / min(self._node_gpus, count)
        self._scorer = memory.scorer_footprint(recipe.with_settings({"scorer.gpus": 1}, validate=False))
        self._learner_choices = cache(partial(learner_choices, recipe, self._node_gpus))

    def __iter__(self) -> Iterator[Settings]:
        """First all roles share every GPU. Then the learner has GPUs of its own, perhaps with the scorer."""
        recipe, roles, count = self._recipe, self._roles, self._count
        ranks = fixed_workers(recipe, "learner") if "learner" in roles else None
        may_sleep = {"learner", "rollout"} <= set(roles) and recipe.is_synchronous
        if not (may_sleep and recipe.rollout.sleep):
            yield from self._together(roles, ranks or count)
        if may_sleep and (recipe.rollout.sleep or not recipe.is_set("rollout.sleep")):
            yield from self._together(roles, ranks or count, sleep=True)
        if "learner" not in roles:
            yield from self._apart(roles, count)
            return
        step = 2 ** max(math.ceil(math.log2(count / _MOST_SPLITS)), 0)
        splits = [ranks] if ranks else range((count - 1) // step * step, 0, -step)
        for own, beside in product(splits, (["learner"], ["learner", "scorer"])):
            if own < count and set(beside) < set(roles):
                others = [role for role in roles if role not in beside]
                shared = list(self._together(others, count - own)) if len(others) > 1 else []
                for first, second in product(self._together(beside, own), [*self._apart(others, count - own), *shared]):
                    yield first | second

    def _apart(self, roles: Sequence[str], count: int) -> Iterator[Settings]:
        """Gives each role GPUs of its own. The policy's and the editor's samplers divide what the others leave."""
        sizes = [self._tensor_parallel_sizes(role) for role in roles]
        growing = [role for role in roles if role in ("rollout", "editor") and not fixed_workers(self._recipe, role)]
        for gpus in (dict(zip(roles, each, strict=True)) for each in product(*sizes)):
            workers = {role: fixed_workers(self._recipe, role) or 1 for role in roles}
            left = count - sum(workers[role] * gpus[role] for role in roles)
            while takers := [role for role in growing if gpus[role] <= left]:
                role = min(takers, key=lambda role: workers[role] * gpus[role])
                workers[role], left = workers[role] + 1, left - gpus[role]
            if left >= 0:
                settings: Settings = {}
                for role, own in gpus.items():
                    backend = {"backend": "vllm"} if own > 1 else {}
                    settings |= self._for_role(role, workers=workers[role], gpus=own, **backend)
                yield settings

    def _tensor_parallel_sizes(self, role: str) -> list[int]:
        """The numbers of GPUs that can hold one of the role's workers. They must divide its heads."""
        if role == "scorer" or (load := self._load(role)).config.backend == "transformers":
            return [1]
        possible = [gpus for gpus in (1, 2, 4, 8) if gpus <= self._node_gpus and load.size.num_heads % gpus == 0]
        share = load.config.gpu_memory_share * self._gpu_memory
        enough = [gpus for gpus in possible if memory.sampler_footprint(self._load(role, gpus)).peak <= share]
        if not self._load(role).config.uses_vllm or role == "teacher":
            return enough[:1] or possible[-1:]
        return enough or possible[-1:]

    def _together(self, roles: Sequence[str], count: int, *, sleep: bool = False) -> Iterator[Settings]:
        """Puts a worker of each role on each of `count` GPUs."""
        workers = {role: fixed_workers(self._recipe, role) or count for role in roles if role != "learner"}
        per_gpu = {role: math.ceil(own / count) for role, own in workers.items()}
        needs = {role: self._least_memory(role) for role in workers}
        spare = self._room * USABLE_SHARE * self._gpu_memory - sum(per_gpu[role] * needs[role].peak for role in needs)
        if "learner" not in roles:
            yield self._shares(workers, count, spare, {}, sleep)
            return
        host = self._host_per_gpu - sum(per_gpu[role] * need.host for role, need in needs.items())
        freed = needs["rollout"].peak - 2 * CUDA_CONTEXT if sleep else 0
        parts = _LEARNER_PARTS if any(role != "scorer" for role in workers) else (1,)
        found = (self._fastest(count, spare + freed if sleep else part * spare, part * spare, host) for part in parts)
        for config, need in {choice.config: choice.need for choice in found if choice}.items():
            learner = {f"learner.{name}": value for name, value in config if name in CHOSEN_SETTINGS}
            yield self._shares(workers, count, spare - (need.resting if sleep else need.peak), learner, sleep)

    def _fastest(self, ranks: int, peak: float, resting: float, host: float) -> Choice | None:
        """The fastest learner that fits in these bytes, or else the nearest. None if these ranks are ruled out."""

        def cost(choice: Choice) -> tuple[float, float, float]:
            need = choice.need
            return max(need.peak - peak, need.resting - resting, 0), max(need.host - host, 0), choice.seconds

        return min(self._learner_choices(ranks), key=cost, default=None)

    def _shares(self, workers: dict[str, int], count: int, spare: float, learner: Settings, sleep: bool) -> Settings:
        """Gives the samplers on a GPU its spare memory, and each role its share of the GPU as Ray counts it."""
        samplers = [role for role in workers if role != "scorer"]
        per_gpu = {role: math.ceil(own / count) for role, own in workers.items()}
        shares = {role: self._memory_share(role, spare / len(samplers) / per_gpu[role]) for role in samplers}
        # The first role takes what the others leave. With more than half, two of its workers never fit on one GPU.
        first = "learner" if learner else samplers[0]
        counted = {role: shares[role] for role in samplers if role != first and not (sleep and role == "rollout")}
        tokens = {role: _TOKEN_SHARE for role in workers if role != first and role not in counted}
        most = self._room - (0.51 if count > 1 else 0.05) - sum(per_gpu[role] * _TOKEN_SHARE for role in tokens)
        if (excess := sum(per_gpu[role] * share for role, share in counted.items()) / max(most, 0.01)) > 1:
            counted = {role: max(math.floor(100 * share / excess), 1) / 100 for role, share in counted.items()}
        fractions, shares = counted | tokens, shares | counted
        rest = self._room - sum(per_gpu[role] * fraction for role, fraction in fractions.items())
        fractions[first] = math.floor(100 * rest / per_gpu.get(first, 1) + 1e-6) / 100
        settings: Settings = {"rollout.sleep": True} if sleep else {}
        for role, own in workers.items():
            share = {"gpu_memory_share": shares[role]} if role in shares else {}
            settings |= self._for_role(role, workers=own, gpus=fractions[role], **share)
        return settings | learner | {"learner.gpus": fractions["learner"]} if learner else settings

    def _memory_share(self, role: str, spare: float) -> float:
        """The share of a GPU for a sampler that may have these bytes beyond the least that it needs."""
        load, least = self._load(role), self._least_memory(role).peak
        if self._recipe.is_set(f"{self._recipe.keys_of(role)[0]}.gpu_memory_share"):
            return load.config.gpu_memory_share
        wanted = least + min(memory.cache_bytes(load, MOST_SAMPLES) + 0.02 * self._gpu_memory, spare)
        percent = max(math.floor(100 * wanted / self._gpu_memory), math.ceil(100 * least / self._gpu_memory))
        return min(percent / 100, 0.95)

    def _least_memory(self, role: str) -> Footprint:
        if role == "scorer":
            return self._scorer
        load = self._load(role)
        need = memory.sampler_footprint(load)
        if self._recipe.is_set(f"{self._recipe.keys_of(role)[0]}.gpu_memory_share"):
            return Footprint({"share": load.config.gpu_memory_share * self._gpu_memory}, need.host)
        return need

    def _load(self, role: str, gpus: int = 1) -> SamplingLoad:
        load = sampling_loads(self._recipe)[role]
        return replace(load, config=load.config.model_copy(update={"gpus": gpus}))

    def _for_role(self, role: str, **settings: Any) -> Settings:
        return {f"{key}.{name}": value for key in self._recipe.keys_of(role) for name, value in settings.items()}

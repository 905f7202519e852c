"""Estimates an RL step: each role's share of it, how long each GPU waits, and the cores that the tests need.

A GPU waits whenever no role on it has work. That includes the time of tests, of an agent's tools, of roles on other
GPUs, and of sending the weights.
"""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

from repairgym.common import read_rows
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.recipes.stages import RewardModelStage, RlStage
from repairgym.jobs.resources import memory, speed
from repairgym.jobs.resources.fit import count_gpus, roles_by_gpu
from repairgym.jobs.resources.footprint import BYTES
from repairgym.jobs.resources.machine import Machine
from repairgym.jobs.resources.sizes import ModelSize, adapter_parameters
from repairgym.jobs.resources.workload import (
    Episodes,
    SamplingLoad,
    reward_models_of,
    sampling_loads,
    size_in,
    training_loads,
)

REPOSITORY_TEST_SECONDS, PROGRAM_TEST_SECONDS = 60.0, 0.1
"""How long one core takes to test a repair: of a repository, or of a single program."""
TESTING_TURNS = 0.1
"""The share of an agent's turns that run the tests."""
_COMMAND_SECONDS = 0.1
_CORES_PER_GPU = 8
_REPOSITORY_SOURCES = re.compile(r"swe|r2e|defects4j|harbor", re.IGNORECASE)
_REPOSITORY_FIELDS = {"repository", "repo", "repo_name"}


@dataclass(frozen=True)
class Work:
    """What a role does for one step, in seconds."""

    busy: float
    """How long its average worker computes."""
    longest: float
    """How long the worker with the most work computes."""
    stalled: float = 0
    """How much longer the step then waits for the role, because it waits for tools."""
    period: float = 0
    """With tools, how often it can finish a step's work if later steps are under way too."""


class StepEstimate:
    """The times of one step, in seconds. The recipe's devices and batch sizes must have been decided."""

    def __init__(self, recipe: Recipe, stage: RlStage, machine: Machine) -> None:
        assert machine.gpu is not None
        self._recipe, self._stage, self._gpu_memory = recipe, stage, machine.gpu.memory
        self.executor_cores = cores = executor_cores(recipe)
        self.test_seconds = test_seconds = seconds_per_test(recipe)
        loads = {role: load for role, load in sampling_loads(recipe).items() if role in ("rollout", "editor")}
        episodes = Episodes.of(recipe.env, stage.group_size)
        loads["rollout"] = policy = replace(loads["rollout"], episodes=episodes)
        groups = {"rollout": stage.batch_tasks, "editor": stage.batch_tasks * stage.group_size}
        work = {role: self._sampling(load, groups[role]) for role, load in loads.items()}
        work |= {"scorer": self._scoring(), "learner": self._learning(max(machine.gpus_by_node))}

        tested = math.ceil(stage.tested_share * stage.batch_tasks) * stage.group_size
        runs = tested * (recipe.editor.edits if recipe.editor else 1)
        tool_runs = sum(groups[role] * load.episodes.group_size * _testing_turns(load) for role, load in loads.items())
        sampling = sum(work[role].longest for role in loads)
        tools = max(sum(work[role].stalled for role in loads), tool_runs * test_seconds / cores - sampling)
        parts = {role: own.longest for role, own in work.items()}
        parts |= {"tools": tools, "executor": math.ceil(runs / cores) * test_seconds}
        weights, core_seconds = _sending_seconds(recipe, policy.size), (runs + tool_runs) * test_seconds
        self.work = {name: each for name, each in (parts | {"weights": weights}).items() if each > 0}
        """How long the step has each role at work, and the `tools` and the sending of `weights`. These may overlap."""

        # A step's parts follow one another. With `max_staleness`, that many more steps are under way meanwhile.
        on_gpus = {roles: [work[role] for role in set(roles) & set(work)] for roles in roles_by_gpu(recipe)}
        shared = (sum(each.longest for each in own) for own in on_gpus.values())
        busiest = max(*shared, *(each.longest for each in work.values()))
        pace = max(busiest, *(own.period for own in work.values())) + weights
        self.seconds = max(sum(self.work.values()) / (stage.max_staleness + 1), pace, core_seconds / cores)
        self.waiting = {roles: 1 - sum(each.busy for each in own) / self.seconds for roles, own in on_gpus.items()}
        """For each set of roles that share a GPU, the share of the step in which none of them has work."""
        if stage.max_staleness:
            needed = core_seconds / pace
        else:  # The tools keep pace with the samplers, and the final tests take one round, or else a tenth of the step.
            needed = max(tool_runs * test_seconds / sampling, min(runs, runs * test_seconds / (0.1 * busiest)))
        self.cores_needed = math.ceil(needed)
        """With this many, the GPUs would not wait for a free core."""
        evicted = speed.evictions(policy, self._under_way(policy, stage.batch_tasks), self._gpu_memory)
        self.evicted_share = len(evicted) / episodes.turns
        """The share of the policy's turns that find some of their context gone from the cache."""

    def waits_for(self, roles: tuple[str, ...]) -> str:
        """The longest part of the step that is not these roles' own."""
        return max((name for name in self.work if name not in roles), key=self.work.__getitem__)

    def _under_way(self, load: SamplingLoad, groups: int) -> int:
        """The episodes that a sampler has open at a time, if a step has this many groups."""
        open_groups, size = groups * (self._stage.max_staleness + 1), load.episodes.group_size
        if self._recipe.has_agent:
            sessions = self._recipe.executor.sessions * self._recipe.executor.workers
            open_groups = min(open_groups, max(sessions // size, 1))
        return math.ceil(open_groups / load.config.workers) * size

    def _sampling(self, load: SamplingLoad, groups: int) -> Work:
        episodes, workers = load.episodes, load.config.workers
        own_groups, under_way = math.ceil(groups / workers), self._under_way(load, groups)
        count = own_groups * episodes.group_size
        longest = speed.sampling_seconds(load, count, under_way, self._gpu_memory)
        busy = longest * groups / workers / own_groups
        if episodes.turns == 1:
            return Work(busy, longest)
        in_tools = episodes.turns * (_COMMAND_SECONDS + TESTING_TURNS * self.test_seconds)
        alone, overlapped = (
            count / at_once * _cycle_seconds(at_once, longest / count, in_tools)
            for at_once in (min(count, under_way), under_way)
        )
        return Work(busy, longest, alone - longest, overlapped)

    def _scoring(self) -> Work:
        """Each reward model reads every reply, and the prompt too unless it was trained to read the diff alone."""
        recipe, stage, flops = self._recipe, self._stage, 0.0
        for name in reward_models_of(stage):
            size, trained_by = size_in(recipe, name), recipe.named_stages.get(name)
            reads_diff = isinstance(trained_by, RewardModelStage) and trained_by.reads == "diff"
            prompt = 0 if reads_diff else recipe.env.max_prompt_tokens
            flops += speed.forward_flops(size, 0, prompt)
            flops += stage.group_size * speed.forward_flops(size, prompt, recipe.env.max_reply_tokens)
        seconds, groups = flops / speed.device_of(recipe.scorer.gpus).flops, stage.batch_tasks / recipe.scorer.workers
        return Work(groups * seconds, math.ceil(groups) * seconds)

    def _learning(self, node_gpus: int) -> Work:
        load, config = training_loads(self._recipe)[self._stage.label], self._recipe.learner
        longest = speed.learning_seconds(load, config, node_gpus)
        mean_episodes = load.groups * load.episodes.group_size / config.replicas
        return Work(longest * mean_episodes / load.episodes_of_replica(config), longest)


def executor_cores(recipe: Recipe) -> int:
    """The tests that can run at once. Executors that reserve no cores are taken to find 8 for each GPU."""
    executor = recipe.executor
    if (each := executor.cpus or executor.slots) is None:
        return _CORES_PER_GPU * count_gpus(recipe)
    return (executor.max_workers or executor.workers) * max(int(min(each, executor.slots or each)), 1)


def seconds_per_test(recipe: Recipe) -> float:
    """It tells repositories from programs by a source's name, or by a file's first task, as no task is loaded yet."""
    train = recipe.tasks.train
    sources = [train] if isinstance(train, str) else [each.source for each in train]
    return REPOSITORY_TEST_SECONDS if any(map(_has_repositories, sources)) else PROGRAM_TEST_SECONDS


@cache
def _has_repositories(source: str) -> bool:
    if not (path := Path(source).expanduser()).is_file():
        return _REPOSITORY_SOURCES.search(source) is not None
    return any(row.fields.get(name) for row in islice(read_rows(path), 1) for name in _REPOSITORY_FIELDS)


def _testing_turns(load: SamplingLoad) -> float:
    return TESTING_TURNS * load.episodes.turns if load.episodes.turns > 1 else 0


def _cycle_seconds(num_episodes: int, on_sampler: float, in_tools: float) -> float:
    """How long an episode takes, if that many share one sampler between their tools. This is mean value analysis."""
    queue, response = 0.0, on_sampler
    for count in range(1, num_episodes + 1):
        response = on_sampler * (1 + queue)
        queue = count * response / (response + in_tools)
    return response + in_tools


def _sending_seconds(recipe: Recipe, size: ModelSize) -> float:
    """The time to send the samplers new weights, and for them to sleep and wake."""
    lora, each = recipe.learner.lora, BYTES[recipe.learner.dtype]
    if lora is not None and not recipe.rollout.merge_adapter:
        seconds = each * adapter_parameters(size, lora) / speed.OBJECT_STORE
    else:
        rate = speed.BETWEEN_NODES if memory.sends_weights_directly(recipe) else speed.OBJECT_STORE
        seconds = each * size.parameters / rate
    return seconds + (2 * each * size.parameters / speed.TO_HOST if recipe.rollout.sleep else 0)

"""Chooses how the learner saves memory: of the settings that fit, those that cost the least time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

from repairgym.actors import LearnerConfig
from repairgym.actors.learner.layout import check_layout
from repairgym.jobs.resources.footprint import Footprint
from repairgym.jobs.resources.memory import learner_footprint
from repairgym.jobs.resources.speed import learning_seconds
from repairgym.jobs.resources.workload import TrainingLoad

TOKEN_BUDGETS = (32768, 24576, 16384, 12288, 8192, 6144, 4096, 2048, 1024, 512)
EFFICIENT_BUDGET = 4096
"""A smaller micro-batch leaves a GPU partly unused, so it is the last resort."""
CHOSEN_SETTINGS = {"ranks", "zero_stage", "offload", "gather_ranks", "expert_parallel", "sequence_parallel"}
CHOSEN_SETTINGS |= {"gradient_checkpointing", "offload_activations", "mlp_tile_tokens", "micro_batch_tokens"}
_TILE_TOKENS = 4096
_LEAST_BUDGET = 256
_WORTHWHILE = 0.9
"""After running out of memory, a change must cut the activations to this share."""


@dataclass(frozen=True)
class Room:
    """The bytes that a rank may take."""

    peak: float
    resting: float
    host: float

    def lacks(self, need: Footprint) -> tuple[float, float]:
        """What is missing on the GPU, and on the host."""
        return max(need.peak - self.peak, need.resting - self.resting, 0), max(need.host - self.host, 0)


@dataclass(frozen=True)
class Choice:
    """Settings of the learner, with the memory and the time that they take."""

    config: LearnerConfig
    need: Footprint
    seconds: float


@dataclass(frozen=True)
class Chooser:
    """Chooses those of the learner's settings that are not `given`."""

    config: LearnerConfig
    given: frozenset[str]
    loads: tuple[TrainingLoad, ...]
    """All of these must fit."""
    timed: tuple[TrainingLoad, ...]
    """The time of a step of each of these counts."""
    node_gpus: int

    def fastest(self, ranks: int, room: Room) -> Choice | None:
        """The fastest settings that fit, or else those that come nearest. None if these ranks are ruled out."""
        best, least = None, ((math.inf, math.inf), math.inf)
        for choices in _choices(self, ranks):
            if least <= ((0, 0), choices[0].seconds):
                break
            for choice in choices:
                if (cost := (room.lacks(choice.need), choice.seconds)) < least:
                    best, least = choice, cost
        return best


@lru_cache(maxsize=256)
def _choices(chooser: Chooser, ranks: int) -> list[list[Choice]]:
    """Each possible layout, at each micro-batch size from the largest down. The fastest layout comes first."""
    found = []
    for config in _layouts(chooser, ranks):
        most = most_step_tokens(chooser.loads, config)
        budgets = dict.fromkeys(min(budget, most) for budget in (4 * EFFICIENT_BUDGET, EFFICIENT_BUDGET))
        sized = [config.model_copy(update={"micro_batch_tokens": budget}) for budget in budgets]
        found.append([_assess(chooser, each) for each in (sized if config.micro_batch_tokens is None else [config])])
    return sorted(found, key=lambda choices: choices[0].seconds)


def _assess(chooser: Chooser, config: LearnerConfig) -> Choice:
    seconds = sum(learning_seconds(load, config, chooser.node_gpus) for load in chooser.timed)
    return Choice(config, learner_footprint(chooser.loads, config), seconds)


def _layouts(chooser: Chooser, ranks: int) -> Iterator[LearnerConfig]:
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    has_experts = all(load.size.experts.active for load in chooser.loads)
    options: dict[str, Sequence[Any]] = {
        "zero_stage": (2, 3) if ranks > 1 else (0, 2),
        "offload": ("none", "optimizer") if chooser.config.lora is None else ("none",),
        "gather_ranks": (None, chooser.node_gpus) if ranks > chooser.node_gpus else (None,),
        "expert_parallel": divisors if has_experts else (1,),
        "sequence_parallel": _sequence_parallel_sizes(ranks, chooser.loads),
        "gradient_checkpointing": (False, True),
        "offload_activations": (False, True),
        "mlp_tile_tokens": (None, _TILE_TOKENS),
    }
    options = {name: values for name, values in options.items() if name not in chooser.given}
    for values in product(*options.values()):
        changes = dict(zip(options, values, strict=True)) | {"ranks": ranks, "gpus": 1}
        if config := changed(chooser.config, changes, chooser.loads):
            yield config


def _sequence_parallel_sizes(ranks: int, loads: Sequence[TrainingLoad]) -> list[int]:
    """Those that divide the attention heads too. Any other would spend some of its time on padding."""
    most = math.gcd(ranks, *(load.size.num_heads for load in loads))
    return [size for size in range(1, most + 1) if most % size == 0]


def changed(config: LearnerConfig, changes: dict[str, Any], loads: Sequence[TrainingLoad]) -> LearnerConfig | None:
    """The settings with these changes, or None if they contradict each other or one of the models."""
    try:
        config = LearnerConfig.model_validate(dict(config) | changes)
        for size in {load.size for load in loads}:
            check_layout(config, size.config)
    except ValueError:
        return None
    return config


def most_step_tokens(loads: Sequence[TrainingLoad], config: LearnerConfig) -> int:
    """The most tokens that a rank can have in a step. A larger micro-batch would change nothing."""
    return math.ceil(max(load.step_tokens(config) for load in loads) / config.sequence_parallel)


def further_savings(config: LearnerConfig, loads: Sequence[TrainingLoad]) -> Iterator[dict[str, Any]]:
    """The changes that would clearly cut the activations, the cheapest first. None of them affects a checkpoint."""
    wider = (size for size in _sequence_parallel_sizes(config.ranks, loads) if size > config.sequence_parallel)
    candidates: list[dict[str, Any]] = [
        {"micro_batch_tokens": max(config.token_budget // 2, _LEAST_BUDGET)},
        {"gradient_checkpointing": True},
        {"mlp_tile_tokens": _TILE_TOKENS},
        {"offload_activations": True, "gradient_checkpointing": True},
        *({"sequence_parallel": size} for size in wider),
    ]

    def activations(settings: LearnerConfig) -> float:
        return max(learner_footprint([load], settings).parts["activations"] for load in loads)

    for changes in candidates:
        candidate = changed(config, changes, loads)
        if candidate is not None and activations(candidate) <= _WORTHWHILE * activations(config):
            yield changes

"""The learner's ways to save memory, and what each costs in time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from repairgym.actors import LearnerConfig
from repairgym.actors.learner.layout import check_layout
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources.footprint import Footprint
from repairgym.jobs.resources.memory import learner_footprint, learner_loads
from repairgym.jobs.resources.speed import learning_seconds
from repairgym.jobs.resources.workload import TrainingLoad, training_loads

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
class Choice:
    """Settings of the learner, with the memory and the time that they take."""

    config: LearnerConfig
    need: Footprint
    seconds: float


def learner_choices(recipe: Recipe, node_gpus: int, ranks: int) -> list[Choice]:
    """Each possible layout of these ranks, at each micro-batch size from the largest down.

    All stages must fit. The time is that of a step of each RL stage, or without any, of each stage.
    """
    loads, by_stage, found = learner_loads(recipe), training_loads(recipe), []
    timed = [by_stage[stage.label] for stage in recipe.rl_stages] or loads
    for layout in _layouts(recipe.learner, loads, ranks, node_gpus):
        most = most_step_tokens(loads, layout)
        usual = dict.fromkeys(min(budget, most) for budget in (4 * EFFICIENT_BUDGET, EFFICIENT_BUDGET))
        for budget in [layout.micro_batch_tokens] if layout.micro_batch_tokens else usual:
            config = layout.model_copy(update={"micro_batch_tokens": budget})
            seconds = sum(learning_seconds(load, config, node_gpus) for load in timed)
            found.append(Choice(config, learner_footprint(loads, config), seconds))
    return found


def _layouts(given: LearnerConfig, loads: list[TrainingLoad], ranks: int, node_gpus: int) -> Iterator[LearnerConfig]:
    """Only the settings that the recipe does not give are varied."""
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    options: dict[str, Sequence[Any]] = {
        "zero_stage": (2, 3) if ranks > 1 else (0, 2),
        "offload": ("none", "optimizer") if given.lora is None else ("none",),
        "gather_ranks": (None, node_gpus) if ranks > node_gpus else (None,),
        "expert_parallel": divisors if all(load.size.experts.active for load in loads) else (1,),
        "sequence_parallel": _sequence_parallel_sizes(ranks, loads),
        "gradient_checkpointing": (False, True),
        "offload_activations": (False, True),
        "mlp_tile_tokens": (None, _TILE_TOKENS),
    }
    options = {name: values for name, values in options.items() if name not in given.model_fields_set}
    for values in product(*options.values()):
        if config := changed(given, dict(zip(options, values, strict=True)) | {"ranks": ranks, "gpus": 1}, loads):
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


def further_savings(recipe: Recipe) -> Iterator[dict[str, Any]]:
    """The changes that would clearly cut the activations, the cheapest first. None of them affects a checkpoint."""
    config, loads = recipe.learner, learner_loads(recipe)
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
            yield {f"learner.{name}": value for name, value in changes.items()}

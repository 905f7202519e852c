"""Estimates the peak memory of each role, in bytes, from a recipe and its models' configurations."""

from collections.abc import Iterable

from repairgym.actors import LearnerConfig
from repairgym.jobs.recipes.schema import Recipe
from repairgym.jobs.resources.footprint import BYTES, CUDA_CONTEXT, TORCH_PROCESS, Footprint
from repairgym.jobs.resources.learner_memory import Rank
from repairgym.jobs.resources.machine import GIB
from repairgym.jobs.resources.sizes import ModelSize
from repairgym.jobs.resources.workload import (
    Episodes,
    SamplingLoad,
    TrainingLoad,
    sampling_loads,
    scorer_models,
    size_in,
    training_loads,
)

_RAY, _DASHBOARD, _LIBRARIES = 0.5 * GIB, 0.7 * GIB, 0.5 * GIB
_SMALL_PROCESS, _VLLM_PROCESS = 0.1 * GIB, 1.0 * GIB
_VLLM_CPU_CACHE = 2 * GIB
_VLLM_WORKSPACE = 2.0 * GIB
"""What vLLM takes on a GPU for its graphs and activations."""


def footprints(recipe: Recipe) -> dict[str, Footprint]:
    """The least memory that a worker of each role can work with."""
    needs = {role: sampler_footprint(load) for role, load in sampling_loads(recipe).items()}
    rollout = recipe.rollout
    # A sleeping sampler keeps its weights on the host, unless it is told to drop them. It needs them under an adapter.
    has_adapter = recipe.learner.lora is not None and rollout.dtype == "bfloat16" and not rollout.merge_adapter
    drops_weights = rollout.uses_vllm and rollout.sleep_level == 2 and not has_adapter
    if rollout.sleep and rollout.gpus and not drops_weights:
        parts = needs["rollout"].parts
        needs["rollout"] = Footprint(parts, needs["rollout"].host + parts["weights"])
    learner = learner_footprint(learner_loads(recipe), recipe.learner)
    return {**needs, "scorer": scorer_footprint(recipe), "learner": learner}


def cache_bytes(load: SamplingLoad, num_samples: int) -> float:
    """The size of the KV cache for this many episodes at their full length, on each of a worker's GPUs."""
    size, gpus = load.size, max(int(load.config.gpus), 1)
    keys = load.episodes.tokens(num_samples) * size.token_cache / min(gpus, size.num_key_heads)  # Heads are not split.
    return BYTES[load.config.dtype] * (keys + num_samples * size.sequence_state / gpus)


def sampler_footprint(load: SamplingLoad, num_samples: int | None = None) -> Footprint:
    """The memory on each of a worker's GPUs. By default vLLM has one sample, as others wait while its cache is full."""
    config, gpus = load.config, max(load.config.gpus, 1)
    num_samples = num_samples or (1 if config.uses_vllm else config.max_samples)
    parts = {"weights": load.size.parameters * BYTES[config.dtype] / gpus, "cache": cache_bytes(load, num_samples)}
    parts["workspace"] = 4 * 4 * config.max_samples * load.size.vocabulary  # Copies of the logits, in float32.
    if config.gpus:
        parts["workspace"] += CUDA_CONTEXT + (_VLLM_WORKSPACE if config.uses_vllm else 0)
    elif config.uses_vllm:
        parts["cache"] = max(parts["cache"], _VLLM_CPU_CACHE)
    return Footprint(parts, gpus * (_VLLM_PROCESS if config.uses_vllm else TORCH_PROCESS))


def cached_episodes(load: SamplingLoad, gpu_memory: float) -> float:
    """How many episodes of full length a worker has room for at once."""
    config, group_size = load.config, load.episodes.group_size
    if not (config.gpus and config.uses_vllm):
        return config.max_samples
    least = sampler_footprint(load)
    room = config.gpu_memory_share * gpu_memory - least.peak + least.parts["cache"]
    return max(group_size * room / cache_bytes(load, group_size), 1)


def scorer_footprint(recipe: Recipe) -> Footprint:
    if not (models := [size_in(recipe, name) for name in scorer_models(recipe)]):
        return Footprint({}, _SMALL_PROCESS)
    on_gpu = recipe.scorer.gpus > 0
    each, tokens = 2 if on_gpu else 4, max(recipe.env.max_prompt_tokens + recipe.env.max_reply_tokens, 4096)
    workspace = each * tokens * max(map(_inference_width, models)) + (CUDA_CONTEXT if on_gpu else 0)
    return Footprint({"weights": each * sum(size.parameters for size in models), "workspace": workspace}, TORCH_PROCESS)


def _inference_width(size: ModelSize) -> int:
    """The numbers that a forward pass holds of a token: one layer's activations, and all layers' keys and values."""
    experts = size.experts.active * (size.experts.mlp_width + size.width)
    return 6 * size.width + 3 * size.query_width + 4 * (size.mlp_width + experts) + size.token_cache


def learner_loads(recipe: Recipe) -> list[TrainingLoad]:
    """The stages' loads. The learner also loads every policy that is only sampled from."""
    idle = TrainingLoad(size_in(recipe), Episodes(1, 0, 1, 1, 1), 1)
    return list(dict.fromkeys([*training_loads(recipe).values(), idle]))


def learner_footprint(loads: Iterable[TrainingLoad], config: LearnerConfig) -> Footprint:
    """The memory of one rank, in the stages that need most."""
    needs = [Rank(load, config).footprint() for load in loads]
    return Footprint(max(needs, key=lambda need: need.peak).parts, max(need.host for need in needs))


def sends_weights_directly(recipe: Recipe) -> bool:
    """Whether weights go from device to device."""
    rollout = recipe.rollout
    are_on_gpus = rollout.gpus > 0 and recipe.learner.gpus > 0
    return are_on_gpus and rollout.uses_vllm and rollout.weight_transfer == "auto"


def shared_host_memory(recipe: Recipe) -> dict[str, float]:
    """What belongs to no worker of a model: the driver, Ray, the executors, and Ray's object store.

    The store holds the last weights until the next have arrived.
    """
    weights = size_in(recipe).parameters * BYTES[recipe.learner.dtype]
    episode_processes = 2 * recipe.executor.workers if recipe.has_agent else recipe.rollout.workers
    return {
        "driver": TORCH_PROCESS,
        "libraries": _LIBRARIES,
        "Ray": _RAY + (_DASHBOARD if recipe.cluster.dashboard else 0),
        "executors": 2 * _SMALL_PROCESS * recipe.executor.workers,
        "episode workers": _SMALL_PROCESS * episode_processes,
        "weights in transit": 0 if sends_weights_directly(recipe) else 2 * weights,
    }

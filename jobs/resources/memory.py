"""Estimates the peak memory of each role, in bytes, from a recipe and its models' configurations.

Every prompt and reply is taken to reach its limit, so the estimate is high where most are much shorter.
"""

import math
from dataclasses import dataclass

from repairgym.actors import LearnerConfig, RolloutConfig
from repairgym.envs import EnvConfig
from repairgym.jobs.recipes.schema import Recipe, ScratchModel
from repairgym.jobs.recipes.stages import BASE, TrainedStage
from repairgym.jobs.resources.machine import GIB
from repairgym.jobs.resources.sizes import ModelSize, size_of
from repairgym.rewards import ModelReward

_BYTES = {"float32": 4, "bfloat16": 2}
_NF4_BYTES = 0.5625  # Four bits, and a float32 scale for every 64 weights.
# What a process takes on the host before it loads a model.
_SMALL_PROCESS, _TORCH_PROCESS, _VLLM_PROCESS = 0.1 * GIB, 0.5 * GIB, 1.0 * GIB
_RAY, _DASHBOARD, _LIBRARIES = 0.5 * GIB, 0.7 * GIB, 0.5 * GIB
_VLLM_CPU_CACHE = 2 * GIB
# What a process takes on a GPU beside its tensors: CUDA's context and workspaces, and for vLLM its graphs.
CUDA_CONTEXT, _VLLM_WORKSPACE = 1.0 * GIB, 2.0 * GIB
# What an allocator holds for activations, over their size. The host's is measured, and the GPU's assumed.
_HOST_FRAGMENTATION, _GPU_FRAGMENTATION = 1.3, 1.1


@dataclass(frozen=True)
class Footprint:
    """The memory of one worker."""

    parts: dict[str, float]
    """What it needs on its device, which for a worker without a GPU is the host."""
    host: float
    """What it needs on the host beside that."""

    @property
    def peak(self) -> float:
        return sum(self.parts.values())

    @property
    def resting(self) -> float:
        """The memory that it keeps between steps."""
        return self.peak - self.parts.get("activations", 0)


@dataclass(frozen=True)
class SamplingLoad:
    """The model, settings and workload of a pool of samplers. Its figures are for each of a worker's GPUs."""

    config: RolloutConfig
    size: ModelSize
    env: EnvConfig
    group_size: int

    @property
    def weights(self) -> float:
        return self.size.parameters * _BYTES[self.config.dtype] / max(self.config.gpus, 1)

    def cache(self, num_samples: int) -> float:
        """The size of the KV cache for this many samples. A group's samples share their prompt."""
        tokens = math.ceil(num_samples / self.group_size) * self.env.max_prompt_tokens
        numbers = (tokens + num_samples * self.env.max_reply_tokens) * self.size.token_cache
        return (numbers + num_samples * self.size.sequence_state) * _BYTES[self.config.dtype] / max(self.config.gpus, 1)

    def footprint(self, num_samples: int | None = None) -> Footprint:
        """By default, the least memory that it can work with: vLLM makes requests wait while its cache is full."""
        config = self.config
        num_samples = num_samples or (1 if config.uses_vllm else config.max_samples)
        parts = {"weights": self.weights, "cache": self.cache(num_samples)}
        parts["workspace"] = 4 * 4 * config.max_samples * self.size.vocabulary  # Copies of the logits, in float32.
        if config.gpus:
            parts["workspace"] += CUDA_CONTEXT + _VLLM_WORKSPACE * config.uses_vllm
        elif config.uses_vllm:
            parts["cache"] = max(parts["cache"], _VLLM_CPU_CACHE)
        process = _VLLM_PROCESS if config.uses_vllm else _TORCH_PROCESS
        return Footprint(parts, process * max(config.gpus, 1) + self.weights * (config.sleep and config.gpus > 0))


def sampling_loads(recipe: Recipe) -> dict[str, SamplingLoad]:
    """The load of each role that samples from a model of its own."""
    group_size = min((stage.group_size for stage in recipe.rl_stages), default=1)
    loads = {"rollout": SamplingLoad(recipe.rollout, size_of(model_of(recipe, BASE)), recipe.env, group_size)}
    if (editor := recipe.editor) is not None and editor.endpoint is None:
        size = size_of(model_of(recipe, editor.model))
        loads["editor"] = SamplingLoad(editor.rollout, size, editor.env, editor.edits)
    if teachers := recipe.local_teachers:
        largest = max((size_of(teacher.model) for teacher in teachers), key=lambda size: size.parameters)
        loads["teacher"] = SamplingLoad(teachers[0].rollout, largest, recipe.env, 1)
    return loads


def model_of(recipe: Recipe, name: str) -> str | ScratchModel:
    """The model that a stage descends from. Any other name is taken for a model's own."""
    if name == BASE:
        return recipe.model or recipe.scratch or ""
    if name not in recipe.named_stages:
        return name
    return getattr(recipe.named_stages[name], "model", None) or model_of(recipe, recipe.parent_of(name))


def scorer_models(recipe: Recipe) -> list[ModelSize]:
    """The sizes of all the run's reward models, because a scorer keeps each one that it has used."""
    names = {name for name, stage in recipe.named_stages.items() if stage.output == "reward model"}
    for stage in recipe.stages:
        names |= {model for _, model in stage.reward_models}
        names |= {reward.model for reward in getattr(stage, "rewards", ()) if isinstance(reward, ModelReward)}
    return [size_of(model_of(recipe, name)) for name in names]


def scorer_footprint(recipe: Recipe) -> Footprint:
    if not (models := scorer_models(recipe)):
        return Footprint({}, _SMALL_PROCESS)
    on_gpu = recipe.scorer.gpus > 0
    each, tokens = 2 if on_gpu else 4, max(recipe.env.max_prompt_tokens + recipe.env.max_reply_tokens, 4096)
    workspace = max(each * tokens * (size.layer_activations + size.token_cache) for size in models)
    parts = {"weights": each * sum(size.parameters for size in models), "workspace": workspace + CUDA_CONTEXT * on_gpu}
    return Footprint(parts, _TORCH_PROCESS)


def learner_footprint(recipe: Recipe) -> Footprint:
    """The memory of one rank, in the stage that needs most."""
    stages = [_stage_footprint(recipe, stage) for stage in recipe.stages if isinstance(stage, TrainedStage)]
    idle = _weights_and_optimizer(recipe.learner, size_of(model_of(recipe, BASE)), 1, 0)  # It loads every policy.
    return max([idle, *stages], key=lambda footprint: footprint.peak)


def most_step_tokens(recipe: Recipe) -> int:
    """The most tokens that a rank can be given in a step. A larger micro-batch would change nothing."""
    return max((_step_tokens(recipe, stage) for stage in recipe.stages if isinstance(stage, TrainedStage)), default=1)


def shared_host_memory(recipe: Recipe) -> dict[str, float]:
    """What belongs to no worker of a model: the driver, Ray, the executors, and Ray's object store.

    The store holds the last weights until the next have arrived.
    """
    weights = size_of(model_of(recipe, BASE)).parameters * _BYTES[recipe.learner.dtype]
    is_direct = recipe.rollout.gpus and recipe.learner.gpus and recipe.rollout.uses_vllm
    return {
        "driver": _TORCH_PROCESS,
        "libraries": _LIBRARIES,
        "Ray": _RAY + _DASHBOARD * recipe.cluster.dashboard,
        "executors": 2 * _SMALL_PROCESS * recipe.executor.workers,
        "weights in transit": 0 if is_direct and recipe.rollout.weight_transfer == "auto" else 2 * weights,
    }


def _env_of(recipe: Recipe, stage: TrainedStage) -> EnvConfig:
    return recipe.editor.env if recipe.editor and stage.output == "editor" else recipe.env


def _replies(recipe: Recipe, stage: TrainedStage) -> int:
    """How many replies share a prompt in the stage's batches."""
    sampler = recipe.named_stages[str(recipe.data_of(stage.label))] if stage.output == "reward model" else stage
    return getattr(sampler, "group_size", 2 if stage.kind == "dpo" else 1)


def _step_tokens(recipe: Recipe, stage: TrainedStage) -> int:
    env, replies = _env_of(recipe, stage), _replies(recipe, stage)
    prompts = 1 if recipe.learner.share_prefixes else replies
    groups = math.ceil(stage.batch_tasks / recipe.learner.ranks)
    return groups * (prompts * env.max_prompt_tokens + replies * env.max_reply_tokens)


def _stage_footprint(recipe: Recipe, stage: TrainedStage) -> Footprint:
    config, size, env = recipe.learner, size_of(model_of(recipe, stage.label)), _env_of(recipe, stage)
    num_trained = 2 if getattr(stage, "critic", None) == "separate" else 1
    has_reference = stage.kind == "dpo" or getattr(stage, "kl_coefficient", 0) > 0
    static = _weights_and_optimizer(config, size, num_trained, has_reference and config.lora is None)

    # A micro-batch holds the budget, or else one group's prompt and as many of its replies as the budget.
    replies = _replies(recipe, stage)
    reply_tokens = max(min(replies * env.max_reply_tokens, config.token_budget), env.max_reply_tokens)
    one_group = env.max_prompt_tokens + reply_tokens
    tokens, each = min(max(config.token_budget, one_group), _step_tokens(recipe, stage)), _BYTES[config.dtype]
    kept = size.num_layers * (size.width if config.gradient_checkpointing else size.layer_activations)
    in_use = (1 + config.gradient_checkpointing) * size.layer_activations
    activations: float = tokens * each * (num_trained * kept + in_use)
    if not (size.shares_prefixes and config.share_prefixes):
        activations += 3 * 4 * tokens * size.vocabulary  # The logits, their log-softmax and its gradient.
    if config.gpus:
        activations = activations * _GPU_FRAGMENTATION + GIB  # A slice of the logits, and attention's gathered keys.
    else:
        activations *= _HOST_FRAGMENTATION
    return Footprint(static.parts | {"activations": activations}, static.host)


def _weights_and_optimizer(config: LearnerConfig, size: ModelSize, num_trained: int, num_frozen: int) -> Footprint:
    each = _BYTES[config.dtype]
    zero = max(config.zero_stage, each == 2)
    trainable = num_trained * (size.parameters if config.lora is None else size.adapter_parameters(config.lora))
    weights: float = each * ((num_trained + num_frozen) * size.parameters + trainable * (config.lora is not None))
    if config.lora is not None and config.lora.quantization == "nf4":
        weights -= num_trained * size.linear_parameters * (each - _NF4_BYTES)
    # Adam keeps two moments. ZeRO also keeps a float32 copy of its share of the weights, and of their gradients.
    optimizer = trainable * (16 / config.ranks if zero else 8)
    gradients = trainable * (4 / config.ranks if zero >= 2 else 4 + 2 * (each == 2) / config.ranks)
    if zero == 1 and each == 2:  # Here the full float32 gradients serve as ZeRO's copy.
        optimizer, gradients = trainable * 12 / config.ranks, trainable * 6
    parts = {"weights": weights / (config.ranks if zero == 3 else 1), "gradients": gradients, "optimizer": optimizer}
    offloaded = {"none": [], "optimizer": ["optimizer", "gradients"], "all": list(parts)}[config.offload]
    host = _TORCH_PROCESS + sum(parts.pop(name) for name in offloaded if config.gpus)
    if config.gpus:  # ZeRO-2 has buckets of gradients, and ZeRO-3 also the weights that it has gathered.
        gathered = each * min(size.parameters, 2e9) * (zero == 3)
        parts["workspace"] = CUDA_CONTEXT + gathered + 2 * each * min(trainable, 5e8) * (zero >= 2)
    return Footprint(parts, host)

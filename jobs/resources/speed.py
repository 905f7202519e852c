"""Estimates how long one worker computes, from its arithmetic and the bytes that it moves.

None of the rates is measured here. The times are added up, as if no transfer overlapped with the arithmetic.
"""

import math
from dataclasses import dataclass

from repairgym.actors import LearnerConfig
from repairgym.jobs.resources.footprint import BYTES
from repairgym.jobs.resources.learner_memory import Rank
from repairgym.jobs.resources.memory import cache_bytes, cached_episodes
from repairgym.jobs.resources.sizes import ModelSize
from repairgym.jobs.resources.workload import SamplingLoad, TrainingLoad


@dataclass(frozen=True)
class Device:
    """What a device sustains each second."""

    flops: float
    memory_bytes: float


GPU, CPU = Device(300e12, 2.5e12), Device(0.5e12, 50e9)
"""An H100 in bfloat16, and eight cores in float32."""
WITHIN_NODE, BETWEEN_NODES, TO_HOST, OBJECT_STORE = 200e9, 25e9, 25e9, 1e9
"""The bytes that a worker can send each second."""
_HOST_UPDATES = 0.5e9
"""The parameters that an offloaded optimizer updates each second."""
_VLLM_PASS_SECONDS, _TRANSFORMERS_PASS_SECONDS = 0.002, 0.02
"""What a sampler spends on each pass beside its arithmetic."""


def device_of(gpus: float) -> Device:
    return GPU if gpus else CPU


def forward_flops(size: ModelSize, start: float, tokens: float) -> float:
    """The layers' arithmetic for these tokens, which follow `start` earlier ones."""
    return 2 * size.active_parameters * tokens + _attention_flops(size, start, tokens)


def _attention_flops(size: ModelSize, start: float, tokens: float) -> float:
    seen = start + tokens / 2
    keys = sum(min(seen, window or seen) * size.windows.count(window) for window in set(size.windows))
    return 4 * size.query_width * keys * tokens


def learning_seconds(load: TrainingLoad, config: LearnerConfig, node_gpus: int) -> float:
    """The step of the rank with the most work, on nodes with this many GPUs."""
    size, episodes, device = load.size, load.episodes, device_of(config.gpus)
    count, tokens = load.episodes_of_replica(config), load.step_tokens(config)
    num_prompts = math.ceil(count / episodes.group_size) if config.share_prefixes else count
    attention = num_prompts * _attention_flops(size, 0, episodes.shared)
    attention += count * _attention_flops(size, episodes.shared, episodes.own)
    matrices = 2 * size.active_parameters * tokens + 2 * size.vocabulary * size.width * count * episodes.sampled
    mlp_width = size.mlp_width + size.experts.active * size.experts.mlp_width
    mlps = 6 * size.width * size.num_layers * tokens * mlp_width if config.mlp_tile_tokens is not None else 0

    # Frozen weights need no gradient, which halves the backward pass of a matrix. Attention's is 2.5 forward passes.
    trained, recomputed = load.epochs * load.num_trained, int(config.gradient_checkpointing)
    forward_passes = load.early_passes + load.has_reference + trained * (1 + recomputed)
    backward = (2 if config.lora is None else 1) * matrices + 2.5 * attention + mlps
    seconds = (forward_passes * (matrices + attention) + trained * backward) / config.sequence_parallel / device.flops
    return seconds + _transfer_seconds(Rank(load, config), forward_passes + trained, node_gpus)


def _transfer_seconds(rank: Rank, num_passes: int, node_gpus: int) -> float:
    """What a rank spends on moving weights, activations and gradients, in a step with this many passes."""
    load, size, config, each = rank.load, rank.size, rank.config, rank.number_bytes
    own_tokens = load.step_tokens(config) / config.sequence_parallel
    num_batches = math.ceil(load.step_tokens(config) / load.micro_batch_tokens(config))

    def exchange(ranks: int) -> float:
        """The seconds a byte, within each set of this many consecutive ranks. A rank's own part stays where it is."""
        is_in_node = config.ranks <= node_gpus or node_gpus % ranks == 0
        return (1 - 1 / ranks) / (WITHIN_NODE if is_in_node else BETWEEN_NODES)

    # Each pass over a micro-batch reads the weights, which ZeRO-3 must first gather.
    reading = 1 / device_of(config.gpus).memory_bytes
    if config.zero_stage == 3:
        reading += exchange(config.gather_ranks or config.ranks)
    if config.offload == "all":
        reading += 1 / config.ranks / TO_HOST
    # In each pass, sequence and expert parallelism exchange every token in every layer.
    heads = 2 * (size.query_width + size.key_width) * exchange(config.sequence_parallel)
    experts = 2 * size.experts.active * size.width * exchange(config.expert_parallel)
    one_pass = num_batches * rank.own_parameters * reading + own_tokens * size.num_layers * (heads + experts)
    seconds = num_passes * each * one_pass
    if config.offload_activations:
        seconds += load.epochs * load.num_trained * 2 * each * own_tokens * size.width * size.num_layers / TO_HOST

    # From ZeRO-2 on, every micro-batch's gradient is reduced. Below that, the update's is.
    reduced = rank.trained_parameters if config.lora else load.num_trained * rank.own_parameters
    update = (num_batches if config.zero_stage >= 2 else 2) * each * reduced * exchange(config.ranks)
    if config.offload != "none":
        update += rank.trained_parameters / config.ranks * (4 * (num_batches + 1) / TO_HOST + 1 / _HOST_UPDATES)
    return seconds + load.epochs * update


def sampling_seconds(load: SamplingLoad, count: int, under_way: int, gpu_memory: float) -> float:
    """How long a worker computes for `count` episodes, while it has `under_way` of them open at a time."""
    config, size, episodes = load.config, load.size, load.episodes
    device, gpus = device_of(config.gpus), max(config.gpus, 1)
    flops = math.ceil(count / episodes.group_size) * forward_flops(size, 0, episodes.shared)
    flops += count * forward_flops(size, episodes.shared, episodes.own)
    evicted = evictions(load, under_way, gpu_memory)
    flops += count * sum(forward_flops(size, kept, lost) for kept, lost in evicted)
    tokens = episodes.tokens(count) + count * sum(lost for _, lost in evicted)
    # Under tensor parallelism, each layer has two all-reduces, in which a GPU sends twice the others' part.
    exchanged = 4 * (1 - 1 / gpus) * BYTES[config.dtype] * tokens * size.width * size.num_layers

    # Each pass gives every episode of a batch one token. It reads the weights once, and each episode's whole cache.
    mean_share = (episodes.shared + episodes.own / 2) / episodes.length
    room = cached_episodes(load, gpu_memory) / (1 if episodes.turns == 1 else mean_share)
    batch = min(count, under_way, config.max_samples, room)
    unread: float = size.experts.parameters * (1 - size.experts.active / size.experts.count) ** batch
    read = BYTES[config.dtype] * (size.parameters - unread) / gpus + batch * mean_share * cache_bytes(load, 1)
    one_pass = read / device.memory_bytes + (_VLLM_PASS_SECONDS if config.uses_vllm else _TRANSFORMERS_PASS_SECONDS)
    return flops / gpus / device.flops + exchanged / WITHIN_NODE + episodes.sampled * count / batch * one_pass


def evictions(load: SamplingLoad, under_way: int, gpu_memory: float) -> list[tuple[float, float]]:
    """For each turn that must compute some of its context again, the tokens that the cache has kept and has lost.

    The episodes that take turns on a worker are taken to keep equal parts of its cache, which is the best case.
    """
    episodes = load.episodes
    kept = episodes.length * cached_episodes(load, gpu_memory) / under_way if load.config.uses_vllm else 0
    contexts = (episodes.length * turn / episodes.turns for turn in range(1, episodes.turns))
    return [(kept, context - kept) for context in contexts if context > kept]

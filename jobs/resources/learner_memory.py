"""Estimates the peak memory of one learner rank, in bytes.

The formulas follow the tensors that the step allocates, and `benchmarks/tracing.py` checks them against a trace.
"""

import math

from repairgym.actors import LearnerConfig
from repairgym.actors.attention.sequence_parallel import key_heads_to_divide
from repairgym.jobs.resources.footprint import BYTES, CUDA_CONTEXT, TORCH_PROCESS, Footprint
from repairgym.jobs.resources.sizes import ModelSize, adapter_parameters
from repairgym.jobs.resources.workload import TrainingLoad

_NF4_BYTES = 0.5625  # Four bits, and a float32 scale for every 64 weights.
# DeepSpeed's defaults, in numbers: a bucket of gradients, and what ZeRO-3 keeps gathered and updates at a time.
_BUCKET, _LIVE_WEIGHTS, _UPDATE_SLICE = 5e8, 1e9, 1e9
_HEAD_SLICE, _GATHERED_KEYS = 1 << 26, 1 << 17  # As in `ChunkedHead` and `FlashAttention`.
# What an allocator holds beyond the activations, as a share of them. The host's is measured, and the GPU's assumed.
_HOST_FRAGMENTATION, _GPU_FRAGMENTATION = 0.3, 0.1


def rank_footprint(load: TrainingLoad, config: LearnerConfig) -> Footprint:
    """The memory of a rank in this stage."""
    parts, host, activations = _model_state(load, config), TORCH_PROCESS, _activations(load, config)
    if not config.gpus:
        return Footprint(parts | {"activations": activations, "margin": _HOST_FRAGMENTATION * activations}, host)
    offloaded = {"none": [], "optimizer": ["optimizer", "gradients"], "all": list(parts)}[config.offload]
    host += sum(parts.pop(name) for name in offloaded)
    if config.offload_activations:  # Pinned memory comes in powers of two.
        layer_input = BYTES[config.dtype] * _own_tokens(load, config) * load.size.width
        host += load.num_trained * load.size.num_layers * 2 ** math.ceil(math.log2(layer_input))
    margin = _GPU_FRAGMENTATION * activations + _attention_workspace(load, config)
    parts |= {"buffers": _buffers(load, config, activations), "activations": activations}
    return Footprint(parts | {"CUDA": CUDA_CONTEXT, "margin": margin}, host)


def trained_parameters(load: TrainingLoad, config: LearnerConfig) -> int:
    size = load.size
    return load.num_trained * (size.parameters if config.lora is None else adapter_parameters(size, config.lora))


def own_parameters(size: ModelSize, config: LearnerConfig) -> float:
    """The parameters of the model as a rank computes with it, which may lack other ranks' experts."""
    return size.parameters - size.experts.parameters * (1 - 1 / config.expert_parallel)


def _model_state(load: TrainingLoad, config: LearnerConfig) -> dict[str, float]:
    size, each, trained = load.size, BYTES[config.dtype], trained_parameters(load, config)
    if config.lora is None:
        weights = each * (load.num_trained + load.has_reference) * own_parameters(size, config)
    else:  # The critic and the reference share the policy's frozen weights.
        weights = each * (own_parameters(size, config) + trained)
        if config.lora.quantization == "nf4":
            weights -= size.linear_parameters * (each - _NF4_BYTES)
    # Adam keeps two moments. ZeRO also keeps a float32 copy of its share of the weights.
    if config.zero_stage >= 2:
        optimizer, gradients = 12 * trained / config.ranks, 4 * trained / config.ranks
    elif each == 2:  # Whole gradients are kept in both precisions.
        optimizer, gradients = 12 * trained / config.ranks, 6 * trained
    else:
        optimizer, gradients = trained * (16 / config.ranks if config.zero_stage else 8), 4 * trained
    if config.zero_stage == 3:
        weights *= 1 / config.ranks + (1 / config.gather_ranks if config.gather_ranks else 0)
    return {"weights": weights, "gradients": gradients, "optimizer": optimizer}


def _buffers(load: TrainingLoad, config: LearnerConfig, activations: float) -> float:
    """What DeepSpeed holds in passing: buckets, gathered weights, and the largest gradient before it is reduced."""
    size, each = load.size, BYTES[config.dtype]
    shard = trained_parameters(load, config) / config.ranks
    largest = max(size.vocabulary * size.width, size.experts.parameters / size.num_layers / config.expert_parallel)
    gradient = each * largest if config.lora is None else 0
    if config.zero_stage < 2:
        return gradient
    if config.zero_stage == 2:
        return 2 * each * _BUCKET + gradient
    # Its limit on prefetching forgets the weights that the last pass left gathered, so twice the limit may be there.
    in_passes = each * min(size.parameters, 2 * _LIVE_WEIGHTS + largest) + gradient
    in_update = 4 * min(shard, _UPDATE_SLICE + largest / config.ranks) if config.offload == "none" else 0
    return each * _BUCKET + max(in_passes, in_update - activations)


def _own_tokens(load: TrainingLoad, config: LearnerConfig) -> int:
    return math.ceil(load.micro_batch_tokens(config) / config.sequence_parallel)


def _activations(load: TrainingLoad, config: LearnerConfig) -> float:
    """What all layers keep for the backward pass, and the most that any one part adds to that while it runs."""
    size, tokens = load.size, _own_tokens(load, config)
    attention = _attention_kept(size, config)
    mlp_kept, mlp_in_use = _mlp(size, config)
    if config.mlp_tile_tokens is not None and tokens > config.mlp_tile_tokens:
        mlp_kept, mlp_in_use = 0, mlp_in_use / math.ceil(tokens / config.mlp_tile_tokens) + size.width
    before_mlp = attention + _norm_kept(size.width, config) + size.width
    if config.gradient_checkpointing:
        kept: float = 0 if config.offload_activations and config.gpus else size.width
    else:
        kept = before_mlp + mlp_kept
    num_layers, per_number = load.num_trained * size.num_layers, BYTES[config.dtype] * tokens
    in_head = per_number * (num_layers * kept + _norm_kept(size.width, config)) + _head(load, config)
    in_mlp = per_number * (before_mlp + mlp_in_use + 2 * size.width)
    in_attention = per_number * (attention + 3 * size.query_width + size.width + 4 * _key_width(size, config))
    in_attention += 6 * BYTES[config.dtype] * _gathered_keys(load, config) * _key_width(size, config)
    # The backward pass of a plain norm has five float32 copies of its input.
    in_norm = 0 if _is_fused(size, config) else per_number * before_mlp + 5 * 4 * tokens * size.width
    peak = max(in_head, per_number * (num_layers - 1) * kept + max(in_mlp, in_attention, in_norm))
    if not kept:  # The embeddings' output stays on the GPU, though the first layer's copy of it has left.
        peak += per_number * size.width
    # The head's gradient waits for that of the embeddings, if they are one weight.
    is_tied = size.parameters - size.trunk_parameters == size.vocabulary * size.width
    return peak + (BYTES[config.dtype] * size.vocabulary * size.width if is_tied and config.lora is None else 0)


def _is_fused(size: ModelSize, config: LearnerConfig) -> bool:
    return config.fused_kernels and config.gpus > 0 and size.shares_prefixes


def _norm_kept(width: int, config: LearnerConfig) -> float:
    """Liger's norm keeps its input. The plain one keeps that in float32, and its result if its weight is trained."""
    if config.fused_kernels and config.gpus:
        return width
    return width * (4 / BYTES[config.dtype] + (config.lora is None))


def _key_width(size: ModelSize, config: LearnerConfig) -> int:
    """Under sequence parallelism, key and value heads are repeated until the ranks can divide them."""
    return key_heads_to_divide(size.num_heads, size.num_key_heads, config.sequence_parallel) * size.head_width


def _attention_kept(size: ModelSize, config: LearnerConfig) -> float:
    """The numbers that the first half of a layer keeps of a token."""
    kept: float = 2 * size.query_width + 2 * _key_width(size, config)
    if size.normalizes_heads:
        kept += _norm_kept(size.query_width + size.key_width, config)
    if config.sequence_parallel > 1:  # The output exists once by head and once by token.
        kept += size.query_width
    return _norm_kept(size.width, config) + size.width + max(kept, 32 * size.linear_attention_width)


def _mlp(size: ModelSize, config: LearnerConfig) -> tuple[float, float]:
    """The numbers that an MLP keeps of a token, and the most that it has while it runs forward or backward."""
    is_fused, is_trained = _is_fused(size, config), config.lora is None
    kept = (3 if is_fused else 4) * size.mlp_width
    in_use = kept + (1 if is_fused and is_trained else 2) * size.mlp_width
    # Each of a token's experts has copies of its input and its output.
    inner, outer = size.experts.active * size.experts.mlp_width, size.experts.active * size.width
    kept += 4 * inner + 2 * outer if is_trained else 3 * inner + outer
    in_use += 4 * inner + (5 if config.expert_parallel > 1 else 4) * outer
    return kept, in_use


def _head(load: TrainingLoad, config: LearnerConfig) -> float:
    """The bytes of the output head's backward pass."""
    size, episodes, tokens = load.size, load.episodes, _own_tokens(load, config)
    if not (size.shares_prefixes and config.share_prefixes):
        return 3 * 4 * tokens * size.vocabulary  # The logits, their log-softmax and its gradient.
    outputs = tokens * episodes.group_size * episodes.most_sampled / episodes.tokens(episodes.group_size)
    logits = min(outputs * size.vocabulary, _HEAD_SLICE) if config.gpus else 0
    return outputs * size.width * (4 + 2 * BYTES[config.dtype]) + 12 * logits


def _gathered_keys(load: TrainingLoad, config: LearnerConfig) -> float:
    """The keys of one FlashAttention call, over the ranks that divide its heads. Every reply gathers its prompt's."""
    episodes = load.episodes
    if not (config.gpus and config.flash_attention and config.dtype == "bfloat16"):
        return 0
    tokens = load.micro_batch_tokens(config)
    count = tokens * episodes.group_size / episodes.tokens(episodes.group_size)
    keys = max(count * episodes.length, tokens)
    return min(keys, max(_GATHERED_KEYS, episodes.length)) / config.sequence_parallel


def _attention_workspace(load: TrainingLoad, config: LearnerConfig) -> float:
    """FlashAttention's kernel is taken to hold the gradients of keys, values and queries for every query head."""
    return 4 * load.size.query_width * (_gathered_keys(load, config) + _own_tokens(load, config))

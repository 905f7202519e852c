"""Estimates the peak memory of one learner rank, in bytes.

The formulas follow the tensors that the step allocates, and `benchmarks/tracing.py` checks them against a trace.
"""

import math

from repairgym.actors import LearnerConfig
from repairgym.actors.attention.sequence_parallel import key_heads_to_divide
from repairgym.jobs.resources.footprint import BYTES, CUDA_CONTEXT, TORCH_PROCESS, Footprint
from repairgym.jobs.resources.sizes import adapter_parameters
from repairgym.jobs.resources.workload import TrainingLoad

_NF4_BYTES = 0.5625  # Four bits, and a float32 scale for every 64 weights.
# DeepSpeed's defaults, in numbers: a bucket of gradients, and what ZeRO-3 keeps gathered and updates at a time.
_BUCKET, _LIVE_WEIGHTS, _UPDATE_SLICE = 5e8, 1e9, 1e9
_HEAD_SLICE, _GATHERED_KEYS = 1 << 26, 1 << 17  # As in `ChunkedHead` and `FlashAttention`.
# What an allocator holds beyond the activations, as a share of them. The host's is measured, and the GPU's assumed.
_HOST_FRAGMENTATION, _GPU_FRAGMENTATION = 0.3, 0.1


class Rank:
    """One rank of the learner, in one stage."""

    def __init__(self, load: TrainingLoad, config: LearnerConfig) -> None:
        self.load, self.config, size = load, config, load.size
        self.size, self.number_bytes = size, BYTES[config.dtype]
        in_each_network = size.parameters if config.lora is None else adapter_parameters(size, config.lora)
        self.trained_parameters = load.num_trained * in_each_network
        self.own_parameters = size.parameters - size.experts.parameters * (1 - 1 / config.expert_parallel)
        """The parameters of the model as the rank computes with it, which may lack other ranks' experts."""
        self._tokens = math.ceil(load.micro_batch_tokens(config) / config.sequence_parallel)
        self._is_fused = config.fused_kernels and config.gpus > 0 and size.shares_prefixes
        # Under sequence parallelism, key and value heads are repeated until the ranks can divide them.
        key_heads = key_heads_to_divide(size.num_heads, size.num_key_heads, config.sequence_parallel)
        self._key_width = key_heads * size.head_width

    def footprint(self) -> Footprint:
        size, config = self.size, self.config
        parts, host, activations = self._model_state(), TORCH_PROCESS, self._activations()
        if not config.gpus:
            return Footprint(parts | {"activations": activations, "margin": _HOST_FRAGMENTATION * activations}, host)
        offloaded = {"none": [], "optimizer": ["optimizer", "gradients"], "all": list(parts)}[config.offload]
        host += sum(parts.pop(name) for name in offloaded)
        if config.offload_activations:  # Pinned memory comes in powers of two.
            layer_input = self.number_bytes * self._tokens * size.width
            host += self.load.num_trained * size.num_layers * 2 ** math.ceil(math.log2(layer_input))
        # FlashAttention's kernel is taken to hold the gradients of keys, values and queries for every query head.
        margin = _GPU_FRAGMENTATION * activations + 4 * size.query_width * (self._gathered_keys() + self._tokens)
        parts |= {"buffers": self._buffers(activations), "activations": activations}
        return Footprint(parts | {"CUDA": CUDA_CONTEXT, "margin": margin}, host)

    def _model_state(self) -> dict[str, float]:
        config, each, trained = self.config, self.number_bytes, self.trained_parameters
        if config.lora is None:
            weights = each * (self.load.num_trained + self.load.has_reference) * self.own_parameters
        else:  # The critic and the reference share the policy's frozen weights.
            weights = each * (self.own_parameters + trained)
            if config.lora.quantization == "nf4":
                weights -= self.size.linear_parameters * (each - _NF4_BYTES)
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

    def _buffers(self, activations: float) -> float:
        """What DeepSpeed holds in passing: buckets, gathered weights, and the largest gradient before it is reduced."""
        size, config, each = self.size, self.config, self.number_bytes
        largest = max(size.vocabulary * size.width, size.experts.parameters / size.num_layers / config.expert_parallel)
        gradient = each * largest if config.lora is None else 0
        if config.zero_stage < 2:
            return gradient
        if config.zero_stage == 2:
            return 2 * each * _BUCKET + gradient
        # Its limit on prefetching forgets the weights that the last pass left gathered, so twice that may be there.
        in_passes = each * min(size.parameters, 2 * _LIVE_WEIGHTS + largest) + gradient
        shard = self.trained_parameters / config.ranks
        in_update = 4 * min(shard, _UPDATE_SLICE + largest / config.ranks) if config.offload == "none" else 0
        return each * _BUCKET + max(in_passes, in_update - activations)

    def _activations(self) -> float:
        """What all layers keep for the backward pass, and the most that any one part adds to that while it runs."""
        size, config, tokens, each = self.size, self.config, self._tokens, self.number_bytes
        attention = self._attention_kept()
        mlp_kept, mlp_in_use = self._mlp()
        before_mlp = attention + self._norm_kept(size.width) + size.width
        if config.gradient_checkpointing:
            kept: float = 0 if config.offload_activations and config.gpus else size.width
        else:
            kept = before_mlp + mlp_kept
        num_layers, per_number = self.load.num_trained * size.num_layers, each * tokens
        in_head = per_number * (num_layers * kept + self._norm_kept(size.width)) + self._head()
        in_mlp = per_number * (before_mlp + mlp_in_use + 2 * size.width)
        in_attention = per_number * (attention + 3 * size.query_width + size.width + 4 * self._key_width)
        in_attention += 6 * each * self._gathered_keys() * self._key_width
        # The backward pass of a plain norm has five float32 copies of its input.
        in_norm = 0 if self._is_fused else per_number * before_mlp + 5 * 4 * tokens * size.width
        peak = max(in_head, per_number * (num_layers - 1) * kept + max(in_mlp, in_attention, in_norm))
        if not kept:  # The embeddings' output stays on the GPU, though the first layer's copy of it has left.
            peak += per_number * size.width
        # The head's gradient waits for that of the embeddings, if they are one weight.
        return peak + (each * size.vocabulary * size.width if size.is_tied and config.lora is None else 0)

    def _norm_kept(self, width: int) -> float:
        """Liger's norm keeps its input. The plain one keeps that in float32, and its result if it is trained."""
        if self.config.fused_kernels and self.config.gpus:
            return width
        return width * (4 / self.number_bytes + (self.config.lora is None))

    def _attention_kept(self) -> float:
        """The numbers that the first half of a layer keeps of a token."""
        size = self.size
        kept: float = 2 * size.query_width + 2 * self._key_width
        if size.normalizes_heads:
            kept += self._norm_kept(size.query_width + size.key_width)
        if self.config.sequence_parallel > 1:  # The output exists once by head and once by token.
            kept += size.query_width
        return self._norm_kept(size.width) + size.width + max(kept, 32 * size.linear_attention_width)

    def _mlp(self) -> tuple[float, float]:
        """The numbers that an MLP keeps of a token, and the most that it has while it runs forward or backward."""
        size, config, is_trained = self.size, self.config, self.config.lora is None
        kept = (3 if self._is_fused else 4) * size.mlp_width
        in_use = kept + (1 if self._is_fused and is_trained else 2) * size.mlp_width
        # Each of a token's experts has copies of its input and its output.
        inner, outer = size.experts.active * size.experts.mlp_width, size.experts.active * size.width
        kept += 4 * inner + 2 * outer if is_trained else 3 * inner + outer
        in_use += 4 * inner + (5 if config.expert_parallel > 1 else 4) * outer
        if config.mlp_tile_tokens is not None and self._tokens > config.mlp_tile_tokens:
            return 0, in_use / math.ceil(self._tokens / config.mlp_tile_tokens) + size.width
        return kept, in_use

    def _head(self) -> float:
        """The bytes of the output head's backward pass."""
        size, episodes = self.size, self.load.episodes
        if not (size.shares_prefixes and self.config.share_prefixes):
            return 3 * 4 * self._tokens * size.vocabulary  # The logits, their log-softmax and its gradient.
        outputs = self._tokens * episodes.group_size * episodes.most_sampled / episodes.tokens(episodes.group_size)
        logits = min(outputs * size.vocabulary, _HEAD_SLICE) if self.config.gpus else 0
        return outputs * size.width * (4 + 2 * self.number_bytes) + 12 * logits

    def _gathered_keys(self) -> float:
        """The keys of a FlashAttention call, over the ranks that divide its heads. Every reply gathers its prompt's."""
        config, episodes = self.config, self.load.episodes
        if not (config.gpus and config.flash_attention and config.dtype == "bfloat16"):
            return 0
        tokens = self.load.micro_batch_tokens(config)
        count = tokens * episodes.group_size / episodes.tokens(episodes.group_size)
        keys = max(count * episodes.length, tokens)
        return min(keys, max(_GATHERED_KEYS, episodes.length)) / config.sequence_parallel

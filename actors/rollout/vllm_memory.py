"""Sizes vLLM's KV cache on a GPU that it shares.

Left to itself, vLLM measures how the GPU's free memory falls while it starts. It takes whatever another role loads in
that time for its own, and fails if another role frees memory.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from repairgym.actors.models import linear_layers
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.common import InputError
from repairgym.rewards.weight_files import quantization_of, weight_files

_GIB = 1 << 30
_WORKSPACE_BYTES = 3 * _GIB
"""For CUDA's context, the graphs and a pass's activations."""
_LOGIT_COPIES = 4
"""How many float32 tensors of the logits' size sampling may hold at once."""


def cache_bytes(config: RolloutConfig, model: ModelSource, skeleton: Any, lora_rank: int, gpu_bytes: int) -> int:
    """What is left of the worker's share of the GPU. Raises InputError if nothing is."""
    itemsize = getattr(torch, config.dtype).itemsize
    weights = itemsize * sum(parameter.numel() for parameter in skeleton.parameters())
    if model.has_weights and quantization_of(AutoConfig.from_pretrained(model.path)):
        weights = sum(Path(path).stat().st_size for path in weight_files(model.path))
    adapter = itemsize * lora_rank * sum(sum(layer.weight.shape) for layer in linear_layers(skeleton).values())
    rows = config.max_samples * (1 + config.draft_tokens)
    logits = _LOGIT_COPIES * torch.float32.itemsize * rows * skeleton.config.get_text_config().vocab_size
    share, needed = int(config.gpu_memory_share * gpu_bytes), weights + adapter + logits + _WORKSPACE_BYTES
    if share <= needed:
        raise InputError(
            f"vLLM has no room for a KV cache: its weights and workspace take {needed / _GIB:.1f} GiB, "
            f"and a gpu_memory_share of {config.gpu_memory_share:g} is {share / _GIB:.1f} GiB"
        )
    return int(share - needed)

"""Sizes vLLM's KV cache on a GPU that it shares.

Left to itself, vLLM measures how the GPU's free memory falls while it starts. It takes whatever another role loads in
that time for its own, and fails if another role frees memory.
"""

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_utils import load_state_dict

from repairgym.actors.models import empty_network
from repairgym.actors.rollout.config import RolloutConfig
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.common import InputError
from repairgym.rewards.loading.weight_files import weight_files

_GIB = 1 << 30
_WORKSPACE_BYTES = 3 * _GIB
"""For CUDA's context, the graphs and a pass's activations."""
_LOGIT_COPIES = 4
"""How many float32 tensors of the logits' size sampling may hold at once."""


def cache_bytes(config: RolloutConfig, model: ModelSource, lora_rank: int, gpu_bytes: int) -> int:
    """What is left of the worker's share of the GPU. Raises InputError if nothing is."""
    itemsize, tensors = getattr(torch, config.dtype).itemsize, _empty_weights(model)
    weights = sum(each.nbytes if _is_quantized(each) else each.numel() * itemsize for each in tensors)
    adapter = itemsize * lora_rank * sum(sum(each.shape) for each in tensors if each.ndim == 2)
    vocabulary = AutoConfig.from_pretrained(model.path).get_text_config().vocab_size
    logits = _LOGIT_COPIES * torch.float32.itemsize * config.max_samples * (1 + config.draft_tokens) * vocabulary
    share, needed = int(config.gpu_memory_share * gpu_bytes), weights + adapter + logits + _WORKSPACE_BYTES
    if share <= needed:
        raise InputError(
            f"vLLM has no room for a KV cache: its weights and workspace take {needed / _GIB:.1f} GiB, "
            f"and a gpu_memory_share of {config.gpu_memory_share:g} is {share / _GIB:.1f} GiB"
        )
    return int(share - needed)


def _empty_weights(model: ModelSource) -> list[Tensor]:
    if not model.has_weights:
        return list(empty_network(model.path).parameters())
    return [each for path in weight_files(model.path) for each in load_state_dict(path, map_location="meta").values()]


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.itemsize == 1 or not tensor.is_floating_point()

"""Saves the policy in Hugging Face's format, one shard at a time, so that no rank ever holds the whole model."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from repairgym.actors.learner.weights import Weight, policy_weights
from repairgym.actors.models import ADAPTER, checkpoint_tensors, config_json
from repairgym.actors.peft_format import write_adapter
from repairgym.rewards.loading.low_rank import Factors, merge, write_factors

SHARD_BYTES = 2 << 30
"""A shard ends with the layer that takes it past this."""


def save_policy(policy: Any, folder: Path, is_writer: bool) -> None:
    """Saves the policy with its adapters merged in, in float32, and their factors beside it.

    Every rank takes part in gathering the weights, and one writes.
    """
    weights = policy_weights(policy)
    shards = list(_plan_shards(weights))
    files: dict[str, str] = {}
    factors: dict[str, Factors] = {}
    for number, shard in enumerate(shards, 1):
        tensors: dict[str, Tensor] = {}
        for weight in shard:
            whole = weight.gather()
            if weight.adapter is not None:
                left, right = weight.factors()
                whole = merge(whole.float(), left, right) if is_writer else whole
                if is_writer and weight.adapter.is_separate:
                    factors[weight.name] = left.cpu(), right.cpu()
            if is_writer:
                tensors[weight.name] = whole.to("cpu", copy=True)
        if is_writer:
            name = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors = {key: tensor.contiguous() for key, tensor in checkpoint_tensors(policy, tensors).items()}
            folder.mkdir(parents=True, exist_ok=True)
            save_file(tensors, folder / name, {"format": "pt"})
            files |= dict.fromkeys(tensors, name)
    if not is_writer:
        return
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(map(_saved_bytes, weights))}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    if factors:
        write_factors(factors, folder)
    is_adapted = any(weight.adapter is not None for weight in weights)
    (folder / "config.json").write_text(config_json(policy, torch.float32 if is_adapted else weights[0].source.dtype))
    policy.generation_config.save_pretrained(folder)


def save_adapter(policy: Any, base_model: str, folder: Path, is_writer: bool) -> None:
    """Saves the policy's adapter for `PeftModel.from_pretrained`. Every rank takes part, and one writes."""
    own = {name: each for name, each in policy.named_parameters() if ".lora_" in name}
    tensors = {name: Weight(name, each, None).gather().to("cpu", copy=True) for name, each in own.items()}
    if is_writer:
        config = replace(policy.peft_config[ADAPTER], base_model_name_or_path=base_model, task_type="CAUSAL_LM")
        named = {name.replace(f".{ADAPTER}", ""): tensor for name, tensor in tensors.items()}
        write_adapter(folder, config.to_dict(), named)


def _saved_bytes(weight: Weight) -> int:
    return weight.num_bytes if weight.adapter is None else torch.Size(weight.shape).numel() * torch.float32.itemsize


def _plan_shards(weights: list[Weight]) -> Iterator[list[Weight]]:
    """Splits the weights between layers, never within one, as a checkpoint may hold several as one tensor."""
    shard: list[Weight] = []
    for _, layer in groupby(weights, key=lambda weight: re.sub(r"(\.\d+\.).*", r"\1", weight.name)):
        if sum(map(_saved_bytes, shard)) >= SHARD_BYTES:
            yield shard
            shard = []
        shard += layer
    yield shard

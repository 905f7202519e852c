"""Saves the policy in Hugging Face's format, one shard at a time, so that no rank ever holds the whole model."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from repairgym.actors.learner.quantization import QuantizedLinear, save_merged_adapters
from repairgym.actors.learner.weights import Weight, policy_weights
from repairgym.actors.models import checkpoint_tensors, save_config

SHARD_BYTES = 2 << 30
"""A shard ends with the layer that takes it past this."""


def save_policy(policy: Any, folder: Path, is_writer: bool) -> None:
    """Every rank takes part in gathering the weights, and one writes them. An adapter is merged in."""
    weights = policy_weights(policy)
    shards = list(_plan_shards(weights))
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        tensors: dict[str, Tensor] = {}
        for weight in shard:
            whole = weight.gather()
            if is_writer:
                tensors[weight.name] = whole.to("cpu", copy=True)
        if is_writer:
            name = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            files |= _write_shard(checkpoint_tensors(policy, tensors), folder / name)
    if not is_writer:
        return
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(weight.num_bytes for weight in weights)}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    if adapters := dict(_quantized_adapters(weights)):
        save_merged_adapters(adapters, folder)
    policy.config.dtype = weights[0].source.dtype
    save_config(policy, folder)
    policy.generation_config.save_pretrained(folder)


def _plan_shards(weights: list[Weight]) -> Iterator[list[Weight]]:
    """A layer stays in one shard, because a checkpoint may hold several of its weights as one tensor."""
    shard: list[Weight] = []
    for _, layer in groupby(weights, key=lambda weight: re.sub(r"(\.\d+\.).*", r"\1", weight.name)):
        if sum(weight.num_bytes for weight in shard) >= SHARD_BYTES:
            yield shard
            shard = []
        shard += layer
    yield shard


def _write_shard(tensors: dict[str, Tensor], path: Path) -> dict[str, str]:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return dict.fromkeys(tensors, path.name)


def _quantized_adapters(weights: list[Weight]) -> Iterator[tuple[str, list[tuple[Tensor, Tensor]]]]:
    for weight in weights:
        if isinstance(weight.source, QuantizedLinear):
            own = None if weight.adapter is None else weight.factors()
            if pairs := [pair for pair in (weight.source.earlier, own) if pair is not None]:
                yield weight.name.removesuffix(".weight"), pairs

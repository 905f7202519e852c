"""Keeps what LoRA has learnt apart from the weights, because rounding their sum would lose much of it.

A saved model holds the sum in float32, and beside it the factors of every adapter in that sum. To load it in bfloat16
or in four bits, we subtract the factors before rounding, and each layer keeps them as a frozen low-rank part.
Policies and reward models are both loaded in this way, so it is in the lower of their two layers.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from repairgym.common import Bucket, is_remote
from repairgym.rewards.loading.weight_files import read_weights

Factors = tuple[Tensor, Tensor]
"""Two matrices whose product is added to a weight."""

# It is in a folder because vLLM takes every safetensors file beside config.json for a part of the model.
FACTORS_FILE = "lora/merged_adapters.safetensors"
_QLORA_FACTORS_FILE = "qlora/merged_adapters.safetensors"


def merge(weight: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds the product to the weight, and rounds the sum to the weight's precision."""
    add_product = torch.addmm if weight.ndim == 2 else torch.baddbmm  # Stacked experts have three dimensions.
    return add_product(weight.float(), left.float(), right.float()).to(weight.dtype)


def read_factors(model: str) -> dict[str, Factors]:
    """The factors beside a model in a folder, in object storage or on the Hub, by the name of their weight."""
    tensors = _read_file(model, FACTORS_FILE) or _read_file(model, _QLORA_FACTORS_FILE)
    layers = [key.removesuffix(".left") for key in tensors if key.endswith(".left")]
    return {f"{layer}.weight": (tensors[f"{layer}.left"], tensors[f"{layer}.right"]) for layer in layers}


def write_factors(factors: Mapping[str, Factors], folder: Path) -> None:
    tensors: dict[str, Tensor] = {}
    for name, (left, right) in factors.items():
        layer = name.removesuffix(".weight")
        tensors |= {f"{layer}.left": left.contiguous(), f"{layer}.right": right.contiguous()}
    (folder / FACTORS_FILE).parent.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / FACTORS_FILE)


def subtract_factors(
    weights: Iterable[tuple[str, Tensor]], factors: Mapping[str, Factors]
) -> Iterator[tuple[str, Tensor]]:
    """Turns stored weights into those that the adapters were added to."""
    for name, weight in weights:
        if name in factors:
            left, right = factors[name]
            weight = merge(weight.float(), -left, right)
        yield name, weight


@torch.no_grad()
def separate_adapters(network: Any, model: str) -> None:
    """Undoes the rounding of the adapters in a network that transformers has loaded from `model`."""
    factors = read_factors(model)
    if not factors:
        return
    for name, weight in subtract_factors(read_weights(network, model, factors.__contains__), factors):
        network.get_parameter(name).copy_(weight)
    attach_factors(network, factors)


def attach_factors(network: Any, factors: Mapping[str, Factors]) -> None:
    for name, own in factors.items():
        layer = network.get_submodule(name.removesuffix(".weight"))
        set_factors(layer, (own[0].to(layer.weight, copy=True), own[1].to(layer.weight, copy=True)))


def can_hold_factors(layer: nn.Module) -> bool:
    """Routers and stacked experts cannot. peft adds an adapter to their weights before each pass, with rounding."""
    return isinstance(layer, nn.Linear | nn.Embedding | Conv1D)


def set_factors(layer: nn.Module, factors: Factors | None) -> None:
    """Gives the layer this low-rank part in place of any that it has. It is never trained, sharded or checkpointed."""
    if not hasattr(layer, "low_rank_left"):
        if factors is None:
            return
        layer.register_forward_hook(_add_low_rank, prepend=True)
    left, right = factors or (None, None)
    layer.register_buffer("low_rank_left", left, persistent=False)
    layer.register_buffer("low_rank_right", right, persistent=False)


def factors_of(layer: Any) -> Factors | None:
    """The layer's frozen low-rank part. Code that reads a layer's weight without calling the layer would miss it."""
    if getattr(layer, "low_rank_left", None) is None:
        return None
    return layer.low_rank_left, layer.low_rank_right


def _add_low_rank(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
    factors = factors_of(layer)
    if factors is None:
        return output
    (left, right), inputs = factors, arguments[0]
    if isinstance(layer, nn.Embedding):
        return output + left[inputs] @ right * getattr(layer, "embed_scale", 1)  # Gemma scales its embeddings.
    if isinstance(layer, Conv1D):  # Its weight is a linear layer's, transposed.
        return output + inputs @ left @ right
    return output + linear(linear(inputs, right), left)


def _read_file(model: str, name: str) -> dict[str, Tensor]:
    if is_remote(model):
        content = Bucket(model).read(name)
        return safetensors.torch.load(content) if content else {}
    path = cached_file(
        model, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return safetensors.torch.load_file(path) if path else {}

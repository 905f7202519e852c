"""The policy's weights under their Hugging Face names, gathered from the ranks.

Under ZeRO-3 every rank must gather the same ones, in the same order.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from repairgym.actors.chunks import Adapter, Chunk, array_of, merge
from repairgym.actors.learner.networks import ADAPTER

CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Weight:
    name: str
    parameter: nn.Parameter
    adapter: LoraLayer | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.parameter, "ds_shape", self.parameter.shape))

    def gather(self) -> Tensor:
        """With any adapter merged in. It holds until the next step."""
        return _whole(self.parameter) if self.adapter is None else merge(_whole(self.parameter), *self.factors())

    def factors(self) -> tuple[Tensor, Tensor]:
        layer = self.adapter
        assert layer is not None
        if is_embedding := ADAPTER in layer.lora_embedding_A:
            down, up = layer.lora_embedding_A[ADAPTER], layer.lora_embedding_B[ADAPTER]
        else:
            down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        left, right = _whole(up) * layer.scaling[ADAPTER], _whole(down)
        return (right.T, left.T) if is_embedding or layer.fan_in_fan_out else (left, right)


def policy_weights(policy: nn.Module) -> list[Weight]:
    """A tied output head is not listed again."""
    adapters = {
        f"{name}.base_layer.weight": module for name, module in policy.named_modules() if isinstance(module, LoraLayer)
    }
    return [
        Weight(name.replace(".base_layer.", "."), parameter, adapters.get(name))
        for name, parameter in policy.named_parameters()
        if ".lora_" not in name
    ]


def plan_chunks(weights: list[Weight], chunk_bytes: int = CHUNK_BYTES) -> list[list[Weight]]:
    """A chunk is at most `chunk_bytes`, or is one tensor that is larger."""
    chunks: list[list[Weight]] = []
    room = 0
    for weight in weights:
        size = torch.Size(weight.shape).numel() * weight.parameter.element_size()
        if size > room:
            chunks.append([])
            room = chunk_bytes
        chunks[-1].append(weight)
        room -= size
    return chunks


def export_chunks(weights: list[Weight], is_sender: bool) -> Iterator[Chunk]:
    """Without the adapter. The other ranks only take part in gathering."""
    for chunk in plan_chunks(weights):
        tensors = {weight.name: _whole(weight.parameter) for weight in chunk}
        yield Chunk({name: array_of(tensor) for name, tensor in tensors.items() if is_sender})


def export_adapter(weights: list[Weight], is_sender: bool) -> Adapter:
    factors = {weight.name: weight.factors() for weight in weights if weight.adapter is not None}
    return {name: (array_of(left), array_of(right)) for name, (left, right) in factors.items() if is_sender}


def _whole(parameter: nn.Parameter) -> Tensor:
    from deepspeed import zero

    if not hasattr(parameter, "ds_shape"):
        return parameter.detach()
    with zero.GatheredParameters([parameter]):
        return parameter.detach().clone()

"""The policy's weights under their Hugging Face names: gathered from the ranks, with any adapter merged in."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import save
from torch import Tensor, nn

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
        """Under ZeRO-3 every rank must call this, in the same order."""
        from deepspeed import zero

        parts = [self.parameter]
        if self.adapter is not None:
            parts += [*self.adapter.lora_A.parameters(), *self.adapter.lora_B.parameters()]
        with torch.no_grad(), zero.GatheredParameters(parts):
            if self.adapter is None:
                return self.parameter.detach().clone()
            merged: Tensor = self.parameter + self.adapter.get_delta_weight(ADAPTER)
            return merged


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


def encode_chunks(chunks: list[list[Weight]], is_sender: bool) -> Iterator[bytes]:
    """Safetensors, one chunk at a time. The other ranks only take part in gathering."""
    for chunk in chunks:
        tensors = {weight.name: weight.gather() for weight in chunk}
        yield save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}) if is_sender else b""

"""The policy's weights under their names in transformers, gathered from the ranks.

Under ZeRO-3 or expert parallelism, every rank must gather the same ones, in the same order.
"""

from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn

from repairgym.actors.learner.modeling.quantization import QuantizedLinear
from repairgym.actors.models import ADAPTER
from repairgym.rewards.loading.low_rank import Factors, factors_of

CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Adapters:
    """What LoRA adds to one weight."""

    earlier: Factors | None
    """The frozen adapters of earlier stages."""
    trained: LoraLayer | None

    @property
    def is_separate(self) -> bool:
        """Whether the learner computes it apart from the weight, as it does for all but routers and stacked experts."""
        return not isinstance(self.trained, ParamWrapper)


@dataclass(frozen=True)
class Weight:
    """One tensor of the model, which may be sharded over the ranks, quantised, or changed by an adapter."""

    name: str
    source: nn.Parameter | QuantizedLinear
    adapter: Adapters | None

    @property
    def shape(self) -> tuple[int, ...]:
        if (ranks := getattr(self.source, "expert_ranks", None)) is not None:
            return ranks.size * self.source.shape[0], *self.source.shape[1:]
        return tuple(getattr(self.source, "ds_shape", self.source.shape))

    @property
    def num_bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.source.dtype.itemsize

    def gather(self) -> Tensor:
        """The whole tensor, without its adapter. It is valid until the next step."""
        return self.source.dequantize() if isinstance(self.source, QuantizedLinear) else _whole(self.source)

    def factors(self) -> Factors:
        """The two matrices whose product all its adapters add. Stacked experts have a pair each."""
        assert self.adapter is not None
        pairs = [] if self.adapter.earlier is None else [self.adapter.earlier]
        if self.adapter.trained is not None:
            pairs.append(self._trained_factors(self.adapter.trained))
        lefts, rights = zip(*pairs, strict=True)
        return torch.cat(lefts, -1), torch.cat(rights, -2)

    def _trained_factors(self, layer: Any) -> Factors:
        is_embedding = ADAPTER in layer.lora_embedding_A
        if is_embedding:
            down, up = layer.lora_embedding_A[ADAPTER], layer.lora_embedding_B[ADAPTER]
        elif len(self.shape) == 3:
            left, right, scale = layer.get_delta_factors(ADAPTER)
            return left.detach() * scale, right.detach()
        else:
            down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
        left, right = _whole(up) * layer.scaling[ADAPTER], _whole(down)
        return (right.T, left.T) if is_embedding or layer.fan_in_fan_out else (left, right)


def policy_weights(policy: nn.Module) -> list[Weight]:
    """Lists the weights in the model's own order. A tied output head is not listed again."""
    trained: dict[str, LoraLayer] = {}
    earlier: dict[str, Factors] = {}
    sources: dict[int, tuple[str, Any]] = {}
    for path, module in policy.named_modules():
        own: list[tuple[str, Any]] = list(module.named_parameters(path, recurse=False))
        if isinstance(module, LoraLayer):
            trained[_unwrapped(f"{path}.{getattr(module, 'parameter_name', 'weight')}")] = module
        elif isinstance(module, QuantizedLinear):
            own.insert(0, (f"{path}.weight", module))
        if (factors := factors_of(module)) is not None:
            earlier[_unwrapped(f"{path}.weight")] = factors
        for name, source in own if ".lora_" not in path else ():
            sources.setdefault(id(source), (_unwrapped(name), source))
    adapters = {name: Adapters(earlier.get(name), trained.get(name)) for name in (*earlier, *trained)}
    return [Weight(name, source, adapters.get(name)) for name, source in sources.values()]


def plan_chunks(weights: list[Weight], chunk_bytes: int = CHUNK_BYTES) -> list[list[Weight]]:
    """Divides the weights into chunks, each of at most `chunk_bytes` or else of one larger tensor."""
    chunks: list[list[Weight]] = []
    room = 0
    for weight in weights:
        if weight.num_bytes > room:
            chunks.append([])
            room = chunk_bytes
        chunks[-1].append(weight)
        room -= weight.num_bytes
    return chunks


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")


def _whole(parameter: nn.Parameter) -> Tensor:
    from deepspeed import zero

    if hasattr(parameter, "expert_ranks"):
        experts: Tensor = parameter.expert_ranks.concatenate(parameter)
        return experts
    if not hasattr(parameter, "ds_shape"):
        return parameter.detach()
    with zero.GatheredParameters([parameter]):
        return parameter.detach().clone()

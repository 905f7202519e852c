"""QLoRA: the frozen linear layers are held as 4-bit NormalFloat numbers, by bitsandbytes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from repairgym.rewards.loading.low_rank import factors_of, set_factors


class QuantizedLinear(nn.Module):
    """A frozen 4-bit linear layer. Its weights are not parameters, so DeepSpeed neither casts nor saves them."""

    def __init__(self, layer: nn.Linear, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.bias, self.shape, self.dtype = layer.bias, layer.weight.shape, layer.weight.dtype
        self._codes, self._scales = quantize_4bit(layer.weight.detach().to(device), quant_type="nf4")
        set_factors(self, factors_of(layer))  # What earlier stages learnt is far smaller than a 4-bit step.

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        output: Tensor = matmul_4bit(inputs, self._codes.t(), self._scales, bias=self.bias)
        return output

    def dequantize(self) -> Tensor:
        """The matrix that the layer multiplies by, without any low-rank part."""
        from bitsandbytes.functional import dequantize_4bit

        weight: Tensor = dequantize_4bit(self._codes, self._scales).view(self.shape)
        return weight


def quantize(network: Any, layers: Mapping[str, nn.Linear], device: torch.device) -> None:
    """Replaces these layers, one at a time, so that the device never holds the whole model at full precision."""
    places = {id(module): name for name, module in network.named_modules()}
    for layer in layers.values():
        network.set_submodule(places[id(layer)], QuantizedLinear(layer, device))

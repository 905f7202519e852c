"""QLoRA: the frozen linear layers are held as 4-bit NormalFloat numbers, by bitsandbytes.

A stage saves its model with the adapter merged in. Quantising that again would round away nearly all that the stage
learnt, since its changes are far smaller than a 4-bit step. So the adapters are also saved beside the model. The next
stage takes them out before it quantises, and keeps them as a frozen part of each layer.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

from repairgym.actors.chunks import merge

# It is in a folder because vLLM takes every safetensors file beside config.json for a part of the model.
MERGED_ADAPTERS_FILE = "qlora/merged_adapters.safetensors"


class QuantizedLinear(nn.Module):
    """A frozen 4-bit linear layer. Its weights are not parameters, so DeepSpeed neither casts nor saves them."""

    def __init__(self, layer: nn.Linear, earlier: tuple[Tensor, Tensor] | None, device: torch.device) -> None:
        from bitsandbytes.functional import quantize_4bit

        super().__init__()
        self.bias, self.shape, self.dtype = layer.bias, layer.weight.shape, layer.weight.dtype
        weight = layer.weight.detach().to(device)
        self.earlier: tuple[Tensor, Tensor] | None = None
        """The two factors of earlier stages' adapters."""
        if earlier is not None:
            self.earlier = left, right = earlier[0].to(weight), earlier[1].to(weight)
            weight = merge(weight, -left, right)
        self._codes, self._scales = quantize_4bit(weight, quant_type="nf4")

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        output: Tensor = matmul_4bit(inputs, self._codes.t(), self._scales, bias=self.bias)
        return output if self.earlier is None else output + linear(linear(inputs, self.earlier[1]), self.earlier[0])

    def dequantize(self) -> Tensor:
        """The matrix that the layer multiplies by."""
        from bitsandbytes.functional import dequantize_4bit

        weight: Tensor = dequantize_4bit(self._codes, self._scales).view(self.shape)
        return weight if self.earlier is None else merge(weight, *self.earlier)


def quantize(network: Any, layers: Mapping[str, nn.Linear], model: str, device: torch.device) -> None:
    """Replaces these layers, one at a time, so that the device never holds the whole model at full precision."""
    path = Path(model, MERGED_ADAPTERS_FILE)
    stored, places = load_file(path) if path.is_file() else {}, {id(m): name for name, m in network.named_modules()}
    for name, layer in layers.items():
        earlier = (stored[f"{name}.left"], stored[f"{name}.right"]) if f"{name}.left" in stored else None
        network.set_submodule(places[id(layer)], QuantizedLinear(layer, earlier, device))

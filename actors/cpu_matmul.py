"""Makes large linear layers faster on a CPU."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

_FEW_ROWS, _LARGE_MATRIX = 64, 1 << 16
_ONEDNN_MATRIX = 1 << 18
_ROW_MULTIPLE = 16
"""oneDNN compiles and keeps a kernel for each shape, so inputs are padded to fewer shapes."""


def speed_up_small_batches(network: torch.nn.Module) -> None:
    """Puts the large matrix first in products with a few rows, which a CPU computes up to twice as fast."""

    def forward(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
        if not 1 < inputs.shape[:-1].numel() <= _FEW_ROWS:
            return linear(inputs, layer.weight, layer.bias)
        product: Tensor = (layer.weight @ inputs.flatten(0, -2).T).T.contiguous().unflatten(0, inputs.shape[:-1])
        return product if layer.bias is None else product + layer.bias

    for layer in network.modules():
        if type(layer) is torch.nn.Linear and layer.weight.numel() >= _LARGE_MATRIX:
            layer.forward = partial(forward, layer)  # type: ignore[method-assign]


def prefers_onednn() -> bool:
    """Whether this is an AMD processor with AVX-512, where oneDNN is faster than torch's default library, MKL."""
    processor = torch.cpu.get_capabilities()
    return "AMD" in processor.get("cpu_name", "") and bool(processor.get("avx512_f"))


def use_onednn(network: nn.Module) -> None:
    """Changes the large float32 linear layers of a network that runs on the CPU, forward and backward.

    torch can send all products to oneDNN, but attention's have so many shapes that their kernels take gigabytes.
    """
    for layer in network.modules():
        if type(layer) is not nn.Linear or layer.weight.dtype != torch.float32:
            continue
        if layer.in_features * layer.out_features >= _ONEDNN_MATRIX:  # Under ZeRO-3, the weight itself is empty.
            layer.forward = partial(_onednn_forward, layer, layer.forward)  # type: ignore[method-assign]


def _onednn_forward(layer: nn.Linear, for_few_rows: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    if (num_rows := inputs.shape[:-1].numel()) < _ROW_MULTIPLE:
        return for_few_rows(inputs)
    rows = pad(inputs.reshape(num_rows, -1), (0, 0, 0, -num_rows % _ROW_MULTIPLE))
    outputs = linear(rows.to_mkldnn(), layer.weight, layer.bias).to_dense()
    return outputs[:num_rows].reshape(*inputs.shape[:-1], -1)

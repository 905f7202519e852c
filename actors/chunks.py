"""Weights on their way from the learner to a sampler. They are NumPy arrays, which Ray passes without a copy."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repairgym.common import InfrastructureError
from repairgym.rewards.loading.low_rank import merge

Array = NDArray[Any]
Chunk = Mapping[str, Array]
"""Some of a model's tensors, by name."""
Adapter = Mapping[str, tuple[Array, Array]]
"""For each weight that LoRA changes, two factors whose product is added to it."""


def merged_tensors(
    chunk: Chunk, adapter: Adapter, device: torch.device, dtype: torch.dtype | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yields each tensor, with any factors that the adapter has for it merged in at that precision.

    It may share the object store's memory, so only read it.
    """
    for name, array in chunk.items():
        factors = [tensor_of(factor).to(device) for factor in adapter.get(name, ())]
        yield name, merge(tensor_of(array).to(device, dtype), *factors) if factors else tensor_of(array)


def check_chunks(chunks: Iterable[Chunk], adapter: Adapter, network: torch.nn.Module) -> Iterator[Chunk]:
    """Yields the chunks, and raises unless they match the network's tensors. Loaders tend to skip unknown names."""
    shapes = {name: tuple(parameter.shape) for name, parameter in network.named_parameters()}
    missing = set(shapes)
    if unknown := adapter.keys() - missing:
        raise InfrastructureError(f"the adapter changes {min(unknown)}, which the sampler's model does not have")
    for chunk in chunks:
        for name, array in chunk.items():
            if array.shape != shapes.get(name):
                raise InfrastructureError(f"the sampler's model has no tensor {name} of shape {array.shape}")
        missing -= chunk.keys()
        yield chunk
    if missing:
        raise InfrastructureError(f"the weights sent to the sampler lack {', '.join(sorted(missing)[:5])}")


def array_of(tensor: Tensor) -> Array:
    """Converts a tensor for the object store. NumPy has no bfloat16, so those bits travel as int16."""
    tensor = tensor.detach().cpu().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def tensor_of(array: Array) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only.
        tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.int16 else tensor

"""Checks that an update of the weights is whole. Loaders tend to pass over a name they do not know."""

from collections.abc import Iterable, Iterator
from typing import Any

from repairgym.actors.chunks import Chunk
from repairgym.common.errors import InfrastructureError


class Manifest:
    def __init__(self, skeleton: Any) -> None:
        self._shapes = {name: tuple(parameter.shape) for name, parameter in skeleton.named_parameters()}

    def check(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        missing = set(self._shapes)
        for chunk in chunks:
            for name, array in chunk.arrays.items():
                if array.shape != self._shapes.get(name):
                    raise InfrastructureError(f"the sampler's model has no tensor {name} of shape {array.shape}")
            missing -= chunk.arrays.keys()
            yield chunk
        if missing:
            raise InfrastructureError(f"the weights sent to the sampler lack {', '.join(sorted(missing)[:5])}")

"""Checks that an update of the weights is whole. Loaders tend to pass over a name they do not know."""

import json
from collections.abc import Iterable, Iterator

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from repairgym.tasks.errors import InfrastructureError


class Manifest:
    def __init__(self, model: str) -> None:
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
        self._shapes = {name: list(parameter.shape) for name, parameter in skeleton.named_parameters()}

    def check(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        missing = set(self._shapes)
        for chunk in chunks:
            header = json.loads(chunk[8 : 8 + int.from_bytes(chunk[:8], "little")])
            for name, tensor in header.items():
                if tensor["shape"] != self._shapes.get(name):
                    raise InfrastructureError(f"the sampler's model has no tensor {name} of shape {tensor['shape']}")
            missing -= header.keys()
            yield chunk
        if missing:
            raise InfrastructureError(f"the weights sent to the sampler lack {', '.join(sorted(missing)[:5])}")

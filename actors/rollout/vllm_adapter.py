"""Gives vLLM a LoRA adapter as an adapter. Merged into bfloat16 weights, its small changes would be rounded away."""

import itertools
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from repairgym.actors.attention.tree import SHARED_ARCHITECTURES
from repairgym.actors.chunks import Adapter, tensor_of
from repairgym.actors.models import linear_layers
from repairgym.actors.peft_format import write_adapter
from repairgym.actors.rollout.sampler import ModelSource
from repairgym.rewards.loading.low_rank import read_factors

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The LoRA ranks for which vLLM can reserve memory."""


def lora_settings(skeleton: Any, model: ModelSource) -> dict[str, Any]:
    """The engine's arguments for serving all the model's adapters as one. There are none if vLLM cannot."""
    names = {name.rpartition(".")[2] for name in linear_layers(skeleton)}
    wanted = {name.removesuffix(".weight").rpartition(".")[2] for name in model.merged_ranks}
    rank, named = max(model.merged_ranks.values(), default=0), set()
    if model.lora is not None:
        named = {name.rpartition(".")[2] for name in model.lora.modules or ()}
        wanted |= named or names
        rank += model.lora.rank * model.num_stages
    # A layer that vLLM stacks, such as an expert's, is not adapted one by one.
    has_experts = any(".experts." in name for name, _ in skeleton.named_parameters())
    names_experts = has_experts and bool(named & {"gate_proj", "up_proj", "down_proj"})
    # vLLM cannot reload gpt-oss's weights once it has made room for an adapter.
    is_known = skeleton.config.model_type in SHARED_ARCHITECTURES and skeleton.config.model_type != "gpt_oss"
    if not is_known or names_experts or not wanted <= names or not 0 < rank <= _RANKS[-1]:
        return {}
    reserved = min(each for each in _RANKS if each >= rank)
    return {"enable_lora": True, "max_lora_rank": reserved, "lora_target_modules": sorted(wanted)}


def with_merged_ranks(model: ModelSource) -> ModelSource:
    """Fills in `merged_ranks` from the model's own files."""
    return replace(model, merged_ranks={name: len(right) for name, (_, right) in read_factors(model.path).items()})


class AdapterSlot:
    """The engine's one adapter. vLLM reads adapters only from folders, so each update is written to one."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._folder = engine, tempfile.TemporaryDirectory(prefix="repairgym-adapter-")
        self._numbers = itertools.count(1)
        self.request: Any = None
        """What each generation request must carry."""

    def replace(self, adapter: Adapter) -> None:
        from vllm.lora.request import LoRARequest

        if self.request is not None:
            self._engine.remove_lora(self.request.lora_int_id)
            shutil.rmtree(self.request.lora_path)
            self.request = None
        if not adapter:  # Under full training, a stage may start from a model that has none.
            return
        number = next(self._numbers)
        folder = Path(self._folder.name, str(number))
        _write(adapter, folder)
        self.request = LoRARequest(f"policy-{number}", number, str(folder))
        self._engine.add_lora(self.request)


def _write(adapter: Adapter, folder: Path) -> None:
    """Writes the adapter in peft's format. The factors already include its scale."""
    tensors, modules = {}, [name.removesuffix(".weight") for name in adapter]
    for module, (left, right) in zip(modules, adapter.values(), strict=True):
        tensors[f"{module}.lora_A.weight"] = tensor_of(right)
        tensors[f"{module}.lora_B.weight"] = tensor_of(left)
    rank = max(len(right) for _, right in adapter.values())  # It is lower in layers that fewer stages have adapted.
    write_adapter(folder, {"r": rank, "lora_alpha": rank, "target_modules": modules}, tensors)

"""Gives vLLM a LoRA adapter as an adapter. Merged into bfloat16 weights, its small changes would be rounded away."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from repairgym.actors.attention.tree import SHARED_ARCHITECTURES
from repairgym.actors.chunks import Adapter, tensor_of
from repairgym.actors.learner.config import LoraConfig
from repairgym.actors.models import linear_layers

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The LoRA ranks for which vLLM can reserve memory."""


def lora_settings(skeleton: Any, config: LoraConfig) -> dict[str, Any]:
    """The engine's arguments for serving this adapter. There are none if it has to be merged instead."""
    names = {name.rpartition(".")[2] for name in linear_layers(skeleton)}
    wanted = {name.rpartition(".")[2] for name in config.modules or names}
    # A layer that vLLM stacks, such as an expert's, is not adapted one by one.
    has_experts = any(".experts." in name for name, _ in skeleton.named_parameters())
    names_experts = has_experts and bool(config.modules) and bool(wanted & {"gate_proj", "up_proj", "down_proj"})
    # vLLM cannot reload gpt-oss's weights once it has made room for an adapter.
    is_known = skeleton.config.model_type in SHARED_ARCHITECTURES and skeleton.config.model_type != "gpt_oss"
    if not is_known or names_experts or not wanted <= names or config.rank > _RANKS[-1]:
        return {}
    rank = min(rank for rank in _RANKS if rank >= config.rank)
    return {"enable_lora": True, "max_lora_rank": rank, "lora_target_modules": sorted(wanted)}


class AdapterSlot:
    """The engine's one adapter. vLLM reads adapters only from folders, so each update is written to one."""

    def __init__(self, engine: Any) -> None:
        self._engine, self._folder = engine, tempfile.TemporaryDirectory(prefix="repairgym-adapter-")
        self.request: Any = None
        """What each generation request must carry."""

    def replace(self, adapter: Adapter) -> None:
        from vllm.lora.request import LoRARequest

        number = 1 if self.request is None else self.request.lora_int_id + 1
        if self.request is not None:
            self._engine.remove_lora(self.request.lora_int_id)
            shutil.rmtree(self.request.lora_path)
        _write(adapter, folder := Path(self._folder.name, str(number)))
        self.request = LoRARequest(f"policy-{number}", number, str(folder))
        self._engine.add_lora(self.request)


def _write(adapter: Adapter, folder: Path) -> None:
    """Writes the adapter in peft's format. The factors already include its scale."""
    tensors, modules = {}, [name.removesuffix(".weight") for name in adapter]
    for module, (left, right) in zip(modules, adapter.values(), strict=True):
        tensors[f"base_model.model.{module}.lora_A.weight"] = tensor_of(right)
        tensors[f"base_model.model.{module}.lora_B.weight"] = tensor_of(left)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": len(right), "lora_alpha": len(right), "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(settings))

"""Writes a LoRA adapter as peft does, which is also how vLLM reads one."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ADAPTER_CONFIG = "adapter_config.json"


def write_adapter(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Any]) -> None:
    """`config` has the fields of peft's `LoraConfig`. A tensor has a name such as `lm_head.lora_A.weight`."""
    from safetensors.torch import save_file

    folder.mkdir(parents=True, exist_ok=True)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted))
    named = {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})

"""Loads language models with transformers and adds LoRA adapters, in one way for the learner and both samplers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from repairgym.actors.learner.config import LoraConfig

ADAPTER = "default"
"""The adapter's name in peft."""


def load_network(model: str, dtype: torch.dtype) -> Any:
    """The language model, without any multimodal wrapper. Raises OSError or ValueError if it cannot be loaded.

    MXFP4 weights, which is how gpt-oss is published, are expanded to `dtype`.
    """
    is_mxfp4 = quantization_of(transformers.AutoConfig.from_pretrained(model)) == "mxfp4"
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    network, loading = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, output_loading_info=True, **options
    )
    if missing := [name for name in loading["missing_keys"] if name != "lm_head.weight"]:  # A classifier has none.
        raise ValueError(f"its weights lack {min(missing)}")
    if is_mxfp4:
        network.to(dtype)
    network._weight_conversions = None  # Otherwise `checkpoint_tensors` would bring back the wrapper's names.
    return network


def empty_network(model: str, dtype: torch.dtype | None = None, device: str = "meta") -> Any:
    """The same model from its configuration alone. On the `meta` device it has shapes and takes no memory."""
    config = transformers.AutoConfig.from_pretrained(model)
    vars(config).pop("quantization_config", None)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or torch.float32)


def save_config(network: Any, folder: Any) -> None:
    """Writes the config.json by which transformers and vLLM load this network's own, unquantised weights."""
    vars(network.config).pop("quantization_config", None)
    network.config.architectures = [type(network).__name__]
    network.config.save_pretrained(folder)


def checkpoint_tensors(network: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors as a checkpoint holds them.

    In memory, transformers stacks the experts of a layer into one tensor, and gives some layers other names.
    """
    return dict(revert_weight_conversion(network, dict(tensors)))


def reloadable_tensors(network: Any, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The tensors as a running vLLM takes them. It silently passes over gpt-oss's experts if they come stacked."""
    for name, tensor in checkpoint_tensors(network, tensors).items():
        layer, is_of_experts, part = name.partition(".experts.")
        if is_of_experts and network.config.model_type == "gpt_oss":
            yield from ((f"{layer}.experts.{number}.{part}", expert) for number, expert in enumerate(tensor))
        else:
            yield name, tensor


def quantization_of(config: Any) -> str | None:
    """The method by which a published model's weights are compressed, if they are."""
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def add_adapter(network: Any, config: LoraConfig) -> Any:
    """Adds the adapter and freezes all other weights. Raises ValueError if a module name matches no layer."""
    import peft

    modules: Any = list(config.modules or ()) or "all-linear"
    if not config.modules and any("experts" in name for name, _ in network.named_parameters()):
        modules = list(linear_layers(network))  # For some models, peft would add the routers and all the experts.
    adapter = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=modules)
    return peft.get_peft_model(network, adapter, ADAPTER, autocast_adapter_dtype=False).get_base_model()


def linear_layers(network: Any) -> dict[str, nn.Linear]:
    """The linear layers by name, except the output head. Routers and stacked experts are not `nn.Linear`."""
    head = network.get_output_embeddings()
    return {name: layer for name, layer in network.named_modules() if type(layer) is nn.Linear and layer is not head}

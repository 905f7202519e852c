"""Loads language models with transformers, in the same way for the learner and for both samplers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion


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

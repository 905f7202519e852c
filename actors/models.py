"""Loads language models with transformers and adds LoRA adapters, in one way for the learner and both samplers."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import is_deepspeed_zero3_enabled

from repairgym.actors.learner.config import LoraConfig
from repairgym.actors.sharded_loading import OPTIONAL_WEIGHT, load_by_tensor
from repairgym.rewards.loading.low_rank import separate_adapters
from repairgym.rewards.loading.weight_files import quantization_of as quantization_of

ADAPTER = "default"
"""The adapter's name in peft."""


def load_network(
    model: str,
    dtype: torch.dtype,
    *,
    context_tokens: int | None = None,
    experts: tuple[int, int] = (0, 1),
    merged: bool = False,
) -> Any:
    """The language model, without any multimodal wrapper. Raises OSError or ValueError if it cannot be loaded.

    The adapters of earlier stages become frozen low-rank parts of their layers, unless they are to stay `merged`.
    `experts` is an index and a count of shares. With several, each stacked parameter holds only that consecutive
    share of its experts.
    MXFP4 weights, which is how gpt-oss is published, are expanded to `dtype`.
    """
    config = transformers.AutoConfig.from_pretrained(model)
    extend_context(config, context_tokens)
    if is_deepspeed_zero3_enabled() or experts[1] > 1 or quantization_of(config) == "mxfp4":
        return load_by_tensor(model, config, dtype, experts, merged)
    network, loading = transformers.AutoModelForCausalLM.from_pretrained(
        model, config=config, dtype=dtype, output_loading_info=True
    )
    if missing := [name for name in loading["missing_keys"] if name != OPTIONAL_WEIGHT]:
        raise ValueError(f"its weights lack {min(missing)}")
    network._weight_conversions = None  # Otherwise `checkpoint_tensors` would bring back the wrapper's names.
    if not merged:
        separate_adapters(network, model)
    return network


def empty_network(
    model: str, dtype: torch.dtype | None = None, device: str = "meta", *, context_tokens: int | None = None
) -> Any:
    """The same model from its configuration alone. On the `meta` device it has shapes and takes no memory."""
    config = transformers.AutoConfig.from_pretrained(model)
    extend_context(config, context_tokens)
    vars(config).pop("quantization_config", None)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype or torch.float32)


def extend_context(config: Any, tokens: int | None) -> None:
    """Changes the configuration so that the model takes this many tokens, by YaRN, unless it takes them already.

    The factor is always relative to the context that the model was pretrained with, so two extensions do not multiply.
    Raises ValueError if the model's positions cannot be extended.
    """
    text = config.get_text_config()
    if tokens is None or tokens <= getattr(text, "max_position_embeddings", tokens):
        return
    rope = getattr(text, "rope_parameters", None) or {}
    if (kind := rope.get("rope_type")) not in ("default", "yarn"):
        cause = f"scales its rotary embeddings by `{kind}`" if kind else "has no rotary embedding common to its layers"
        raise ValueError(
            f"YaRN cannot extend its context from {text.max_position_embeddings} to {tokens} tokens, "
            f"because this {text.model_type} model {cause}"
        )
    original, factor = text.max_position_embeddings, 1.0
    if kind == "yarn":
        original, factor = rope["original_max_position_embeddings"], rope["factor"] or 1.0
    scaling = {"factor": max(factor, tokens / original), "original_max_position_embeddings": original}
    text.rope_parameters = rope | {"rope_type": "yarn"} | scaling
    text.max_position_embeddings = tokens


def config_json(network: Any, dtype: torch.dtype) -> str:
    """The config.json by which transformers and vLLM load this network's own, unquantised weights."""
    config = deepcopy(network.config)
    vars(config).pop("quantization_config", None)
    config.architectures, config.dtype = [type(network).__name__], dtype
    return str(config.to_json_string())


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


def add_adapter(network: Any, config: LoraConfig) -> Any:
    """Adds the adapter and freezes all other weights. Raises ValueError if a module name matches no layer."""
    import peft

    modules: Any = list(config.modules or ()) or "all-linear"
    if not config.modules and any("experts" in name for name, _ in network.named_parameters()):
        modules = list(linear_layers(network))  # For some models, peft would add the routers and all the experts.
    adapter = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=modules)
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    network = peft.get_peft_model(network, adapter, ADAPTER, autocast_adapter_dtype=False).get_base_model()
    if ends[0].weight is ends[1].weight and ends != (network.get_input_embeddings(), network.get_output_embeddings()):
        raise ValueError(
            "learner.lora.modules names its embeddings or its output head. They share one weight, "
            "so an adapter on either could not be merged into the saved model"
        )
    return network


def linear_layers(network: Any) -> dict[str, nn.Linear]:
    """The linear layers by name, except the output head. Routers and stacked experts are not `nn.Linear`."""
    head = network.get_output_embeddings()
    return {name: layer for name, layer in network.named_modules() if type(layer) is nn.Linear and layer is not head}

"""Loads a model one tensor at a time, so that a rank never holds more than its own part of it and that tensor."""

import contextlib
import ctypes
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.integrations import deepspeed_config, is_deepspeed_zero3_enabled
from transformers.modeling_utils import set_zero3_state

from repairgym.rewards.loading.low_rank import attach_factors, read_factors, subtract_factors
from repairgym.rewards.loading.weight_files import read_weights

OPTIONAL_WEIGHT = "lm_head.weight"
"""A classifier has no output head, and a reward model may start from one."""


def load_by_tensor(model: str, config: Any, dtype: torch.dtype, experts: tuple[int, int], merged: bool) -> Any:
    """The network, as `load_network` describes it. Under ZeRO-3 each tensor is sharded as soon as it has been read."""
    network = _without_weights(config, dtype)
    own_experts = _divide_experts(network, *experts)
    factors = {} if merged else read_factors(model)
    parameters, buffers = dict(network.named_parameters(remove_duplicate=False)), dict(network.named_buffers())
    device, sharder = torch.device("cpu"), None
    if is_deepspeed_zero3_enabled():
        sharder = _Sharder()
        device = sharder.device

    def place(name: str, tensor: Tensor) -> None:
        parameter = parameters[name]
        if tensor.shape != parameter.shape:
            raise ValueError(f"its {name} has the shape {tuple(tensor.shape)}, not {tuple(parameter.shape)}")
        loaded = nn.Parameter(tensor.to(device, parameter.dtype).contiguous(), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, loaded)  # A tied weight stays one object.
        if sharder is not None:
            sharder.shard(parameter)

    for name, tensor in subtract_factors(read_weights(network, model, experts=own_experts), factors):
        if name in buffers:
            buffers[name].copy_(tensor)
        elif parameters[name].is_meta:
            place(name, tensor)
        _return_freed_memory()
    for name in [name for name, parameter in network.named_parameters() if parameter.is_meta]:
        if name != OPTIONAL_WEIGHT:
            raise ValueError(f"its weights lack {name}")
        place(name, torch.randn(parameters[name].shape) * network.config.initializer_range)
    attach_factors(network, factors)
    for buffer in network.buffers():  # DeepSpeed moves nothing of a model that is sharded already.
        buffer.data = buffer.to(device)
    with contextlib.suppress(OSError):  # Not every model has this file.
        network.generation_config = transformers.GenerationConfig.from_pretrained(model)
    return network.eval()


def _return_freed_memory() -> None:
    """glibc would keep the space of each whole tensor, between the shards that stay."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _without_weights(config: Any, dtype: torch.dtype) -> Any:
    """The network with its parameters on the `meta` device. Its buffers, such as rotary frequencies, are real."""

    def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    vars(config).pop("quantization_config", None)
    # transformers shards nothing in this state. torch's annotation omits that the hook may return a replacement.
    with set_zero3_state(), register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _divide_experts(network: Any, index: int, count: int) -> dict[str, slice]:
    """Shrinks each stacked parameter to one share of its experts. Returns which those are, by the parameter's name."""
    if count == 1:
        return {}
    shares = {}
    for name, whole in list(network.named_parameters()):
        path, _, own_name = name.rpartition(".")
        if not path.endswith(".experts"):
            continue
        if len(whole) % count:
            raise ValueError(f"its {len(whole)} experts cannot be divided between {count} ranks")
        size = len(whole) // count
        shares[name] = slice(index * size, (index + 1) * size)
        network.get_submodule(path).register_parameter(own_name, nn.Parameter(whole.new_empty(size, *whole.shape[1:])))
    if not shares:
        raise ValueError(f"it has no stacked experts to divide between {count} ranks")
    return shares


class _Sharder:
    """Turns plain parameters into ZeRO-3's. Every rank must give it the same ones, in the same order."""

    def __init__(self) -> None:
        from deepspeed import zero

        self._zero = zero.Init(module=nn.Module(), config_dict_or_path=deepspeed_config())
        self.device: torch.device = self._zero.local_device

    def shard(self, parameter: nn.Parameter) -> None:
        self._zero._convert_to_zero_parameters([parameter])

"""Reads a model's weights one tensor at a time, under the names and in the shapes that transformers gives them.

Policies and reward models are both loaded with it, so it is in the lower of their two layers.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from operator import getitem
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import _get_resolved_checkpoint_files, load_state_dict
from transformers.quantizers import AutoHfQuantizer


def quantization_of(config: Any) -> str | None:
    """The method by which a published model's weights are compressed, if they are."""
    settings = getattr(config, "quantization_config", None)
    return str(settings.get("quant_method", "bitsandbytes")) if settings else None


def weight_files(model: str) -> list[str]:
    """The paths of a model's weights. Those of a model on the Hub are downloaded."""
    paths, _ = _get_resolved_checkpoint_files(
        model, variant=None, gguf_file=None, use_safetensors=None, user_agent=None, is_remote_code=False
    )
    return list(paths)


def read_weights(
    network: Any, model: str, is_wanted: Callable[[str], bool] = lambda _: True, experts: Mapping[str, slice] = {}
) -> Iterator[tuple[str, Tensor]]:
    """Yields the stored tensors that the network has a place for, in their stored precision.

    Of each stacked tensor that `experts` names, only those experts are read. MXFP4 weights are expanded.
    """
    conversions = _conversions(network, model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    places, plans = network.state_dict(), {}
    with ExitStack() as files:
        stored = _open_tensors(model, files)
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, network.base_model_prefix, places)
            if name not in places and key in places:
                name, pattern = key, None
            part = _part_to_read(key, experts.get(name))
            if name not in places or part is None:
                continue
            if name not in plans:
                plans[name] = WeightRenaming(key, name) if pattern is None else deepcopy(by_pattern[pattern])
            plans[name].add_tensor(name, key, pattern or key, partial(getitem, stored[key], part))
        for first_name, plan in plans.items():
            if not is_wanted(first_name) and len(plan.target_patterns) == 1:
                continue
            for name, tensor in plan.convert(first_name, model=network, config=network.config).items():
                if is_wanted(name):
                    yield name, (tensor[0] if isinstance(tensor, list) else tensor).detach()


def _conversions(network: Any, model: str) -> list[Any]:
    method, quantizer = quantization_of(transformers.AutoConfig.from_pretrained(model)), None
    if method == "mxfp4":
        quantizer = AutoHfQuantizer.from_config(transformers.Mxfp4Config(dequantize=True), pre_quantized=True)
    elif method is not None:
        raise ValueError(f"its weights are quantised by {method}, and cannot be read one at a time")
    return list(get_model_conversion_mapping(network, hf_quantizer=quantizer))


def _open_tensors(model: str, files: ExitStack) -> dict[str, Any]:
    """Each stored tensor, as something that is read when it is indexed."""
    stored: dict[str, Any] = {}
    for path in weight_files(model):
        if path.endswith(".safetensors"):
            # A mapped file would count towards this process's memory until it was closed.
            file = files.enter_context(safe_open(path, "pt", backend="pread"))
            stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        else:
            stored |= load_state_dict(path)
    return stored


def _part_to_read(key: str, experts: slice | None) -> Any:
    """An index into a stored tensor, or None if it is not needed. Experts are stored either stacked or one by one."""
    if experts is None:
        return ...
    number = re.search(r"\.experts\.(\d+)\.", key)
    if number is None:
        return experts
    return ... if experts.start <= int(number[1]) < experts.stop else None

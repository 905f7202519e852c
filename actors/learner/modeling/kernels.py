"""Chooses the learner's GPU kernels. Each is first compared with the plain computation, and left out if it differs."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import activate_flash_attention_impl, current_flash_attention_impl, restore_flash_attention_impl

from repairgym.actors.attention.tree import AttentionSpec, TreeAttention
from repairgym.actors.learner.config import LearnerConfig
from repairgym.actors.learner.modeling.fused import use_fused_kernels
from repairgym.actors.learner.modeling.head import ChunkedHead
from repairgym.actors.trees import grow_tree

_TOLERANCE = 0.05
"""The largest relative error. Rounding to bfloat16 causes about a fifth of this, and a wrong mask several times it."""


@dataclass(frozen=True)
class Kernels:
    """Which of the optional GPU kernels the learner uses."""

    flash_attention: bool = False
    fused: bool = False
    """Liger's norms, gates and rotary embeddings."""
    fused_head: bool = False
    notes: tuple[str, ...] = ()
    """Messages that tell the user which kernel is not used, and why."""


def choose_kernels(config: LearnerConfig, model_config: Any, device: torch.device, dtype: torch.dtype) -> Kernels:
    """Checks each kernel that the settings ask for on this GPU, and returns those that pass."""
    if (spec := AttentionSpec.of(model_config)) is None:
        return Kernels()
    notes = []

    def passes(name: str, fallback: str, compare: Callable[[], float]) -> bool:
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                torch.manual_seed(0)
                error = compare()
            if error < _TOLERANCE:
                return True
            cause = f"its results were off by {error:.0%}"
        except Exception as failure:  # Kernels fail in many ways: a missing package or compiler, or an old GPU.
            cause = f"{type(failure).__name__}: {str(failure).strip().partition(chr(10))[0][:200]}"
        notes.append(f"{name} failed its check, so {fallback}. The cause: {cause}")
        return False

    flash_error = partial(_flash_error, model_config, spec, device, dtype)

    def flash_3_error() -> float:
        activate_flash_attention_impl("FA3")
        return flash_error()

    flash = False
    if config.flash_attention and config.share_prefixes and dtype == torch.bfloat16:
        flash = has_flash_attention_3() and passes("FlashAttention 3", "version 2 is used", flash_3_error)
        if not flash:
            if current_flash_attention_impl() is not None:
                restore_flash_attention_impl()
            flash = passes("FlashAttention", "attention runs in slower blocks", flash_error)
    fused = config.fused_kernels and passes(
        "Liger", "the model's own slower layers are used", lambda: _fused_error(model_config, device, dtype)
    )
    wants_fused_head = config.fused_kernels and config.share_prefixes
    fused_head = wants_fused_head and passes("The fused head", "it runs unfused", lambda: _head_error(device, dtype))
    if spec.conv_width is not None and device.type == "cuda":
        passes("flash-linear-attention", "linear attention is many times slower", _find_linear_attention)
    return Kernels(flash, fused, fused_head, tuple(notes))


def has_flash_attention_3() -> bool:
    return find_spec("flash_attn_interface") is not None


def _find_linear_attention() -> float:
    """Raises if transformers could not import the kernel, in which case it silently takes a plain version."""
    import_module("fla.ops.gated_delta_rule")
    return 0.0


def _flash_error(config: Any, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> float:
    """FlashAttention's error on a tree with two prompts and forking replies, with the model's own head sizes."""
    prompts, replies = [(0,) * 150, (1,) * 9], [(2,) * 70, (2,) * 30 + (3,) * 5, (4,)]
    tree = grow_tree([prompt + reply for prompt in prompts for reply in replies])
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
    inputs = [torch.randn(len(tree.tokens), count, width, device=device, dtype=dtype) for count in heads]
    if spec.has_sinks:
        inputs.append(torch.randn(heads[0], device=device, dtype=dtype) + 2)
    spec = AttentionSpec(spec.window and 8, spec.has_sinks)

    def attend(uses_flash: bool, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        attention = TreeAttention(tree, device, replace(spec, uses_flash=uses_flash))
        layer = SimpleNamespace(sinks=sinks)
        return torch.cat([attention(layer, query, key, value, window) for window in (None, spec.window)])

    fast, plain = [each.requires_grad_() for each in inputs], [e.detach().float().requires_grad_() for e in inputs]
    return _relative_error(attend(True, *fast), fast, attend(False, *plain), plain)


def _fused_error(config: Any, device: torch.device, dtype: torch.dtype) -> float:
    """Liger's error on one narrow layer. Every token goes to every expert, so rounding cannot reroute it."""
    from transformers import AutoModelForCausalLM

    config = copy.deepcopy(config)
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = {"vocab_size": 64, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2}
    sizes |= dict.fromkeys(["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"], 64)
    changes = {"layer_types": ["full_attention"], "pad_token_id": None, "initializer_range": 0.08, **sizes}
    config.update({name: value for name, value in changes.items() if hasattr(config, name)})
    plain = AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
    fast = copy.deepcopy(plain)
    use_fused_kernels(fast)
    tokens = torch.arange(24, device=device)[None]
    outputs = [network.base_model(tokens, use_cache=False).last_hidden_state for network in (fast, plain)]
    weights = [list(network.base_model.parameters()) for network in (fast, plain)]
    return _relative_error(outputs[0], weights[0], outputs[1], weights[1], together=True)


def _head_error(device: torch.device, dtype: torch.dtype) -> float:
    """The fused head's error on a small vocabulary, with several targets after some of the rows."""
    hidden = torch.randn(24, 32, device=device, dtype=dtype, requires_grad=True)
    weight = torch.nn.Parameter(torch.randn(300, 32, device=device, dtype=dtype) / 4)
    rows, targets = torch.randint(24, (40,), device=device), torch.randint(300, (40,), device=device)
    fast, plain = (ChunkedHead(weight, is_fused)(hidden, rows, targets, 0.7) for is_fused in (True, False))
    return _relative_error(fast, [hidden, weight], plain, [hidden, weight])


def _relative_error(
    fast: Tensor, fast_inputs: Sequence[Tensor], plain: Tensor, plain_inputs: Sequence[Tensor], together: bool = False
) -> float:
    """The largest relative error of the output and of each input's gradient, or of all the gradients `together`."""
    grad_output, results = torch.randn_like(plain), []
    for output, inputs in ((fast, fast_inputs), (plain, plain_inputs)):
        gradients = torch.autograd.grad(output, inputs, grad_output.to(output.dtype, copy=True))
        results.append([output, *([torch.cat([each.flatten() for each in gradients])] if together else gradients)])
    errors = [(ours.float() - theirs).norm() / theirs.float().norm() for ours, theirs in zip(*results, strict=True)]
    return torch.stack(errors).max().item()

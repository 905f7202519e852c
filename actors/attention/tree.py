"""Connects a model's attention layers to a prefix tree."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from repairgym.actors.attention.blocks import BlockAttention
from repairgym.actors.attention.flash import FlashAttention
from repairgym.actors.attention.linear import Recurrence, convolve_own_heads, gated_delta_net
from repairgym.actors.attention.sequence_parallel import TokenSplit
from repairgym.actors.collectives import ALONE, RankSet
from repairgym.actors.trees import PrefixTree

_QWEN = ("qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text")
SHARED_ARCHITECTURES = ("llama", "mistral", "mixtral", *_QWEN, "gpt_oss")
"""The models that can run on a tree: attention has the usual scale and honours position ids, and the head is linear."""
Attend = Callable[[Any, Tensor, Tensor, Tensor, int | None], Tensor]
"""Computes attention from a layer, its query, key and value, and its window. Each tensor is [tokens, heads, width]."""


@dataclass(frozen=True)
class AttentionSpec:
    """Which kinds of attention a model has, and which kernel computes them."""

    window: int | None = None
    """How many tokens its sliding-window layers see, if it has any."""
    has_sinks: bool = False
    """Whether each head has a learned logit that takes attention away from the tokens."""
    conv_width: int | None = None
    """The width of the convolution in its linear-attention layers, if it has any."""
    uses_flash: bool = False
    ranks: RankSet = ALONE
    """The ranks that divide each tree's tokens between them."""

    @classmethod
    def of(cls, config: Any) -> "AttentionSpec | None":
        """None for a model that cannot run on a tree."""
        if config.model_type not in SHARED_ARCHITECTURES:
            return None
        window, conv_width = (getattr(config, name, None) for name in ("sliding_window", "linear_conv_kernel_dim"))
        return cls(window or None, config.model_type == "gpt_oss", conv_width)


class TreeAttention:
    """An `Attend` for one tree. All its indices go to the device here, so that no layer has to wait for the host."""

    def __init__(self, tree: PrefixTree, device: torch.device, spec: AttentionSpec | None = None) -> None:
        spec = spec or AttentionSpec()
        plan = FlashAttention if spec.uses_flash else partial(BlockAttention, has_sinks=spec.has_sinks)
        self._by_window = {window: plan(tree, device, window) for window in {None, spec.window}}
        self.recurrence = None if spec.conv_width is None else Recurrence(tree, device, spec.conv_width)
        self.split = TokenSplit(len(tree.tokens), spec.ranks)

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
        split, sinks = self.split, getattr(layer, "sinks", None)
        num_heads = query.shape[1]
        key, value = (split.by_head(split.with_repeated_heads(each, num_heads)) for each in (key, value))
        query = split.by_head(query)
        output = self._by_window[window](query, key, value, None if sinks is None else split.own_heads(sinks))
        output = split.by_token(output)
        return output if output.shape[1] == num_heads else output[:, :num_heads]


def use_tree_attention(network: Any) -> None:
    """Replaces the network's attention. From now on it must be run with `hidden_states`."""

    def forward(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Attend, **options: Any) -> Any:
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
        return attend(layer, query, key, value, options.get("sliding_window") or None)[None], None

    def linear_forward(layer: Any, hidden_states: Tensor, attend: TreeAttention, **_: Any) -> Tensor:
        assert attend.recurrence is not None
        return gated_delta_net(layer, hidden_states.squeeze(0), attend.recurrence, attend.split)[None]

    AttentionInterface.register("repairgym", forward)
    network.set_attn_implementation("repairgym")
    for name, module in network.named_modules():
        if name.endswith(".linear_attn"):
            module.forward = partial(linear_forward, module)
            module.conv1d.forward = partial(convolve_own_heads, module.conv1d)


def hidden_states(trunk: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:  # [tokens, width]
    output = trunk(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden

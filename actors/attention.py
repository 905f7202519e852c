"""Attention over a prefix tree, in memory that grows with the number of tokens and no faster.

The tree's first path is plain causal attention. The rest is cut into blocks, each of which sees its own ancestors and
itself. A block's keys and mask are made when it is computed and made again for the gradient, so none is kept.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from repairgym.actors.trees import PrefixTree

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""From a layer's number, and its queries, keys and values as [tokens, heads, width], to its output in that shape."""

_MASK_ELEMENTS = 1 << 22


def can_share_prefixes(config: Any) -> bool:
    """Full causal attention at the usual scale that honours position ids, and an output head that is one product."""
    return config.model_type in ("llama", "mistral", "qwen2", "qwen3") and not getattr(config, "sliding_window", None)


def use_our_attention(network: Any) -> None:
    """From now on the network is run with `hidden_states`."""

    def forward(layer: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, attend: Attend, **__: Any) -> Any:
        return attend(layer.layer_idx, *(each.squeeze(0).transpose(0, 1) for each in (query, key, value)))[None], None

    AttentionInterface.register("repairgym", forward)
    network.set_attn_implementation("repairgym")


def hidden_states(trunk: Any, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:  # [tokens, width]
    output = trunk(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    hidden: Tensor = output.last_hidden_state.squeeze(0)
    return hidden


@dataclass(frozen=True)
class _Blocks:
    """Several of one size."""

    queries: Tensor  # [blocks, queries]
    keys: Tensor  # [blocks, keys]
    key_ends: Tensor  # [blocks, keys]: 0 where a key only fills up the size

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        pairs = zip((query, key, value), self.nodes, strict=True)
        return [each.index_select(0, nodes).unflatten(0, (len(self.keys), -1)) for each, nodes in pairs]

    @property
    def nodes(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries.flatten(), self.keys.flatten(), self.keys.flatten()

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        at = self.queries[:, None, :, None]
        mask = (self.keys[:, None, None] <= at) & (at < self.key_ends[:, None, None])
        return _attention(query, key, value, mask=mask).flatten(0, 1)


class TreeAttention:
    """An `Attend`."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._first = int((tree.positions == np.arange(len(tree.positions))).cumprod().sum())
        self._blocks = list(_plan(tree, self._first, device))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        first = _attention(*(each[None, : self._first] for each in (query, key, value)), mask=None).squeeze(0)
        if not self._blocks:
            return first
        rest = _Branches.apply(self._blocks, query, key, value)  # type: ignore[no-untyped-call]
        return torch.cat([first, rest[self._first :]])


class _Branches(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: list[_Blocks], *inputs: Tensor) -> Tensor:
        context.plan = plan
        context.save_for_backward(*inputs)
        output = torch.empty_like(inputs[0])
        for blocks in plan:
            output.index_copy_(0, blocks.queries.flatten(), blocks.attend(*blocks.gather(*inputs)))
        return output

    @staticmethod
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        inputs = context.saved_tensors
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in inputs]
        for blocks in context.plan:
            own = [each.requires_grad_() for each in blocks.gather(*inputs)]
            with torch.enable_grad():
                output = blocks.attend(*own)
            parts = torch.autograd.grad(output, own, slopes[0].index_select(0, blocks.queries.flatten()))
            for total, nodes, part in zip(totals, blocks.nodes, parts, strict=True):
                total.index_add_(0, nodes, part.flatten(0, 1).float())
        return None, *(total.to(inputs[0].dtype) for total in totals)


def _attention(query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None) -> Tensor:
    """On [batch, tokens, heads, width]. It is causal if there is no mask."""
    if query.is_cuda and (mask is not None or query.dtype == torch.float32):  # That kernel cannot share heads.
        key, value = (each.repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    shares_heads = query.shape[1] != key.shape[1]
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=shares_heads)
    return output.transpose(1, 2)


def _plan(tree: PrefixTree, start: int, device: torch.device) -> Iterator[_Blocks]:
    """A larger block gathers its ancestors less often, and wastes more on tokens that cannot see each other."""
    by_size = defaultdict(list)
    while start < len(tree.tokens):
        size = 64 if tree.positions[start] < 512 else 256
        queries = np.arange(start, min(start + size, len(tree.tokens)))
        keys = np.concatenate([np.flatnonzero(tree.subtree_ends[:start] > start), queries])
        filling = np.zeros(-len(keys) % (size // 2), np.int64)
        block = (queries, np.concatenate([keys, filling]), np.concatenate([tree.subtree_ends[keys], filling]))
        by_size[len(queries), len(block[1])].append(block)
        start += size
    for (num_queries, num_keys), alike in by_size.items():
        step = max(_MASK_ELEMENTS // (num_queries * num_keys), 1)
        for first in range(0, len(alike), step):
            parts = zip(*alike[first : first + step], strict=True)
            yield _Blocks(*(torch.tensor(np.stack(part), device=device) for part in parts))

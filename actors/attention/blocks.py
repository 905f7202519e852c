"""Attention over a prefix tree by masked blocks. It runs on any device, in any precision.

The tree's first path is plain causal attention. The rest is cut into blocks, each of which sees its own ancestors and
itself. A block's keys and mask are made when it is computed and made again for the gradient, so memory grows with the
number of tokens and no faster.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from repairgym.actors.trees import PrefixTree

_MASK_ELEMENTS = 1 << 22
_ALIGNMENT = 8  # Fused kernels need the width of a head to be a multiple of this.


class BlockAttention:
    """Computes attention for one tree and one window, in blocks that are planned once for all layers."""

    def __init__(self, tree: PrefixTree, device: torch.device, window: int | None, has_sinks: bool = False) -> None:
        first_path = int((tree.positions == np.arange(len(tree.positions))).cumprod().sum())
        self._num_causal = 0 if has_sinks else min(first_path, window or first_path)
        self._blocks = list(_plan(tree, self._num_causal, window, device))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        if not self._num_causal:
            output: Tensor = _Branches.apply(self._blocks, query, key, value, sinks)  # type: ignore[no-untyped-call]
            return output
        first = _attention(*(each[None, : self._num_causal] for each in (query, key, value)), mask=None).squeeze(0)
        if not self._blocks:
            return first
        rest = _Branches.apply(self._blocks, query, key, value, None)  # type: ignore[no-untyped-call]
        return torch.cat([first, rest[self._num_causal :]])


@dataclass(frozen=True)
class _Blocks:
    """Several blocks of one size, which are computed as a batch."""

    queries: Tensor  # [blocks, queries]
    keys: Tensor  # [blocks, keys]
    key_ends: Tensor  # [blocks, keys]: 0 where a key is only padding
    first_visible: Tensor  # [blocks, queries]: the lowest position in each query's window
    key_positions: Tensor  # [blocks, keys]
    has_window: bool

    def gather(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        pairs = zip((query, key, value), self.nodes, strict=True)
        return [each.index_select(0, nodes).unflatten(0, (len(self.keys), -1)) for each, nodes in pairs]

    @property
    def nodes(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.queries.flatten(), self.keys.flatten(), self.keys.flatten()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        at = self.queries[:, None, :, None]
        mask = (self.keys[:, None, None] <= at) & (at < self.key_ends[:, None, None])
        if self.has_window:
            mask &= self.key_positions[:, None, None] >= self.first_visible[:, None, :, None]
        if sinks is None:
            return _attention(query, key, value, mask=mask).flatten(0, 1)
        return _attention_with_sinks(query, key, value, mask, sinks).flatten(0, 1)


class _Branches(torch.autograd.Function):
    """Attention over the blocks. The backward pass computes each again, so no gathered keys or masks are kept."""

    @staticmethod
    def forward(context: Any, plan: list[_Blocks], *inputs: Any) -> Tensor:
        context.plan = plan
        context.save_for_backward(*inputs)
        *tokens, sinks = inputs
        output = torch.empty_like(tokens[0])
        for blocks in plan:
            output.index_copy_(0, blocks.queries.flatten(), blocks.attend(*blocks.gather(*tokens), sinks))  # type: ignore[call-arg]
        return output

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        *tokens, sinks = context.saved_tensors
        totals = [torch.zeros_like(each, dtype=torch.float32) for each in tokens]
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for blocks in context.plan:
            own = [each.detach().requires_grad_() for each in (*blocks.gather(*tokens), sinks) if each is not None]
            with torch.enable_grad():
                output = blocks.attend(*own)
            parts = torch.autograd.grad(output, own, grad_outputs[0].index_select(0, blocks.queries.flatten()))
            for total, nodes, part in zip(totals, blocks.nodes, parts[:3], strict=True):
                total.index_add_(0, nodes, part.flatten(0, 1).float())
            if grad_sinks is not None:
                grad_sinks += parts[3]
        return None, *(total.to(tokens[0].dtype) for total in totals), grad_sinks


def _attention(query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None, scale: float | None = None) -> Tensor:
    """Attention on tensors of [batch, tokens, heads, width]. It is causal if there is no mask."""
    if query.is_cuda and (mask is not None or query.dtype == torch.float32):  # That kernel cannot share heads.
        key, value = (each.repeat_interleave(query.shape[2] // key.shape[2], 2) for each in (key, value))
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    options = {"is_causal": mask is None, "enable_gqa": query.shape[1] != key.shape[1]}
    return scaled_dot_product_attention(query, key, value, mask, scale=scale, **options).transpose(1, 2)


def _attention_with_sinks(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor) -> Tensor:
    """Adds the sink as a key whose value is zero. Its logit is an extra feature of the query, which only it reads."""
    width = query.shape[3]
    logits = (sinks * width**0.5).to(query.dtype)[:, None].expand(*query.shape[:3], 1)
    query = pad(torch.cat([query, logits], 3), (0, _ALIGNMENT - 1))
    key, value = (pad(each, (0, _ALIGNMENT, 0, 0, 0, 1)) for each in (key, value))
    key[:, -1, :, width] = 1
    return _attention(query, key, value, mask=pad(mask, (0, 1), value=True), scale=width**-0.5)[..., :width]


def _plan(tree: PrefixTree, start: int, window: int | None, device: torch.device) -> Iterator[_Blocks]:
    """Cuts the tree into blocks. Larger ones gather their ancestors less often, but waste more on masked tokens."""
    by_size = defaultdict(list)
    while start < len(tree.tokens):
        size = 64 if tree.positions[start] < 512 else 256
        queries = np.arange(start, min(start + size, len(tree.tokens)))
        first_visible = tree.positions[queries] - (window or len(tree.tokens)) + 1
        keys = np.concatenate([tree.ancestors(start)[max(first_visible.min(), 0) :], queries])
        padding = (0, -len(keys) % (size // 2))
        nodes, ends, positions = (np.pad(x, padding) for x in (keys, tree.subtree_ends[keys], tree.positions[keys]))
        by_size[len(queries), len(nodes)].append((queries, nodes, ends, first_visible, positions))
        start += size
    for (num_queries, num_keys), alike in by_size.items():
        step = max(_MASK_ELEMENTS // (num_queries * num_keys), 1)
        for first in range(0, len(alike), step):
            parts = zip(*alike[first : first + step], strict=True)
            yield _Blocks(*(torch.tensor(np.stack(part), device=device) for part in parts), window is not None)  # type: ignore[call-arg,arg-type]

"""Two ways to keep a batch's KV cache while it is sampled. A row is a text that some samples share so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from repairgym.actors.attention.tree import TreeAttention, hidden_states
from repairgym.actors.trees import grow_tree

_PREFILL_TOKENS = 2048
_MIN_GROWTH = 64
_CPU_CALL_COST = 800
"""What one more attention call costs a CPU, in pairs of a row and a key."""


class RowDecoder:
    """A decoder for any architecture. Each row has its own copy of the prompt, in transformers' cache."""

    def __init__(self, network: Any) -> None:
        self._network = network
        self._cache: Any = None

    def start(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """Makes each prompt a row, and returns the logits after it."""
        width = max(map(len, prompts))
        ids = torch.tensor([(-1,) * (width - len(ids)) + ids for ids in prompts], device=self._network.device)
        self._mask = (ids >= 0).long()
        return self._forward(ids.clamp(min=0))

    def advance(self, parents: Tensor, tokens: Tensor) -> Tensor:
        """Extends each row in `parents`, which is sorted, by a token, and returns the logits. Other rows end."""
        if not torch.equal(parents, torch.arange(len(self._mask), device=parents.device)):
            self._cache.reorder_cache(parents)
        self._mask = pad(self._mask[parents], (0, 1), value=1)
        return self._forward(tokens[:, None])

    def logits_of(self, token_ids: tuple[int, ...]) -> Tensor:
        """The logits after every token of one text. Nothing is cached."""
        logits: Tensor = self._network(torch.tensor([token_ids], device=self._network.device), use_cache=False).logits
        return logits[0]

    def _forward(self, ids: Tensor) -> Tensor:
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": self._mask, "position_ids": positions}
        output = self._network(**inputs, past_key_values=self._cache, use_cache=True, logits_to_keep=1)
        self._cache = output.past_key_values
        logits: Tensor = output.logits[:, -1]
        return logits


class SharedDecoder:
    """Like `RowDecoder`, but a prompt's rows all append to one KV buffer, and a mask says what each of them sees.

    So a prompt is stored once and read once a step, and nothing is copied when rows fork. A row's slot is its index
    among the rows of its buffer.
    """

    def __init__(self, network: Any) -> None:
        self._network, self._device = network, network.device
        self._buffers: dict[int, Tensor] = {}  # For each layer, [keys or values, buffers, heads, tokens, width]

    def start(self, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        self._lengths = torch.tensor([len(ids) for ids in prompts], device=self._device)
        self._used, self._buffer_of_row = self._lengths.clone(), torch.arange(len(prompts), device=self._device)
        self._capacity = max(map(len, prompts)) + _MIN_GROWTH
        self._visible = torch.arange(self._capacity, device=self._device) < self._lengths[:, None]
        # A repeated prompt counts as no tokens, so it is prefilled together with its first copy.
        sizes = (0 if ids == before else len(ids) for ids, before in zip(prompts, [(), *prompts], strict=False))
        batch_of = [(total - 1) // _PREFILL_TOKENS for total in accumulate(sizes)]
        parts = [list(buffers) for _, buffers in groupby(range(len(prompts)), key=batch_of.__getitem__)]
        return self._logits(torch.cat([self._prefill(buffers, [prompts[n] for n in buffers]) for buffers in parts]))

    def advance(self, parents: Tensor, tokens: Tensor) -> Tensor:
        self._buffer_of_row, self._visible = self._buffer_of_row[parents], self._visible[parents]
        positions, self._lengths = self._lengths[parents], self._lengths[parents] + 1
        self._resize_buffers()
        buffers, rows = self._buffer_of_row, torch.arange(len(parents), device=self._device)
        slots = rows - torch.searchsorted(buffers, buffers)
        offsets = self._used[buffers] + slots
        counts = buffers.bincount(minlength=len(self._used))
        self._used += counts
        self._visible[rows, offsets] = True
        row_counts, lengths = counts.tolist(), self._used.tolist()
        num_slots, length, config = max(row_counts), max(lengths), self._network.config
        # Heads that share their keys are stacked as more queries, so the keys are read once.
        group_size = config.num_attention_heads // config.num_key_value_heads
        mask = self._buffers[0].new_zeros(len(self._used), num_slots, group_size, length)
        mask[buffers, slots] = torch.where(self._visible[:, None, :length], 0, -torch.inf).to(mask.dtype)
        batches = _batch_buffers(row_counts, lengths, math.inf if mask.is_cuda else _CPU_CALL_COST)
        masks = [mask[each.buffers, : each.num_slots, :, : each.length].flatten(1, 2)[:, None] for each in batches]

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
            keys, values = self._buffers[layer.layer_idx]
            keys[buffers, :, offsets], values[buffers, :, offsets] = key, value
            queries = query.new_zeros(*keys.shape[:2], num_slots, group_size, query.shape[2])
            queries[buffers, :, slots] = query.unflatten(1, (-1, group_size))
            for batch, own_mask in zip(batches, masks, strict=True):
                own = queries[batch.buffers, :, : batch.num_slots].flatten(2, 3)
                stored = keys[batch.buffers, :, : batch.length], values[batch.buffers, :, : batch.length]
                own.copy_(scaled_dot_product_attention(own, *stored, own_mask))  # The output replaces the queries.
            return queries[buffers, :, slots].flatten(1)

        return self._logits(hidden_states(self._network.base_model, tokens, positions, attend))

    def logits_of(self, token_ids: tuple[int, ...]) -> Tensor:
        tree, tensor = grow_tree([token_ids]), partial(torch.tensor, device=self._device)
        attention = TreeAttention(tree, self._device)
        hidden = hidden_states(self._network.base_model, tensor(token_ids), tensor(tree.positions), attention)
        return self._logits(hidden)

    def _prefill(self, buffers: list[int], prompts: list[tuple[int, ...]]) -> Tensor:
        """Fills the buffers by computing their prompts as one tree. Returns the last hidden state of each."""
        tree, tensor = grow_tree(prompts), partial(torch.tensor, device=self._device)
        attention, width = TreeAttention(tree, self._device), max(map(len, prompts))
        nodes = torch.stack([pad(tensor(path), (0, width - len(path))) for path in tree.paths])

        def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
            if (number := layer.layer_idx) not in self._buffers:
                self._buffers[number] = key.new_zeros(2, len(self._used), key.shape[1], self._capacity, key.shape[2])
            own = torch.stack([key, value])[:, nodes].transpose(2, 3)
            self._buffers[number][:, buffers[0] : buffers[-1] + 1, :, :width] = own
            return attention(layer, query, key, value, window)

        hidden = hidden_states(self._network.base_model, tensor(tree.tokens), tensor(tree.positions), attend)
        return hidden[[path[-1] for path in tree.paths]]

    def _resize_buffers(self) -> None:
        """Grows the buffers and drops unused ones, a quarter at a time, so that the cost of copying is amortised."""
        in_use, buffer_of_row, counts = self._buffer_of_row.unique(return_inverse=True, return_counts=True)
        needed = int((self._used[in_use] + counts).max())
        if needed <= self._capacity and len(in_use) > 0.75 * len(self._used):
            return
        more = needed + max(needed // 4, _MIN_GROWTH) - self._capacity if needed > self._capacity else 0
        for layer, stored in self._buffers.items():
            self._buffers[layer] = pad(stored[:, in_use], (0, 0, 0, more))
        self._buffer_of_row, self._used, self._capacity = buffer_of_row, self._used[in_use], self._capacity + more
        self._visible = pad(self._visible, (0, more))

    def _logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._network.lm_head(hidden)
        return logits


@dataclass(frozen=True)
class _BufferBatch:
    """Adjacent buffers whose attention is one call, padded to the most rows and the most tokens that any has."""

    buffers: slice
    num_slots: int
    length: int

    @property
    def cost(self) -> int:
        return int(self.buffers.stop - self.buffers.start) * self.num_slots * self.length


def _batch_buffers(row_counts: list[int], lengths: list[int], call_cost: float) -> list[_BufferBatch]:
    """Joins a buffer that has rows to the batch before it, unless the padding would cost more than a call."""
    batches: list[_BufferBatch] = []
    for number, (num_rows, length) in enumerate(zip(row_counts, lengths, strict=True)):
        if not num_rows:
            continue
        own = _BufferBatch(slice(number, number + 1), num_rows, length)
        if batches:
            last = batches[-1]
            buffers = slice(last.buffers.start, number + 1)
            joined = _BufferBatch(buffers, max(last.num_slots, num_rows), max(last.length, length))
            if joined.cost <= last.cost + own.cost + call_cost:
                batches[-1] = joined
                continue
        batches.append(own)
    return batches

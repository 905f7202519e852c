"""Attention over a prefix tree as one variable-length FlashAttention call. It needs a GPU and half precision.

The tree is cut into chains. A chain's queries are its own tokens, and its keys are its ancestors and then its own
tokens. FlashAttention aligns a causal mask at the bottom right, so each query sees exactly the path that leads to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.attention.varlen  # Registers the two operators that are called here.
from numpy.typing import NDArray
from torch import Tensor

from repairgym.actors.trees import PrefixTree

MAX_GATHERED_KEYS = 1 << 17
"""Bounds the memory of one call. Every reply gathers its prompt's keys again, so many replies can exceed it."""


@dataclass(frozen=True)
class _Call:
    """The arguments of one kernel call, which covers consecutive chains."""

    queries: slice
    keys: Tensor  # The nodes to gather.
    bounds: tuple[Tensor, Tensor, int, int]  # cu_seqlens and max_seqlen, of the queries and of the keys.

    def inputs(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return query[self.queries], key.index_select(0, self.keys), value.index_select(0, self.keys)


class FlashAttention:
    """Computes attention for one tree and one window, in kernel calls that are planned once for all layers."""

    def __init__(self, tree: PrefixTree, device: torch.device, window: int | None) -> None:
        self._calls, self._window = list(_plan(tree, window, device)), window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        reach = [-1 if self._window is None else self._window - 1, 0]
        output: Tensor = _Chains.apply(self._calls, reach, query.contiguous(), key, value, sinks)  # type: ignore[no-untyped-call]
        return output


class _Chains(torch.autograd.Function):
    """Attention over chains, by the operators behind `varlen_attn`, which keeps gathered keys and has no sinks.

    A sink only adds to the softmax's denominator. So the kernel's backward pass is exact if it is given the output and
    the log-sum-exp that include the sink.
    """

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        context.calls, context.reach, *tokens, sinks = arguments
        outputs, lses = [], []
        for call in context.calls:
            output, lse, context.rng_state = torch.ops.torch_attn._varlen_attn(
                *call.inputs(*tokens), *call.bounds, context.reach[0] < 0, None, context.reach
            )
            outputs.append(output)
            lses.append(lse)  # The log-sum-exp, as [heads, queries].
        output, lse = (outputs[0], lses[0]) if len(outputs) == 1 else (torch.cat(outputs), torch.cat(lses, 1))
        if sinks is not None:
            without_sinks, lse = lse, torch.logaddexp(lse, sinks.float()[:, None])
            output = (output * (without_sinks - lse).exp().T[:, :, None]).to(output.dtype)
        context.save_for_backward(*tokens, sinks, output, lse)
        return output

    @staticmethod
    def backward(context: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse = context.saved_tensors
        grad_output, grad_query = grad_outputs[0].contiguous(), torch.empty_like(query)
        grad_key, grad_value = (torch.zeros(key.shape, dtype=torch.float32, device=key.device) for _ in range(2))
        for call in context.calls:
            own = call.queries
            tensors = (grad_output[own], *call.inputs(query, key, value), output[own], lse[:, own].contiguous())
            grad_query[own], key_part, value_part = torch.ops.torch_attn._varlen_attn_backward(
                *tensors, *call.bounds, context.reach[0] < 0, context.rng_state, None, context.reach
            )
            grad_key.index_add_(0, call.keys, key_part.float())
            grad_value.index_add_(0, call.keys, value_part.float())
        grad_sinks = None
        if sinks is not None:
            shares = (sinks.float()[:, None] - lse).exp()
            grad_sinks = -(shares * (grad_output.float() * output).sum(2).T).sum(1)
        return None, None, grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks


def _plan(tree: PrefixTree, window: int | None, device: torch.device) -> Iterator[_Call]:
    chains: list[range] = []
    keys: list[NDArray[np.int64]] = []
    num_keys = 0
    for chain in tree.chains():
        ancestors = tree.ancestors(chain.start)
        own = np.concatenate([ancestors[max(len(ancestors) - window + 1, 0) if window else 0 :], chain])
        if chains and num_keys + len(own) > MAX_GATHERED_KEYS:
            yield _call(chains, keys, device)
            chains, keys, num_keys = [], [], 0
        chains.append(chain)
        keys.append(own)
        num_keys += len(own)
    yield _call(chains, keys, device)


def _call(chains: list[range], keys: list[NDArray[np.int64]], device: torch.device) -> _Call:
    lengths = [len(chain) for chain in chains], [len(own) for own in keys]
    query_ends, key_ends = (torch.tensor(np.cumsum([0, *own]), dtype=torch.int32, device=device) for own in lengths)
    bounds = query_ends, key_ends, max(lengths[0]), max(lengths[1])
    return _Call(slice(chains[0].start, chains[-1].stop), torch.tensor(np.concatenate(keys), device=device), bounds)

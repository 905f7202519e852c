"""Linear attention (Qwen3.5's gated delta rule) over a prefix tree.

Such a layer carries a state from token to token. The tree is cut into segments at every fork, and each segment starts
from the state that its parent ended with. So a prompt is computed once, and hands its state to each of its replies.
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu, softplus

from repairgym.actors.attention.sequence_parallel import TokenSplit
from repairgym.actors.trees import PrefixTree


@dataclass(frozen=True)
class _Batch:
    """Segments of like length, whose parents are all in earlier batches."""

    nodes: Tensor  # [segments, length], padded with a node past the tree's end
    parents: list[tuple[int, int] | None]  # The batch and the row of each segment's parent.


class Recurrence:
    """Runs a recurrent layer along every path of one tree, with indices that are computed once for all layers."""

    def __init__(self, tree: PrefixTree, device: torch.device, conv_width: int) -> None:
        tensor, padding = partial(torch.tensor, device=device), len(tree.tokens)
        # For the convolution, each chain is preceded by the few ancestors that it reads.
        chains, reach = tree.chains(), conv_width - 1
        contexts = [np.concatenate([[padding] * reach, tree.ancestors(chain.start)])[-reach:] for chain in chains]
        self._conv_inputs = tensor(np.concatenate([x for pair in zip(contexts, chains, strict=True) for x in pair]))
        self._conv_outputs = tensor(np.concatenate([np.array(c) + reach * n for n, c in enumerate(chains, 1)]))

        self._batches: list[_Batch] = []
        place_of_last: dict[int, tuple[int, int]] = {}
        outputs, num_outputs = np.empty(padding, np.int64), 0
        for segments in _batch_segments(tree):
            nodes = np.full((len(segments), max(len(segment) for segment, _ in segments)), padding)
            for row, (segment, _) in enumerate(segments):
                nodes[row, : len(segment)] = segment
                outputs[segment] = num_outputs + row * nodes.shape[1] + np.arange(len(segment))
                place_of_last[segment[-1]] = len(self._batches), row
            self._batches.append(_Batch(tensor(nodes), [place_of_last.get(parent) for _, parent in segments]))
            num_outputs += nodes.size
        self._outputs = tensor(outputs)

    def convolve(self, conv: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """A causal convolution along every path. Inputs and outputs are [tokens, channels]."""
        in_line = pad(inputs, (0, 0, 0, 1)).index_select(0, self._conv_inputs)
        return conv(in_line.T[None])[0].T.index_select(0, self._conv_outputs)

    def scan(self, rule: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
        """Runs the delta rule along every path, on its query, key, value, log-decay and write strength.

        A padding token has no decay and writes nothing, so it leaves the state as it was.
        """
        padded = [torch.cat([each, torch.zeros_like(each[:1])]) for each in inputs]
        outputs, states = [], list[tuple[Tensor, ...]]()
        for batch in self._batches:
            own = [each.index_select(0, batch.nodes.flatten()).unflatten(0, batch.nodes.shape) for each in padded]
            parents = [states[number][row] for number, row in filter(None, batch.parents)]
            options = {"initial_state": torch.stack(parents) if parents else None, "output_final_state": True}
            output, state = rule(*own, use_qk_l2norm_in_kernel=True, **options)
            outputs.append(output.flatten(0, 1))
            states.append(state.unbind())
        return torch.cat(outputs).index_select(0, self._outputs)


def gated_delta_net(layer: Any, hidden: Tensor, recurrence: Recurrence, split: TokenSplit) -> Tensor:
    """The output of one of transformers' `GatedDeltaNet` layers, for this rank's tokens of the tree."""
    widths = [layer.key_dim, layer.key_dim, layer.value_dim]
    head_widths = [layer.head_k_dim, layer.head_k_dim, layer.head_v_dim]
    parts = zip(layer.in_proj_qkv(hidden).split(widths, 1), head_widths, strict=True)
    channels = [split.by_head(part.unflatten(1, (-1, width))).flatten(1) for part, width in parts]
    mixed = silu(recurrence.convolve(partial(layer.conv1d, widths=widths, split=split), torch.cat(channels, 1)))
    query, key, value = mixed.split([each.shape[1] for each in channels], 1)
    query, key = (
        each.unflatten(1, (-1, layer.head_k_dim)).repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1)
        for each in (query, key)
    )
    log_decay = split.by_head(-layer.A_log.float().exp() * softplus(layer.in_proj_a(hidden).float() + layer.dt_bias))
    # Despite its name, this is flash-linear-attention's kernel where that package is installed.
    rule = sys.modules[type(layer).__module__].torch_chunk_gated_delta_rule
    value, write_strength = value.unflatten(1, (-1, layer.head_v_dim)), split.by_head(layer.in_proj_b(hidden).sigmoid())
    output = split.by_token(recurrence.scan(rule, query, key, value, log_decay, write_strength))
    gated = layer.norm(output.flatten(0, 1), layer.in_proj_z(hidden).reshape(-1, layer.head_v_dim))
    projected: Tensor = layer.out_proj(gated.reshape(len(hidden), -1))
    return projected


def convolve_own_heads(conv: Any, inputs: Tensor, widths: list[int], split: TokenSplit) -> Tensor:
    """The convolution of this rank's query, key and value heads.

    It replaces the module's own `forward`, because ZeRO-3 gathers a weight only while its module runs.
    """
    weight = torch.cat([split.own_heads(part) for part in conv.weight.split(widths)])
    return conv1d(inputs, weight, padding=conv.padding, groups=len(weight))


def _batch_segments(tree: PrefixTree) -> list[list[tuple[range, int]]]:
    """Batches segments of one depth and similar length. Each comes with the node before it, or -1 at a root."""
    parents = {chain.start: int([-1, *tree.ancestors(chain.start)[-1:]][-1]) for chain in tree.chains()}
    starts = sorted({*parents, *(fork + 1 for fork in parents.values()), len(tree.tokens)})
    depth_of_last, batches = {-1: 0}, defaultdict(list)
    for segment in map(range, starts, starts[1:]):
        parent = parents.get(segment.start, segment.start - 1)
        depth = depth_of_last[segment[-1]] = depth_of_last[parent] + 1
        batches[depth, max(len(segment), 64).bit_length()].append((segment, parent))
    return [batches[key] for key in sorted(batches)]

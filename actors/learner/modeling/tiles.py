"""Computes each MLP for a tile of tokens at a time, so that its wide activations exist for one tile only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from repairgym.actors.collectives import RankSet

MLP = "mlp"
"""A decoder layer's name for its MLP, or for its router and experts together."""


def tile_mlps(network: nn.Module, tile_tokens: int, expert_ranks: RankSet) -> None:
    for name, module in network.named_modules():
        if name.endswith(f".{MLP}"):
            module.forward = partial(_forward, module.forward, tile_tokens, expert_ranks)


def _forward(plain: Callable[[Tensor], Any], tile_tokens: int, expert_ranks: RankSet, hidden: Tensor) -> Any:
    tokens = hidden.flatten(0, 1)
    # Ranks that divide the experts exchange tokens for every tile, so they must all have as many tiles.
    num_tiles = expert_ranks.largest(-(-len(tokens) // tile_tokens), hidden.device)
    if num_tiles == 1:
        return plain(hidden)
    tiles = (pad(tokens, (0, 0, 0, num_tiles)) if len(tokens) < num_tiles else tokens)[None].tensor_split(num_tiles, 1)
    outputs = [checkpoint(plain, tile, use_reentrant=False, preserve_rng_state=False) for tile in tiles]
    has_scores = isinstance(outputs[0], tuple)  # gpt-oss also returns its router's scores, which nothing reads.
    joined = torch.cat([each[0] if has_scores else each for each in outputs], 1)[0, : len(tokens)].view_as(hidden)
    return (joined, None) if has_scores else joined

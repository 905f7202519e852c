"""Sequence parallelism, as in DeepSpeed-Ulysses: several ranks divide one prefix tree.

Outside attention, a rank has its share of the tokens and all their heads. Inside, it has all the tokens and its share
of the heads, so attention sees the whole tree. The tokens are dealt out in turn, and not cut into runs, so that every
rank gets a like share of the sampled ones, for which the output head runs.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from repairgym.actors.collectives import ALONE, RankSet


@dataclass(frozen=True)
class TokenSplit:
    """How a tree's tokens are divided between some ranks. With one rank, every method returns what it is given."""

    num_tokens: int
    ranks: RankSet = ALONE

    def own_tokens(self, values: NDArray[np.int64]) -> NDArray[np.int64]:
        """This rank's part of a value for each token. Zeros make the parts equally long."""
        return np.pad(values, (0, -self.num_tokens % self.ranks.size))[self.ranks.index :: self.ranks.size]

    def find(self, nodes: NDArray[np.int64]) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """Which of these nodes this rank has, by their places in the list, and where each is among its tokens."""
        places = np.flatnonzero(nodes % self.ranks.size == self.ranks.index)
        return places, nodes[places] // self.ranks.size

    def own_heads(self, weights: Tensor) -> Tensor:
        """This rank's part of weights whose first dimension runs over the heads."""
        return self._padded(weights, 0).chunk(self.ranks.size)[self.ranks.index]

    def by_head(self, own: Tensor) -> Tensor:
        """From [own tokens, heads, ...] to [tokens, own heads, ...]. Heads of zeros make the ranks' shares equal."""
        size = self.ranks.size
        if size == 1:
            return own
        from_each = self.ranks.all_to_all(self._padded(own, 1).unflatten(1, (size, -1)).transpose(0, 1))
        return from_each.transpose(0, 1).flatten(0, 1)[: self.num_tokens]

    def by_token(self, whole: Tensor) -> Tensor:
        """From [tokens, own heads, ...] back to [own tokens, heads, ...]."""
        size = self.ranks.size
        if size == 1:
            return whole
        from_each = self.ranks.all_to_all(self._padded(whole, 0).unflatten(0, (-1, size)).transpose(0, 1))
        return from_each.transpose(0, 1).flatten(1, 2)

    def with_repeated_heads(self, keys: Tensor, num_query_heads: int) -> Tensor:
        """Repeats key or value heads until every rank gets those that its query heads attend to."""
        repeats = key_heads_to_divide(num_query_heads, keys.shape[1], self.ranks.size) // keys.shape[1]
        return keys if repeats == 1 else keys.repeat_interleave(repeats, 1)

    def _padded(self, tensor: Tensor, dimension: int) -> Tensor:
        """Adds zeros until the ranks can divide this dimension."""
        shape = list(tensor.shape)
        shape[dimension] = -shape[dimension] % self.ranks.size
        return torch.cat([tensor, tensor.new_zeros(shape)], dimension) if shape[dimension] else tensor


def key_heads_to_divide(num_query_heads: int, num_key_heads: int, num_ranks: int) -> int:
    """The key heads that are needed. If the ranks cannot divide the query heads, each of those needs its own."""
    return num_query_heads if num_query_heads % num_ranks else math.lcm(num_key_heads, num_ranks)

"""Sequences as one prefix tree, so that what they share, above all a group's prompt, is computed once.

The tree is laid out in depth-first order. Token i attends to token j when j <= i < subtree_ends[j], which is exactly
when j is on the path from the root to i.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class PrefixTree:
    """A tree with one node for each token. `tokens`, `positions` and `subtree_ends` are indexed by node."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    subtree_ends: NDArray[np.int64]
    paths: list[NDArray[np.int64]]
    """The nodes of each sequence."""

    def ancestors(self, node: int) -> NDArray[np.int64]:
        """The nodes on the path to this one, from the root on and without itself."""
        return np.flatnonzero(self.subtree_ends[:node] > node)

    def chains(self) -> list[range]:
        """Cuts the nodes into the longest runs in which each is the child of the one before."""
        starts = [0, *(np.flatnonzero(np.diff(self.positions) != 1) + 1).tolist(), len(self.tokens)]
        return list(map(range, starts, starts[1:]))


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next(compress(count(), map(ne, first, second)), min(len(first), len(second)))


def grow_tree(sequences: Sequence[tuple[int, ...]]) -> PrefixTree:
    tokens: list[int] = []
    path = np.empty(0, np.int64)
    paths = [path] * len(sequences)
    previous: tuple[int, ...] = ()
    positions, subtree_ends = np.empty((2, sum(map(len, sequences))), np.int64)
    for number in sorted(range(len(sequences)), key=sequences.__getitem__):
        ids, start = sequences[number], len(tokens)
        shared = common_length(previous, ids)
        tokens += ids[shared:]
        positions[start : len(tokens)] = np.arange(shared, len(ids))
        path = paths[number] = np.concatenate([path[:shared], np.arange(start, len(tokens))])
        subtree_ends[path], previous = len(tokens), ids
    return PrefixTree(np.array(tokens, np.int64), positions[: len(tokens)], subtree_ends[: len(tokens)], paths)

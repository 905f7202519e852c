"""Divides samples between ranks and micro-batches. A micro-batch is one prefix tree, or else padded rows."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from repairgym.actors.attention.tree import AttentionSpec, TreeAttention
from repairgym.actors.trees import common_length, grow_tree


@dataclass(frozen=True, order=True)
class Trajectory:
    prompt_ids: tuple[int, ...]
    reply_ids: tuple[int, ...]
    first_slot: int
    """Where its tokens start in the step's flat per-token tensors."""

    @property
    def input_ids(self) -> tuple[int, ...]:
        return self.prompt_ids + self.reply_ids[:-1]


@dataclass(frozen=True)
class MicroBatch:
    input_ids: Tensor  # [tokens] of a tree, or [rows, length]
    outputs: Tensor  # [outputs]: the flat places that predict a reply token
    output_of_token: Tensor  # [reply tokens]: an index into `outputs`
    targets: Tensor  # [reply tokens]
    slots: Tensor  # [reply tokens]
    positions: Tensor | None = None  # [tokens] of a tree
    attend: TreeAttention | None = None


def divide(trajectories: Sequence[Trajectory], budget: int, num_ranks: int, as_trees: bool) -> list[list[Trajectory]]:
    """The micro-batches, to be dealt out to the ranks in turn.

    Each is a collective call, so every rank gets as many, some perhaps empty, and those of a turn are of like size.
    """
    if as_trees:
        return _balance(_pieces(trajectories, budget), budget, num_ranks)
    batches: list[list[Trajectory]] = []
    most_rows = -(-len(trajectories) // num_ranks)
    for trajectory in sorted(trajectories, key=lambda each: -len(each.input_ids)):
        if batches and len(batches[-1]) < min(budget // len(batches[-1][0].input_ids), most_rows):
            batches[-1].append(trajectory)
        else:
            batches.append([trajectory])
    return batches + [[] for _ in range(-len(batches) % num_ranks)]


def collate(trajectories: Sequence[Trajectory], attention: AttentionSpec | None, device: torch.device) -> MicroBatch:
    """One prefix tree, or without `attention` padded rows."""
    trajectories = trajectories or [Trajectory((0,), (), 0)]
    sequences = [trajectory.input_ids for trajectory in trajectories]
    positions = attend = None
    if attention is not None:
        tree = grow_tree(sequences)
        input_ids, paths = tree.tokens, tree.paths
        positions, attend = torch.tensor(tree.positions, device=device), TreeAttention(tree, device, attention)
    else:
        length = max(map(len, sequences))
        input_ids = np.array([ids + (0,) * (length - len(ids)) for ids in sequences])
        paths = [row * length + np.arange(len(ids)) for row, ids in enumerate(sequences)]
    nodes = np.concatenate([path[len(t.prompt_ids) - 1 :] for t, path in zip(trajectories, paths, strict=True)])
    outputs, output_of_token = np.unique(nodes, return_inverse=True)
    targets = [token for trajectory in trajectories for token in trajectory.reply_ids]
    slots = [slot for t in trajectories for slot in range(t.first_slot, t.first_slot + len(t.reply_ids))]
    tensor = partial(torch.tensor, dtype=torch.long, device=device)
    predictions = tensor(outputs), tensor(output_of_token[: len(targets)]), tensor(targets), tensor(slots)
    return MicroBatch(tensor(input_ids), *predictions, positions, attend)


@dataclass
class _Piece:
    num_tokens: int
    trajectories: list[Trajectory]


def _pieces(trajectories: Sequence[Trajectory], budget: int) -> list[_Piece]:
    """Samples of one prompt stay together, unless their replies alone are over the budget."""
    pieces = []
    for prompt, members in groupby(sorted(trajectories), key=lambda trajectory: trajectory.prompt_ids):
        pieces.append(piece := _Piece(len(prompt), []))
        for trajectory in members:
            reply = trajectory.reply_ids[:-1]
            shared = common_length(piece.trajectories[-1].reply_ids[:-1], reply) if piece.trajectories else 0
            if piece.trajectories and piece.num_tokens + len(reply) - shared > len(prompt) + budget:
                pieces.append(piece := _Piece(len(prompt), []))
                shared = 0
            piece.num_tokens += len(reply) - shared
            piece.trajectories.append(trajectory)
    return pieces


def _balance(pieces: list[_Piece], budget: int, num_ranks: int) -> list[list[Trajectory]]:
    """Largest first, each into the emptiest micro-batch. Where that has no room, every rank gets one more."""
    num_turns = -(-sum(min(piece.num_tokens, budget) for piece in pieces) // (budget * num_ranks))
    batches: list[list[Trajectory]] = [[] for _ in range(num_turns * num_ranks)]
    sizes = [(0, number) for number in range(len(batches))]
    for piece in sorted(pieces, key=lambda piece: -piece.num_tokens):
        if sizes[0][0] and sizes[0][0] + piece.num_tokens > budget:
            for _ in range(num_ranks):
                heapq.heappush(sizes, (0, len(batches)))
                batches.append([])
        size, number = sizes[0]
        heapq.heapreplace(sizes, (size + piece.num_tokens, number))
        batches[number] += piece.trajectories
    return [batches[number] for _, number in sorted(sizes)]

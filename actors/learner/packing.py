"""Packs samples as prefix trees, so that what they share, above all a group's prompt, is computed once.

A row holds a tree in depth-first order. Token i attends to token j when j <= i < subtree_end[j], which is exactly
when j is on the path from the root to i.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import groupby

import torch
from torch import Tensor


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
    input_ids: Tensor  # [rows, length]
    position_ids: Tensor  # [rows, length]
    subtree_ends: Tensor  # [rows, length]
    outputs: Tensor  # [outputs]: the flat positions that predict a reply token
    output_of_token: Tensor  # [reply tokens]: an index into `outputs`
    targets: Tensor  # [reply tokens]
    slots: Tensor  # [reply tokens]

    def to(self, device: torch.device) -> "MicroBatch":
        return MicroBatch(*(getattr(self, part.name).to(device) for part in fields(self)))

    def attention_mask(self) -> Tensor:  # [rows, 1, length, length]
        at = torch.arange(self.input_ids.shape[1], device=self.input_ids.device)
        return ((at[None, :] <= at[:, None]) & (at[:, None] < self.subtree_ends[:, None, :]))[:, None]


@dataclass
class _Row:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    subtree_ends: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    """The nodes of the trajectory added last."""
    predictions: list[tuple[Trajectory, list[int]]] = field(default_factory=list)

    def shared_with(self, ids: Sequence[int]) -> int:
        return _common_length([self.tokens[node] for node in self.path], ids)

    def add(self, trajectory: Trajectory) -> None:
        ids = trajectory.input_ids
        shared, start = self.shared_with(ids), len(self.tokens)
        self.tokens += ids[shared:]
        self.positions += range(shared, len(ids))
        self.subtree_ends += [0] * (len(ids) - shared)
        self.path = self.path[:shared] + list(range(start, len(self.tokens)))
        for node in self.path:
            self.subtree_ends[node] = len(self.tokens)
        self.predictions.append((trajectory, self.path[len(trajectory.prompt_ids) - 1 :]))


def pack(
    trajectories: Sequence[Trajectory], budget: int, *, row_tokens: int | None, rank: int = 0, num_ranks: int = 1
) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank gets the same number, since each one is a collective call.

    Attention costs the square of a row's length, so further prompts join a row only up to `row_tokens`. With None,
    each trajectory is a plain row of its own.
    """
    rows = [_row_of([t]) for t in trajectories] if row_tokens is None else _tree_rows(trajectories, budget, row_tokens)
    rows.sort(key=lambda row: -len(row.tokens))
    shares = [_fill(rows[other::num_ranks], budget) for other in range(num_ranks)]
    idle = [[_Row([0], [0], [1])]] * (max(map(len, shares)) - len(shares[rank]))
    return [_collate(batch) for batch in shares[rank] + idle]


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (left, right) in pairs if left != right), min(len(first), len(second)))


def _row_of(trajectories: Sequence[Trajectory]) -> _Row:
    row = _Row()
    for trajectory in trajectories:
        row.add(trajectory)
    return row


def _tree_rows(trajectories: Sequence[Trajectory], budget: int, row_tokens: int) -> list[_Row]:
    rows = [_Row()]
    for prompt, members in groupby(sorted(trajectories), key=lambda trajectory: trajectory.prompt_ids):
        group = list(members)
        size = len(_row_of(group).tokens) - rows[-1].shared_with(prompt)
        if rows[-1].tokens and len(rows[-1].tokens) + size > min(row_tokens, budget):
            rows.append(_Row())
        for trajectory in group:
            ids, row = trajectory.input_ids, rows[-1]
            if row.tokens and len(row.tokens) + len(ids) - row.shared_with(ids) > budget:
                rows.append(_Row())
            rows[-1].add(trajectory)
    return rows


def _fill(rows: list[_Row], budget: int) -> list[list[_Row]]:
    """Rows come longest first, so the first of a batch gives its padded length."""
    batches: list[list[_Row]] = []
    for row in rows:
        if batches and (len(batches[-1]) + 1) * len(batches[-1][0].tokens) <= budget:
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches


def _collate(rows: list[_Row]) -> MicroBatch:
    length = len(rows[0].tokens)
    nodes: list[int] = []
    targets: list[int] = []
    slots: list[int] = []
    for number, row in enumerate(rows):
        for trajectory, predictors in row.predictions:
            nodes += [number * length + node for node in predictors]
            targets += trajectory.reply_ids
            slots += range(trajectory.first_slot, trajectory.first_slot + len(predictors))
    outputs, output_of_token = torch.tensor(nodes or [0]).unique(return_inverse=True)
    return MicroBatch(
        torch.tensor([row.tokens + [0] * (length - len(row.tokens)) for row in rows]),
        torch.tensor([row.positions + [0] * (length - len(row.tokens)) for row in rows]),
        torch.tensor([row.subtree_ends + list(range(len(row.tokens) + 1, length + 1)) for row in rows]),
        outputs,
        output_of_token[: len(nodes)],
        torch.tensor(targets, dtype=torch.long),
        torch.tensor(slots, dtype=torch.long),
    )
